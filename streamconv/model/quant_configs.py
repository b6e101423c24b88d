"""Each quantizer's settings, as the forms that its weights may have.

Settings also say which module has which form, by patterns over a live model's names and classes. Those are not read:
a weight's dtype and its companions' shapes choose among the forms.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from streamconv.core.ops.dequantize import Coding

BITSANDBYTES = "bitsandbytes"
WHOLE = 0  # as a side of a block: the whole axis
FLOAT8, E2M1, INT8 = Coding("float8", 8), Coding("e2m1", 4), Coding("signed", 8)
_FLOAT8_TYPES = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "bitsandbytes_4bit": BITSANDBYTES,
    "bitsandbytes_8bit": BITSANDBYTES,
}
# Keys that tell the quantizer of settings without a `quant_method`.
_MARKS = {
    "quant_algo": "modelopt",
    "qformat_weight": "mistral",
    "load_in_8bit": BITSANDBYTES,
    "load_in_4bit": BITSANDBYTES,
}
_Side = Annotated[int, Meta(gt=0, lt=1 << 31)]
_S = TypeVar("_S")


class Unsupported(Exception):
    """Its text is the object of "cannot dequantize"."""


class QuantForm(NamedTuple):
    """One way to store a quantized matrix."""

    coding: Coding
    containers: tuple[str, ...]  # the dtypes that hold its codes
    block: tuple[int, int]  # the rows and the columns that share a scale
    second_scale: str | None = None  # the ending of that companion's name, if it must have one
    has_zero_points: bool = False
    may_be_transposed: bool = False  # whether a stack of experts may be quantized down its columns


def _float8(block: tuple[int, int] | None = None, *, may_be_transposed: bool = False) -> Iterator[QuantForm]:
    """By the tensor, the row or the column, which the scales' shape shows; or by a block, which it cannot."""
    for each in ((WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1), *([block] if block else [])):
        yield QuantForm(FLOAT8, _FLOAT8_TYPES, each, may_be_transposed=may_be_transposed)


def _mxfp4(*containers: str) -> QuantForm:
    return QuantForm(E2M1, containers, (1, 32))


def name_of(settings: Any) -> str:
    """The quantizer's name, which is usually its `quant_method`."""
    if not isinstance(settings, dict):
        return str(settings)[:40]
    if method := settings.get("quant_method"):
        return _SPELLINGS.get(name := str(method).lower(), name)
    if settings.keys() >= {"bits", "group_size"}:
        return "mlx"
    return next((name for key, name in _MARKS.items() if key in settings), "unnamed")


def forms_of(settings: Any) -> list[QuantForm]:
    """The forms that weights may have under a quantizer's settings. Raises `Unsupported` for any other quantizer."""
    name = name_of(settings)
    if name not in _WRITERS or not isinstance(settings, dict):
        raise Unsupported(f"{name} checkpoints")
    return list(_WRITERS[name](settings))


def _read(settings: Any, kind: type[_S]) -> _S:
    try:
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Unsupported(f"weights with these settings: {error}") from None


class _Fp8(Struct):
    weight_block_size: tuple[_Side, _Side] | None = (128, 128)


def _fp8(settings: dict[str, Any]) -> Iterator[QuantForm]:
    yield from _float8(_read(settings, _Fp8).weight_block_size)
    yield _mxfp4("I8", "F4")  # DeepSeek-V4's experts


class _Mistral(Struct):
    qformat_weight: str
    block_size_out: _Side | None = None
    block_size_in: _Side | None = None


def _mistral(settings: dict[str, Any]) -> Iterator[QuantForm]:
    own = _read(settings, _Mistral)
    if own.qformat_weight != "fp8_e4m3":
        raise Unsupported(f"weights with qformat_weight = {own.qformat_weight}")
    return _float8((own.block_size_out, own.block_size_in) if own.block_size_out and own.block_size_in else None)


