"""RoPE's settings in a config.json, which transformers 4 and 5 spell differently.

transformers 5 saves one table, `rope_parameters`, or one table for each type of layer. transformers 4 ignores it in
silence and reads the *classic* keys: `rope_theta`, `rope_scaling` and `partial_rotary_factor`, or a family's own names
for them. 5 reads those too: a `rope_scaling` table replaces `rope_parameters` (in a family with a table for each type
of layer it is laid over them), and the other classic keys only fill what the table lacks.

The rule: work out the tables as 5 reads them, and write the classic keys that say the same. `rope_parameters`, and a
`rope_scaling` table that is already there, stay as they are, so 5 computes what it computed. What 4.57 has no spelling
for, or would refuse, is not written. A value of the wrong type is left alone: nothing here raises.
"""

from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from streamconv.core.layer_types import FULL, SLIDING
from streamconv.core.rope_spec import YARN_DEFAULTS

Table = dict[str, Any]

_PARAMETERS, _SCALING = "rope_parameters", "rope_scaling"
_THETA, _PARTIAL, _TYPE, _OLD_TYPE = "rope_theta", "partial_rotary_factor", "rope_type", "type"
_ORIGINAL = "original_max_position_embeddings"  # at the top level, it outranks the table's in transformers 5
_TYPES_WITH_ORIGINAL = ("llama3", "yarn", "longrope")
_EVERY_LAYER = ""


def _as_it_is(scaling: Table) -> Table | None:
    return scaling


def _linear_or_dynamic(scaling: Table) -> Table | None:
    if _kind(scaling) in ("linear", "dynamic") and _without(scaling, _TYPE, _OLD_TYPE).keys() == {"factor"}:
        return {_OLD_TYPE: _kind(scaling), "factor": scaling["factor"]}
    return None


def _longrope_factors(scaling: Table) -> Table | None:
    factors = _without(scaling, _TYPE, _OLD_TYPE, _ORIGINAL)
    if _kind(scaling) == "longrope" and factors.keys() == {"short_factor", "long_factor"}:
        return {_OLD_TYPE: "longrope"} | factors
    return None


def _only_llama3(scaling: Table) -> Table | None:
    return scaling if _kind(scaling) == "llama3" else None


class _Family(Struct, frozen=True, kw_only=True):
    """How transformers 4.57 spells RoPE's settings for some model types."""

    thetas: tuple[tuple[str, str], ...] = ((_EVERY_LAYER, _THETA),)  # each type of layer, and the key of its base
    scaled: tuple[str, ...] = (_EVERY_LAYER,)  # the types of layer that `rope_scaling` applies to
    partial: str | None = None  # the key of the share of a head that gets RoPE, if unscaled RoPE heeds one in 5
    has_own_original: bool = False  # its class has a default original length, which outranks a table's
    accepted: Callable[[Table], Table | None] = _as_it_is  # a scaling in the form that 4.57 takes, if there is one

    @property
    def layers(self) -> list[str]:
        return [layer for layer, _ in self.thetas]

    @property
    def is_layered(self) -> bool:
        return self.layers != [_EVERY_LAYER]

    def classic_keys(self, layer: str) -> dict[str, str]:
        """The top-level key for each of a table's keys that has one."""
        theta = dict(self.thetas)[layer]
        if self.is_layered:
            return {_THETA: theta}
        return {_THETA: theta, _PARTIAL: self.partial or _PARTIAL}


