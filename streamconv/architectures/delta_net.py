"""The gated delta net, a linear attention that takes the place of full attention in some layers."""

from math import gcd
from typing import Any, Literal

from streamconv.architectures.base import UNIT, Count, Field, FusedTensor, LayerList, WeightSpec
from streamconv.architectures.sizes import derive
from streamconv.core.config import Basis, Config, Value
from streamconv.core.layer_types import FULL, LINEAR, TYPES
from streamconv.core.notes import Conflict

KEY_HEADS, KEY_SIZE = "linear_num_key_heads", "linear_key_head_dim"
VALUE_HEADS, VALUE_SIZE = "linear_num_value_heads", "linear_value_head_dim"
KERNEL = "linear_conv_kernel_dim"
_WIDTH, _KEYS, _VALUES = "hidden_size", "linear_key_width", "linear_value_width"
_LINEAR_LAYERS = LayerList(
    lambda types, _: [layer for layer, kind in enumerate(types) if kind == LINEAR],
    lambda numbers, count: [LINEAR if layer in numbers else FULL for layer in range(count)],
)


def _other_key_heads(config: Config) -> list[dict[str, Any]]:
    """Each number of key heads that the shapes allow, with their size."""
    common = gcd(config.get(_KEYS) or 1, config[VALUE_HEADS])
    counts = (count for count in range(common, 0, -1) if common % count == 0 and count != config[KEY_HEADS])
    return [{KEY_HEADS: count, KEY_SIZE: config[_KEYS] // count} for count in counts if _KEYS in config]


FIELDS = {
    TYPES: Field(list[Literal["linear_attention", "full_attention"]], layers=_LINEAR_LAYERS),
    KEY_HEADS: Field(Count, transformers=16, computes=True, alternatives=_other_key_heads),
    **dict.fromkeys((KEY_SIZE, VALUE_HEADS, VALUE_SIZE, KERNEL), Field(Count)),
}


def name_of(module: str) -> str:
    """Return the name of the weight of one of its modules."""
    return f"model.layers.{{i}}.linear_attn.{module}.weight"


_WEIGHTS = {
    name_of("in_proj_q"): WeightSpec((_KEYS, _WIDTH), role="delta_query"),
    name_of("in_proj_k"): WeightSpec((_KEYS, _WIDTH), role="delta_key"),
    name_of("in_proj_v"): WeightSpec((_VALUES, _WIDTH), role="delta_value"),
    name_of("in_proj_z"): WeightSpec((_VALUES, _WIDTH), role="delta_gate"),
    name_of("in_proj_b"): WeightSpec((VALUE_HEADS, _WIDTH), role="beta"),
    name_of("in_proj_a"): WeightSpec((VALUE_HEADS, _WIDTH), role="alpha"),
    name_of("conv_q"): WeightSpec((_KEYS, UNIT, KERNEL), role="query_kernel"),
    name_of("conv_k"): WeightSpec((_KEYS, UNIT, KERNEL), role="key_kernel"),
    name_of("conv_v"): WeightSpec((_VALUES, UNIT, KERNEL)),
    "model.layers.{i}.linear_attn.A_log": WeightSpec((VALUE_HEADS,)),
    "model.layers.{i}.linear_attn.dt_bias": WeightSpec((VALUE_HEADS,)),
    name_of("norm"): WeightSpec((VALUE_SIZE,), role="delta_norm"),
    name_of("out_proj"): WeightSpec((_WIDTH, _VALUES)),
}
WEIGHTS = {name: weight._replace(only_in=TYPES) for name, weight in _WEIGHTS.items()}


def fusion(module: str, letters: str, groups: int | str = 1) -> FusedTensor:
    """Return the fusion of the projections or the convolutions with these letters, as in ("in_proj", "qkv")."""
    return FusedTensor(tuple(name_of(f"{module}_{letter}") for letter in letters), groups)


def complete(config: Config) -> tuple[Config, list[Conflict]]:
    """Add whichever of the key heads' number and size the config lacks, and check the heads against the shapes."""
    problems: list[Conflict] = []
    if _KEYS not in config:
        unused = Value(1, "unused, because no layer has linear attention", Basis.ASSUMED)
        return config.with_defaults({key: unused for key in FIELDS if key != TYPES}), problems
    if KEY_SIZE in config:
        config = derive(config, problems, KEY_HEADS, config[_KEYS] / config[KEY_SIZE])
    elif KEY_HEADS in config:
        config = derive(config, problems, KEY_SIZE, config[_KEYS] / config[KEY_HEADS])
    config = derive(config, problems, VALUE_SIZE, config[_VALUES] / config[VALUE_HEADS])
    if config[VALUE_HEADS] % (config.get(KEY_HEADS) or 1):
        text = f"{config.describe(VALUE_HEADS)} is not a multiple of {config.describe(KEY_HEADS)}"
        problems.append(config.conflict(text, KEY_HEADS, KEY_SIZE))
    return config, problems
