"""The config of a model that keeps some of its layers, with each key that gives a layer its role rewritten to match.

Every key is accounted for: one that speaks of layers, and that no rule here explains, is an obstacle.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from streamconv.core.names import is_matched
from streamconv.hf.config import HfConfig
from streamconv.hf.config_checks import LAYER_COUNTS, NEVER_BY_LAYER
from streamconv.hf.derived_keys import value_of
from streamconv.hf.quirks import Quirk, quirks_of
from streamconv.support.text import set_flags

_TYPES, _DENSE, _SPARSE_STEP = "layer_types", "mlp_only_layers", "decoder_sparse_step"
_CYCLES = "attention_types"  # GPT-Neo's: lists of types, each with how often it repeats
_LISTS_OF_NUMBERS = (
    *(_DENSE, "moe_layers", "attn_layer_indices", "full_attn_idxs", "cross_attention_layers", "local_layer_ids"),
    *("rope_scaling_layers", "value_embedding_layers"),
)
_TABLES_BY_NUMBER = ("per_layer_config", "pruned_heads")
# A class fills in such a list by the layers' numbers, unless the config has it or one of these keys.
_FILLED_IN = {
    _TYPES: ("layers_block_type",),
    "layers_block_type": (_TYPES, "hybrid_override_pattern"),
    "mlp_layer_types": ("first_k_dense_replace", "moe_layer_freq"),
    **dict.fromkeys(("no_rope_layers", "moe_layers", "layer_rope_theta", "indexer_types"), ()),
}
_REFERS_TO_EARLIER_LAYERS = ("kv_source_layers", "indexer_types")  # a layer takes another's keys or index
_OF_LAYERS = re.compile(r"layer|_pattern$|_interval$|_blocks$|^block_types$|^scale_depth$")
_OF_NO_ROLE = re.compile(
    r"layer_?(norm|drop|scale)|^mtp_|_(mtp|nextn_predict|feat_extract|conv|adapter)_layers$|_topk_blocks$"
    r"|^(index_local|num_random)_blocks$|^vocab_size_per_layer|^order_of_interleaved|_type$"
)


class _Numbering(NamedTuple):
    """Keys from whose values a class works out each layer's role."""

    keys: tuple[str, ...]
    role: Callable[..., object]  # of a layer's number and the keys' values
    default_of: str | None = None  # the list that overrules them, if the config has it


def _each(keys: str, role: Callable[[int, int], object], default_of: str | None = None) -> Iterator[_Numbering]:
    return (_Numbering((key,), role, default_of) for key in keys.split())


def _from(layer: int, first: int) -> bool:
    return layer >= first


def _at_offset(layer: int, period: int, offset: int = 0) -> bool | None:
    return layer % period == offset if offset < period else None


def _ends_a_period(layer: int, period: int) -> bool | None:
    return _at_offset(layer + 1, period)


_NUMBERINGS = (
    *_each("first_k_dense_replace num_dense_layers num_dense_blocks moe_layer_start_index", _from),
    *_each("moe_layer_end_index", lambda layer, last: last < 0 or layer <= last),
    *_each(f"moe_layer_interval {_SPARSE_STEP}", _ends_a_period),
    *_each("moe_layer_freq", _at_offset),
    *_each("scale_attn_by_inverse_layer_idx", lambda layer, scales: layer * bool(scales)),
    _Numbering(("attn_layer_period", "attn_layer_offset"), _at_offset),
    _Numbering(("expert_layer_period", "expert_layer_offset"), _at_offset),
    *_each("max_window_layers", _from, _TYPES),
    *_each("sliding_window_pattern _sliding_window_pattern full_attention_interval", _ends_a_period, _TYPES),
    *_each("layer_group_size global_attention_every_n_layers", _ends_a_period, _TYPES),
    *_each("global_attn_every_n_layers prefix_dense_sliding_window_pattern layer_switch", lambda *_: None, _TYPES),
    *_each("no_rope_layer_interval", _ends_a_period, "no_rope_layers"),
    *_each("interleave_moe_layer_step", _ends_a_period, "moe_layers"),
)


