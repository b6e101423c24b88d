"""bitsandbytes' weights, which their companions describe in full. Its config only says which modules were meant."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from math import prod

import msgspec

from streamconv.core.dtypes import F32, U8, DType
from streamconv.core.files import Extent
from streamconv.core.ops.dequantize import Dequantize
from streamconv.core.ops.dequantize_blockwise import Blocking, DequantizeBlockwise, NestedScales, QuantState
from streamconv.core.ops.structural import transposed
from streamconv.core.report import Statuses, TensorStatus
from streamconv.core.reshape import reshaped, unstacked
from streamconv.core.tensors import Computed, Stored, Tensor
from streamconv.errors import SourceError
from streamconv.hf import catalogue
from streamconv.hf.linear_layers import conv1d_in_code, is_conv1d
from streamconv.hf.quirks import Quirk
from streamconv.model.quant_configs import INT8
from streamconv.model.quantization import BITSANDBYTES_COMPANION
from streamconv.model.source import Source
from streamconv.storage.read_ahead import each_read_ahead
from streamconv.transforms.dequantize.infer_scheme import FOLDED, AuxTensor, SchemeError, described, with_shape

_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_OF_INT8 = ("SCB", "weight_format")
_LONGEST_STATE = 4096
_INNER_INDEX = re.compile(r"\.[0-9]+(?=\.(?!weight\.))")  # not the last, which tells a Sequential's modules apart
_WITH_ITS_WEIGHT = TensorStatus.DROPPED, "the weight that it belongs to is dropped"
_Companions = dict[str, AuxTensor]  # one weight's, by the endings of their names


def dequantized(source: Source, quirks: frozenset[Quirk]) -> tuple[dict[str, Tensor], Statuses]:
    """The tensors with bitsandbytes' weights computed, and the statuses of their companions, which may be faults."""
    tensors = source.tensors
    found = _companions(tensors)
    conv1d = _conv1d_weights(source, found, quirks)
    blockings = _blockings([own[key] for own in found.values() for key in _STATES if key in own])
    formats = _contents(own["weight_format"] for own in found.values() if "weight_format" in own)
    tiled = {each.name for each, content in formats if content != b"\0"}
    statuses: Statuses = {each.name: FOLDED for own in found.values() for each in own.values()}
    result = {name: tensor for name, tensor in tensors.items() if name not in statuses}
    for name, own in found.items():
        if name in source.discarded:
            statuses |= {each.name: _WITH_ITS_WEIGHT for each in own.values()}
            continue
        try:
            codes = tensors.get(name)
            if not isinstance(codes, Stored):
                remark = "the checkpoint has this weight's scales, but not the weight"
                raise SchemeError(name, TensorStatus.MISSING, remark)
            if codes.dtype.code == "I8" and own.keys() <= set(_OF_INT8):
                weight = _of_8_bits(AuxTensor(name, codes), own, tiled)
            else:
                weight = _of_4_bits(AuxTensor(name, codes), own, blockings)
            if own:
                left_over = next(iter(own.values())).name
                remark = "this kind of quantized weight does not use such a tensor"
                raise SchemeError(left_over, TensorStatus.UNEXPECTED, remark)
            result[name] = transposed(weight) if len(weight.shape) == 2 and name in conv1d else weight
        except SchemeError as misfit:
            statuses[misfit.name] = misfit.status, misfit.remark
            result.pop(name, None)
    return result, statuses


def _companions(tensors: Mapping[str, Tensor]) -> dict[str, _Companions]:
    """Those of each quantized weight, by its name. A weight that has lost them all is known by its form."""
    found: dict[str, _Companions] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and (match := BITSANDBYTES_COMPANION.search(name)):
            owner = name[: match.start(1)] + "weight" if match[1] in _OF_INT8 else name[: match.start()]
            found.setdefault(owner, {})[match[1]] = AuxTensor(name, tensor)
    # 4-bit codes are a column that may be labelled with any dtype, but with the same one throughout a model.
    labels = {tensors[name].dtype for name in found if name in tensors}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and len(tensor.shape) == 2:
            is_column = tensor.shape[1] == 1 and (not labels or tensor.dtype in labels)
            if is_column or tensor.dtype.code in ("I8", "U8"):
                found.setdefault(name, {})
    return found


def _conv1d_weights(source: Source, names: Collection[str], quirks: frozenset[Quirk]) -> set[str]:
    """transformers replaces a Conv1D with a linear layer to quantize it, and nothing that is saved records that."""
    config, endings = source.hf_config, None
    if config and config.has_custom_code:
        endings = conv1d_in_code(config["auto_map"], *filter(None, (source.checkpoint.folder, source.configs.folder)))
        is_like_gpt2 = all(any(name.endswith(f".{each}.weight") for name in names) for each in ("c_attn", "c_fc"))
        if endings is None and is_like_gpt2 and not catalogue.has_model_type(config.model_type or ""):
            cause = (
                "the model has GPT-2's tensor names and custom code, and streamconv needs that code to tell whether "
                "bitsandbytes transposed the weights"
            )
            advice = "Put the Python files that the config's auto_map names in the model's folder."
            raise SourceError(source.where, cause, advice)
    return {name for name in names if is_conv1d(name, quirks) or name.endswith(endings or ())}


