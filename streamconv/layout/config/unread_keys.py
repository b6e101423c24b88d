"""Find the config keys that may change what a model computes and that no rule reads, or that fail a layout's
[requires].
"""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from math import isclose
from typing import Any, NamedTuple, get_args

from msgspec import UNSET

from streamconv.architectures import members
from streamconv.architectures.base import Activation, Architecture, Field, activation_name
from streamconv.architectures.key_words import (
    as_number,
    has_training_words,
    is_known_to_compute,
    is_model_only,
    is_off,
    may_compute,
    means_interleaved,
    means_norms_minus_one,
    means_score_scale,
    snake_case,
    switched_off,
)
from streamconv.core.config import PLACEHOLDER, Basis, Config
from streamconv.core.names import is_matched
from streamconv.core.rope_spec import ROPE_TYPES
from streamconv.layout.config.read import (
    DEEPEST_SECTION,
    SECTIONS,
    ConfigInputs,
    is_from_transformers,
    lost_values,
    sections_of,
)
from streamconv.layout.schema import Layout, Requirement
from streamconv.support.text import set_arguments

UNSTATED = "the trainer's default"  # the origin of a value that no config gives
_DEEPEST, _MOST_KEYS = 6, 10_000
_BARE_EPSILON, _SCALING, _WINDOW = ("eps", "epsilon"), "rope_scaling", "sliding_window"


class UnreadKey(NamedTuple):
    """A config key that may change the model's output and that the layout does not account for."""

    origin: str
    path: str
    value: Any
    hint: str = ""  # what the user is told of it
    answer: tuple[str, ...] = ()  # the option that gets a correct source past it, unless the class cannot express it

    def __str__(self) -> str:
        shown = f" = {self.value}" if isinstance(self.value, str | int | float) else ""
        return f"{self.path}{shown} ({self.origin})"


def unread_keys(where: object, layout: Layout, config: Config, inputs: ConfigInputs) -> list[UnreadKey]:
    """Return the keys that the layout does not read and that may change the model's output.

    A key that only says what the model does anyway, such as `activation: silu` of a Llama, is not among them.
    """
    read = _read_keys(layout, config)
    patterns = [*inputs.ignored, *layout.ignore, *layout.architecture.traits.inert]
    found = known_to_compute(inputs)
    for key, lost in lost_values(where, layout, inputs, layout.keys).items():
        spelling = layout.keys[key].key or key
        if not is_matched(spelling, patterns):
            found.append(UnreadKey(lost.origin, spelling, lost.value))
    fields = _fields_that_compute(layout.architecture)
    for source in inputs.sources:
        for path, value in islice(_entries(layout, source.values, (), read, patterns), _MOST_KEYS):
            is_unsupported = path[-1] in layout.unsupported and not is_off(value)
            meant = _meaning(fields, path, value)
            is_answered = meant is not None and (meant in inputs.overrides or config.basis(meant) is Basis.SET)
            if is_unsupported or (not is_answered and _disagrees(layout, config, path, value, meant)):
                hint, answer = _set_instead(config, path, value, meant) if meant else _way_out(layout, path, value)
                found.append(UnreadKey(source.origin, ".".join(path), value, hint, answer))
    return found


def _set_instead(config: Config, path: tuple[str, ...], value: Any, meant: str) -> tuple[str, tuple[str, ...]]:
    """A hint, and the --set that answers a key. It has the key's value only where nothing else may be right."""
    if meant == _SCALING:
        hint, value = f'this looks like a part of {meant}, a dict such as {{"rope_type":"linear","factor":2}}', None
    elif config.basis(meant) is Basis.READ:
        hint, value = f"but the config also has {config.describe(meant)}", None
    elif _key_of(path) in _BARE_EPSILON:
        hint, value = f"this may be the optimizer's epsilon, or the model's {meant}", None
    elif meant == _WINDOW != path[-1]:
        hint, value = f"this looks like the model's {meant}, which in transformers includes the current token", None
    else:
        hint = f"this looks like the model's {meant}"
    return hint, set_arguments({meant: value if _is_plain(value) else PLACEHOLDER})


