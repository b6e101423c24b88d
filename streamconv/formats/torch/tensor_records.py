"""Interpret the record of a pickled tensor: its class, dtype and shape, and where its elements are in the file."""

from math import prod
from typing import Any, NamedTuple

from streamconv.core.dtypes import BY_NAME, DType
from streamconv.core.tensors import Chunk, Stored, dense
from streamconv.core.views import Shape, row_major
from streamconv.errors import SourceError
from streamconv.formats.torch.archives import SAVE_AGAIN, Archive, storage_dtype
from streamconv.formats.torch.objects import PERSISTENT, PickleRecord, PlainTensor
from streamconv.support import limits

_PLAIN = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_TYPED = "torch._tensor._rebuild_from_type_v2"
_FROM_DEVICE = "torch._utils._rebuild_device_tensor_from_cpu_tensor"  # as a TPU's tensors are saved
_PLAIN_TYPES = {"torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"}
_GENERATOR_SHAPES = {(5056,), (816,), (16,)}  # in bytes: the CPU's, and CUDA's before and since torch 2
_REFUSED = {
    "DTensor": "one rank's slice of a DTensor; convert a distributed checkpoint (DCP) or a full state dict",
    "ShardedTensor": "one rank's slice of a ShardedTensor; convert a distributed checkpoint (DCP) or a full state dict",
    "_rebuild_sparse_tensor": "a sparse tensor; save it after .to_dense()",
    "_rebuild_qtensor": "a quantized tensor; save it after .dequantize()",
    "_rebuild_device_tensor_from_numpy": "a TPU tensor from an old PyTorch; save it after .cpu()",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no data",
}


class Unreadable(Exception):
    """A tensor cannot be read correctly, for the reason given. That is an error only if the tensor is needed."""


class _Description(NamedTuple):
    dtype: DType
    storage_key: str
    offset: int  # in elements, as the strides are
    shape: Shape
    strides: Shape


def is_tensor(value: Any) -> bool:
    """Return whether the value is the record of a tensor of any class, readable or not."""
    if isinstance(value, PlainTensor):
        return True
    if not isinstance(value, PickleRecord) or value.args is None:
        return False
    rebuilt = value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))
    return rebuilt or value.name.endswith(("ShardedTensor", "_in_reduce_ex"))


def is_one_ranks_slice(value: Any) -> bool:
    """Return whether the value is a DTensor or a ShardedTensor, of which a file holds only one rank's part."""
    if not is_tensor(value):
        return False
    tensor_class = value.args[1] if value.name == _TYPED and len(value.args) > 1 else value
    return isinstance(tensor_class, PickleRecord) and tensor_class.name.endswith((".DTensor", ".ShardedTensor"))


def apparent_shape(value: PickleRecord) -> Shape:
    """Return a shape that is good enough to tell weights from a saved loss or a random generator's state.

    A generator's state counts as a scalar, and a tensor whose shape cannot be read as a short vector.
    """
    if isinstance(value, PlainTensor) and value.form.shape not in _GENERATOR_SHAPES:
        return value.form.shape
    try:
        function, args = _unwrap(value)
        shape = _integers(args[2])[: limits.AXES]
        is_generator = shape in _GENERATOR_SHAPES and _describe(function, args).dtype == BY_NAME["uint8"]
    except (Unreadable, LookupError, TypeError, ValueError, AttributeError):
        return (2,)
    return () if is_generator else shape


def named_dtype(record: Any) -> DType:
    """Return the dtype for a record such as `torch.bfloat16`. Raise `Unreadable` if safetensors lacks it."""
    dtype = BY_NAME.get(record.name.removeprefix("torch."))
    if dtype is None:
        raise Unreadable(f"of dtype {record.name}, which safetensors does not support")
    return dtype


def size_of(value: Any) -> Shape:
    """Return the shape in a pickled torch.Size or a tuple of integers. Raise TypeError for anything else."""
    if isinstance(value, PickleRecord) and value.name == "torch.Size" and value.args:
        value = value.args[0]
    return _integers(value)