class LayerRoleError(Exception):
    """A kept layer would get another role. Its text says why."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause)
        self.advice = advice


class CutConfig(NamedTuple):
    """The keys that change, and those that cannot describe the kept layers but that a list overrules."""

    changes: dict[str, Any]
    overruled: dict[str, str]  # each with that list


def layer_count(config: HfConfig) -> int | None:
    """How many layers the config gives, by a count or by a list of their types."""
    values = config.omitted | config
    counts = (*(config.get(key) for key in LAYER_COUNTS), *(values.get(key) for key in LAYER_COUNTS))
    listed = config.get("layers_block_type")
    return next((count for count in counts if type(count) is int), len(listed) if isinstance(listed, list) else None)


def keeping_layers(config: HfConfig, count: int, kept: Sequence[int], ignored: Sequence[str]) -> CutConfig:
    """What changes in the config of `count` layers if only these are kept. Raises `LayerRoleError`."""
    values = _with_every_list(config, count)
    moves = any(new != old for new, old in enumerate(kept))
    _require_roles_in_the_config(config, values, count, kept, moves=moves)
    counts = [key for key in LAYER_COUNTS if key in config] or [key for key in LAYER_COUNTS if key in values]
    changes: dict[str, Any] = {key: len(kept) for key in counts if values[key] == count}
    overruled, explained = {}, {*LAYER_COUNTS, _CYCLES}
    declared = HfConfig(model_type=config.model_type).omitted
    for rule in _NUMBERINGS:
        old = tuple(values.get(key) for key in rule.keys)
        if isinstance(old[0], str) and len(old[0]) != count and values.get(rule.default_of or ""):
            explained.update(rule.keys)  # letters that repeat, as EXAONE's LLLG does
        if not all(isinstance(value, int) for value in old):
            continue
        explained.update(rule.keys)
        if (new := _recording(rule, old, kept)) is not None:
            changes |= dict(zip(rule.keys, new, strict=True))
        elif rule.default_of and (values.get(rule.default_of) or values.get("use_sliding_window") is False):
            overruled[rule.keys[0]] = rule.default_of
        else:
            stated = " and ".join(f"{key} = {values[key]}" for key in rule.keys)
            cause = (
                f"with {stated}, a layer's type depends on its index, "
                "and no value would keep the types of the chosen layers"
            )
            raise LayerRoleError(cause, "Keep the first layers, or choose layers that follow the same pattern.")
    for key, value in values.items():
        if key in explained or value in (None, False, [], {}) or NEVER_BY_LAYER.search(key):
            continue
        if (cut := _cut(key, value, count, kept)) is not None:
            changes[key] = cut
        elif _OF_LAYERS.search(key) and not _OF_NO_ROLE.search(key) and not is_matched(key, ignored):
            if not (moves or key in declared or config.has_custom_code):  # then only another program reads it
                continue
            cause = (
                f"{key} may make a layer's behaviour depend on its index, "
                "and streamconv cannot update it for the kept layers"
            )
            raise LayerRoleError(cause, f"If the kept layers do not depend on it, add --ignore-key {key}")
    if config.model_type == "gpt_neo":
        changes[_CYCLES] = [[changes["attention_layers"], 1]]
    written = config.omitted | config
    changes = {key: values[key] for key in (_DENSE, _SPARSE_STEP) if key in values} | changes
    return CutConfig({key: value for key, value in changes.items() if value != written.get(key)}, overruled)


def _with_every_list(config: HfConfig, count: int) -> dict[str, Any]:
    """Its values and its class's defaults, with each list written out that the class would fill in."""
    values = config.omitted | config
    for key in [key for key in _FILLED_IN if key in values and not values[key]]:
        if isinstance(derived := value_of(config.without("auto_map"), key), list):
            values[key] = derived
        elif not any(values.get(other) is not None for other in _FILLED_IN[key]):
            cause = f"the config lacks {key}, which transformers would fill in from each layer's index"
            flag = set_flags({key: "[...]"})
            raise LayerRoleError(cause, f"Add {flag}, with one entry for each layer of the source model.")
    if (
        _DENSE in values and type(step := values.get(_SPARSE_STEP)) is int and step > 1
    ):  # only the list can say any order
        dense = [layer for layer in range(count) if layer in (values[_DENSE] or ()) or not _ends_a_period(layer, step)]
        values |= {_DENSE: dense, _SPARSE_STEP: 1}
    if config.model_type == "gpt_neo":
        cycles = values.get(_CYCLES) or [[["global", "local"], count]]
        values["attention_layers"] = [kind for kinds, times in cycles for kind in kinds * min(times, count)][:count]
    if isinstance(cycle := values.get("block_types"), list):  # RecurrentGemma repeats it
        values["block_types"] = (cycle * count)[:count]
    return values


