"""`diff`: whether two sources hold the same model, and if not, how they differ."""

import math
import time

from msgspec import Struct
from msgspec.structs import replace

from streamconv.compare.align import Alignment, align
from streamconv.compare.configs import compare_configs, lacking_a_config, with_modules_alone
from streamconv.compare.sides import Side
from streamconv.compare.ties import disputed_ties
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.result import Result
from streamconv.core.tensors import Recipe
from streamconv.core.views import Shape
from streamconv.engine.comparison import Counterparts
from streamconv.engine.distance import Rounding, TensorDistance, has_numbers, measure
from streamconv.engine.session import reading
from streamconv.hf.config_diff import ConfigDifference, spoken
from streamconv.memory import costs
from streamconv.memory.process import peak_rss
from streamconv.planning.budget import make_budget, notes_on_growth
from streamconv.support.progress import Meter, Progress
from streamconv.support.text import counted


class Compared(Struct, frozen=True, kw_only=True):
    """What one of the two sources is."""

    source: str
    format: str
    kind: str
    architecture: str | None
    layout: str
    faults: list[str]  # for which its tensors are not the model that its config describes


class TensorDifference(Struct, frozen=True, kw_only=True, gc=False):
    """One tensor in A and in B. If their shapes differ on one axis, the figures are of the part that both have."""

    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    compared: int | None  # elements; None where the shapes or the dtypes allow no comparison
    differing: int = 0
    non_finite: int = 0  # of those, the ones that are NaN or infinite in A or in B, and so in neither figure below
    largest: float | None = None  # of |A - B|
    relative: float | None = None  # the Euclidean norm of A - B, over that of A
    at: Shape | None = None  # where the largest is
    shared_non_finite: int = 0  # elements that are the same NaN or infinity in both
    tolerated: bool = False  # some elements differ, and none by more than the tolerance

    @property
    def same(self) -> bool:
        return self.compared is not None and not self.differing and self.shapes[0] == self.shapes[1]


class Difference(Result, Struct, frozen=True, kw_only=True):
    """What `diff` found. `same` is the verdict.

    `config` maps each key that differs to `a`, `b` and `matters`. A side that lacks the key has `msgspec.UNSET` (in
    JSON, no entry), and `default` is then the value that its class uses. A key of another file than config.json is
    FILE:KEY. `tensors` has each tensor that both models have. `rounded` is a side and a dtype, if that side's tensors
    are just the other's, rounded.
    """

    same: bool
    verdict: str  # for people
    tolerance: float
    a: Compared
    b: Compared
    only_in_a: list[str]
    only_in_b: list[str]
    config: dict[str, ConfigDifference]
    tensors: dict[str, TensorDifference]
    rounded: tuple[str, str] | None
    notes: list[Note]
    seconds: float
    peak_rss: int
    projected_peak_rss: int


def diff(
    a: Side, b: Side, progress: Progress | None, started: float, *, tensors_only: bool, tolerance: float
) -> Difference:
    """Compare two sides' tensors and configs. `started` is a `time.perf_counter()`."""
    aligned = align(a, b)
    config = compare_configs(a, b, aligned.untied)
    implied = {name: each.values for name, each in aligned.implied.items()}
    ours, theirs = (
        own | {name: implied[name] for name in implied if name not in own} for own in (aligned.a, aligned.b)
    )
    common = [name for name in ours if name in theirs]
    pairs = [pair for name in common if (pair := _counterparts(name, ours[name], theirs[name]))]
    ties = {f"the tie {number}": tie for number, tie in enumerate(disputed_ties(a, b, config, aligned.untied))}
    pairs += [pair for name, tie in ties.items() if tie.pair and (pair := _counterparts(name, *tie.pair))]
    sources = a.sources + b.sources
    recipes = [*ours.values(), *theirs.values()]
    other_memory = costs.DIFFING_A_TENSOR * len(recipes)
    scratch = costs.WIDENING if any(pair.first.dtype != pair.second.dtype for pair in pairs) else 0
    budget = make_budget(sources, recipes, a.options, other_memory, verifying=True, scratch=scratch)
    meter = Meter(sum(math.prod(pair.shape) * pair.second.dtype.size for pair in pairs), progress)
    with reading(sources, budget, [*a.checks, *b.checks]) as engine:
        distances = measure(engine, pairs, meter.advance)

    shapes = {pair.name: pair.shape for pair in pairs}
    tensors = {
        name: _of_a_tensor(ours[name], theirs[name], shapes.get(name), distances.get(name), tolerance)
        for name in common
    }
    notes = [*a.notes, *b.notes, *aligned.notes, *_on_padding(a, b, aligned)]
    computed = _settle_implied(aligned, tensors, distances)
    notes += [
        Note("names", f"Only one model stores this, and the other computes equal values: {line}")
        for line in fold(computed.items())
    ]
    for name, tie in ties.items():
        if name not in distances or distances.pop(name).differing:
            config |= {key: replace(config[key], matters=True) for key in tie.keys}
            notes.append(Note("config", tie.remark))
    paired = tensors.keys() | computed.keys()
    if wrapped := with_modules_alone(a, b):
        why = "so both models are compared as transformers loads them, without pooling"
        notes.append(Note("config", f"Only {wrapped.label} has sentence-transformers' modules, {why}."))
    for side in (a, b):
        if not common and side.model.is_plain:
            notes.append(
                Note(
                    "names",
                    f"{side.label}'s tensor names match no known layout. Name one with {side.flag('from')} LAYOUT.",
                )
            )
    notes += notes_on_growth(a.options, budget, "the sources' bookkeeping")
    found = Difference(
        same=False,
        verdict="",
        tolerance=tolerance,
        a=_compared(a),
        b=_compared(b),
        only_in_a=[name for name in aligned.a if name not in paired],
        only_in_b=[name for name in aligned.b if name not in paired],
        config=config,
        tensors=tensors,
        rounded=_rounded(distances) if all(each.same or each.differing for each in tensors.values()) else None,
        notes=notes,
        seconds=time.perf_counter() - started,
        peak_rss=peak_rss(),
        projected_peak_rss=budget.peak,
    )
    same, verdict = _verdict(found, a, b, aligned.unchecked, tensors_only=tensors_only)
    return replace(found, same=same, verdict=verdict)


