"""Work out which of convert's options `verify` was not given.

Outputs do not record their options, which may name private paths. So the destination suggests some, the source is
planned again with each, and those that bring the plan closer to the destination are kept. They are only advice: a
damaged destination can look like one that was converted otherwise, so `verify` fails all the same. Another source can
also explain other files and values, so a guess about those is named only if the destination then matches.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from streamconv.core.config import PLACEHOLDER
from streamconv.core.dtypes import CAST_TARGETS
from streamconv.core.file_names import CONFIG, GGUF_SPLIT
from streamconv.core.ggml.mixes import MIXES
from streamconv.core.names import IN_A_STACK, kinds, with_wildcards
from streamconv.core.plans import Plan
from streamconv.core.tensors import Recipe, shapes_of, shown_shape
from streamconv.engine.comparison import compare
from streamconv.engine.session import reading
from streamconv.errors import SourceError, StreamconvError, VerificationError
from streamconv.formats.gguf.config import FILE_TYPE
from streamconv.layout import registry
from streamconv.layout.matcher import resembling
from streamconv.memory import guard
from streamconv.memory.process import return_freed_memory
from streamconv.model.open_source import open_source
from streamconv.option_table import as_arguments, as_keywords, flag_of
from streamconv.options import Options, parse_options
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile
from streamconv.support.privacy import shown_value
from streamconv.support.text import command_line
from streamconv.tokenizers.contents import VOCABULARIES
from streamconv.transforms.table import FP8_FORMS
from streamconv.verbs.inspect import inspect
from streamconv.verbs.open import OpenModel
from streamconv.verbs.verify import WeightSet, compare_other_files, reopen

Keywords = dict[str, Any]  # None takes an option away
Planner = Callable[[Mapping[str, Any]], Plan]

_MOST_PLANS = 60
_MOST_STEPS, _MOST_PATTERNS = 8, 8
_FEW_SETTINGS = 2  # more than that are likelier from --config than from --set
_DETAILS_WHEN_EXPLAINED = 3
_COMPARED_COLUMNS = 256  # of one row, by which a layer is recognised
# The options that a plan can do without, and that change what is written.
_REMOVABLE = ("dtype", "quantize", "to", "text_only", "layers", "lora", "master_weights", "tokenizer", "max_shard_size")
_PATTERNS = ("drop", "ignore_key")


class _Stage(IntEnum):
    """The first part of the comparison that fails, from the best to the worst."""

    NONE = 0
    VALUES = 1
    OTHER_FILES = 2
    TENSORS = 3
    REOPENING = 4
    PLANNING = 5


class _Trial(NamedTuple):
    """How far the plan for some options is from the destination, and what it suggests trying next."""

    stage: _Stage
    counts: tuple[int, ...] = ()  # of the differences at that stage, the gravest kind first
    guesses: tuple[Keywords, ...] = ()


def name_forgotten_options(error: StreamconvError, plan: Planner, given: Mapping[str, Any], path: str) -> None:
    """Change the error's advice to the options that convert seems to have had, if there are any."""
    if isinstance(error, SourceError) and not error.arguments:  # it asks for no option
        return
    with guard.limit_to(parse_options(given).max_memory):
        destination = _Written(path)
    if not destination.files:
        if isinstance(error, VerificationError):
            error.where, error.cause, error.details = path, "this folder or file does not exist", []
            error.advice = "Check the path. DST is the folder or file that convert wrote."
        return
    changes, stage = _search(plan, given, destination)
    if stage and given.get("lora"):
        changes.pop("lora", None)  # it may have had another adapter
    if stage and not given.get("lora") and _is_like_a_merge(plan, _merged(given, changes), path):
        changes, stage = changes | {"lora": "ADAPTER"}, _Stage.NONE
    elif stage > _Stage.OTHER_FILES:
        changes = {"to": "LAYOUT"} if destination.has_a_layout and not given.get("to") else {}
    if not changes:
        if isinstance(error, VerificationError):
            error.advice = f"{path} may have been made from another source, or with other options. {error.advice}"
        else:
            error.advice += " Give verify convert's options."
        return
    has_own_tokenizer = not stage and changes.get("tokenizer") == destination.folder
    error.replaces = [flag_of(name) for name in changes if name not in ("set", *_PATTERNS) and given.get(name)]
    if has_own_tokenizer:
        del changes["tokenizer"]
    changes |= {name: name.upper() for name in ("tokenizer", "config") if changes.get(name) == destination.folder}
    error.arguments = as_arguments({name: value for name, value in changes.items() if value is not None})
    removed = [flag_of(name) for name, value in changes.items() if value is None]
    how = [f"with {command_line(error.arguments)}"] if error.arguments else []
    how += [f"with {'another ' if given.get('tokenizer') else ''}--tokenizer"] if has_own_tokenizer else []
    how += [f"without {' and '.join(removed)}"] if removed else []
    more = ", though that does not explain every difference" if stage else ""
    error.advice = (
        f"{path} seems to have been converted {' and '.join(how)}{more}. If so, give verify the same options. "
        "If not, it may have been made from another source, or be damaged: keep the source."
    )
    if has_own_tokenizer:
        error.arguments += (own := ["--tokenizer", destination.folder])
        error.advice += f" To check everything but the tokenizer itself, use {command_line(own)}"
    error.most_details = _DETAILS_WHEN_EXPLAINED


