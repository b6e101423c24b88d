"""Builds one class under many configs, and records the tensor names, shapes and ties that each config gave."""

import contextlib
import inspect
import itertools
import random
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedModel

from streamconv.hf.catalogue.formulas import UNKNOWN, Lookup, is_size

from .meta_device import BuiltModel, Settings, build, flatten, nested_configs
from .probe_configs import is_idle, other_values, resized_lists, spelled_out, starting_points

_DEPTH = re.compile(r"layers?$|depths?$|blocks$|num_experts$|layers_per")
_DIGITS = re.compile(r"\d+")
_MOST_PAIRS = 24
_MOST_TENSORS = 30_000  # over all builds of a class, beyond which no more pairs are tried
_MIXTURES = 6

DEFAULT = 0  # the observation of the default config, at its full depth
BASE = 1  # the observation that the others vary


class Observation(NamedTuple):
    """One build of a class: the settings that it was given, and the config, shapes and ties that resulted."""

    settings: Settings  # what the config was given
    parent: int | None  # the observation from which it differs by `change` alone
    change: Settings
    values: Settings  # the whole config
    shapes: dict[str, tuple[int, ...]]
    ties: dict[str, str]


class Study(NamedTuple):
    """All builds of one class. The first has the default config, and the second the shallow one that the rest vary."""

    observations: list[Observation]
    refused: list[Settings]  # changes with which the class could not be built
    read: set[str]


def first_build(model_class: type[PreTrainedModel]) -> tuple[Settings, BuiltModel]:
    """Return the first settings with which the class builds, and the model that they give."""
    errors = []
    for settings in starting_points(model_class.config_class):
        try:
            built = build(model_class, settings)
        except Exception as error:
            errors.append(error)
        else:
            return _with_optional_parts(model_class, settings, built)
    raise errors[0]


def _with_optional_parts(
    model_class: type[PreTrainedModel], settings: Settings, built: BuiltModel
) -> tuple[Settings, BuiltModel]:
    """Add the nested configs that are null by default, such as that of an audio tower."""
    for prefix, config in nested_configs(built.model.config).items():
        for key in config.sub_configs:
            if getattr(config, key, None) is None:
                with contextlib.suppress(Exception):
                    fuller = spelled_out(built.model.config, settings) | {prefix + key: {}}
                    settings, built = fuller, build(model_class, fuller)
    return settings, built


def study(model_class: type[PreTrainedModel]) -> Study:
    """Build the class under its defaults, a change to each key that it reads, and combinations of those changes."""
    return _StudyRunner(model_class).run()


def outer_class(name: str, classes: dict[str, type[PreTrainedModel]]) -> str | None:
    """Return the class with a head that probably contains this multi-part base model, which is slow to study."""
    if not name.endswith("Model") or not classes[name].config_class.sub_configs:
        return None
    for head in ("ForConditionalGeneration", "ForCausalLM", "ForObjectDetection"):
        outer = name.removesuffix("Model") + head
        if outer in classes and classes[outer].config_class is classes[name].config_class:
            return outer
    return None


def inner_study(model_class: type[PreTrainedModel], outer: Study) -> Study | None:
    """Derive a base model's study from that of a class with a head. Return None if two trial builds contradict it."""
    prefix = f"{model_class.base_model_prefix}."

    def inner(seen: Observation) -> Observation:
        shapes = {name.removeprefix(prefix): shape for name, shape in seen.shapes.items() if name.startswith(prefix)}
        pairs = [pair for pair in seen.ties.items() if all(name.startswith(prefix) for name in pair)]
        ties = {copy.removeprefix(prefix): original.removeprefix(prefix) for copy, original in pairs}
        return seen._replace(shapes=shapes, ties=ties)

    observations = [inner(seen) for seen in outer.observations]
    for seen in (observations[1], observations[-1]):
        try:
            model = build(model_class, seen.settings).model
        except Exception:
            return None
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()}
        if shapes != seen.shapes or model.all_tied_weights_keys != seen.ties:
            return None
    return outer._replace(observations=observations)


def _kinds(shapes: dict[str, Any]) -> set[str]:
    return {_DIGITS.sub("#", name) for name in shapes}