# transformers 4 gains no more model types, so this table is complete.
_FAMILIES = {
    "gpt_neox gpt_neox_japanese": _Family(thetas=((_EVERY_LAYER, "rotary_emb_base"),), partial="rotary_pct"),
    "gemma3_text gemma3n_text": _Family(thetas=((FULL, _THETA), (SLIDING, "rope_local_base_freq")), scaled=(FULL,)),
    "olmo3": _Family(thetas=((SLIDING, _THETA), (FULL, _THETA)), scaled=(FULL,)),
    "modernbert modernbert-decoder": _Family(
        thetas=((FULL, "global_rope_theta"), (SLIDING, "local_rope_theta")), scaled=(FULL, SLIDING)
    ),
    "phi3 phi4_multimodal": _Family(partial=_PARTIAL, has_own_original=True, accepted=_longrope_factors),
    "chameleon olmo olmo2": _Family(accepted=_linear_or_dynamic),
    "llama4_text": _Family(accepted=_only_llama3),
    "bamba efficientloftr fuyu glm glm4 glm4_moe glm4v_moe_text glm4v_text": _Family(partial=_PARTIAL),
    "moonshine nemotron persimmon phi qwen3_next recurrent_gemma stablelm": _Family(partial=_PARTIAL),
}
_BY_MODEL_TYPE = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def portable_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config, and those nested in it, with classic keys that tell transformers 4 what 5 computes."""
    config = config | {key: portable_rope(nested) for key, nested in nested_configs(config).items()}
    family = _family(config)
    tables = _tables(config, family)
    if tables is None or not any(tables.values()):
        return config
    config |= _classic_values(config, family, tables)
    if not config.get(_SCALING):
        scaling = _shared_scaling(family, tables)
        config[_SCALING] = family.accepted(scaling) if scaling else None
    return config


def effective_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without `rope_parameters`, and with classic keys that say what transformers 5 computes.

    `rope_scaling` is None, or a table with `rope_type` and no base. What the config does not state stays absent. A
    value that is not a single table ends up as `rope_scaling`, so that the caller refuses it.
    """
    rest = _without(config, _PARAMETERS)
    table = config.get(_SCALING) or config.get(_PARAMETERS)
    if not table:
        return rest | {_SCALING: None} if _SCALING in rest else rest
    if not _is_one_table(table):
        return rest | {_SCALING: table}
    lifted = _only(table, _THETA, _PARTIAL)
    if "factor" in table and not _only(table, _TYPE, _OLD_TYPE):  # it means some scaling, and the caller asks which
        return rest | lifted | {_SCALING: _without(table, _THETA, _PARTIAL)}
    if _kind(table) == "default":
        return rest | lifted | {_SCALING: None}
    scaling = _without(table, _THETA, _PARTIAL, _OLD_TYPE) | {_TYPE: _kind(table)}
    if _kind(table) in _TYPES_WITH_ORIGINAL and config.get(_ORIGINAL) is not None:
        scaling[_ORIGINAL] = rest.pop(_ORIGINAL)
    return rest | lifted | {_SCALING: scaling}


def effective_layered_rope(config: dict[str, Any], local_theta: str) -> dict[str, Any]:
    """The same as `effective_rope`, where sliding layers have plain RoPE with the base `local_theta`."""
    tables, scaling = config.get(_PARAMETERS), config.get(_SCALING) or {}
    if not tables or not isinstance(scaling, dict):
        return effective_rope(config)
    if not (isinstance(tables, dict) and all(map(_is_one_table, tables.values()))):
        # transformers ignores one table for all layers. Nothing reads this key, so it is refused.
        return effective_rope(_without(config, _PARAMETERS)) | {"rope_parameters_of_no_layer_type": True}
    local = effective_rope({_PARAMETERS: tables.get(SLIDING)})
    lifted = {local_theta: local[_THETA]} if _THETA in local else {}
    if local.get(_SCALING):  # nothing reads this key, so it is refused
        lifted["sliding_rope_scaling"] = _kind(local[_SCALING])
    full = tables.get(FULL, {}) | scaling | ({_TYPE: _kind(scaling)} if scaling else {})
    return effective_rope(config | lifted | {_PARAMETERS: full, _SCALING: None})