def _search(plan: Planner, given: Mapping[str, Any], destination: "_Written") -> tuple[Keywords, _Stage]:
    """Take the first guess that brings the plan closer, until none does. Then drop those that others made needless."""
    trials: dict[str, _Trial] = {}

    def tried(changes: Keywords) -> _Trial:
        key = repr(sorted(changes.items()))
        if key not in trials:
            return_freed_memory()
            trials[key] = _try(plan, _merged(given, changes), destination)
        return trials[key]

    changes: Keywords = {}
    while len(trials) < _MOST_PLANS:
        now = tried(changes)
        removals = ({name: None} for name in _REMOVABLE if given.get(name) and name not in changes and now.stage)
        # A refusal names its own way out. Taking away the option that it is about would only avoid it.
        guesses = (*now.guesses, *removals) if now.stage is _Stage.PLANNING else (*removals, *now.guesses)
        candidates = (_merged(changes, guess) for guess in guesses)
        if (better := next((each for each in candidates if tried(each)[:2] < now[:2]), None)) is None:
            break
        changes = better
    # Short of a match, keep only what the tensors' names, shapes and dtypes require.
    enough = max(tried(changes)[:2], (_Stage.TENSORS if tried(changes).stage else _Stage.NONE, ()))
    for name in list(changes):
        fewer = {other: value for other, value in changes.items() if other != name}
        changes = fewer if tried(fewer)[:2] <= enough else changes
    return changes, tried(changes).stage


def _merged(options: Mapping[str, Any], changes: Keywords) -> Keywords:
    """The options with these changes. As on the command line, a repeatable option adds to the earlier ones."""
    merged = {**options, **changes}
    if changes.get("set"):
        merged["set"] = {**(options.get("set") or {}), **changes["set"]}
    for name in _PATTERNS:
        if changes.get(name) and (earlier := options.get(name)):
            merged[name] = [*([earlier] if isinstance(earlier, str) else earlier), *changes[name]]
    return merged


def _try(planner: Planner, options: Keywords, destination: "_Written") -> _Trial:
    try:
        plan = planner(options)
    except StreamconvError as error:
        asked = as_keywords(error.arguments)
        for key, value in asked.get("set", {}).items():
            asked["set"][key] = destination.config.get(key) if value == PLACEHOLDER else value
        answers = [asked, destination.as_config][:: 1 if len(asked.get("set", ())) <= _FEW_SETTINGS else -1]
        return _Trial(_Stage.PLANNING, guesses=(*destination.guesses, *answers))
    settings = [{"set": {key: value}} for key, value in destination.settings_unlike(plan).items()]
    stage, counts = _Stage.REOPENING, tuple[int, ...]()
    guesses, last_resorts = [*destination.guesses], list[Keywords]()
    with suppress(StreamconvError):
        sets = reopen(plan, destination.path)
        stage, counts = _Stage.TENSORS, _tensor_differences(sets)
        if not any(counts):
            stage, counts = _Stage.OTHER_FILES, (len(settings),)
            compare_other_files(plan, sets, destination.path)
            return _by_values(plan, sets, options, destination)
        if counts[0]:
            guesses += [{"text_only": True}, *_layers(plan, options, destination)]
            last_resorts += _drops(sets)
    guesses += destination.tokenizers
    guesses += [*settings, destination.as_config] if len(settings) <= _FEW_SETTINGS else [destination.as_config]
    return _Trial(stage, counts, (*guesses, *last_resorts, *settings[:_MOST_PATTERNS]))


