"""The summary of `sample`."""

from collections.abc import Iterator
from operator import itemgetter

from streamconv.core.file_names import MANIFEST
from streamconv.inference.diagnose.fix_search import Diagnosis, ScoredChange
from streamconv.inference.reference import Agreement
from streamconv.inference.sampling import Sample
from streamconv.layout.registry import builtin_names
from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import counted, set_flags

_SHOWN_ALTERNATIVES = 5


def of_sample(result: Sample, verbose: bool) -> Iterator[Section]:
    """The scores, and then the text."""
    yield from of_scores(result, verbose)
    if result.continuation:
        yield Section("Text", (result.prompt + result.continuation).splitlines(), essential=False)


def of_scores(result: Sample, verbose: bool) -> Iterator[Section]:
    """All but the text, which the command line shows as it comes."""
    if result.diagnosis:
        yield from _verdict(result.diagnosis)
    if result.reference:
        yield Section("Reference", _agreement(result.reference, verbose), paths=[result.reference.file])
    if result.perplexity is not None:
        text = result.text or "a fixed English paragraph"
        yield Section("Perplexity", [f"{_number(result.perplexity)} on {text} (run on {result.device})"], paths=[text])
    if result.diagnosis:
        yield _tried(result.diagnosis, verbose)
        yield Section("Undecided", _undecided(result.diagnosis.undecided))
    yield from shared.notes(result.notes)
    yield shared.done(result.seconds, result.peak_rss)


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
            yield f"Just before that, the error of {stages[at - 1]} is {found.errors[stages[at - 1]]:.2g}."
        if at and at == len(stages) - 1:
            yield "Check the final norm and the LM head, and any scale, cap or softmax after the head."
        elif len(stages) == 1:
            yield "To find the first layer that differs, also save each layer's output in the reference."
    yield f"The logits differ by at most {found.largest_difference:.2g}."
    if verbose:
        yield from (f"{error:>10.2g}  {stage}" for stage, error in found.errors.items())


def _tried(found: Diagnosis, verbose: bool) -> Section:
    shown = found.alternatives if verbose else found.alternatives[:_SHOWN_ALTERNATIVES]
    ranking = [(found.as_mapped, "as mapped"), *((each.score, each.change) for each in shown)]
    ranking.sort(key=itemgetter(0))
    is_cut = len(shown) < len(found.alternatives)
    which = f"the best {len(shown)} of " if is_cut else ""
    title = f"{found.measure} as mapped, and with {which}{counted(len(found.alternatives), 'alternative')}"
    lines = [title, *(f"{_number(score):>10}  {change}" for score, change in ranking)]
    return Section("Tried", lines, essential=False, condensed=is_cut)


def _verdict(found: Diagnosis) -> Iterator[Section]:
    if found.verdict == "cannot judge":
        yield Section("Verdict", _cannot_judge(found))
    elif found.verdict == "none better":
        yield Section("Verdict", ["No mistake found: no alternative is clearly better than the model as mapped."])
    else:
        yield Section("Verdict", _mistakes(found))
        yield Section("Fix", _where_rules_go(found) if found.rules else [], paths=[found.layout])
        settings = [f"Add {set_flags(found.set)}"] if found.set else []
        yield Section("" if found.rules else "Fix", [*(f"  {line}" for line in found.rules), *settings], form="code")


def _mistakes(found: Diagnosis) -> Iterator[str]:
    assert found.mended is not None
    yield f"Found {counted(len(found.mistakes), 'mistake')}. The model scores better with:"
    for each in found.mistakes:
        yield f"  {each.change}: {found.measure} {_number(found.mended)}, against {_number(each.score)} without"


def _cannot_judge(found: Diagnosis) -> Iterator[str]:
    if found.measure == "error":
        yield "Cannot tell: no alternative comes near the reference."
        yield "The reference may be from other weights, or the mistake is of a kind that --diagnose does not try."
        return
    yield "Cannot tell: the model is too little trained for this text, or no alternative fixes its mistake."
    if found.alternatives and found.alternatives[0].score * 1.5 < found.as_mapped:
        yield "The best alternative scores much better, but in so poor a model that can be chance. Check your code."
    yield "Add --text FILE with text like the training data, or --reference FILE with your own model's logits."


def _where_rules_go(found: Diagnosis) -> list[str]:
    copy = f"`streamconv layouts {found.layout} > fixed.toml`"
    if found.renaming:
        first = f"{found.renaming} only renames tensors. Convert with it, run {copy},"
        return [f"{first} and convert that result with --from fixed.toml and these rules:"]
    if found.layout in builtin_names():
        return [f"Run {copy}, put these rules in fixed.toml, and add --from fixed.toml:"]
    if found.layout.endswith(MANIFEST):
        return ["Copy the layout that this folder was written with, put these rules in it, and name it with --from:"]
    return [f"In {found.layout}, put these rules under [tensors], in place of any for the same names:"]


def _undecided(trials: list[ScoredChange]) -> Iterator[str]:
    """With the values of one key on one line."""
    values: dict[str, list[str]] = {}
    for trial in trials:
        key, _, value = trial.change.partition(" = ")
        values.setdefault(key, []).append(value)
    if values:
        yield "These alternatives score about as well:"
    for key, each in values.items():
        yield f"  {key} = {', '.join(each)}" if each[0] else f"  {key}"