def _contents(tensors: Iterable[AuxTensor]) -> Iterator[tuple[AuxTensor, bytes]]:
    """Each short vector of bytes, with those bytes. Any other tensor has none."""

    def extents(each: AuxTensor) -> list[Extent]:
        tensor = each.tensor
        run = tensor.dtype == U8 and 0 < tensor.nbytes <= _LONGEST_STATE and reshaped(tensor, (1, tensor.nbytes))
        return [Extent(chunk.file, chunk.offset, run.nbytes) for chunk in run.chunks] if run else []

    for each in each_read_ahead(tensors, extents):
        yield each, b"".join(file.read(offset, length) for file, offset, length in extents(each))


def _blockings(states: list[AuxTensor]) -> dict[str, Blocking | str]:
    """What each quant state says, or why it cannot be read.

    Each lies between large tensors, so a remote one costs a request. Where the first two and the last of a module's
    layers agree, the others are taken to agree too, and the op confirms that as it runs.
    """
    groups: dict[str, list[AuxTensor]] = {}
    for each in states:
        is_remote = any(chunk.file.remote for chunk in each.tensor.chunks)
        groups.setdefault(_INNER_INDEX.sub("", each.name) if is_remote else each.name, []).append(each)
    found = _read_blockings(each for group in groups.values() for each in (*group[:2], *group[2:][-1:]))
    for group in groups.values():
        if len({found[each.name] for each in group if each.name in found}) == 1:
            found |= {each.name: found[group[0].name] for each in group}
    return found | _read_blockings(each for each in states if each.name not in found)


def _read_blockings(states: Iterable[AuxTensor]) -> dict[str, Blocking | str]:
    found: dict[str, Blocking | str] = {}
    known: dict[Blocking, Blocking] = {}  # so that like weights share one
    for each, content in _contents(states):
        try:
            blocking = msgspec.json.decode(content, type=QuantState).blocking
            found[each.name] = known.setdefault(blocking, blocking)
        except (ValueError, msgspec.MsgspecError) as error:
            found[each.name] = f"is not a valid quant_state: {error}"
    return found


def _of_4_bits(codes: AuxTensor, own: _Companions, blockings: dict[str, Blocking | str]) -> Computed:
    """Takes the companions that it uses out of `own`. Raises `SchemeError`."""
    key = next((key for key in _STATES if key in own), None)
    if key is None:
        raise SchemeError(f"{codes.name}.quant_state.bitsandbytes__*", TensorStatus.MISSING)
    state = own[key]
    blocking = blockings[state.name]
    if isinstance(blocking, str):
        raise SchemeError(state.name, TensorStatus.UNREADABLE, blocking)
    count = prod(blocking.shape)
    blocks, reason = -(-count // blocking.blocksize), f"for a weight of shape {list(blocking.shape)}"
    if codes.tensor.nbytes != -(-count // 2):
        remark = f"is {described(codes.tensor)}, expected {-(-count // 2):,} bytes {reason}"
        raise SchemeError(codes.name, TensorStatus.WRONG_SHAPE, remark)

    def vector(ending: str, length: int, dtype: DType = F32) -> Stored:
        return _take_vector(own, f"{codes.name}.", ending, dtype, length, reason)

    nested = None
    if blocking.nested_blocksize:
        factors = vector("nested_absmax", -(-blocks // blocking.nested_blocksize))
        nested = NestedScales(factors, vector("nested_quant_map", 256))
    op = DequantizeBlockwise(
        codes=_flattened(codes),
        absmax=vector("absmax", blocks, U8 if nested else F32),
        quant_map=vector("quant_map", 16),
        quant_state=vector(key, state.tensor.nbytes, U8),
        nested=nested,
        blocking=blocking,
    )
    return Computed(blocking.shape, op)


def _flattened(codes: AuxTensor) -> Tensor:
    """FSDP shards the column of codes, which then is not one run of bytes."""
    tensor = codes.tensor
    if len(tensor.chunks) > 1 and tensor.shape[1:] == (1,):
        return unstacked(transposed(tensor), 1)[0,]
    return with_shape(codes, (prod(tensor.shape),))


def _of_8_bits(codes: AuxTensor, own: _Companions, tiled: set[str]) -> Computed:
    """Takes the companions that it uses out of `own`. Raises `SchemeError`."""
    if len(codes.tensor.shape) != 2 or 0 in codes.tensor.shape:
        raise SchemeError(codes.name, TensorStatus.WRONG_SHAPE, "is quantized, but is not a matrix")
    if (order := own.pop("weight_format", None)) and order.name in tiled:
        remark = "is not 0, so the weight is stored in a GPU-specific tile order"
        raise SchemeError(order.name, TensorStatus.UNREADABLE, remark)
    (rows, columns), module = codes.tensor.shape, codes.name.removesuffix("weight")
    scales = AuxTensor(f"{module}SCB", _take_vector(own, module, "SCB", F32, rows, f"for {rows} rows"))
    op = Dequantize(codes.tensor, INT8, with_shape(scales, (rows, 1)), (1, columns), factor=1 / 127, name=scales.name)
    return Computed((rows, columns), op)


def _take_vector(own: _Companions, stem: str, ending: str, dtype: DType, length: int, reason: str) -> Stored:
    """Any floating type will do for float32."""
    if ending not in own:
        raise SchemeError(stem + ending, TensorStatus.MISSING)
    name, tensor = own.pop(ending)
    if tensor.shape != (length,) or not (tensor.dtype == dtype or (dtype.floating and tensor.dtype.floating)):
        remark = f"is {described(tensor)}, expected {dtype.name} [{length}] {reason}"
        raise SchemeError(name, TensorStatus.WRONG_SHAPE, remark)
    return tensor
