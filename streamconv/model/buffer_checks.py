"""Check stored RoPE tables and masks against the config, since they show what the trainer computed."""

import re
from math import prod
from typing import Any

from streamconv.architectures.rope_config import effective_rope, with_usual_rope_keys
from streamconv.core.layer_types import SLIDING
from streamconv.core.names import with_wildcards
from streamconv.core.rope_spec import ROPE_TYPES, UNSCALED, Rope, position_axis
from streamconv.core.tensors import Check, Recipe, Stored, copy_of
from streamconv.layout.read import is_mask, is_rope_table
from streamconv.model.model import Model
from streamconv.support.text import as_typed, drop_flags

_LONGEST_ROW = 1 << 14
_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?=\.)")
_COSINES = re.compile(r"cos(?:_[a-z]+)?$")


def buffer_checks(model: Model) -> list[Check]:
    """A check for each stored RoPE table and mask that the config speaks of, unless --drop discards it."""
    if not model.is_transformers_own:
        return []
    checks = {}
    for name, tensor in model.source.checkpoint.tensors.items():
        if name.endswith("weight"):
            continue
        if model.layout and is_mask(model.layout, name, tensor.shape):
            checks[name] = _mask_check(model, copy_of(name, tensor))
        # Near an angle of zero a cosine shows nothing, so the sines are checked in its place.
        elif is_rope_table(name, tensor) and not _COSINES.search(name) and (rope := _rope(model, name, tensor)):
            checks[name] = _rope_check(copy_of(name, tensor), rope)
    return [check for name, check in checks.items() if name not in model.source.discarded]


def _mask_check(model: Model, mask: Recipe) -> Check:
    window, types = model.config.get("sliding_window"), model.config.get("layer_types")
    if types:  # only some layers have the window
        layer = _LAYER_NUMBER.search(mask.name)
        window = window if layer and types[int(layer[0]) :][:1] == [SLIDING] else None
    described = "a causal mask" + (f" with a sliding window of {window}" if window else "")
    advice = (
        "Pass the trainer's config as --config, or add --from none to write plain tensors. Only if the model's code "
        f"did not use this mask, add {drop_flags([with_wildcards(mask.name)])}"
    )
    return Check("mask", mask, None, f"does not match the config, which describes {described}", advice, window=window)


def _rope_check(table: Recipe, rope: Rope) -> Check:
    scaling = "no scaling" if rope.scaling["rope_type"] == "default" else f"rope_scaling = {as_typed(rope.scaling)}"
    cause = (
        f"does not match the RoPE settings of the config: rope_theta = {as_typed(rope.theta)}, {scaling}, and a head "
        f"size of {rope.head_size}"
    )
    advice = (
        "If the model is meant to run with the config's RoPE and not the stored table, add "
        f"{drop_flags([with_wildcards(table.name)])}"
    )
    return Check("rope", table, None, cause, advice, rope=rope)


def _rope(model: Model, name: str, table: Stored) -> Rope | None:
    """The config's RoPE, if it has just one, and that is of a type which we can compute."""
    axis = position_axis(table.shape)
    row = prod(table.shape) // (1 if axis is None else table.shape[axis])
    values: dict[str, Any] = model.config.values
    head_size = values.get("head_dim")
    if model.layout is None:  # the class may rotate only a part of each head, and a tower may have its own RoPE
        has_towers = model.hf_config and model.hf_config.submodels()
        if has_towers or not name.endswith("inv_freq"):
            return None
        values = effective_rope(with_usual_rope_keys(model.hf_config or {}))
        head_size = _rotated_size(values) or 2 * row
    theta, scaling = values.get("rope_theta"), values.get("rope_scaling") or UNSCALED
    is_known = isinstance(scaling, dict) and scaling.get("rope_type") in ROPE_TYPES
    if not is_known or not isinstance(theta, int | float) or not head_size or row > _LONGEST_ROW:
        return None
    return Rope(theta, head_size, scaling, values.get("max_position_embeddings") or 1)


def _rotated_size(values: dict[str, Any]) -> int | None:
    """How much of each head is rotated, where the config gives that as a share."""
    share, width, heads = map(values.get, ("partial_rotary_factor", "hidden_size", "num_attention_heads"))
    if isinstance(share, float) and share < 1 and isinstance(width, int) and isinstance(heads, int) and heads:
        return int((values.get("head_dim") or width // heads) * share)
    return None
