"""Finds how a config class treats keys that are absent, or that have other names."""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
from typing import Any

from transformers import PretrainedConfig

from .meta_device import Settings, flatten, nest, nested_configs
from .probe_configs import is_idle
from .study import BASE, Evidence

_TAKEN_BY_HAND = re.compile(r'kwargs\.(?:pop|get)\(\s*"(\w+)"|"(\w+)" in kwargs')


def declared_defaults(config_class: type[PretrainedConfig]) -> dict[str, Any]:
    """Return the defaults of a config class's fields. A field that the class fills in later is declared as None."""
    defaults = {}
    for field in dataclasses.fields(config_class):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        with contextlib.suppress(TypeError, ValueError):  # it has no default, or none that a config.json could state
            defaults[field.name] = json.loads(json.dumps(value, allow_nan=False))
    return defaults


def defaults_of(config: PretrainedConfig, evidence: Evidence, keys: set[str]) -> tuple[Settings, dict[str, str]]:
    """Return the keys with a constant default, and those whose default is another key's value, each with that key.

    Any other key is in neither, because the class computes it in a way that we do not know.
    """
    configs = nested_configs(config)
    types = tuple((f"{prefix}model_type", nested.model_type) for prefix, nested in configs.items() if prefix)
    try:
        pristine, doubled = _doubled_configs(type(config), types)
    except Exception:
        return {}, {}
    declared = declared_defaults(type(config))
    defaults, follows = {}, {}
    for key in sorted(keys):
        prefix = key[: key.rfind(".") + 1]
        if prefix not in configs or pristine.get(key) == {}:
            continue
        left = [place for place in range(BASE, len(evidence.values)) if _is_left_open(evidence, place, key)]
        if not all(evidence.lookups[place](key) == pristine.get(key) for place in left):
            if leader := _leader(evidence, key, left):
                follows[key] = leader
            continue
        # The builds say nothing about a key that all of them set, such as a layer count. Configs alone can.
        causes = [other for other, values in doubled.items() if other != key and values.get(key) != pristine.get(key)]
        if not causes:  # what a class saves may not be what it takes: Dory saves twice its layer count
            defaults[key] = pristine.get(key) if declared.get(key) is None else declared[key]
        elif len(causes) == 1 and doubled[causes[0]].get(key) == 2 * pristine[causes[0]]:
            follows[key] = causes[0]
    return defaults, follows


@functools.lru_cache(maxsize=4)
def _doubled_configs(
    config_class: type[PretrainedConfig], types: tuple[tuple[str, str], ...]
) -> tuple[Settings, dict[str, Settings]]:
    """Return the default config, and for each of its sizes the config in which only that size was doubled."""
    pristine = flatten(config_class(**nest(dict(types))).to_dict())
    doubled = {}
    for key, value in pristine.items():
        if type(value) is int and value > 0 and not is_idle(key):
            with contextlib.suppress(Exception):
                doubled[key] = flatten(config_class(**nest(dict(types) | {key: 2 * value})).to_dict())
    return pristine, doubled


def _is_left_open(evidence: Evidence, place: int, key: str) -> bool:
    table = key.rpartition(".")[0]
    return key not in evidence.observations[place].settings and (not table or evidence.values[place].get(table) == {})


def _leader(evidence: Evidence, key: str, places: list[int]) -> str | None:
    for other in evidence.values[BASE]:
        known = [place for place in places if other in evidence.values[place]]
        varies = len({repr(evidence.values[place][other]) for place in known}) > 1
        agrees = all(evidence.values[place][other] == evidence.lookups[place](key) for place in known)
        if other != key and varies and agrees:
            return other
    return None


def aliases_of(configs: dict[str, PretrainedConfig], keys: set[str]) -> dict[str, tuple[str, ...]]:
    """Return the other names under which a config accepts each of these keys."""
    aliases: dict[str, tuple[str, ...]] = {}
    for prefix, config in configs.items():
        for alias, stored in config.attribute_map.items():
            if prefix + stored in keys:
                aliases[prefix + stored] = (*aliases.get(prefix + stored, ()), prefix + alias)
    return aliases


def old_keys_of(configs: dict[str, PretrainedConfig], values: Settings) -> tuple[str, ...]:
    """Return the keys of earlier releases that a config accepts but does not keep. Their effect is unknown to us."""
    keys = set()
    for prefix, config in configs.items():
        for names in _TAKEN_BY_HAND.findall(inspect.getsource(type(config))):
            keys.add(prefix + "".join(names))
    return tuple(sorted(key for key in keys if key not in values and not is_idle(key) and "tie_word" not in key))


def hoisted_of(config: PretrainedConfig) -> tuple[str, ...]:
    """Return the nested configs that take their keys from the top level when they are absent."""
    hoisted = []
    for key in config.sub_configs:
        width: Any = getattr(getattr(config, key, None), "vocab_size", None)
        with contextlib.suppress(Exception):
            if getattr(type(config)(vocab_size=width + 1), key).vocab_size == width + 1:
                hoisted.append(key)
    return tuple(hoisted)
