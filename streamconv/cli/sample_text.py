"""What `sample` found, as lines for people."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

from streamconv.cli.as_text import section
from streamconv.core.file_names import MANIFEST
from streamconv.layout.registry import builtin_names
from streamconv.support.text import counted, memory_size, set_flags

if TYPE_CHECKING:
    from streamconv.inference.diagnose.fix_search import Diagnosis, ScoredChange
    from streamconv.inference.reference import Agreement
    from streamconv.inference.sampling import Sample

_SHOWN_ALTERNATIVES = 5


def of_sample(result: Sample, verbose: bool) -> Iterator[str]:
    """All but the text, which was shown as it came."""
    if result.perplexity is not None:
        text = result.text or "a fixed English paragraph"
        yield f"Perplexity of {text}: {_number(result.perplexity)} (on {result.device})"
    if result.reference:
        yield from section("Reference", _agreement(result.reference, verbose))
    if result.diagnosis:
        yield from _diagnosis(result.diagnosis, verbose)
    yield from section("Notes", result.notes)
    yield from section("Done", [f"{result.seconds:.2f} s, peak RSS {memory_size(result.peak_rss)}"])


def _number(score: float) -> str:
    if 1 <= score < 1e6:
        return f"{score:,.1f}"
    return f"{score:.2g}"


def _agreement(found: Agreement, verbose: bool) -> Iterator[str]:
    stages = list(found.errors)
    allowed = f"{found.tolerance:g} allowed for {found.dtype}"
    if found.first_different is None:
        worst, outputs = max(found.errors.values()), counted(len(stages), "output")
        yield f"{found.file} matches: a relative error of at most {worst:.2g} in {outputs}; {allowed}"
    else:
        error, at = found.errors[found.first_different], stages.index(found.first_different)
        yield f"{found.file} differs, first at {found.first_different}: a relative error of {error:.2g}; {allowed}"
        if at:
            yield f"Before it, {stages[at - 1]} has {found.errors[stages[at - 1]]:.2g}."
        if at and at == len(stages) - 1:
            yield "Look at the final norm and the head, and at any scale, cap or softmax after it."
        elif len(stages) == 1:
            yield "With each layer's output in the file too, the first that differs is named."
    yield f"The logits differ by at most {found.largest_difference:.2g}."
    if verbose:
        yield from (f"{error:>10.2g}  {stage}" for stage, error in found.errors.items())


def _diagnosis(found: Diagnosis, verbose: bool) -> Iterator[str]:
    shown = found.alternatives if verbose else found.alternatives[:_SHOWN_ALTERNATIVES]
    ranking = [(found.as_mapped, "as mapped"), *((each.score, each.change) for each in shown)]
    ranking.sort(key=itemgetter(0))
    which = "" if len(shown) == len(found.alternatives) else f"the best {len(shown)} of "
    title = f"{found.measure} as mapped, and with {which}{counted(len(found.alternatives), 'alternative')}"
    yield from section("Tried", [title, *(f"{_number(score):>10}  {change}" for score, change in ranking)])
    if found.verdict == "cannot judge":
        yield from section("Verdict", _cannot_judge(found))
    elif found.verdict == "none better":
        yield from section("Verdict", ["No alternative is clearly better than the model as mapped."])
    else:
        yield from section("Verdict", _mistakes(found))
        yield from section("Fix", _fix(found))
    yield from section("Undecided", _undecided(found.undecided))


def _mistakes(found: Diagnosis) -> Iterator[str]:
    assert found.mended is not None
    yield f"{counted(len(found.mistakes), 'mistake')}. The source is better read with:"
    for each in found.mistakes:
        yield f"  {each.change}: {found.measure} {_number(found.mended)}, against {_number(each.score)} without"


def _cannot_judge(found: Diagnosis) -> Iterator[str]:
    if found.measure == "error":
        yield "No alternative comes near the reference. It may be of other weights, or the mistake is of another kind."
        return
    yield "The model is too untrained to judge on this text, or has a mistake that no alternative fixes."
    if found.alternatives and found.alternatives[0].score * 1.5 < found.as_mapped:
        yield "The best alternative gains much, but so can damage to a model this poor. Check it against your code."
    yield "Give --text something like its training data, or compare it with your own model by --reference."


def _fix(found: Diagnosis) -> Iterator[str]:
    copy = f"`streamconv layouts {found.layout} > fixed.toml`"
    if found.rules and found.renaming:
        yield f"{found.renaming} only renames. Convert with it, run {copy},"
        yield "and convert that result with --from fixed.toml and these rules:"
    elif found.rules and found.layout in builtin_names():
        yield f"Run {copy}, and give --from fixed.toml with these rules:"
    elif found.rules and found.layout.endswith(MANIFEST):
        yield "Give --from a copy of the layout that this folder was written with, with these rules:"
    elif found.rules:
        yield f"In {found.layout}, put these under [tensors], in place of any rules for the same names:"
    yield from (f"  {line}" for line in found.rules)
    if found.set:
        yield f"Give {set_flags(found.set)}"


def _undecided(trials: list[ScoredChange]) -> Iterator[str]:
    """With the values of one key on one line."""
    values: dict[str, list[str]] = {}
    for trial in trials:
        key, _, value = trial.change.partition(" = ")
        values.setdefault(key, []).append(value)
    if values:
        yield "These could not be told apart from it:"
    for key, each in values.items():
        yield f"  {key} = {', '.join(each)}" if each[0] else f"  {key}"
