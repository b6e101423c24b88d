"""From the record of a pickled torch tensor to its place in the file."""

from math import prod
from typing import Any

from streamconv.core.dtypes import BY_NAME, DType
from streamconv.core.tensors import Chunk, Stored
from streamconv.errors import SourceError
from streamconv.formats.torch.archives import SAVE_AGAIN, Archive, storage_dtype
from streamconv.formats.torch.pickles import PERSISTENT, Record
from streamconv.support import limits

_PLAIN = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_TYPED = "torch._tensor._rebuild_from_type_v2"
_PLAIN_TYPES = {"torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"}
_REFUSED = {
    "DTensor": "one rank's slice of a DTensor; convert a distributed checkpoint (DCP) or a full state dict",
    "ShardedTensor": "one rank's slice of a ShardedTensor; convert a distributed checkpoint (DCP) or a full state dict",
    "_rebuild_sparse_tensor": "a sparse tensor; save it after .to_dense()",
    "_rebuild_qtensor": "a quantized tensor; save it after .dequantize()",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no data",
}


class Unreadable(Exception):
    """Why a tensor cannot be read rightly. It matters only if the tensor is needed."""


def is_tensor(value: Any) -> bool:
    """Of any class, readable or not."""
    if not isinstance(value, Record) or value.args is None:
        return False
    rebuilt = value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))
    return rebuilt or value.name.endswith(("ShardedTensor", "_in_reduce_ex"))


def element_count(value: Record) -> int:
    """Enough to tell weights from a saved loss. What cannot be measured counts as more than a scalar."""
    try:
        return prod(_integers(_unwrap(value)[1][2])[: limits.AXES])
    except (Unreadable, LookupError, TypeError, AttributeError):
        return 2


def named_dtype(record: Any) -> DType:
    dtype = BY_NAME.get(record.name.removeprefix("torch."))
    if dtype is None:
        raise Unreadable(f"of the dtype {record.name}, which safetensors lacks")
    return dtype


def locate(name: str, value: Record, archive: Archive) -> Stored:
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
        raise SourceError(archive.file, f"{name} reaches outside its storage of {length:,} bytes", SAVE_AGAIN)
    return Stored(dtype, shape, (Chunk(archive.file, start + offset * dtype.size, shape, strides, (0,) * len(shape)),))


def _unwrap(value: Record) -> tuple[str, tuple[Any, ...]]:
    name, args = value.name, value.args or ()
    for _ in range(3):  # at most a parameter, around a tensor with attributes, around a plain tensor
        if name in _PLAIN:
            return name, args
        if name in _PARAMETERS:
            name, args = args[0].name, args[0].args
        elif name == _TYPED and args[1].name in _PLAIN_TYPES:
            name, args = args[0].name, args[2]
        elif name == _TYPED:
            name = args[1].name
    default = f"a custom or quantized tensor class ({name}), whose bytes may not be its values"
    raise Unreadable(_REFUSED.get(name.rpartition(".")[2], default))


def _describe(function: str, args: tuple[Any, ...]) -> tuple[DType, str, int, tuple[int, ...], tuple[int, ...]]:
    storage, offset, shape, strides = args[0], args[1], _integers(args[2]), _integers(args[3])
    _, storage_class, key, *_ = storage.args
    if storage.name != PERSISTENT or type(key) is not str or type(offset) is not int or len(shape) != len(strides):
        raise TypeError
    explicit = function.endswith("_v3")
    dtype = named_dtype(args[6]) if explicit else storage_dtype(storage_class)
    if dtype is None:
        raise Unreadable(f"stored as {storage_class.name}, which safetensors has no dtype for")
    for flags in args[7 if explicit else 6 :]:
        if flags and flags.get("neg"):
            raise Unreadable("stored with lazy negation; save it after .resolve_neg()")
        if flags and flags.get("conj"):
            raise Unreadable("stored with lazy conjugation; save it after .resolve_conj()")
    return dtype, key, offset, shape, strides


def _integers(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple) or any(type(number) is not int for number in value[: limits.AXES + 1]):
        raise TypeError
    return value[: limits.AXES + 1]