def with_yarn_defaults(scaling: Any) -> Any:
    """Return a YaRN table with the entries that transformers assumes and without those that it ignores.

    A table that scales by 1 becomes None. Any other value is returned as it is.
    """
    if not isinstance(scaling, dict) or _kind(scaling) != "yarn":
        return scaling
    stated = {key: value for key, value in scaling.items() if value is not None}
    if stated.get("factor") == 1 and stated.get("attention_factor", 1) == 1:
        return None
    if not stated.get("mscale_all_dim"):
        stated = _without(stated, "mscale", "mscale_all_dim")
    return YARN_DEFAULTS | stated


def with_usual_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without its family's own classic keys, such as GPT-NeoX's `rotary_emb_base`.

    They take the usual names, or else go into the tables of a family that has one for each type of layer.
    """
    family = _family(config)
    if family.is_layered:
        return _with_whole_tables(config, family)
    portable = portable_rope(config)
    usual = {own: key for key, own in family.classic_keys(_EVERY_LAYER).items() if own != key and own in portable}
    return _without(config, *usual) | {key: portable[own] for own, key in usual.items()}


def _with_whole_tables(config: dict[str, Any], family: _Family) -> dict[str, Any]:
    tables = _tables(config, family)
    if tables is None:
        return config
    whole = {}
    for layer, key in family.thetas:
        base = {_THETA: config[key]} if key in config else {}
        whole[layer] = base | _without(tables[layer], _OLD_TYPE) | {_TYPE: _kind(tables[layer])}
    return _without(config, _SCALING, *dict(family.thetas).values()) | {_PARAMETERS: whole}


def with_rope_settings(config: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
    """Return a portable config in which every RoPE spelling agrees with the dotted paths that --set changed."""
    config = dict(config)
    for key, nested in nested_configs(config).items():
        inner = [path.removeprefix(f"{key}.") for path in changed if path.startswith(f"{key}.")]
        config[key] = with_rope_settings(portable_rope(nested) if key in changed else nested, inner)

    family = _family(config)
    watched = {_PARAMETERS, _SCALING, _THETA, _PARTIAL, _ORIGINAL, family.partial, *dict(family.thetas).values()}
    paths = [path.split(".") for path in changed if path.partition(".")[0] in watched]
    tables = _tables(config, family)
    if not paths or tables is None:
        return config
    tables = {layer: _with_changes(table, config, family, layer, paths) for layer, table in tables.items()}

    if family.is_layered:
        config[_PARAMETERS] = (config.get(_PARAMETERS) or {}) | tables
    elif config.get(_PARAMETERS):
        config[_PARAMETERS] = tables[_EVERY_LAYER]
    config |= _classic_values(config, family, tables)
    if _ORIGINAL in config and [_ORIGINAL] not in paths:
        config |= _only(tables[family.scaled[0]], _ORIGINAL)
    # What was asked for is written even if 4.57 refuses it, which is better than its computing something else.
    if scaling := _shared_scaling(family, tables):
        config[_SCALING] = family.accepted(scaling) or scaling
    elif _SCALING in config:
        config[_SCALING] = None
    return config


def _with_changes(table: Table, config: dict[str, Any], family: _Family, layer: str, paths: list[list[str]]) -> Table:
    """One type of layer's whole table, with each changed value in it, however that was spelled."""
    parameters, parameters_path = config.get(_PARAMETERS) or {}, [_PARAMETERS]
    if family.is_layered:
        parameters, parameters_path = parameters.get(layer) or {}, [_PARAMETERS, layer]
    classic_keys = family.classic_keys(layer)
    stated = {key: config[classic] for key, classic in classic_keys.items() if classic in config}
    scaling = config.get(_SCALING) or {}
    is_scaled = layer in family.scaled

    if [_PARAMETERS] in paths or parameters_path in paths:
        table = parameters
    elif [_SCALING] in paths and is_scaled:
        table = _only(parameters, _THETA, _PARTIAL) | stated | (scaling or {_TYPE: "default"})
    elif _ORIGINAL in table:
        table = table | _only(config, _ORIGINAL)

    changes = {key: value for key, value in stated.items() if [classic_keys[key]] in paths}
    for *parents, key in paths:
        if parents == parameters_path:
            changes |= _only(parameters, key)
        elif parents == [_SCALING] and is_scaled:
            changes |= _only(scaling, key)
        elif not parents and key in (_THETA, _PARTIAL) and not family.is_layered:
            changes |= _only(config, key)
    if _only(changes, _TYPE, _OLD_TYPE):
        changes |= dict.fromkeys(_only(table, _TYPE, _OLD_TYPE), _kind(changes))
    return table | _without(stated, *table) | changes