def _require_roles_in_the_config(
    config: HfConfig, values: dict[str, Any], count: int, kept: Sequence[int], *, moves: bool
) -> None:
    """Refuse where the class's own code reads a layer's number, or the number of layers."""
    quirks, advice = quirks_of(config.model_type), "Keep only the first layers, in their original order."
    if Quirk.COUNTS_ITS_LAYERS in quirks:
        cause = f"in {config.model_type}, what each layer computes depends on the total number of layers"
        raise LayerRoleError(cause, "Leave out --layers.")
    if moves and Quirk.NUMBERS_ITS_LAYERS in quirks:
        raise LayerRoleError(f"in {config.model_type}, what each layer computes depends on its index", advice)
    for key in _REFERS_TO_EARLIER_LAYERS if moves else ():
        if values.get(key) and values[key] not in (list(range(count)), ["full"] * count):
            raise LayerRoleError(f"according to {key}, some layers reuse what earlier layers computed", advice)
    if Quirk.ENDS_WITH_FULL_ATTENTION in quirks and values[_TYPES][kept[-1]] != values[_TYPES][-1]:
        cause = (
            f"transformers always uses full attention in the last layer of {config.model_type}, "
            f"but layer {kept[-1]} has a sliding window"
        )
        raise LayerRoleError(cause, f"End --layers with a layer that has full attention, such as {count - 1}.")


def _recording(rule: _Numbering, old: tuple[Any, ...], kept: Sequence[int]) -> tuple[Any, ...] | None:
    """Values of the rule's keys that give each kept layer its old role: the old values, if they will do."""
    roles = [rule.role(layer, *old) for layer in kept]
    choices = ([value] if isinstance(value, bool) else [value, *range(len(kept) + 2)] for value in old)
    fitting = (new for new in product(*choices) if all(rule.role(n, *new) == role for n, role in enumerate(roles)))
    return next(fitting, None)


def _cut(key: str, value: Any, count: int, kept: Sequence[int]) -> Any:
    """The new value of a list or a table that has something for each layer. None for any other key."""
    if key in _LISTS_OF_NUMBERS and isinstance(value, list):
        return [new for new, old in enumerate(kept) if old in value]
    if key in _TABLES_BY_NUMBER and isinstance(value, dict):
        by_number = {int(number): each for number, each in value.items() if number.isdecimal()}
        return {str(new): by_number[old] for new, old in enumerate(kept) if old in by_number}
    if key == "kv_source_layers" and value == list(range(count)):
        return list(range(len(kept)))
    if isinstance(value, str) and key.endswith("pattern") and len(value) == count:
        return "".join(value[layer] for layer in kept)
    is_longer = isinstance(value, list) and len(value) > count and re.search("layer|_list$|_ratios$", key)
    if isinstance(value, list) and (len(value) == count or is_longer):  # the rest are for layers that predict drafts
        return [*(value[layer] for layer in kept), *value[count:]]
    return None
