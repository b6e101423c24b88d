"""Write numpy arrays as torch.save writes tensors, without torch. formats/torch/test_file.py has torch read one."""

import io
import pickle
import zipfile
from collections import OrderedDict
from functools import cache

import numpy as np


@cache
def named(path):
    """A class that is pickled under this dotted name. Its instances are pickled with the fields that they are given."""
    module, _, name = path.rpartition(".")
    return type(name, (), {"__module__": module, "__init__": lambda self, **fields: vars(self).update(fields)})


class Call:
    """Pickled as a call of the function with this dotted name."""

    def __init__(self, path, *arguments):
        self.function, self.arguments = named(path), arguments

    def __reduce__(self):
        return self.function, self.arguments


def size(shape):
    return Call("torch.Size", tuple(shape))


class _Storage:
    def __init__(self, data):
        self.data = data


class _Pickler(pickle._Pickler):
    def __init__(self, file):
        super().__init__(file, protocol=2)
        self.storages = []

    def save_global(self, value, name=None):
        self.write(pickle.GLOBAL + f"{value.__module__}\n{value.__name__}\n".encode())

    def reducer_override(self, value):
        if not isinstance(value, np.ndarray):
            return NotImplemented
        stored = value.astype(np.float32, order="K", casting="no")  # so a transposed array keeps its strides
        strides = tuple(stride // 4 for stride in stored.strides)
        storage = _Storage(stored.tobytes("A"))
        return named("torch._utils._rebuild_tensor_v2"), (storage, 0, stored.shape, strides, False, OrderedDict())

    def persistent_id(self, value):
        if not isinstance(value, _Storage):
            return None
        self.storages.append(value.data)
        return "storage", named("torch.FloatStorage"), str(len(self.storages) - 1), "cpu", len(value.data) // 4


def pickled(value):
    """The bytes of a plain pickle, which holds no array."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def torch_bytes(value):
    """The bytes of a PyTorch file, in which each float32 array is a tensor."""
    pickler = _Pickler(document := io.BytesIO())
    pickler.dump(value)
    entries = {"data.pkl": document.getvalue(), "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{key}": data for key, data in enumerate(pickler.storages)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return buffer.getvalue()