def _tables(config: dict[str, Any], family: _Family) -> dict[str, Table] | None:
    """Each type of layer's table as 5 reads it, before classic keys fill it up. None if it has another shape."""
    parameters, scaling = config.get(_PARAMETERS) or {}, config.get(_SCALING) or {}
    if not isinstance(parameters, dict) or not _is_one_table(scaling):
        return None
    if not family.is_layered:
        return {_EVERY_LAYER: scaling or parameters} if _is_one_table(parameters) else None
    tables = {layer: parameters.get(layer) or {} for layer in family.layers}
    if not all(map(_is_one_table, tables.values())):
        return None
    return tables | {layer: tables[layer] | scaling for layer in family.scaled}


def _classic_values(config: dict[str, Any], family: _Family, tables: dict[str, Table]) -> dict[str, Any]:
    """The top-level keys, other than `rope_scaling`, that say what the tables say."""
    values: dict[str, Any] = {}
    for layer, table in tables.items():
        classic_keys = family.classic_keys(layer)
        if family.partial is None and _scaling(table) is None and _PARTIAL not in config:
            classic_keys.pop(_PARTIAL, None)  # 5 still applies RoPE to the whole head, and 4 would not
        values |= {classic: table[key] for key, classic in classic_keys.items() if key in table}
        states_original = _ORIGINAL in config or family.has_own_original
        if _kind(table) == "longrope" and not states_original and _factor_is_implied(table, config):
            values[_ORIGINAL] = table[_ORIGINAL]
    return values


def _factor_is_implied(table: Table, config: dict[str, Any]) -> bool:
    """Whether LongRoPE's factor is the ratio of its two lengths, as 4.57 takes it to be once it is told both."""
    original, longest = table.get(_ORIGINAL), config.get("max_position_embeddings")
    if not isinstance(original, int) or not isinstance(longest, int) or not 0 < original <= longest < 1 << 53:
        return False
    return table.get("factor") in (None, longest / original)


def _shared_scaling(family: _Family, tables: dict[str, Table]) -> Table | None:
    first, *others = (_scaling(tables[layer]) for layer in family.scaled)
    return first if all(other == first for other in others) else None


def _scaling(table: Table) -> Table | None:
    """Return a table without its base and its partial rotary factor, or None if it then scales nothing."""
    scaling = _without(table, _THETA, _PARTIAL)
    if _kind(table) == "default" and scaling.keys() <= {_TYPE, _OLD_TYPE}:
        return None
    return scaling


def nested_configs(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the configs of sub-models, such as `text_config`, by their keys."""
    members = {key: value for key, value in _without(config, _PARAMETERS, _SCALING).items() if isinstance(value, dict)}
    return {key: value for key, value in members.items() if "model_type" in value or str(key).endswith("_config")}


def _family(config: dict[str, Any]) -> _Family:
    return _BY_MODEL_TYPE.get(str(config.get("model_type")), _Family())


def _kind(table: Table) -> Any:
    return table.get(_TYPE, table.get(_OLD_TYPE, "default"))


def _is_one_table(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(member, dict) for member in value.values())


def _only(table: Table, *keys: str) -> Table:
    return {key: table[key] for key in keys if key in table}


def _without(table: Table, *keys: str) -> Table:
    return {key: value for key, value in table.items() if key not in keys}
