"""RoPE's settings in a config.json, which transformers 4 and 5 spell differently.

transformers 5 saves one table, `rope_parameters`, or one table for each type of layer. transformers 4 ignores it in
silence and reads the *classic* keys: `rope_theta`, `rope_scaling` and `partial_rotary_factor`, or a family's own names
for them. 5 reads those too: a `rope_scaling` table replaces `rope_parameters` (in a family with a table for each type
of layer it is laid over them), and the other classic keys only fill what the table lacks.

The rule: work out the tables as 5 reads them, and write the classic keys that say the same. `rope_parameters` and a
`rope_scaling` table that is already there stay as they are, so 5 computes what it computed. What has no classic
spelling is left alone, and so is any value of the wrong type: nothing here raises.
"""

from collections.abc import Collection
from typing import Any

from msgspec import Struct

Table = dict[str, Any]

_PARAMETERS, _SCALING = "rope_parameters", "rope_scaling"
_THETA, _PARTIAL, _TYPE, _OLD_TYPE = "rope_theta", "partial_rotary_factor", "rope_type", "type"
_EVERY_LAYER, _FULL, _SLIDING = "", "full_attention", "sliding_attention"


class _Family(Struct, frozen=True, kw_only=True):
    """The classic keys of some model types."""

    thetas: dict[str, str]  # by type of layer
    scaled: tuple[str, ...] = (_EVERY_LAYER,)  # the types of layer that `rope_scaling` applies to
    partial: str = _PARTIAL

    @property
    def is_layered(self) -> bool:
        return _EVERY_LAYER not in self.thetas

    def classic_keys(self, layer: str) -> dict[str, str]:
        """The top-level key for each of a table's keys that has one."""
        if self.is_layered:
            return {_THETA: self.thetas[layer]}
        return {_THETA: self.thetas[layer], _PARTIAL: self.partial}


_USUAL = _Family(thetas={_EVERY_LAYER: _THETA})
_NEOX = _Family(thetas={_EVERY_LAYER: "rotary_emb_base"}, partial="rotary_pct")
_GEMMA3 = _Family(thetas={_FULL: _THETA, _SLIDING: "rope_local_base_freq"}, scaled=(_FULL,))
_MODERNBERT = _Family(thetas={_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}, scaled=(_FULL, _SLIDING))
_FAMILIES = {
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _GEMMA3,
    "modernbert": _MODERNBERT,
    "modernbert-decoder": _MODERNBERT,
}