def _tensor_differences(sets: list[WeightSet]) -> tuple[int, int, int]:
    """How many tensors only one side has, how many differ in shape, and how many in dtype."""
    names = shapes = dtypes = 0
    for _, planned, stored in sets:
        pairs = [(each, stored.tensors[each.name]) for each in planned if each.name in stored.tensors]
        names += len(planned) + len(stored.tensors) - 2 * len(pairs)
        shapes += sum(shown_shape(ours) != shown_shape(theirs) for ours, theirs in pairs)
        dtypes += sum(ours.dtype != theirs.dtype for ours, theirs in pairs)
    return names, shapes, dtypes


def _drops(sets: list[WeightSet]) -> Iterator[Keywords]:
    """--drop, for the sources of the tensors that the destination lacks."""
    absent = (each for _, planned, stored in sets for each in planned if each.name not in stored.tensors)
    names = {part.name for each in absent for part in each.parts}
    for patterns in ({*map(with_wildcards, names)}, names):
        if 0 < len(patterns) <= _MOST_PATTERNS:
            yield {"drop": sorted(patterns)}


def _spot_checks(plan: Plan, sets: list[WeightSet]) -> Iterator[tuple[Recipe, bool]]:
    """Whether the first and the last tensor of each kind are equal. An option changes many, so these few show it."""
    with reading(plan.sources, plan.budget, [], crcs="none", plain=True) as engine:
        for _, planned, stored in sets:
            forms = {name: (each.dtype, each.shape) for name, each in stored.tensors.items()}
            by_name = {each.name: each for each in planned if forms.get(each.name) == (each.dtype, each.shape)}
            for name in dict.fromkeys(name for names in kinds(by_name) for name in (names[0], names[-1])):
                try:
                    compare(engine, [by_name[name]], stored.tensors, lambda _: None)
                    yield by_name[name], True
                except VerificationError:
                    engine.halt()
                    yield by_name[name], False


def _by_values(plan: Plan, sets: list[WeightSet], options: Keywords, destination: "_Written") -> _Trial:
    differing = sum(not is_equal for _, is_equal in _spot_checks(plan, sets))
    if not differing:
        return _Trial(_Stage.NONE)
    steps = list(plan.source.steps)[::-1][:_MOST_STEPS] if len(plan.source.steps) > 1 else []
    guesses: list[Keywords] = [{"master_weights": True}, *_layers(plan, options, destination)]
    guesses += [{"step": step} for step in steps] + [{"average_last": n} for n in range(2, len(steps) + 1)]
    return _Trial(_Stage.VALUES, (differing,), tuple(guesses))


def _is_like_a_merge(planner: Planner, options: Keywords, path: str) -> bool:
    """Whether several matrices have other values, while another matrix, or most vectors, are unchanged."""
    found = Counter[tuple[bool, bool]]()
    with suppress(StreamconvError):
        plan = planner(options)
        found.update((len(each.shape) > 1, is_equal) for each, is_equal in _spot_checks(plan, reopen(plan, path)))
    return found[True, False] > 1 and (found[True, True] > 0 or found[False, True] > found[False, False])


def _layers(plan: Plan, options: Keywords, destination: "_Written") -> list[Keywords]:
    """--layers, with the nearest layer of the source for each of the destination's."""
    reading_options = {name: options.get(name) for name in ("from_", "config", "set", "key", "step", "text_only")}
    with suppress(StreamconvError):
        ours, theirs = _layer_samples(str(plan.named), reading_options), _layer_samples(destination.files[0], {})
        if shared := [rest for rest in ours if rest in theirs]:
            votes: dict[int, Counter[int]] = {}
            for rest in shared:
                for number, row in theirs[rest].items():
                    for origin, other in ours[rest].items():
                        if row.shape == other.shape:  # each kind of matrix votes for the layers that it resembles
                            is_near = np.linalg.norm(row - other) <= np.linalg.norm(other) / 3
                            votes.setdefault(number, Counter())[origin] += int(is_near)
            nearest = [votes[number].most_common(1)[0][0] for number in sorted(votes)]
            return [{"layers": ",".join(map(str, nearest))}]
    return []