def _settle_implied(
    aligned: Alignment, tensors: dict[str, TensorDifference], distances: dict[str, TensorDistance]
) -> dict[str, str]:
    """Take out of the results each tensor that only one side stores, and return those that the other computes.

    A bias stays if it is zeros, and so does anything that only the tolerance lets pass.
    """
    computed = {}
    for name, (_, slack) in aligned.implied.items():
        if slack and distances[name].largest <= slack and not distances[name].non_finite:
            computed[name] = ""
        elif tensors[name].same or tensors[name].tolerated:
            continue
        del tensors[name], distances[name]
    return computed


def _counterparts(name: str, ours: Recipe, theirs: Recipe) -> Counterparts | None:
    """The two, over all of their shape, or over what they share if one is longer on one axis."""
    if len(ours.shape) != len(theirs.shape) or sum(x != y for x, y in zip(ours.shape, theirs.shape, strict=True)) > 1:
        return None
    if ours.dtype != theirs.dtype and not (has_numbers(ours.dtype) and has_numbers(theirs.dtype)):
        return None
    return Counterparts(name, ours, theirs, tuple(map(min, ours.shape, theirs.shape)))


def _compared(side: Side) -> Compared:
    return Compared(
        source=str(side.sources.place),
        format=side.model.source.checkpoint.format,
        kind=side.model.kind,
        architecture=side.model.model_type,
        layout=side.model.layout_name,
        faults=side.faults,
    )


def _of_a_tensor(
    ours: Recipe, theirs: Recipe, shape: Shape | None, distance: TensorDistance | None, tolerance: float
) -> TensorDifference:
    dtypes, shapes = (ours.dtype.name, theirs.dtype.name), (ours.shape, theirs.shape)
    if shape is None or distance is None:
        return TensorDifference(dtypes=dtypes, shapes=shapes, compared=None)
    is_measured = ours.dtype.floating and theirs.dtype.floating and not distance.non_finite
    found = TensorDifference(
        dtypes=dtypes,
        shapes=shapes,
        compared=math.prod(shape),
        differing=distance.differing,
        non_finite=distance.non_finite,
        at=distance.at,
        shared_non_finite=distance.shared_non_finite,
        tolerated=is_measured and has_numbers(ours.dtype) and 0 < distance.largest <= tolerance,
    )
    relative = distance.norm and distance.norm / (distance.first_norm or distance.norm)
    if has_numbers(ours.dtype) and math.isfinite(relative):
        return replace(found, largest=distance.largest, relative=relative)
    return found


def _rounded(distances: dict[str, TensorDistance]) -> tuple[str, str] | None:
    """The one rounding that explains every tensor that differs. Equal ones may have been spared, as norms are."""
    explanations: list[tuple[Rounding, ...]] = [each.roundings or () for each in distances.values() if each.differing]
    for rounding in explanations[0] if explanations else ():
        if all(rounding in others for others in explanations):
            return "B" if rounding.second_from_first else "A", rounding.dtype.name
    return None