def portable_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The config, and those nested in it, with classic keys that tell transformers 4 what 5 computes."""
    config = {key: portable_rope(value) if _is_config(key, value) else value for key, value in config.items()}
    family = _family(config)
    tables = _tables(config, family)
    if tables is None:
        return config
    return _with_classic_keys(config, family, tables)


def effective_rope(config: dict[str, Any]) -> dict[str, Any]:
    """One config without `rope_parameters`, whose classic keys say what transformers 5 computes.

    `rope_scaling` is None, or a table with `rope_type` and no base. What the config does not state stays absent. A
    value that is no single table ends up as `rope_scaling`, for the caller to refuse rather than overlook.
    """
    rest = {key: value for key, value in config.items() if key != _PARAMETERS}
    table = config.get(_SCALING) or config.get(_PARAMETERS)
    if not table:
        return rest | {_SCALING: None} if _SCALING in rest else rest
    if not _is_one_table(table):
        return rest | {_SCALING: table}
    lifted = {key: table[key] for key in (_THETA, _PARTIAL) if key in table}
    scaling = _without(table, _THETA, _PARTIAL, _OLD_TYPE) | {_TYPE: _kind(table)}
    if scaling[_TYPE] == "default":
        return rest | lifted | {_SCALING: None}
    return rest | lifted | {_SCALING: scaling}


def with_rope_settings(config: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
    """The config after --set changed these dotted paths, with every other spelling made to agree with them."""
    config = dict(config)
    for key, value in config.items():
        if _is_config(key, value):
            inner = [path.removeprefix(f"{key}.") for path in changed if path.startswith(f"{key}.")]
            config[key] = portable_rope(value) if key in changed else with_rope_settings(value, inner)
    family = _family(config)
    watched = {_PARAMETERS, _SCALING, _THETA, _PARTIAL, family.partial, *family.thetas.values()}
    paths = [path.split(".") for path in changed if path.split(".")[0] in watched]
    tables = _tables(config, family)
    if not paths or tables is None:
        return config
    tables = {layer: _with_changes(table, config, family, layer, paths) for layer, table in tables.items()}
    if config.get(_PARAMETERS):
        config[_PARAMETERS] = config[_PARAMETERS] | tables if family.is_layered else tables[_EVERY_LAYER]
    if config.get(_SCALING):
        config[_SCALING] = None
    return _with_classic_keys(config, family, tables)


def _with_changes(table: Table, config: dict[str, Any], family: _Family, layer: str, paths: list[list[str]]) -> Table:
    """One type of layer's table, with each changed value in it, however it was spelled."""
    parameters = config.get(_PARAMETERS) or {}
    parameters_path = [_PARAMETERS]
    if family.is_layered:
        parameters, parameters_path = parameters.get(layer) or {}, [_PARAMETERS, layer]
    classic_keys = family.classic_keys(layer)
    if [_SCALING] in paths and layer in family.scaled:
        kept = {key: parameters[key] for key in (_THETA, _PARTIAL) if key in parameters}
        table = kept | (config.get(_SCALING) or {_TYPE: "default"})
    if [_PARAMETERS] in paths or parameters_path in paths:
        table = parameters

    changes = {}
    for key, classic in classic_keys.items():
        for name in (key, classic) if not family.is_layered else (classic,):
            if [name] in paths and name in config:
                changes[key] = config[name]
    for *parents, key in paths:
        if parents == parameters_path and key in parameters:
            changes[key] = parameters[key]
        elif parents == [_SCALING] and layer in family.scaled and key in (config.get(_SCALING) or {}):
            changes[key] = config[_SCALING][key]
    if changes.keys() & {_TYPE, _OLD_TYPE}:
        changes |= {key: _kind(changes) for key in (_TYPE, _OLD_TYPE) if key in table}
    stated = {key: config[classic] for key, classic in classic_keys.items() if classic in config}
    return table | _without(stated, *table) | changes


def _tables(config: dict[str, Any], family: _Family) -> dict[str, Table] | None:
    """The table of each type of layer as transformers 5 reads it, before the top-level keys fill it up."""
    parameters, scaling = config.get(_PARAMETERS) or {}, config.get(_SCALING) or {}
    if not isinstance(parameters, dict) or not _is_one_table(scaling):
        return None
    if not family.is_layered:
        table = scaling or parameters
        return {_EVERY_LAYER: table} if _is_one_table(table) else None
    tables = {}
    for layer in family.thetas:
        table = parameters.get(layer) or {}
        if not _is_one_table(table):
            return None
        tables[layer] = table | scaling if layer in family.scaled else table
    return tables


def _with_classic_keys(config: dict[str, Any], family: _Family, tables: dict[str, Table]) -> dict[str, Any]:
    config = dict(config)
    for layer, table in tables.items():
        for key, classic in family.classic_keys(layer).items():
            if key in table:
                config[classic] = table[key]
    first, *others = (_scaling(tables[layer]) for layer in family.scaled)
    if any(tables.values()) and not config.get(_SCALING) and all(other == first for other in others):
        config[_SCALING] = first
    return config


def _scaling(table: Table) -> Table | None:
    """What a table says beside its base and its share of a head. None if that is nothing."""
    scaling = _without(table, _THETA, _PARTIAL)
    if _kind(table) == "default" and scaling.keys() <= {_TYPE, _OLD_TYPE}:
        return None
    return scaling


def _family(config: dict[str, Any]) -> _Family:
    return _FAMILIES.get(str(config.get("model_type")), _USUAL)


def _kind(table: Table) -> Any:
    return table.get(_TYPE, table.get(_OLD_TYPE, "default"))


def _is_config(key: str, value: Any) -> bool:
    return isinstance(value, dict) and key not in (_PARAMETERS, _SCALING)


def _is_one_table(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(member, dict) for member in value.values())


def _without(table: Table, *keys: str) -> Table:
    return {key: value for key, value in table.items() if key not in keys}
