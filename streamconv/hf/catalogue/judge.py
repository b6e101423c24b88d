"""Holds a table of names and shapes against the class that a config names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.dtypes import BF16, F16, DType
from streamconv.core.notes import Note
from streamconv.core.views import Shape
from streamconv.hf.catalogue.assembly import Assembly
from streamconv.hf.catalogue.naming import Naming
from streamconv.hf.catalogue.reader import entry_of, index, type_of_class
from streamconv.hf.catalogue.trial import Fit, Trial

_SAMPLE = 300  # names by which prefixes are compared
_DEEPEST_PREFIX = 5
_MOST_PREFIXES = 12
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")
# Among classes that fit equally, the more usual comes first.
_USUAL_HEADS = ("ConditionalGeneration", "MaskedLM", "CausalLM", "LMHeadModel", "SequenceClassification", "Model")


class _Attempt(Struct, frozen=True):
    fit: Fit
    faults: int
    looseness: tuple[int, ...]  # how far from exact, where nothing is at fault
    bare: bool  # the names are the class's own, with no base model's prefix added or removed


def fit(config: Mapping[str, Any], shapes: Mapping[str, Shape], *, library: bool, quantized: bool) -> Fit | None:
    """How the tensors fit the class that the config names, or None if the catalogue lacks it.

    With `library`, they are a folder's own weights, which keep their names and may have what transformers passes over.
    With `quantized`, only the modules that they lie in are judged.
    """
    model_type = config.get("model_type")
    family = index().classes.get(model_type, []) if isinstance(model_type, str) else []
    named = _named_class(config)

    def attempt(model_class: str) -> _Attempt | None:
        return _attempt(model_class, config, shapes, library=library, quantized=quantized)

    if named is None:
        return _best_of([attempt(name) for name in _by_usualness(family, config)])
    first = attempt(named)
    if first is None:
        return None
    if library and _lacks_only_a_head(first.fit):
        return _under_another_head(first.fit, [attempt(name) for name in _by_usualness(family, config)])
    return first.fit


def _named_class(config: Mapping[str, Any]) -> str | None:
    names = config.get("architectures")
    first = names[0] if isinstance(names, list | tuple) and names else names
    return first if isinstance(first, str) and first else None


def _by_usualness(family: list[str], config: Mapping[str, Any]) -> list[str]:
    heads = [head for head in _USUAL_HEADS if head != "MaskedLM" or config.get("is_decoder") is not True]

    def rank(name: str) -> int:
        return next((place for place, head in enumerate(heads) if name.endswith(head)), len(heads))

    return sorted(family, key=rank)


def _best_of(attempts: list[_Attempt | None]) -> Fit | None:
    made = [attempt for attempt in attempts if attempt is not None]
    if not made:
        return None
    best = min(made, key=lambda attempt: (_foreign_names(attempt.fit), attempt.faults, attempt.looseness))
    equals = [other.fit.model_class for other in made if (other.faults, other.looseness) == (0, best.looseness)]
    if len(equals) < 2:
        return best.fit
    note = f"The config names no class. The tensors fit {' and '.join(equals)} alike, and the first was taken."
    return replace(best.fit, notes=[*best.fit.notes, Note("config", note)])


def _foreign_names(fit: Fit) -> int:
    """The faults that speak against the class. A wrong size speaks against the config."""
    return len(fit.missing) + len(fit.unexpected)


def _lacks_only_a_head(named: Fit) -> bool:
    if named.wrong_shape or named.conflicts or named.unexpected:
        return False
    return bool(named.missing) and not any(_IN_A_LAYER.search(name) for name in named.missing)


def _under_another_head(named: Fit, attempts: list[_Attempt | None]) -> Fit:
    """The Auto classes go by the model type, so a folder loads even if `architectures` names the wrong head."""
    for attempt in attempts:
        if attempt and not attempt.faults and attempt.bare and not attempt.fit.prefix and not attempt.looseness[0]:
            note = f"The config names {named.model_class}, but the tensors are those of {attempt.fit.model_class}."
            return replace(attempt.fit, notes=[*attempt.fit.notes, Note("config", note)])
    return named


def _attempt(
    model_class: str, config: Mapping[str, Any], shapes: Mapping[str, Shape], *, library: bool, quantized: bool
) -> _Attempt | None:
    model = assemble(model_class, config)
    if model is None:
        return None
    unreadable = [pattern for _, part in model.parts() for pattern in part.entry.unreadable]
    if any(re.search(pattern, name) for pattern in unreadable for name in shapes):
        return None
    attempts = []
    for prefix in _likely_prefixes(model, list(shapes), library=library):
        trial = Trial(model, shapes, prefix, library=library, quantized=quantized)
        found = trial.fit()
        faults = len(found.missing) + len(found.unexpected) + len(found.wrong_shape) + len(found.conflicts)
        looseness = (len(trial.passed_over), len(trial.done_without), trial.shifted_count, len(prefix))
        attempts.append(_Attempt(found, faults, looseness, bare=not trial.shifted_count))
        if not faults:
            break
    return attempts[-1]


def assemble(model_class: str, config: Mapping[str, Any] | None) -> Assembly | None:
    entry = entry_of(model_class)
    if entry is None:
        return None
    own_type = type_of_class(model_class)
    if config is not None and config.get("model_type") != own_type:
        for key, nested in config.items():  # one tower of a larger model takes its part of that model's config
            if isinstance(nested, Mapping) and nested.get("model_type") == own_type:
                return Assembly(model_class, entry, nested, f"{key}.")
    return Assembly(model_class, entry, config)


def _likely_prefixes(model: Assembly, names: list[str], *, library: bool) -> list[str]:
    """The prefix without which most names are the class's. A folder is first tried as it is."""
    sample = [*names[:: len(names) // _SAMPLE + 1], *names[-3:]]
    counts = Counter(prefix for name in sample for prefix in _prefixes(name))
    candidates = ["", *sorted((prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)), key=len)]
    naming = Naming(model, sample)

    def known(prefix: str) -> int:
        return sum(naming.land(name[len(prefix) :]) is not None for name in sample if name.startswith(prefix))

    if known("") == len(sample):
        return [""]
    best = max(candidates, key=known)
    return ["", best] if library and best else [best]


def _prefixes(name: str) -> Iterator[str]:
    steps = name.split(".", _DEEPEST_PREFIX)[:-1]
    for depth in range(1, len(steps) + 1):
        yield ".".join(steps[:depth]) + "."


def kept_in_float32(
    model_class: str, names: Iterable[str], cast: DType, config: Mapping[str, Any] | None = None
) -> list[str]:
    """Those of the stored names that transformers keeps in float32 when it loads the class in the type `cast`.

    The config tells which models lie inside the class. Without it they are taken to be the usual ones.
    """
    model = assemble(model_class, config)
    if model is None or cast not in (F16, BF16):
        return []
    patterns = [pattern for _, part in model.parts() for pattern in part.entry.float32_always]
    if cast == F16:
        patterns += [pattern for _, part in model.parts() for pattern in part.entry.float32_for_float16]
    if not patterns:
        return []
    kept = re.compile("|".join(patterns))
    names = list(names)
    naming = Naming(model, names)

    def in_memory(name: str) -> str:
        landing = naming.land(name)
        return landing.targets[0] if landing else name

    return [name for name in names if kept.search(in_memory(name))]
