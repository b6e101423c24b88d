"""Every kind of run folder: how its steps are named, and what marks one as complete. To add one, give it a row."""

import re
from collections.abc import Iterable

from streamconv.core.files import Place
from streamconv.formats.bookkeeping import is_bookkeeping
from streamconv.formats.llmc import runs as llmc_runs
from streamconv.formats.runs import Run, RunFolder, Step, Tracker
from streamconv.formats.subfolders import LATEST, SUFFIXES, model_folder
from streamconv.formats.unfinished import what_it_lacks

_ITERATION = "latest_checkpointed_iteration.txt"
_TRAINERS_STATE = "trainer_state.json"  # the last file that Trainer writes
_LONGEST_TRACKER = 255
_NUMBER = "(?P<number>[0-9]{1,15})"
_COUNTED = "(?:global_?)?steps?|iter(?:ation)?|epoch|checkpoint|ckpt|snapshot"
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_FOLDER = re.compile(rf"(?:.*[-_.])?(?:{_COUNTED})[-_=]?{_NUMBER}")
_FILE = re.compile(rf"(?:.*[-_.])?(?:{_COUNTED}|model|weights)[-_=]?{_NUMBER}(?:{_SUFFIX})")
# Lightning may put a metric after the step, and adds -v1 to a name that is taken.
_LIGHTNING = [re.compile(rf"(?:.*[-_])?{counter}={_NUMBER}(?:[-_].*)?\.ckpt") for counter in ("step", "epoch")]
_MODEL = "model|checkpoint|ckpt|weights"
_FINAL = re.compile(rf"(?P<stem>.*[-_.]|)(?:final|last|latest)(?:[-_](?:{_MODEL}|v[0-9]+))?(?:{_SUFFIX})?")
_SHARE = re.compile(r"(?:^|[-_.])(?:rank|shard|part|[tpmde]p)[-_]?[0-9]")


def _numbered(folder: Place, names: Iterable[str], pattern: re.Pattern[str] | str) -> dict[int, Step]:
    """The steps whose names fit the pattern, each judged by its own files."""
    by_number: dict[int, list[str]] = {}
    for name in names:
        if found := re.fullmatch(pattern, name):
            by_number.setdefault(int(found["number"]), []).append(name)
    return {
        number: Step(first, what_it_lacks(folder / first), tuple(others))
        for number, (first, *others) in by_number.items()
    }


def _tracked(folder: Place, names: list[str], tracker: str) -> str:
    """What the file says, or nothing if the folder has no such file."""
    if tracker not in names or (folder / tracker).is_folder():
        return ""
    return (folder / tracker).open().read(0, _LONGEST_TRACKER).decode(errors="replace").strip()


def _with_tracker(steps: dict[int, Step], name: str, number: int) -> Run:
    """A trainer updates its tracker once every rank has saved, so nothing vouches for a later step."""
    later = {
        n: step._replace(lacks=step.lacks or f"`{name}` names {number}") for n, step in steps.items() if n > number
    }
    return Run(steps | later, Tracker(name, number))


def _iterations(folder: Place, names: list[str], prefix: str) -> Run | None:
    steps = _numbered(folder, names, prefix + _NUMBER)
    tracked = _tracked(folder, names, _ITERATION)
    if tracked == "release" and tracked in names:
        return Run(steps, final=tracked)
    if steps and re.fullmatch(_NUMBER, tracked):
        return _with_tracker(steps, _ITERATION, int(tracked))
    return Run(steps) if steps else None


def _megatron(folder: Place, names: list[str]) -> Run | None:
    return _iterations(folder, names, "iter_")


def _verl(folder: Place, names: list[str]) -> Run | None:
    return _iterations(folder, names, "global_step_") if _ITERATION in names else None


def _trainer(folder: Place, names: list[str]) -> Run | None:
    steps = _numbered(folder, names, f"checkpoint-{_NUMBER}")
    if not steps:
        return None
    marked = {number for number, step in steps.items() if (folder / str(step.model)).has(_TRAINERS_STATE)}
    if marked:  # or else they were copied without it, and the weights must speak for themselves
        for number in steps.keys() - marked:
            steps[number] = steps[number]._replace(lacks=steps[number].lacks or f"no {_TRAINERS_STATE}")
    # Where the weights are not gathered, `save_model` leaves them as it does in a step.
    tag = _tracked(folder, names, LATEST)
    if final := tag if tag in names else model_folder(names):
        return Run(steps, final=final)
    return _with_final(folder, names, steps)


