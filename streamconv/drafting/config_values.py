"""The config values of a first draft: those that a config gives, and the likeliest for the rest."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import UNSET

from streamconv.architectures import moe, sigmoid_moe
from streamconv.architectures.base import Architecture, Field
from streamconv.architectures.key_words import snake_case
from streamconv.core.config import PLACEHOLDER, TIED, TOKEN_IDS, Basis, Config, Value
from streamconv.core.layer_types import TYPES
from streamconv.drafting.pairing import Pairing
from streamconv.drafting.rope_table import RopeTable
from streamconv.inference.diagnose.value_fixes import head_sizes
from streamconv.model.model import Model

# Where people's own code usually differs from the defaults of transformers, which are those of large releases.
_LIKELIEST = {"rms_norm_eps": 1e-5, moe.TOP_K: 2, sigmoid_moe.GROUPS: 1, sigmoid_moe.CHOSEN_GROUPS: 1}
# Keys that are too vague for a layout to read, but that make better guesses than the defaults.
_ABOUT_HEADS, _ABOUT_THE_CONTEXT = "head", r"ctx|context|seq|max_len|positions"


def open_head_sizes(pairing: Pairing) -> list[int]:
    """Return the sizes of a head that the shapes allow, the commonest first."""
    architecture, sizes = pairing.architecture, pairing.sizes
    queries, keys = sizes.get(architecture.query_width), sizes.get(architecture.kv_width)
    if "head_dim" in sizes:
        return [sizes["head_dim"]]
    return head_sizes(queries, keys) if queries and keys else []


def guessed_values(pairing: Pairing, stated: Mapping[str, Any], table: RopeTable | None) -> Iterator[dict[str, Value]]:
    """Yield values for the keys that no shape gives, once for each number of heads, the likeliest first.

    `stated` has the keys of the source's configs. A value that one of those gives takes precedence over these.
    """
    architecture, sizes = pairing.architecture, pairing.sizes
    heads, fields = architecture.head_count, architecture.fields
    keys = (key for key in architecture.computing if key != heads)
    values = {key: _guess(_LIKELIEST.get(key) or _likeliest(fields[key])) for key in keys}
    if table:
        values["rope_theta"] = Value(table.theta, table.stored.text)
    lengths = (_guess(value, key) for key, value in _counts(stated, _ABOUT_THE_CONTEXT).items())
    if not architecture.has_learned_positions and (length := next(lengths, None)):
        values[architecture.context_key] = length
    if fields[heads].computes and sizes.keys().isdisjoint((heads, "head_dim")):
        counts = _counts(stated, _ABOUT_HEADS)
        queries, width = sizes[architecture.query_width], sizes[architecture.width_key]

        def doubt(size: int) -> tuple[bool, int]:
            implied = (size, queries // size, sizes[architecture.kv_width] // size)
            return table is None or size != table.head_size, -sum(count in implied for count in counts.values())

        for size in sorted(open_head_sizes(pairing), key=doubt):
            origin = next((key for key, count in counts.items() if count == queries // size), "")
            yield (
                values
                | {heads: _guess(queries // size, origin)}
                | ({} if queries == width else {"head_dim": _guess(size)})
            )
    yield values


def _guess(value: Any, origin: str = "") -> Value:
    """`origin` is the config key that suggests it."""
    return Value(value, origin, Basis.ASSUMED)


def _counts(stated: Mapping[str, Any], pattern: str) -> dict[str, int]:
    counts = {key: value for key, value in stated.items() if type(value) is int and value > 0}
    return {key: value for key, value in counts.items() if re.search(pattern, snake_case(key))}


def _likeliest(field: Field) -> Any:
    listed = field.alternatives if isinstance(field.alternatives, tuple) else ()
    return next(value for value in (field.transformers, *listed) if value not in (UNSET, None))


def values_to_state(model: Model, guesses: Mapping[str, Value]) -> dict[str, Value]:
    """Return the values that the layout should state, so that it needs no other config: those that no shape gives."""
    architecture, config = model.architecture, model.config
    assert architecture is not None
    assumed = {key: _guess(each.value) for key, each in config.entries.items() if each.basis is Basis.ASSUMED}
    asked = {key: _guess(architecture.usual(config, key)) for key in config.missing()}
    config = config.with_values({key: guesses.get(key, value) for key, value in (assumed | asked).items()})
    values = {key: config.entries[key] for key in architecture.fields if _is_worth_stating(architecture, config, key)}
    for unread in model.unread:  # `convert` would ask about it. Take its value where that error would suggest just that
        key, _, value = unread.answer[-1].partition("=") if unread.answer else ("", "", "")
        if value not in ("", PLACEHOLDER) and key in assumed:
            values[key] = Value(architecture.normalised({key: unread.value})[key], unread.origin)
    return values


def _is_worth_stating(architecture: Architecture, config: Config, key: str) -> bool:
    field, basis = architecture.fields[key], config.basis(key)
    if basis is Basis.DERIVED or config.get(key) is None:
        return False
    if key in (TIED, *TOKEN_IDS) or field.training_only:
        return basis is not Basis.ASSUMED
    if key == architecture.context_key:
        return not architecture.has_learned_positions
    return field.computes and bool(field.lookalike or key == TYPES or config[key] != architecture.usual(config, key))