def locate(name: str, value: PickleRecord, archive: Archive) -> Stored:
    """Return where a pickled tensor's elements are in the archive's file, or raise `Unreadable`."""
    try:
        dtype, key, offset, shape, strides = _describe(*_unwrap(value))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise SourceError(archive.file, f"the record of {name} is damaged", SAVE_AGAIN) from None
    limits.enforce_shape(archive.file, name, shape)
    if dtype.bits < 8 and not shape:
        raise Unreadable("a scalar of a packed dtype")
    if not prod(shape):
        return Stored(dtype, shape, ())
    start, length = archive.storage(key)
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min((offset, *strides)) < 0 or (last + 1) * dtype.size > length:
        raise SourceError(archive.file, f"{name} extends past the end of its storage of {length:,} bytes", SAVE_AGAIN)
    first = start + offset * dtype.size
    if all(size == 1 or stride == usual for size, stride, usual in zip(shape, strides, row_major(shape), strict=True)):
        return dense(archive.file, first, dtype, shape)
    return Stored(dtype, shape, (Chunk(archive.file, first, shape=shape, strides=strides, origin=(0,) * len(shape)),))


def _unwrap(value: PickleRecord) -> tuple[str, tuple[Any, ...]]:
    """The function that would rebuild the plain tensor inside the record, and its arguments."""
    name, args = value.name, value.args or ()
    for _ in range(4):  # at most a parameter, around a tensor with attributes, around a device's, around a plain one
        if name in _PLAIN:
            return name, args
        if name in _PARAMETERS:
            name, args = args[0].name, args[0].args
        elif name == _FROM_DEVICE:
            name, args = _copy_on_the_cpu(*args[:2])
        elif name == _TYPED and args[1].name in _PLAIN_TYPES:
            name, args = args[0].name, args[2]
        elif name == _TYPED:
            name = args[1].name
    default = f"a custom or quantized tensor subclass ({name}), whose stored bytes may not be its values"
    raise Unreadable(_REFUSED.get(name.rpartition(".")[2], default))


def _copy_on_the_cpu(copy: PickleRecord, dtype: PickleRecord) -> tuple[str, tuple[Any, ...]]:
    """What a device's tensor is made from. Loading would cast it to `dtype`, which torch takes from the same tensor."""
    name, args = copy.name, copy.args or ()
    if name in _PLAIN and _describe(name, args).dtype != named_dtype(dtype):
        raise Unreadable(f"a {dtype.name} tensor that was stored in a different dtype; save it after .cpu()")
    return name, args


def _describe(function: str, args: tuple[Any, ...]) -> _Description:
    storage, offset, shape, strides = args[0], args[1], _integers(args[2]), _integers(args[3])
    _, storage_class, key, *_ = storage.args
    if type(key) is int:  # as litgpt's own writer numbers them
        key = str(key)
    if storage.name != PERSISTENT or type(key) is not str or type(offset) is not int or len(shape) != len(strides):
        raise TypeError
    dtype: DType | None
    if function.endswith("_v3"):  # which names the dtype, and has untyped storage
        dtype, metadata = named_dtype(args[6]), args[7:]
    else:
        dtype, metadata = storage_dtype(storage_class), args[6:]
    if dtype is None:
        raise Unreadable(f"stored as {storage_class.name}, which safetensors has no dtype for")
    for flags in metadata:
        if flags and flags.get("neg"):
            raise Unreadable("stored with lazy negation; save it after .resolve_neg()")
        if flags and flags.get("conj"):
            raise Unreadable("stored with lazy conjugation; save it after .resolve_conj()")
    return _Description(dtype, storage_key=key, offset=offset, shape=shape, strides=strides)


def _integers(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple) or any(type(number) is not int for number in value[: limits.AXES + 1]):
        raise TypeError
    return value[: limits.AXES + 1]
