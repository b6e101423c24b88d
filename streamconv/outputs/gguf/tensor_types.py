"""Give each tensor of a GGUF file its type: float32, its own, or the block type that --quantize chooses."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.ggml.mixes import MIXES, MatrixPlace, Mix
from streamconv.core.ops.blocks import quantized
from streamconv.core.ops.structural import Slice
from streamconv.core.tensors import Computed, Recipe, Stored, Tensor, copy_of, main_dtype, shown_shape
from streamconv.errors import ReadOptionError
from streamconv.formats.gguf.architectures import OUTPUT
from streamconv.formats.gguf.config import ARCHITECTURE, FILE_TYPE
from streamconv.formats.gguf.header import Keys
from streamconv.model.model import Model
from streamconv.options import Options

_FILE_TYPES = {F32: 0, F16: 1, BF16: 32}
_ALWAYS_FLOAT32 = ("position_embd", "ffn_gate_inp")  # as every vector is
GIVE_A_TYPE = "Give --quantize, such as q8_0, or --dtype, such as bf16."


def typed(tensors: Mapping[str, Recipe], model: Model, keys: Keys, options: Options) -> tuple[list[Recipe], int]:
    """Return the tensors in their types, and the number for `general.file_type`. `keys` are the model's."""
    mix, source = MIXES.get(options.quantize or ""), model.source
    result = []
    for name, recipe in tensors.items():
        place, stored = _place(name, keys, is_tied=OUTPUT not in tensors), _stored_blocks(recipe, model)
        if len(recipe.shape) < 2 or place.kind in _ALWAYS_FLOAT32:
            dtype = F32
        elif mix:
            dtype = mix.type_of(place, recipe.shape[-1])
        else:
            dtype = stored.dtype if stored and not options.cast else recipe.dtype
        if dtype.block == 1 and dtype not in _FILE_TYPES:
            cause = f"{recipe.parts[0].name} is {dtype.name}, which llama.cpp does not run"
            raise ReadOptionError(source.where, cause, GIVE_A_TYPE)
        result.append(_in_type(recipe, dtype, stored))
    return result, _file_type(result, mix, source.checkpoint.metadata.get(FILE_TYPE))


def _stored_blocks(recipe: Recipe, model: Model) -> Stored | None:
    """The blocks in which a GGUF source has this very tensor. Quantizing their values again would add to the error."""
    source = model.source
    stored, values = source.checkpoint.tensors.get(recipe.name), source.tensors.get(recipe.name)
    if source.checkpoint.layout != model.layout_name or stored is None or stored.dtype.block == 1:
        return None
    is_untouched = all(part.tensor is values or _is_slice_of(part.tensor, values) for part in recipe.parts)
    return stored if is_untouched and shown_shape(stored) == recipe.shape else None


def _is_slice_of(tensor: Tensor, stack: Tensor | None) -> bool:
    return isinstance(tensor, Computed) and isinstance(tensor.op, Slice) and tensor.op.tensor is stack


def _in_type(recipe: Recipe, dtype: DType, stored: Stored | None) -> Recipe:
    if stored and stored.dtype == dtype:
        return replace(copy_of(recipe.name, stored), finite=True)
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