def _deepspeed(folder: Place, names: list[str]) -> Run | None:
    tracker = next((name for name in (LATEST, "latest_universal") if name in names), LATEST)
    tag = _tracked(folder, names, tracker)
    found = _FOLDER.fullmatch(tag) or re.fullmatch(_NUMBER, tag)
    if found:
        steps = _numbered(folder, names, re.escape(tag[: found.start("number")]) + _NUMBER)
        return _with_tracker(steps, tracker, int(found["number"]))
    return Run(_numbered(folder, names, f"global_step{_NUMBER}"), final=tag) if tag in names else None


def _torchtitan(folder: Place, names: list[str]) -> Run | None:
    steps = _numbered(folder, names, f"step-{_NUMBER}")
    return Run(steps) if steps else None


def _lightning(folder: Place, names: list[str]) -> Run | None:
    for pattern in _LIGHTNING:
        if steps := _numbered(folder, names, pattern):
            return _with_final(folder, names, steps)
    return None


def _series(folder: Place, names: list[str]) -> Run | None:
    """Files or folders whose names differ only in numbers. Two such series are two models, so neither is a run."""
    names = [name for name in names if not is_bookkeeping(name) and not name.startswith(".")]
    files = [name for name in names if name.endswith(SUFFIXES) and not _FINAL.fullmatch(name)]
    numbered = [name for name in files if re.search("[0-9]", name)]
    if numbered and all(map(_FILE.fullmatch, numbered)) and (len(numbered) > 1 or len(files) == 1):
        series, pattern = numbered, _FILE
    else:
        series, pattern = [name for name in names if _FOLDER.fullmatch(name) and (folder / name).is_folder()], _FOLDER
    stems = {name[: found.start("number")] for name in series if (found := pattern.fullmatch(name))}
    # In `epoch_1_step_500` both numbers count, while in `seed1_step_500` the first names a run.
    if len({re.sub(f"({_COUNTED})[-_=]?[0-9]+", r"\1", stem) for stem in stems}) != 1 or _SHARE.search(series[0]):
        return None
    steps = _numbered(folder, series, pattern)
    run = _with_final(folder, names, steps)
    if run and pattern is _FILE and 1 < len(steps) >= max(steps):
        return run._replace(may_be_parts=True)
    return run


def _with_final(folder: Place, names: list[str], steps: dict[int, Step]) -> Run | None:
    """The run, with its `last.ckpt` or `model_final.pt`. Several of those leave the choice to the user."""
    first = str(steps[min(steps)].model)
    finals = []
    for found in filter(None, map(_FINAL.fullmatch, names)):
        is_ours = first.startswith(found["stem"]) or re.fullmatch(_MODEL, found["stem"][:-1])  # as `ema_last.pt` is not
        is_model = found[0].endswith(SUFFIXES) or (folder / found[0]).is_folder()
        if is_ours and is_model and not what_it_lacks(folder / found[0]):
            finals.append(found[0])
    return Run(steps, final=next(iter(finals), None)) if len(finals) < 2 else None


def folders_of_the_run(place: Place) -> list[Place]:
    """The folders above a step that is named directly, up to its run's, which may hold its config and tokenizer."""
    above = []
    if model_folder([place.name]):
        place = place.parent
        above.append(place)
    if _FOLDER.fullmatch(place.name):
        above.append(place.parent)
    return above


# The first row that finds a run reads the folder.
RUN_FOLDERS = (
    RunFolder("llm.c run", llmc_runs.find),
    RunFolder("Trainer run", _trainer),
    RunFolder("DeepSpeed run", _deepspeed),
    RunFolder("Megatron run", _megatron),
    RunFolder("verl run", _verl),
    RunFolder("torchtitan run", _torchtitan),
    RunFolder("Lightning run", _lightning),
    RunFolder("numbered checkpoints", _series),
)