def _layer_samples(source: str, keywords: Keywords) -> dict[str, dict[int, Any]]:
    """The start of the first row of each matrix, by its name within a layer, and by that layer's number."""
    options = parse_options(keywords)
    samples: dict[str, dict[int, Any]] = {}
    with OpenModel(open_source(source, options), options) as model:
        for name in model:
            found, is_a_matrix = (
                IN_A_STACK.fullmatch(name),
                len(model[name].shape) == 2 and "float" in model[name].dtype,
            )
            if found and is_a_matrix and not IN_A_STACK.fullmatch(found["rest"][1:]):  # no expert's
                row = model[name][:1, :_COMPARED_COLUMNS].astype(np.float32)
                samples.setdefault(found["rest"], {})[int(found["layer"])] = row
    return samples


class _Written:
    """What the destination shows, when it is read like any source."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
        self.files: list[str] = []
        self.config: dict[str, Any] = {}
        self.guesses: list[Keywords] = []
        # Its own tokenizer and config stand in for those that convert had.
        has_a_tokenizer = any(os.path.exists(os.path.join(path, name)) for name in VOCABULARIES)
        self.tokenizers = [{"tokenizer": each} for each in ([path] if has_a_tokenizer else ["none", self.folder])]
        self.as_config = {"config": self.folder} if self.folder == path else {}
        self.has_a_layout = False  # it is not under Hugging Face's names
        with suppress(StreamconvError, OSError):
            self.files = [path] if os.path.exists(path) else self._splits()
            self._read()

    def _splits(self) -> list[str]:
        names = sorted(os.listdir(self.folder))
        stem = os.path.splitext(os.path.basename(self.path))[0]
        splits = (found[0] for found in map(GGUF_SPLIT.fullmatch, names) if found and found["stem"] == stem)
        return [os.path.join(self.folder, name) for name in splits]

    def _read(self) -> None:
        if not self.files:
            return
        found = inspect(self.files[0], Options())
        tensors = found.source.tensors
        self.config = {key: each.value for key, each in found.config.items()}
        self.has_a_layout = found.layout.partition("-")[0] not in (registry.HF, registry.GGUF, registry.NO_LAYOUT)
        if self.files != [self.path]:
            self.guesses.append({"max_shard_size": f"{max(map(os.path.getsize, self.files))}B"})
        if self.has_a_layout:
            similar = resembling(registry.builtins(), shapes_of(tensors))
            names = (found.layout, *(each.layout.name for each in similar))
            self.guesses += [{"to": name} for name in dict.fromkeys(names) if name in registry.builtin_names()]
        if any(each.dtype.block > 1 for each in tensors.values()):
            file_type = found.source.metadata.get(FILE_TYPE)
            self.guesses += [{"quantize": name} for name, mix in MIXES.items() if str(mix.file_type) == file_type]
        elif any(name.startswith("float8") for name in found.dtypes):
            self.guesses += [{"quantize": name} for name in FP8_FORMS]
        self.guesses += [{"dtype": name} for name in found.dtypes if name in CAST_TARGETS]

    def settings_unlike(self, plan: Plan) -> dict[str, Any]:
        """The values for --set in which the destination's configs differ from the plan's, without credentials."""
        own = {key: each.value for key, each in plan.config.items()}
        settings = {key: value for key, value in self.config.items() if own.get(key, value) != value}
        for side in plan.side_files:
            if isinstance(side.source, bytes | LocalFile) and side.name.endswith("config.json"):
                with suppress(StreamconvError, ValueError):
                    planned = json.loads(b"".join(side.blocks()))
                    written = read_document(LocalFile(os.path.join(self.folder, side.name)))
                    prefix = "" if side.name == CONFIG else f"{side.name}:"
                    differing = (key for key in written if key not in planned or planned[key] != written[key])
                    settings |= {prefix + key: shown_value(key, written[key]) for key in differing}
        return settings
