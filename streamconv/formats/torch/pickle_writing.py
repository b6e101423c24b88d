"""The pickle of a state dict, as torch.save writes it and torch's weights-only loader accepts it, without torch."""

import io
import pickle
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from streamconv.core.dtypes import DType
from streamconv.core.tensors import Recipe
from streamconv.core.views import row_major
from streamconv.formats.torch.archives import STORAGES

_PROTOCOL = 2  # the only one that the weights-only loader takes
_BATCH = 1000
_STORAGE_CLASSES = {dtype: f"{kind}Storage" for kind, dtype in STORAGES.items() if kind != "Untyped"}


def has_dtype(dtype: DType) -> bool:
    """Whether torch has this dtype. It lacks only the 6-bit floats."""
    return dtype.bits != 6


def state_dict_pickle(tensors: Iterable[tuple[str, Recipe, int]], key: str | None, others: Mapping[str, Any]) -> bytes:
    """Tensors, each with its name and its storage's number: alone, or under `key` beside some plain values."""
    out = _Pickle()
    out.write(pickle.PROTO + bytes([_PROTOCOL]))
    if key is not None:
        out.plain(dict(others))
        out.plain(key)
    out.write(pickle.EMPTY_DICT + pickle.MARK)
    for count, (name, tensor, storage) in enumerate(tensors, 1):
        out.plain(name)
        out.tensor(tensor, storage)
        if count % _BATCH == 0:
            out.write(pickle.SETITEMS + pickle.MARK)
    out.write(pickle.SETITEMS)
    if key is not None:
        out.write(pickle.SETITEM)
    out.write(pickle.STOP)
    return out.getvalue()


class _Pickle(io.BytesIO):
    def __init__(self) -> None:
        super().__init__()
        self._memo: dict[bytes, int] = {}

    def plain(self, value: Any) -> None:
        self.write(_opcodes(value))

    def tensor(self, tensor: Recipe, storage: int) -> None:
        """Write the call that rebuilds a tensor. Older dtypes have a storage class; newer ones count untyped bytes."""
        typed = _STORAGE_CLASSES.get(tensor.dtype.name)
        self._global("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
        self.write(pickle.MARK + pickle.MARK)
        self._remembered(_opcodes("storage"))
        if typed:
            self._global("torch", typed)
        else:
            self._global("torch.storage", "UntypedStorage")
        self.plain(str(storage))
        self._remembered(_opcodes("cpu"))
        self.plain(prod(tensor.shape) if typed else tensor.nbytes)
        self.write(pickle.TUPLE + pickle.BINPERSID)
        offset, requires_grad = 0, False
        for argument in (offset, tuple(tensor.shape), tuple(row_major(tensor.shape)), requires_grad):
            self.plain(argument)
        self._global("collections", "OrderedDict")  # its backward hooks
        self.write(pickle.EMPTY_TUPLE + pickle.REDUCE)
        if not typed:
            self._global("torch", tensor.dtype.name)
        self.write(pickle.TUPLE + pickle.REDUCE)

    def _global(self, module: str, name: str) -> None:
        self._remembered(pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _remembered(self, opcodes: bytes) -> None:
        """One of the few dozen constants: in full the first time, and then by its number."""
        if opcodes in self._memo:
            self.write(pickle.BINGET + bytes([self._memo[opcodes]]))
        else:
            self._memo[opcodes] = len(self._memo)
            self.write(opcodes + pickle.BINPUT + bytes([self._memo[opcodes]]))


def _opcodes(value: Any) -> bytes:
    """The opcodes that put a plain value on the stack."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PROTOCOL)
    pickler.fast = True  # no memo, whose numbers would clash with ours
    pickler.dump(value)
    return stream.getvalue()[2:-1]