class _ModelOptLayer(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _ModelOpt(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] = {}


def _modelopt(settings: dict[str, Any]) -> Iterator[QuantForm]:
    if "quant_algo" not in settings:
        if "quantization" not in settings:
            raise Unsupported("ModelOpt weights whose config has no quant_algo")
        settings = settings["quantization"]
    own = _read(settings, _ModelOpt)
    for layer in (own, *own.quantized_layers.values()):
        algorithm, group = (layer.quant_algo or "").upper(), max(layer.group_size or 0, 0)
        match algorithm:
            case "" | "MIXED_PRECISION":  # only the cache is quantized, or each layer has its own algorithm
                pass
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
                yield from _float8(may_be_transposed=True)
            case "FP8_PB_WO":
                yield from _float8((group or 128, group or 128))
            case "MXFP8":
                yield from _float8((1, 32))
            case "W8A16":
                yield QuantForm(INT8, ("I8",), (1, WHOLE))
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
                yield _mxfp4("U8", "F4")
            case "NVFP4" | "W4A16_NVFP4":
                yield QuantForm(Coding("e2m1+0", 4), ("U8", "F4"), (1, group or 16), "_scale_2", may_be_transposed=True)
            case _:
                raise Unsupported(f"weights with quant_algo = {layer.quant_algo}")


class _WeightSettings(Struct):
    num_bits: Annotated[int, Meta(gt=0)] = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Side, _Side] | str | None = None
    sub_block_structure: Any = None


class _Group(Struct):
    weights: _WeightSettings | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    *("dense", "mixed-precision", None),
)


def _compressed_tensors(settings: dict[str, Any]) -> Iterator[QuantForm]:
    own = _read(settings, _CompressedTensors)
    if own.transform_config:
        raise Unsupported("weights that were rotated by a transform_config")
    if own.moe_sparsity_config or (own.sparsity_config and own.sparsity_config.get("format") != "dense"):
        raise Unsupported("weights that are stored sparsely (sparsity_config)")
    for group in (own.config_groups or {}).values():
        if (group.format or own.format) not in _COMPRESSED_FORMATS:
            raise Unsupported(f"the compressed-tensors format {group.format or own.format}")
        if group.weights:
            yield from _compressed_forms(group.weights)


def _compressed_forms(weights: _WeightSettings) -> Iterator[QuantForm]:
    form = QuantForm(FLOAT8, _FLOAT8_TYPES, _compressed_block(weights), has_zero_points=not weights.symmetric)
    match weights.type.lower(), weights.num_bits:
        case "float", 8:
            yield form
        case "float", 4:
            second = "_global_scale" if weights.strategy == "tensor_group" or weights.group_size == 16 else None
            yield form._replace(coding=E2M1, containers=("U8", "F4"), second_scale=second)
        case "int", bits if bits <= 8:
            yield form._replace(coding=INT8, containers=("I8",))
            yield form._replace(coding=Coding("offset", bits), containers=("I32",))
        case _:
            raise Unsupported(f"{weights.num_bits}-bit weights of type {weights.type}")


def _compressed_block(weights: _WeightSettings) -> tuple[int, int]:
    if weights.sub_block_structure:
        raise Unsupported("weights with a sub_block_structure")
    group, strategy = weights.group_size or 0, (weights.strategy or "").lower()
    if strategy == "block" and weights.block_structure:
        sides = weights.block_structure
        return _read(sides.split("x"), tuple[_Side, _Side]) if isinstance(sides, str) else sides
    if strategy in ("group", "tensor_group", "") and group > 0:
        return 1, group
    if strategy == "channel" or (strategy in ("group", "") and group == -1):
        return 1, WHOLE
    if strategy in ("tensor", ""):
        return WHOLE, WHOLE
    raise Unsupported(f"weights with the quantization strategy {strategy}")


_WRITERS: dict[str, Callable[[dict[str, Any]], Iterable[QuantForm]]] = {
    BITSANDBYTES: lambda _: (),  # each weight's companions give its form
    "fp8": _fp8,
    "mxfp8": lambda _: _float8((1, 32)),
    "fbgemm_fp8": lambda _: _float8(),
    "mxfp4": lambda _: [_mxfp4("U8")],
    "mistral": _mistral,
    "compressed-tensors": _compressed_tensors,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), _modelopt),
}
