"""The likely mistakes in a config: its layout's flags, its number of heads, and its fields' `alternatives`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from streamconv.architectures import delta_net
from streamconv.architectures.base import PARTIAL_ROTARY, Alternatives
from streamconv.core.config import Basis, Config
from streamconv.inference.diagnose.candidates import CandidateFix
from streamconv.layout.schema import Layout
from streamconv.support.text import as_typed

_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 48, 16, 192, 160)  # the commonest first
_WIDE = 3072  # from this width on, most models have heads of 128
_MOST_HEAD_COUNTS = 10
_GRAVE = ("rope_interleave", PARTIAL_ROTARY, delta_net.KEY_HEADS)  # these pair or group features, as a head count does


def value_fixes(layout: Layout, config: Config, *, with_fine: bool) -> list[CandidateFix]:
    """Return the values to try, within a topic the likeliest first.

    `with_fine` adds those that only a float32 reference can tell apart.
    """
    flipped = {flag: flag not in layout.raised for flag in sorted(layout.flags)}
    flags = (CandidateFix(flag, f"{flag} = {as_typed(value)}", {flag: value}) for flag, value in flipped.items())
    return [*flags, *_head_counts(layout, config), *_values(layout, config, with_fine=with_fine)]


def head_sizes(queries: int, keys: int) -> list[int]:
    """Return the sizes of a head that queries and keys of these widths allow, the commonest first."""
    sizes = [size for size in range(4, min(keys, 512) + 1) if queries % size == 0 and keys % size == 0]
    sizes.sort(key=lambda size: _HEAD_SIZES.index(size) - len(_HEAD_SIZES) if size in _HEAD_SIZES else abs(size - 64))
    return sorted(sizes, key=lambda size: size != 128) if queries >= _WIDE else sizes


def _head_counts(layout: Layout, config: Config) -> Iterator[CandidateFix]:
    architecture = layout.architecture
    if not architecture.fields[architecture.head_count].computes:  # the shapes give it
        return
    key, queries, keys = architecture.head_count, config[architecture.query_width], config[architecture.kv_width]
    for size in head_sizes(queries, keys)[:_MOST_HEAD_COUNTS]:
        if queries // size == config[key]:
            continue
        dependent = {architecture.kv_head_count: keys // size, "head_dim": size}
        stated = {name: value for name, value in dependent.items() if config.basis(name) not in (None, Basis.DERIVED)}
        yield CandidateFix(key, f"{key} = {queries // size}", {key: queries // size} | stated)


def _values(layout: Layout, config: Config, *, with_fine: bool) -> Iterator[CandidateFix]:
    fields = layout.architecture.fields
    for key in sorted(fields, key=lambda key: not fields[key].alternatives):  # the keys with only fine ones come last
        tried = _settings(key, fields[key].alternatives, config)
        tried += _settings(key, fields[key].fine_alternatives, config) if with_fine else []
        for number, settings in enumerate(tried):
            if settings not in tried[:number] and any(value != config[name] for name, value in settings.items()):
                shown = (f"{name} = {_shown(value, config[name])}" for name, value in settings.items())
                yield CandidateFix(key, " and ".join(shown), settings, is_grave=key in _GRAVE)


def _settings(key: str, alternatives: Alternatives, config: Config) -> list[dict[str, Any]]:
    return list(alternatives(config)) if callable(alternatives) else [{key: value} for value in alternatives]


def _shown(value: Any, current: Any) -> str:
    """Return a value in few words: a list by its first runs, and a RoPE scaling by how it differs from this one."""
    if isinstance(value, list):
        runs = [f"{len(list(run))} {entry}" for entry, run in groupby(value)]
        return " then ".join(runs[:2]) + (" and so on" if len(runs) > 2 else "")
    if not isinstance(value, dict):
        return as_typed(value)
    shown = f"{value['rope_type']} by {as_typed(value['factor'])}"
    if not current or any(current.get(key) != value[key] for key in ("rope_type", "factor")):
        return shown
    return " with ".join(
        [shown, *(f"{key} {as_typed(each)}" for key, each in value.items() if each != current.get(key))]
    )
