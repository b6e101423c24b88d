"""Counts the correct models that the catalogue refuses, and the damaged ones that it accepts."""

import contextlib
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers.core_model_loading import revert_weight_conversion

from streamconv.hf.catalogue import fit
from streamconv.hf.catalogue.reader import entry_of

from .generate import read_study, read_version_4
from .meta_device import BuiltModel, build, model_classes, nest, prepare
from .study import BASE, Study, as_written

Shapes = dict[str, tuple[int, ...]]
_LAYER = re.compile(r"^.*?\.[0-9]+\.|^[0-9]+\.")
_FRESH = 2


class AccuracyCase(NamedTuple):
    """A config and shapes to validate. `library` means that they are checked as a folder, and not as a state dict."""

    kind: str
    config: dict[str, Any]
    shapes: Shapes
    library: bool = False


def _shapes(tensors: dict[str, Any]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if hasattr(tensor, "shape")}


def _on_disk(built: BuiltModel) -> Shapes:
    tensors = built.model.state_dict()
    kept = {name: tensor for name, tensor in tensors.items() if name not in built.model.all_tied_weights_keys}
    return _shapes(revert_weight_conversion(built.model, kept))


def _fresh_builds(model_class: type, study: Study, chance: random.Random) -> Iterator[BuiltModel]:
    """Under configs that the catalogue was not made from: other mixtures, and three times the usual sizes."""
    base = study.observations[BASE]
    changes = [seen.change for seen in study.observations if seen.parent == BASE]
    made = 0
    for attempt in range(6):
        settings = dict(base.settings)
        for change in chance.sample(changes, min(len(changes), 10 - attempt)):
            for key, value in change.items():
                usual = base.values.get(key)
                settings[key] = 3 * usual if type(usual) is int and value == 2 * usual else value
        with contextlib.suppress(Exception):
            built = build(model_class, settings)
            if not all(tensor.numel() for tensor in built.model.state_dict().values()):
                continue  # a size of 0 gives no model
            made += 1
            yield built
        if made == _FRESH:
            return


def _right_cases(
    model_class: type, study: Study, version_4: dict | None, chance: random.Random
) -> Iterator[AccuracyCase]:
    named = {"architectures": [model_class.__name__]}
    default = study.observations[0]
    yield AccuracyCase("default config", nest(as_written(default)) | named, default.shapes)
    base = study.observations[BASE]
    config = nest(as_written(base))
    wrapped = {f"model.{name}": shape for name, shape in base.shapes.items()}
    yield AccuracyCase("behind `model.`", config | named, wrapped)
    yield AccuracyCase("no `architectures`", config | {"architectures": None}, base.shapes)
    for built in _fresh_builds(model_class, study, chance):
        config = json.loads(json.dumps(built.config, default=str)) | named
        yield AccuracyCase("unseen config, in memory", config, _shapes(built.model.state_dict()))
        with contextlib.suppress(Exception):
            yield AccuracyCase("unseen config, on disk", config, _on_disk(built), library=True)
    if version_4:
        shapes = {name: tuple(shape) for name, shape in version_4["shapes"].items()}
        yield AccuracyCase("state dict of 4.57", version_4["config"] | named, shapes)


def _damaged_cases(name: str, study: Study, chance: random.Random) -> Iterator[AccuracyCase]:
    base = study.observations[BASE]
    config, shapes = nest(as_written(base)) | {"architectures": [name]}, base.shapes
    tied = {*base.ties, *base.ties.values()}
    weights = [key for key in shapes if key.endswith("weight") and key not in tied]
    layered = [key for key in weights if _LAYER.match(key)]
    if not layered:
        return
    victim = chance.choice(layered)
    stack = _LAYER.match(victim)[0].rsplit(".", 2)[0] + "."
    last = max(int(found[1]) for key in shapes if (found := re.match(rf"{re.escape(stack)}([0-9]+)\.", key)))
    top = {key: shape for key, shape in shapes.items() if key.startswith(f"{stack}{last}.")}
    extra = {key.replace(f"{stack}{last}.", f"{stack}{last + 1}.", 1): shape for key, shape in top.items()}
    module = victim.split(".")[-2]
    matrices = [key for key in layered if len(shapes[key]) == 2]
    damaged = {
        "one tensor gone": {key: shape for key, shape in shapes.items() if key != victim},
        "last layer gone": {key: shape for key, shape in shapes.items() if key not in top},
        "one layer more": shapes | extra,
        "one rule forgotten": {key.replace(f".{module}.", ".w_other."): shape for key, shape in shapes.items()},
        "a norm more in a layer": shapes | {f"{stack}0.other_norm.weight": (8,)},
    }
    if matrices:
        damaged["a slice of each matrix"] = shapes | {key: (shapes[key][0] // 2, shapes[key][1]) for key in matrices}
    if type(vocabulary := config.get("vocab_size")) is int and any(vocabulary in shape for shape in shapes.values()):
        damaged["another vocabulary"] = {
            key: tuple(size + 3 if size == vocabulary else size for size in shape) for key, shape in shapes.items()
        }
    for kind, changed in damaged.items():
        yield AccuracyCase(kind, config, changed)
        yield AccuracyCase(f"{kind}, as a folder", config, changed, library=True)


def _faults(case: AccuracyCase) -> list[Any] | None:
    found = fit(case.config, case.shapes, library=case.library, quantized=False)
    if found is None:
        return None
    groups = ("missing", found.missing), ("unexpected", found.unexpected), ("shape", found.wrong_shape)
    return [(what, len(names), *next(iter(names.items()))) for what, names in groups if names] + found.conflicts


def measure(work: Path, pattern: str) -> None:
    """Print each wrong result for the classes that match the pattern, and then the totals for each kind of case."""
    prepare()
    tally: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
    for name, model_class in model_classes().items():
        if not re.search(pattern, name) or entry_of(name) is None:
            continue
        study, chance = read_study(work, name), random.Random(name)
        version_4 = read_version_4(work, name)
        cases = [(True, case) for case in _right_cases(model_class, study, version_4.get(name), chance)]
        with contextlib.suppress(ValueError):
            cases += [(False, case) for case in _damaged_cases(name, study, chance)]
        for right, case in cases:
            faults = _faults(case)
            wrong = faults is not None and right == bool(faults)
            tally[right, case.kind].update(cases=1, wrong=int(wrong), unchecked=int(faults is None))
            if wrong:
                print("REFUSED" if right else "ACCEPTED", name, case.kind, str(faults)[:400], sep=" | ", flush=True)
    for (right, kind), counts in tally.items():
        print("right" if right else "damaged", kind, dict(counts), sep=" | ")