class _StudyRunner:
    def __init__(self, model_class: type[PreTrainedModel]) -> None:
        self.model_class = model_class
        self.observations: list[Observation] = []
        self.reads: list[dict[str, set[tuple[str, int]]]] = []
        self.refused: list[Settings] = []
        self.configs: dict[str, Any] = {}

    def run(self) -> Study:
        settings, built = first_build(self.model_class)
        self._keep(settings, None, {}, built)
        settings = self._shallow(spelled_out(built.model.config, settings))
        self.configs = nested_configs(built.model.config)
        base = self._try(settings, None, {})
        if base is None:
            base = self._keep(self.observations[0].settings, None, {}, built)
        singles = self._vary(base, self._keys(base))
        for change in resized_lists(self.observations[base].values):
            self._try(settings | change, base, change)
        self._vary_pairs(base, singles + self._retry_refused(singles))
        self._mix(base)
        return Study(self.observations, self.refused, {key for reads in self.reads for key in reads})

    def _shallow(self, settings: Settings) -> Settings:
        """The settings with as few layers as still show every kind of tensor, since depth is what takes time."""
        default = self.observations[0]
        deep = {key: value for key, value in default.values.items() if _DEPTH.search(key) and key in self.reads[0]}
        deep = {key: value for key, value in deep.items() if key not in default.settings}
        with contextlib.suppress(Exception):  # most often, two of everything will do
            fewer = {key: 2 for key, value in deep.items() if type(value) is int and value > 2}
            built = build(self.model_class, settings | fewer)
            if _kinds(built.model.state_dict(keep_vars=True)) == _kinds(default.shapes):
                settings = settings | fewer
                deep = {key: value for key, value in deep.items() if key not in fewer}
        for key, value in deep.items():
            for depth in (2, 4, 8):
                if isinstance(value, list) and value and all(type(item) is int for item in value):
                    fewer = [min(item, depth) for item in value] if "depth" in key else value
                else:
                    fewer = min(value, depth) if type(value) is int else value
                if fewer == value:
                    break
                with contextlib.suppress(Exception):
                    built = build(self.model_class, settings | {key: fewer})
                    if _kinds(built.model.state_dict(keep_vars=True)) == _kinds(default.shapes):
                        settings = settings | {key: fewer}
                        break
        return settings

    def _keys(self, place: int) -> list[str]:
        """The keys that may matter: those that the model read, and those from which the config derives others."""
        values, reads = self.observations[place].values, self.reads[place]
        keys = set()
        for key, lines in reads.items():
            prefix, _, name = key.rpartition(".")
            config = self.configs.get(f"{prefix}." if prefix else "")
            by_model = any("/models/" in file for file, _ in lines)
            if config is not None and isinstance(vars(config).get(name), dict):
                keys |= {inner for inner in values if inner.startswith(f"{key}.")}
            elif (
                key in values
                or name == "tie_word_embeddings"
                or (by_model and config is not None and not hasattr(config, name))
            ):
                keys.add(key)
        for prefix, config in self.configs.items():
            if any(key.startswith(prefix) for key in keys):
                source = _source_of(type(config))
                keys |= {key for key in values if key.startswith(prefix) and f"self.{key[len(prefix) :]}" in source}
        keys |= {key for key in values if key.endswith("out_indices")}
        return sorted(key for key in keys if not is_idle(key))

    def _vary(self, parent: int, keys: list[str]) -> list[int]:
        start = self.observations[parent]
        places = []
        for key in keys:
            files = {file for file, _ in self.reads[parent].get(key, ()) if "/models/" in file}
            files.add(inspect.getfile(self.model_class.config_class))
            usual = start.values.get(key)
            values = other_values(key, usual, frozenset(files))
            if self._belongs_to_a_submodel(key, files):
                values = values[:1] if _reaches_outside(key) else []
            while values:
                value = values.pop(0)
                place = self._try(start.settings | {key: value}, parent, {key: value})
                if place is None:
                    continue
                places.append(place)
                if (
                    type(usual) in (int, float)
                    and value == 2 * usual
                    and self.observations[place].shapes == start.shapes
                ):
                    values = [other for other in values if not other]  # it sizes nothing, but may be a switch
        return places

    def _belongs_to_a_submodel(self, key: str, files: set[str]) -> bool:
        """Whether only an inner model reads the key, which an Auto class chose and which has its own study."""
        nested, _, rest = key.partition(".")
        if not rest or self.model_class.config_class.sub_configs.get(nested) is not AutoConfig:
            return False
        inner = self.configs.get(f"{nested}.")
        own_folder = Path(inspect.getfile(self.model_class)).parent
        if inner is None or Path(inspect.getfile(type(inner))).parent == own_folder:
            return False
        return not any(Path(file).parent == own_folder and "modeling_" in file for file in files)

    def _retry_refused(self, singles: list[int]) -> list[int]:
        """Retry on top of other switches those that were refused alone, as cross-attention is outside a decoder."""

        def is_switch(change: Settings) -> bool:
            return len(change) == 1 and all(isinstance(self.observations[1].values.get(key), bool) for key in change)

        hosts = [place for place in singles if is_switch(self.observations[place].change)]
        rescued = []
        for change in filter(is_switch, list(self.refused)):
            tries = (self._try(self.observations[host].settings | change, host, change) for host in hosts)
            rescued += itertools.islice(filter(None, tries), 1)
        return rescued

    def _vary_pairs(self, base: int, singles: list[int]) -> None:
        """Where a change brought new tensors or ran new code, vary what that code reads, and the other switches."""
        usual = _kinds(self.observations[base].shapes)
        switches = [place for place in singles if _kinds(self.observations[place].shapes) != usual]
        seen_kinds, seen_reads = set(usual), {(key, *line) for key, lines in self.reads[base].items() for line in lines}
        pairs = []
        for place in singles:
            start = self.observations[place]
            reads = {(key, *line) for key, lines in self.reads[place].items() for line in lines}
            fresh = {key for key, *_ in reads - seen_reads} - set(start.change)
            seen_reads |= reads
            if fresh:
                keys = [key for key in self._keys(place) if key in fresh]
                self._vary(place, [key for key in keys if not _is_size(start.values.get(key), key, self.reads[base])])
            if _kinds(start.shapes) - seen_kinds:
                seen_kinds |= _kinds(start.shapes)
                for together in self._quiet_changes(base, singles):
                    self._try(self.observations[base].settings | together | start.change, None, {})
                pairs += [(place, self.observations[other].change) for other in switches]
        pairs = [(place, change) for place, change in pairs if change.keys() != self.observations[place].change.keys()]
        for place, change in random.Random(0).sample(pairs, min(len(pairs), _MOST_PAIRS)):
            if sum(len(seen.shapes) for seen in self.observations) > _MOST_TENSORS:
                break
            self._try(self.observations[place].settings | change, place, change)

    def _quiet_changes(self, base: int, singles: list[int]) -> list[Settings]:
        """The switches that did nothing alone, all at once: with the first value tried for each, and with the last."""
        usual = self.observations[base].shapes
        changes = [self.observations[place].change for place in singles if self.observations[place].shapes == usual]
        quiet = [pair for change in changes for pair in change.items() if type(pair[1]) in (bool, str, list)]
        first, last = dict(reversed(quiet)), dict(quiet)
        if not quiet:
            return []
        return [first] if first == last else [first, last]

    def _mix(self, base: int) -> None:
        """Many changes at once, which contradict rules that hold only near the defaults."""
        chance = random.Random(0)
        changes = [seen.change for seen in self.observations if seen.parent == base]
        share, mixed = 0.5, 0
        for _ in range(3 * _MIXTURES):
            settings = dict(self.observations[base].settings)
            for change in chance.sample(changes, min(len(changes), max(2, int(len(changes) * share)))):
                settings |= change
            if self._try(settings, None, {}) is None:
                share *= 0.6
            else:
                mixed += 1
            if mixed == _MIXTURES:
                break

    def _try(self, settings: Settings, parent: int | None, change: Settings) -> int | None:
        try:
            built = build(self.model_class, settings)
        except Exception:
            self.refused.append(change)
            return None
        return self._keep(settings, parent, change, built)

    def _keep(self, settings: Settings, parent: int | None, change: Settings, built: BuiltModel) -> int:
        tensors = built.model.state_dict(keep_vars=True)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if hasattr(tensor, "shape")}
        ties = dict(getattr(built.model, "all_tied_weights_keys", None) or {})
        self.observations.append(Observation(settings, parent, change, flatten(built.config), shapes, ties))
        self.reads.append(built.reads)
        return len(self.observations) - 1


def _reaches_outside(key: str) -> bool:
    """Whether an inner model's key may change the tensors around that model."""
    return bool(re.search(r"\.(hidden_sizes?|embed_dim|vocab_size|tie_word_embeddings|out_indices|d_model)$", key))


def _is_size(value: Any, key: str, read_before: dict[str, Any]) -> bool:
    return type(value) in (int, float) and key in read_before


_sources: dict[type, str] = {}


def _source_of(config_class: type) -> str:
    if config_class not in _sources:
        method = vars(config_class).get("__post_init__")
        _sources[config_class] = inspect.getsource(method) if method else ""
    return _sources[config_class]


def as_written(seen: Observation) -> Settings:
    """Return the flattened config.json that would give this build. It keeps values that the class overrides."""
    values = seen.values | flatten(seen.settings)
    nulls = tuple(f"{key}." for key, value in values.items() if value is None)
    return {key: value for key, value in values.items() if not key.startswith(nulls)}


class Evidence:
    """A study, indexed for learning: each build's config values, and the pairs of builds that differ by one change."""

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
