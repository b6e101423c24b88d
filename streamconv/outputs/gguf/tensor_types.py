"""Give each tensor of a GGUF file its type: float32, its own, or the block type that --quantize chooses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.ggml.mixes import MIXES, MatrixPlace, Mix
from streamconv.core.ggml.types import MXFP4
from streamconv.core.ops.blocks import DequantizeBlocks, quantized
from streamconv.core.ops.mxfp4 import repacked
from streamconv.core.tensors import (
    Computed,
    Recipe,
    Stored,
    Tensor,
    copy_of,
    first_file,
    inputs_of,
    main_dtype,
    shown_shape,
)
from streamconv.errors import ReadOptionError
from streamconv.formats.gguf.architectures import OUTPUT, GgufArchitecture
from streamconv.formats.gguf.config import ARCHITECTURE, FILE_TYPE
from streamconv.formats.gguf.header import Keys
from streamconv.model.model import Model
from streamconv.options import Options

_FILE_TYPES = {F32: 0, F16: 1, BF16: 32}
_MXFP4_EXPERTS = 38  # the file type
_ALWAYS_FLOAT32 = ("position_embd", "ffn_gate_inp", "ssm_conv1d")  # as every vector and bias is
GIVE_A_TYPE = "Add --quantize (such as --quantize q8_0) or --dtype (such as --dtype bf16)."


def typed(
    tensors: Mapping[str, Recipe], model: Model, row: GgufArchitecture, keys: Keys, options: Options
) -> tuple[list[Recipe], int]:
    """Return the tensors in their types, and the number for `general.file_type`. `keys` are the model's."""
    mix, source = MIXES.get(options.quantize or ""), model.source
    result = []
    for name, recipe in tensors.items():
        place = _place(name, keys, is_tied=OUTPUT not in tensors)
        stored = _stored_blocks(recipe, model) or (repacked(recipe) if row.keeps_mxfp4 else None)
        if len(recipe.shape) < 2 or name.endswith(".bias") or place.kind in _ALWAYS_FLOAT32:
            dtype = F32
        elif mix and stored and stored.dtype == MXFP4:  # which is smaller than any mix, and loses nothing
            dtype = MXFP4
        elif mix:
            dtype = mix.type_of(place, recipe.shape[-1])
        else:
            dtype = stored.dtype if stored and not options.cast else recipe.dtype
        if dtype.block == 1 and dtype not in _FILE_TYPES:
            cause = f"{recipe.parts[0].name} has dtype {dtype.name}, which llama.cpp does not support"
            raise ReadOptionError(source.where, cause, GIVE_A_TYPE)
        result.append(_in_type(recipe, dtype, stored))
    return result, _file_type(result, mix, source.checkpoint.metadata.get(FILE_TYPE))


def _stored_blocks(recipe: Recipe, model: Model) -> Stored | None:
    """The blocks in which a GGUF source has this very tensor. Quantizing their values again would add to the error."""
    source = model.source
    stored = source.checkpoint.tensors.get(recipe.name)
    if source.checkpoint.layout != model.layout_name or stored is None or stored.dtype.block == 1:
        return None
    origins = list(_origins(recipe))
    is_untouched = all(isinstance(each, Stored) and first_file(each) in source.checkpoint.files for each in origins)
    return stored if is_untouched and stored in origins and shown_shape(stored) == recipe.shape else None


def _origins(tensor: Tensor | Recipe) -> Iterator[Tensor | Recipe]:
    """What its values were moved or dequantized from."""
    is_changed = isinstance(tensor, Computed) and tensor.op.rounds and not isinstance(tensor.op, DequantizeBlocks)
    if isinstance(tensor, Stored) or is_changed:
        yield tensor
    else:
        for each in inputs_of(tensor):
            yield from _origins(each)


def _in_type(recipe: Recipe, dtype: DType, stored: Tensor | None) -> Recipe:
    if stored and stored.dtype == dtype:
        return replace(copy_of(recipe.name, stored), finite=True)
    return quantized(recipe, dtype) if dtype.block > 1 else replace(recipe, dtype=dtype, finite=True)


def _place(name: str, keys: Mapping[str, Any], *, is_tied: bool) -> MatrixPlace:
    def size(key: str) -> int:
        return int(keys.get(f"{keys[ARCHITECTURE]}.{key}", 0))

    _, layer, kind = name.split(".")[:3] if name.startswith("blk.") else ("", "0", name.partition(".")[0])
    layers, experts = size("block_count"), size("expert_count")
    has_shared_heads = 0 < size("attention.head_count_kv") < size("attention.head_count")
    return MatrixPlace(
        kind="output" if is_tied and kind == "token_embd" else kind,
        layer=int(layer),
        layers=layers,
        experts=experts,
        is_70b=layers == 80 and {"llama": has_shared_heads, "qwen2": True}.get(keys[ARCHITECTURE], False),
    )


def _file_type(tensors: Iterable[Recipe], mix: Mix | None, of_the_source: str | None) -> int:
    if mix:
        return mix.file_type
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    if of_the_source is not None and any(tensor.dtype.block > 1 for tensor in matrices):
        return int(of_the_source)
    if any(tensor.dtype == MXFP4 for tensor in matrices):
        return _MXFP4_EXPERTS
    return _FILE_TYPES[main_dtype(matrices)]