def _on_padding(a: Side, b: Side, aligned: Alignment) -> list[Note]:
    """Advice for a vocabulary that is longer on a side whose layout pads it."""
    if (
        a.model.layout is None
        or b.model.layout is None
        or a.model.layout.architecture.family != b.model.layout.architecture.family
    ):
        return []
    name = a.model.layout.architecture.embedding
    (size, _), (rows, longer) = sorted([(aligned.a[name].shape[0], 0), (aligned.b[name].shape[0], 1)])
    side = (a, b)[longer]
    assert side.model.layout is not None
    if size == rows or not any(rule.pad > 1 and rule.gives(name) for rule in side.model.layout.rules):
        return []
    options = f"{side.flag('set')} vocab_size={size} or {side.flag('tokenizer')} PATH"
    extra = f"{side.label}'s vocabulary is longer by {rows - size:,}"
    return [Note("names", f"{extra} rows. If they are padding, add {options}.")]


def _verdict(found: Difference, a: Side, b: Side, unchecked: set[str], *, tensors_only: bool) -> tuple[bool, str]:
    tensors, reasons = found.tensors.values(), []
    if alone := [*found.only_in_a, *found.only_in_b]:
        reasons.append(f"{counted(len(alone), 'tensor')} in only one model")
    if reshaped := sum(each.compared is None or each.shapes[0] != each.shapes[1] for each in tensors):
        reasons.append(f"{counted(reshaped, 'tensor')} with different shapes or incomparable dtypes")
    differing = sum(each.differing > 0 and not each.tolerated for each in tensors)
    rounded = found.rounded if differing else None
    if differing and not rounded:
        values = f"values more than {found.tolerance:g} apart" if found.tolerance else "different values"
        reasons.append(f"{values} in {differing:,} of {counted(len(tensors), 'tensor')}")
    if not tensors_only:
        if keys := sum(each.matters for each in found.config.values()):
            reasons.append(counted(keys, "different config value"))
        one_sided = [key for key, each in found.config.items() if each.is_doubtful]
        if keys and keys == len(one_sided) and len(reasons) == 1 and not rounded:
            return False, _on_one_sided_keys(one_sided, can_set=bool(a.model.layout and b.model.layout))
    if alone and unchecked.issuperset(alone) and len(reasons) == 1 and not rounded:
        doubt = (
            f"Cannot tell: one model stores {counted(len(alone), 'table')} that the other computes in an unknown way."
        )
        return False, f"{doubt} All other tensors are the same. To ignore a table, add --drop NAME or --b-drop NAME."
    if rounded:
        result, dtype = rounded
        original = "A" if result == "B" else "B"
        if not reasons:
            scope = " in the tensors" if tensors_only or lacking_a_config(a, b) else ""
            return False, f"{result} is {original} rounded to {dtype}. There is no other difference{scope}."
        reasons.append(f"{result}'s values are {original}'s rounded to {dtype}")
    if reasons:
        return False, f"Not the same model: {'; '.join(reasons)}."
    if not tensors_only and (bare := lacking_a_config(a, b)):
        advice = f"Add {bare.flag('config')} PATH with its config or its base model's folder, or add --tensors-only."
        return False, f"The tensors are the same, but {bare.label} has no config to compare. {advice}"
    subject = "tensors" if tensors_only or a.model.is_plain else "model"
    if tolerated := [each.largest or 0 for each in tensors if each.tolerated]:
        figures = f"the largest difference is {max(tolerated):.3g}, and {found.tolerance:g} is allowed"
        return True, f"The same {subject} within tolerance: {figures}."
    if any(each.dtypes[0] != each.dtypes[1] for each in tensors):
        return True, f"The same {subject}: every value is equal, though stored in another dtype."
    return True, f"The same {subject}."


def _on_one_sided_keys(one_sided: list[str], *, can_set: bool) -> str:
    if files := [spoken(key) for key in one_sided if spoken(key) != key]:
        keys = "".join(f", and only one config has {key}" for key in one_sided if spoken(key) == key)
        doubt = f"The tensors are the same, but only one folder has {', '.join(files)}{keys}."
        return f"{doubt} If a file or a key does not change the model's outputs, add --ignore-key NAME."
    doubt = f"The tensors are the same, but only one config has {', '.join(one_sided)}."
    setting = "Supply the missing value with --set KEY=VALUE for A, or --b-set KEY=VALUE for B. " if can_set else ""
    return f"{doubt} {setting}If a key does not change the model's outputs, add --ignore-key KEY."
