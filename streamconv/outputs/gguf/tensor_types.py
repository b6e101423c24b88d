"""Give each tensor of a GGUF file its type: float32, its own, or the block type that --quantize chooses."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.ggml.mixes import MIXES, MatrixPlace, Mix
from streamconv.core.ops.blocks import quantized
from streamconv.core.tensors import Recipe, Stored, copy_of, main_dtype
from streamconv.errors import ReadOptionError
from streamconv.formats.gguf.architectures import OUTPUT
from streamconv.formats.gguf.config import ARCHITECTURE, FILE_TYPE
from streamconv.formats.gguf.header import Keys
from streamconv.model.model import Model
from streamconv.options import Options

_FILE_TYPES = {F32: 0, F16: 1, BF16: 32}
_ALWAYS_FLOAT32 = ("position_embd", "ffn_gate_inp")  # as every vector is
_GIVE_A_TYPE = "Give --quantize, such as q8_0, or --dtype, such as bf16."


def typed(tensors: Mapping[str, Recipe], model: Model, keys: Keys, options: Options) -> tuple[list[Recipe], int]:
    """Return the tensors in their types, and the number for `general.file_type`. `keys` are the model's."""
    mix, source = MIXES.get(options.quantize or ""), model.source
    # A GGUF source's blocks are copied wherever their type stays, since quantizing them again would add to their error.
    is_unchanged = source.checkpoint.layout == model.layout_name and not model.merge and not model.changes
    blocks = {name: each for name, each in source.checkpoint.tensors.items() if is_unchanged and each.dtype.block > 1}
    if source.dequantized_from and not (mix or options.cast or blocks):
        cause = f"is quantized ({source.dequantized_from}), so the matrices that are written have no dtype to keep"
        raise ReadOptionError(source.where, cause, _GIVE_A_TYPE)

    result = []
    for name, recipe in tensors.items():
        place, stored = _place(name, keys, is_tied=OUTPUT not in tensors), blocks.get(name)
        if len(recipe.shape) < 2 or place.kind in _ALWAYS_FLOAT32:
            dtype = F32
        elif mix:
            dtype = mix.type_of(place, recipe.shape[-1])
        else:
            dtype = stored.dtype if stored and not options.cast else recipe.dtype
        if dtype.block == 1 and dtype not in _FILE_TYPES:
            cause = f"{recipe.parts[0].name} is {dtype.name}, which llama.cpp does not run"
            raise ReadOptionError(source.where, cause, _GIVE_A_TYPE)
        result.append(_in_type(recipe, dtype, stored))
    return result, _file_type(result, mix, source.checkpoint.metadata.get(FILE_TYPE))


def _in_type(recipe: Recipe, dtype: DType, stored: Stored | None) -> Recipe:
    if stored and stored.dtype == dtype:
        return copy_of(recipe.name, stored)
    return quantized(recipe, dtype) if dtype.block > 1 else replace(recipe, dtype=dtype, finite=True)


def _place(name: str, keys: Mapping[str, Any], *, is_tied: bool) -> MatrixPlace:
    def size(key: str) -> int:
        return int(keys.get(f"{keys[ARCHITECTURE]}.{key}", 0))

    *layer, kind, _ = name.split(".")
    layers, experts = size("block_count"), size("expert_count")
    has_shared_heads = 0 < size("attention.head_count_kv") < size("attention.head_count")
    return MatrixPlace(
        kind="output" if is_tied and kind == "token_embd" else kind,
        layer=int(layer[1]) if layer else 0,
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
    return _FILE_TYPES[main_dtype(matrices)]