def _is_plain(value: Any) -> bool:
    """Whether --set can take the value as it is, being a number or one of transformers' activations."""
    is_a_number = type(as_number(value)) in (int, float)
    return is_a_number or (isinstance(value, str) and activation_name(value) in get_args(Activation))


def _way_out(layout: Layout, path: tuple[str, ...], value: Any) -> tuple[str, tuple[str, ...]]:
    """A hint, and any option that answers a key. That is --ignore-key only where its words are all that we go by."""
    key = _key_of(path)
    if means_norms_minus_one(key, value):
        return "if the norms compute x * (1 + weight), add `minus_one` to their rules in a copy of the layout", ()
    if means_interleaved(key, value):
        return "if RoPE rotates adjacent pairs, add `interleave` to the q and k rules in a copy of the layout", ()
    if path[-1] in layout.unsupported or is_known_to_compute(key, value) or layout.architecture.traits.agreeing(key):
        return "", ()
    return "", ("--ignore-key", ".".join(path))


def known_to_compute(inputs: ConfigInputs) -> list[UnreadKey]:
    """Return the settings that a format's reader has already marked as changing the output, except the ignored."""
    return [
        UnreadKey(
            source.origin, key, value if isinstance(value, int | float) else str(value), "", source.answers.get(key, ())
        )
        for source in inputs.sources
        for key, value in source.unread.items()
        if not is_matched(key, inputs.ignored)
    ]


def ruling_out(layout: Layout, weights: Collection[str], inputs: ConfigInputs) -> list[UnreadKey]:
    """Return the keys that lack the value which the layout's [requires] asks of a source with these kinds of weight."""
    found = []
    for key, value, origin, needed in unmet_requirements(layout, weights, inputs):
        if not is_matched(key, inputs.ignored):
            hint = "" if needed is UNSET else f"only {needed} is supported"
            answer = () if origin else set_arguments({key: needed})
            found.append(UnreadKey(origin or UNSTATED, key, str(value), hint, answer))
    return found


def _read_keys(layout: Layout, config: Config) -> set[str]:
    architecture = layout.architecture
    read = {*architecture.fields, *architecture.derived, *layout.own_keys}
    read.update(filter(None, (entry.spelling for entry in config.entries.values())))
    for key, rule in layout.keys.items():
        if config.get(key):
            read.update(spelling for spellings in rule.entries.values() for spelling in spellings)
    return read


