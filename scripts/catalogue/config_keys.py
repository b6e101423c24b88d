"""Finds how a config class treats keys that are absent, or that have other names."""

import contextlib
import inspect
import re
from typing import Any

from transformers import PretrainedConfig

from .meta_device import Settings, flatten, nest, nested_configs
from .probe_configs import is_idle
from .study import BASE, Evidence

_TAKEN_BY_HAND = re.compile(r'kwargs\.(?:pop|get)\(\s*"(\w+)"|"(\w+)" in kwargs')


def defaults_of(config: PretrainedConfig, evidence: Evidence, keys: set[str]) -> tuple[Settings, dict[str, str]]:
    """Of some keys, the constant defaults, and the keys that others follow. The rest are computed, so unknown."""
    configs = nested_configs(config)
    try:
        types = {f"{prefix}model_type": nested.model_type for prefix, nested in configs.items() if prefix}
        pristine = flatten(type(config)(**nest(types)).to_dict())
    except Exception:
        return {}, {}
    defaults, follows = {}, {}
    for key in sorted(keys):
        prefix = key[: key.rfind(".") + 1]
        if prefix not in configs or pristine.get(key) == {}:
            continue
        left = [place for place in range(BASE, len(evidence.values)) if _is_left_open(evidence, place, key)]
        if all(evidence.lookups[place](key) == pristine.get(key) for place in left):
            defaults[key] = pristine.get(key)
        elif leader := _leader(evidence, key, left):
            follows[key] = leader
    return defaults, follows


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
