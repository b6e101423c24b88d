"""The other weights in a run folder: a final model, a sign that the newest step is not the newest, or neither."""

import re
from typing import NamedTuple

from streamconv.core.file_roles import WEIGHTS_SUFFIXES
from streamconv.core.files import Place
from streamconv.core.notes import Note
from streamconv.errors import SourceError
from streamconv.formats.runs import Run
from streamconv.formats.subfolders import leads_to_weights, visible_names
from streamconv.formats.torch.archives import ZipArchive
from streamconv.formats.torch.objects import attributes
from streamconv.formats.unfinished import what_it_lacks

COUNTER = "(?:global_?)?steps?|iter(?:ation)?|epoch|checkpoint|ckpt|snapshot"
SUFFIX = "|".join(map(re.escape, WEIGHTS_SUFFIXES))
# A copy that a trainer keeps beside the weights that it trains.
ASIDE = re.compile(r"(?<![a-z])(?:best|ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_MODEL = "model|checkpoint|ckpt|weights"
_LAST = r"(?<![a-z])(?:final|last|latest)(?![a-z])"
_FINAL = re.compile(rf"(?P<stem>.*[-_.]|){_LAST}(?:[-_](?:{_MODEL}|v[0-9]+))?")
_COUNT = re.compile(rf"(?P<counter>{COUNTER})[-_=]?(?P<number>[0-9]{{1,15}})")
_STATE = re.compile(r"optim|sched|scaler|rng")


class Siblings(NamedTuple):
    finals: list[str]  # each outranks the steps
    rivals: list[str]  # each may be newer than the newest step, or be the model that is meant
    notes: list[Note]  # on the rest


def survey(folder: Place, run: Run) -> Siblings:
    """Where a tracker names the model, nothing beside it has a say."""
    own = {run.final, *(name for step in run.steps.values() for name in (step.model, *step.rivals))}
    found = Siblings(finals=[], rivals=[], notes=[])
    passed_over = []
    for name in visible_names(folder):
        if name in own or _STATE.search(name) or not _has_weights(folder / name):
            continue
        if run.tracker or ASIDE.search(name):
            passed_over.append(name)
        elif not _is_final(name, run):
            (found.rivals if _is_a_rival(name, run) else passed_over).append(name)
        elif fault := what_it_lacks(folder / name) or _is_stale(folder, name, run):
            found.notes.append(Note("source", f"{folder / name} is passed over: {fault}."))
        else:
            found.finals.append(name)
    if passed_over:
        found.notes.append(Note("source", f"Also in {folder}, and not read: {', '.join(passed_over[:10])}"))
    return found


def _has_weights(place: Place) -> bool:
    try:
        return leads_to_weights(place) if place.is_folder() else place.name.endswith(WEIGHTS_SUFFIXES)
    except SourceError:  # not ours to list
        return False


def _newest(run: Run) -> str:
    return "" if run.newest is None else str(run.steps[run.newest].model)


def _is_final(name: str, run: Run) -> bool:
    """Such as `final/`, `last.ckpt`, or `gpt.pt` and `gpt_final.pt` beside `gpt_step_100.pt`."""
    bare, step = re.sub(f"(?:{SUFFIX})$", "", name), _newest(run)
    if found := _FINAL.fullmatch(bare):
        return step.startswith(found["stem"]) or bool(re.fullmatch(_MODEL, found["stem"][:-1]))
    return bare == "model" or (run.has_files and bool(re.match(rf"{re.escape(bare)}[-_.]?(?:{COUNTER}|[0-9])", step)))


def _is_a_rival(name: str, run: Run) -> bool:
    """An export in a folder of its own, such as `hf/` or `hf-step-100/` of a step that is there, is none."""
    if name.startswith("tmp") or name.endswith("tmp"):  # a save that is under way
        return False
    if re.search(_LAST, name) or (run.has_files and name.endswith(WEIGHTS_SUFFIXES)):
        return True
    counts, own = list(_COUNT.finditer(name)), list(_COUNT.finditer(_newest(run)))
    if not counts or not own or run.newest is None:
        return False
    is_comparable = (counts[-1]["counter"] == "epoch") == (own[-1]["counter"] == "epoch")
    return not is_comparable or int(counts[-1]["number"]) > run.newest


def _is_stale(folder: Place, name: str, run: Run) -> str | None:
    """Lightning rewrites `last.ckpt` only when the same callback saves a step, and a run may have several."""
    if not name.endswith(".ckpt") or run.newest is None:
        return None
    last, newest = _global_step(folder / name), _global_step(folder / _newest(run))
    return f"it is of step {last}" if last is not None and newest is not None and last < newest else None


def _global_step(place: Place) -> int | None:
    try:
        file = place.open()
        step = attributes(ZipArchive(file, 0, file.size).root).get("global_step")
    except SourceError:  # a folder of ranks, or a fault that reading it will name
        return None
    return step if isinstance(step, int) else None
