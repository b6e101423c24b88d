"""What the observations of one class show, in the form that the learning of rules needs."""

from functools import cached_property
from typing import Any

from streamconv.hf.catalogue.values import UNKNOWN, Lookup, is_size

from .building import Settings, flatten
from .observing import Observation, Study
from .variations import is_idle

DEFAULT = 0  # the observation of the default config, at its full depth
BASE = 1  # the observation that the others vary


def as_written(seen: Observation) -> Settings:
    """The config as a file would have it that gave these settings: what a config overrules still stands there."""
    values = seen.values | flatten(seen.settings)
    nulls = tuple(f"{key}." for key, value in values.items() if value is None)
    return {key: value for key, value in values.items() if not key.startswith(nulls)}


class Evidence:
    def __init__(self, study: Study) -> None:
        self.observations = study.observations
        self.read = study.read
        self.values = [as_written(seen) for seen in study.observations]
        self.lookups = [_lookup_in(values) for values in self.values]
        self.steps = [(seen.parent, place) for place, seen in enumerate(self.observations) if seen.parent is not None]

    @cached_property
    def unvaried(self) -> dict[str, Any]:
        """Sizes that the model reads, and with no other value of which it could be built."""
        unvaried = {}
        for key, value in self.values[BASE].items():
            if key not in self.read or is_idle(key):
                continue
            others = [values.get(key) for values in self.values]
            if is_size(value) and all(other == value or not is_size(other) for other in others):
                unvaried[key] = value
            elif isinstance(value, list) and value and not isinstance(value[0], str):
                if all(other == value or not other for other in others):
                    unvaried[key] = value
                elif all(not isinstance(other, list) or len(other) in (0, len(value)) for other in others):
                    unvaried[f"len({key})"] = len(value)
        return unvaried


def _lookup_in(values: Settings) -> Lookup:
    def lookup(key: str) -> Any:
        if key in values:
            return values[key]
        table = key.rpartition(".")[0]
        return None if not table or values.get(table) == {} else UNKNOWN

    return lookup
