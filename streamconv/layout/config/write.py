"""Write a model's config in a layout's keys, and refuse a model that those keys cannot express."""

from typing import Any

from msgspec import UNSET

from streamconv.architectures.base import HEAD, Field
from streamconv.core.config import TIED, Config
from streamconv.errors import LayoutError
from streamconv.layout.config.read import null_turns_it_off
from streamconv.layout.config.value_forms import in_own_form
from streamconv.layout.schema import KeyRule, Layout
from streamconv.support.text import set_flags


def config_document(layout: Layout, config: Config) -> dict[str, Any]:
    """Return the model's config under the layout's keys."""
    config.require(*(key for key, rule in layout.keys.items() if rule.key and _is_needed(layout, key)))
    document: dict[str, Any] = {}
    for key, rule in layout.keys.items():
        field, value = layout.architecture.fields.get(key), layout.architecture.implied.get(key, config.get(key))
        if value is not None:
            document |= dict.fromkeys(rule.written, value)
        value = in_own_form(rule, value)
        if not rule.key or (value is None and not (field and null_turns_it_off(field, rule))):
            continue
        if rule.when_true is not None:
            value = value is not None
        table = document.setdefault(rule.within, {}) if rule.within else document
        if rule.preset:  # which would overrule the key
            table[rule.preset.key] = None
        if table.setdefault(rule.key, value) != value and not (field and field.training_only):
            sharing = " and ".join(key for key, other in layout.keys.items() if other.key == rule.key)
            cause = (
                f"this layout has a single config key, {rule.key}, for {sharing}, but the model has different values "
                "for them"
            )
            advice = (
                "Choose another layout with --to, or give each value a separate key under [config] in a copy of the "
                "layout."
            )
            raise LayoutError(layout.name, cause, advice)
    document |= {flag: layout.is_usually_on(flag) for flag in sorted(layout.flags)} | required_values(layout, config)
    return document | {key: _has_group(layout, config, key) for key in sorted(layout.optional_groups)}


def _has_group(layout: Layout, config: Config, key: str) -> bool:
    """Whether any layer has the optional tensors of this key. They are written even if they are zero."""
    kinds = {layout.weight(piece) for rule in layout.rules if rule.optional == key for piece in rule.pieces}
    return not kinds.isdisjoint(layout.architecture.weights_with_one_expert(config).values())


def _is_needed(layout: Layout, key: str) -> bool:
    field = layout.architecture.fields.get(key)
    return field is not None and field.computes and not callable(field.usual) and not layout.keys[key].optional


def inexpressible(layout: Layout, config: Config) -> dict[str, Any]:
    """Return the keys whose values the layout's code cannot be given, each with the value that it would use instead."""
    if layout.is_hf:
        return {}
    computing = (key for key, field in layout.architecture.fields.items() if field.computes and key in config)
    fixed = {key: _fixed_value(layout, config, key) for key in computing}
    return {key: value for key, value in fixed.items() if value is not UNSET and value != config[key]}


def _fixed_value(layout: Layout, config: Config, key: str) -> Any:
    """What the layout's code computes with, whatever its config says; UNSET where the config can say."""
    rule = layout.keys.get(key, KeyRule())
    if rule.when_true is not None and config[key] is not None:
        return rule.when_true
    if _is_another_kind(rule, layout.architecture.fields[key], config[key]) or in_own_form(rule, config[key]) is UNSET:
        return None
    if rule.key:
        return UNSET
    if rule.default is not UNSET:
        return rule.default
    return layout.architecture.usual(config, key)


def _is_another_kind(rule: KeyRule, field: Field, table: Any) -> bool:
    """Whether the value is a kind of table that the layout's code lacks."""
    if table and rule.kinds:
        return table["rope_type"] not in rule.kinds
    return bool(table and rule.start) and set(field.comparable(table) or ()) != set(field.comparable(rule.start) or ())


def require_expressible(layout: Layout, config: Config) -> None:
    """Raise if the layout's code, given these weights, would give different outputs from this model."""
    fields = layout.architecture.fields
    fixed = [key for key, rule in layout.keys.items() if rule.default is not UNSET and not rule.key and key in fields]
    config.require(*(key for key in fixed if fields[key].computes))
    _require_its_tie(layout, config)
    for key, rule in layout.keys.items():
        if rule.leading and in_own_form(rule, config.get(key)) is UNSET:
            cause = (
                f"the {layout.name} layout cannot express {config.describe(key)}, because its {rule.key} can only "
                "select the first N layers"
            )
            raise LayoutError(config.where, cause, "Choose another layout with --to.")
    if changes := inexpressible(layout, config):
        details = [f"{config.describe(key)}, but {layout.name} always uses {value}" for key, value in changes.items()]
        advice = (
            "Choose another layout with --to. If the target's code does have such a setting, add its key under "
            "[config] in a copy of the layout."
        )
        if "head_dim" not in changes:  # which the shapes decide
            advice += f" To convert anyway, and get a model with different outputs, add {set_flags(changes)}"
        cause = f"the {layout.name} layout cannot express this model's settings:"
        raise LayoutError(config.where, cause, advice, details)


def _require_its_tie(layout: Layout, config: Config) -> None:
    """Code that ties the two would load a separate head over its embedding, and say nothing."""
    rule = layout.keys.get(TIED, KeyRule())
    stores_a_head = any(each.gives(HEAD) for each in layout.rules)
    if stores_a_head and rule.default is True and not rule.key and not config[TIED]:
        cause = f"{layout.name} always ties the output head to the embedding, but this model has a separate head"
        advice = f"Choose another layout with --to. If the head equals the embedding, add --set {TIED}=true"
        raise LayoutError(config.where, cause, advice)


def required_values(layout: Layout, config: Config) -> dict[str, Any]:
    """Return the [requires] values that the written config must have, because the code's defaults are different."""
    weights = [name for name, weight in layout.architecture.weights.items() if weight.is_switched_on(config)]
    values = {}
    for key, requirement in layout.requires.items():
        present = requirement.present_in(layout.architecture, weights)
        if present and len(present) < len(requirement.if_has):
            cause = (
                f"this layout has a single config key, {key}, that turns on {' and '.join(requirement.if_has)} "
                f"together, but the model has only {present[0]}"
            )
            raise LayoutError(layout.name, cause, "Choose another layout with --to.")
        if present:
            values[key] = requirement.then
        elif requirement.default is not UNSET:
            values[key] = requirement.value
    return values