def _entries(
    layout: Layout, table: dict[Any, Any], path: tuple[str, ...], read: set[str], ignored: list[str]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every unread key, at any depth, with its value. A table is given before its entries, so that it counts."""
    is_section = len(path) <= DEEPEST_SECTION and all(step in SECTIONS for step in path)
    off = switched_off(table, whole=not is_section)
    for key, value in (layout.architecture.normalised(table) if is_section else table).items():
        own = (*path, str(key))
        if (key if is_section else ".".join(own[-2:])) in read:
            continue
        if is_matched(own[-1], ignored) or is_matched(".".join(own), ignored):
            continue
        if not isinstance(value, bool) and snake_case(own[-1]).startswith(off):
            continue
        if not isinstance(value, dict) or own[-1] in layout.unsupported:
            yield own, value
        elif len(own) < _DEEPEST:
            if has_training_words(own[-1]) and not (is_section and own[-1] in SECTIONS):
                value = {name: inner for name, inner in value.items() if _is_only_a_models(name, inner)}
            yield own, None
            yield from _entries(layout, value, own, read, ignored)


def _is_only_a_models(key: object, value: Any) -> bool:
    """Whether an entry counts even among a trainer's settings, where `eps` or `window` would be the trainer's."""
    may_lead_to_the_model = has_training_words(str(key)) or "model" in str(key)
    return (isinstance(value, dict) and may_lead_to_the_model) or is_model_only(str(key))


def _disagrees(layout: Layout, config: Config, path: tuple[str, ...], value: Any, meant: str | None) -> bool:
    key, traits = _key_of(path), layout.architecture.traits
    if value is None or (has_training_words(path[-1]) and meant != "rope_theta"):  # which only a model has
        return False
    if traits.lacks_part(path):
        return False
    if key in _BARE_EPSILON and meant and config.basis(meant) is Basis.READ:
        return False  # the norms' has a key of its own, so this is the optimizer's
    if (dimension := traits.dimension_of(key)) and config.get(dimension) in (None, as_number(value)):
        return False  # a size that is not known yet is asked for, and this key is then judged again
    if means_score_scale(key) and isinstance(scale := as_number(value), float) and config.get("head_dim"):
        return not isclose(scale, config["head_dim"] ** -0.5, rel_tol=1e-6)
    if meant and config.get(meant) and meant != _SCALING and not isinstance(value, bool):
        is_activation = layout.architecture.fields[meant].type is Activation
        return bool(config[meant] != (activation_name(str(value)) if is_activation else as_number(value)))
    if means_norms_minus_one(key, value) and layout.has_norms_minus_one:
        return False
    if means_interleaved(key, value) and any(piece.interleave for rule in layout.rules for piece in rule.pieces):
        return False
    return traits.contradicted_by(key, value)


def _key_of(path: tuple[str, ...]) -> str:
    """The key's words, after those of the tables around it that are about arithmetic: `rope_base` for rope.base."""
    with_its_table = "_".join(map(snake_case, path[-2:]))
    if may_compute(with_its_table) and not any(map(may_compute, path)):  # neither word alone, as in attention.type
        return with_its_table
    return "_".join(map(snake_case, [*filter(may_compute, path[:-1]), path[-1]]))


def _fields_that_compute(architecture: Architecture) -> list[tuple[str, Field]]:
    """Its own come first, and then those that would make the model another member of its family."""
    others = (member for member in members(architecture) if member.weights.keys() <= architecture.weights.keys())
    return [(name, field) for each in (architecture, *others) for name, field in each.fields.items() if field.computes]


def _meaning(fields: list[tuple[str, Field]], path: tuple[str, ...], value: Any) -> str | None:
    """The one of these fields that a key seems to be."""
    key = _key_of(path)
    if key == "rope_type" and value in ROPE_TYPES[1:]:
        return _SCALING
    for name, field in fields:
        if path[-1] == name or (field.lookalike and re.search(field.lookalike, key)):
            return name
    return None


class Unmet(NamedTuple):
    """One of a layout's [requires] that a source fails."""

    key: str
    value: Any
    origin: str | None  # None if no config gives the key, so that the value is its default
    needed: Any  # UNSET where all but a few values would do


def unmet_requirements(layout: Layout, weights: Collection[str], inputs: ConfigInputs) -> Iterator[Unmet]:
    """Yield the requirements that a source with these kinds of weight fails, by a stated value or by a default."""
    sections = list(sections_of(inputs.with_set))
    for key, requirement in layout.requires.items():
        needed = requirement.then if requirement.present_in(layout.architecture, weights) else requirement.value
        stating = next((section for section in sections if section.values.get(key) is not None), None)
        origin: str | None
        if stating:
            value, origin = stating.values[key], stating.origin
        elif requirement.default is UNSET or is_from_transformers(layout, sections):
            continue
        else:
            value, origin = requirement.default, None
        entries = value if isinstance(value, list) else [value]
        if not all(_is_accepted(requirement, needed, entry) for entry in entries):
            yield Unmet(key, value, origin, needed)


def _is_accepted(requirement: Requirement, needed: Any, value: Any) -> bool:
    if is_matched(str(value), requirement.never):
        return False
    return needed is UNSET or as_number(value) in (needed, *requirement.also)
