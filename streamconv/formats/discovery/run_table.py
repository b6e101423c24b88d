"""The table of run folders: how each trainer names its steps, and what marks a step as complete.

To add a trainer, write a function that returns a `TrainingRun`, and give it a row in `RUN_FOLDERS`.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from streamconv.core.file_names import RELEASE, TRACKER, WEIGHTS_SUFFIXES, is_bookkeeping
from streamconv.core.files import Place
from streamconv.errors import ReadOptionError
from streamconv.formats.discovery import verl
from streamconv.formats.discovery.completeness import why_incomplete
from streamconv.formats.discovery.subfolders import (
    LATEST,
    inner_folder,
    model_folder,
)
from streamconv.formats.llmc.header import MODEL_FILE

COUNTER = "(?:global_?)?steps?|iter(?:ation)?|epoch|checkpoint|ckpt|snapshot"
SUFFIX = "|".join(map(re.escape, WEIGHTS_SUFFIXES))
# A copy that a trainer keeps in addition to the weights that it trains.
ASIDE = re.compile(r"(?<![a-z])(?:best|ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


_LLMC_MARKER = re.compile(r"DONE_(\d{8})")
_TRAINERS_STATE = "trainer_state.json"  # the last file that Trainer writes
_GLOBAL_STEP, _BEFORE_THE_LOG = re.compile(rb'"global_step"\s*:\s*([0-9]{1,15})'), 1 << 16  # its keys are sorted
_LITGPT_CONFIG = "model_config.yaml"  # which litgpt writes after the weights
_LONGEST_TRACKER = 1024
_NUMBER = "(?P<number>[0-9]{1,15})"
_STEP = rf"(?:{COUNTER})[-_=]?{_NUMBER}"
_FOLDER = re.compile(rf"(?:.*[-_.])?{_STEP}")
_FILE = re.compile(rf"(?:.*[-_.])?(?:{COUNTER}|model(?:_pg)?|weights)[-_=]?{_NUMBER}(?:{SUFFIX})")
# Lightning may put metrics after the step, one of which may be `loss_step`, and adds -v1 to a name that is taken.
_LIGHTNING = [
    re.compile(rf"(?:.*?(?:-|[0-9]_))??step={_NUMBER}(?:[-_].*)?\.ckpt"),
    re.compile(rf"(?:.*?[-_])??epoch={_NUMBER}(?:[-_].*)?\.ckpt"),
    re.compile(rf"[^=]*_step={_NUMBER}(?:[-_].*)?\.ckpt"),
]
_SHARE = re.compile(r"(?:^|[-_.])(?:rank|shard|part|[tpmde]p)[-_]?[0-9]")


class Step(NamedTuple):
    """One checkpoint that was saved during a run."""

    model: str | None  # the file or folder to open, if it is there
    lacks: str | None = None  # why it is incomplete, if it is
    rivals: tuple[str, ...] = ()  # others with the same number, which another run must have left

    @property
    def state(self) -> str:
        if self.rivals:
            return f"saved more than once: {self.model}, {', '.join(self.rivals)}"
        return f"incomplete: {self.lacks}" if self.lacks else "complete"


class Tracker(NamedTuple):
    """The file in which a trainer names the step that it would resume from."""

    name: str
    text: str
    step: int | None  # None unless the text is that of a step


class TrainingRun(NamedTuple):
    """The steps that were found in a run folder, by number, and what its trainer says about them."""

    steps: dict[int, Step]
    tracker: Tracker | None = None
    final: str | None = None  # the subfolder that the trainer itself prefers to any step
    may_be_parts: bool = False  # as `model_0.pt` and `model_1.pt` may be of one model
    is_surveyed: bool = True  # other weights in the folder may be its final model, or newer than its steps

    @property
    def newest(self) -> int | None:
        """The number of the newest complete step, if there is one."""
        return max((number for number, step in self.steps.items() if not step.lacks), default=None)

    @property
    def has_files(self) -> bool:
        """Whether its steps are files, rather than folders."""
        return any(step.model and step.model.endswith(WEIGHTS_SUFFIXES) for step in self.steps.values())

    @property
    def states(self) -> dict[int, str]:
        return {number: self.steps[number].state for number in sorted(self.steps)}


class RunFolder(NamedTuple):
    """A row of `RUN_FOLDERS`: one trainer's way of arranging its steps."""

    name: str
    find: Callable[[Place, list[str]], TrainingRun | None]  # takes a folder and its names; None for another kind


class RunError(ReadOptionError):
    """No step can be read as asked, though the steps can still be listed."""

    kind: str  # the name of the run folder's row
    steps: dict[int, str]


def run_error(
    kind: str, run: TrainingRun, where: object, cause: str, advice: str, details: list[str] | None = None
) -> RunError:
    """Return a `RunError` for this run. Its details list the steps, unless others are given."""
    if details is None:
        details = [f"step {number}: {state}" for number, state in run.states.items()]
    error = RunError(where, cause, advice, details)
    error.kind, error.steps = kind, run.states
    return error


def _numbered(folder: Place, names: Iterable[str], pattern: re.Pattern[str] | str) -> dict[int, Step]:
    """The steps whose names match the pattern, each checked for completeness."""
    by_number: dict[int, list[str]] = {}
    for name in names:
        if found := re.fullmatch(pattern, name):
            by_number.setdefault(int(found["number"]), []).append(name)
    return {
        number: Step(first, why_incomplete(folder / first), tuple(others))
        for number, (first, *others) in by_number.items()
    }


def _tracked(folder: Place, names: list[str], tracker: str) -> str | None:
    """The text of a tracker file without any leading path, or None if the folder has no such file."""
    if tracker not in names or (folder / tracker).is_folder():
        return None
    text = (folder / tracker).open().read(0, _LONGEST_TRACKER).decode("utf-8-sig", errors="replace")
    return text.strip().replace("\\", "/").rstrip("/").rpartition("/")[2]


def _with_tracker(steps: dict[int, Step], name: str, text: str, number: int) -> TrainingRun:
    """A run whose steps after the tracked one are incomplete: trainers update the tracker once all ranks have saved."""
    later = {
        n: step._replace(lacks=step.lacks or f"`{name}` still points to {text}")
        for n, step in steps.items()
        if n > number
    }
    return TrainingRun(steps | later, Tracker(name, text, number))


def _iterations(folder: Place, names: list[str], prefix: str) -> TrainingRun | None:
    steps = _numbered(folder, names, prefix + _NUMBER)
    text = _tracked(folder, names, TRACKER)
    if text == RELEASE and text in names:
        return TrainingRun(steps, Tracker(TRACKER, text, None), final=text)
    if not steps:
        return None
    if text is None:
        return TrainingRun(steps)
    if re.fullmatch(_NUMBER, text):
        return _with_tracker(steps, TRACKER, text, int(text))
    return TrainingRun(steps, Tracker(TRACKER, text, None))


def _llmc(folder: Place, names: list[str]) -> TrainingRun | None:
    models = {int(found[1]): found[0] for found in map(MODEL_FILE.fullmatch, names) if found}
    marked = {int(found[1]) for found in map(_LLMC_MARKER.fullmatch, names) if found}
    listed = {number: Step(None, lacks="no model file") for number in marked}
    for number, name in models.items():
        listed[number] = Step(name) if number in marked else Step(name, lacks="no DONE marker")
    return TrainingRun(listed, is_surveyed=False) if listed else None


def _megatron(folder: Place, names: list[str]) -> TrainingRun | None:
    return _iterations(folder, names, "iter_")


def _verl(folder: Place, names: list[str]) -> TrainingRun | None:
    return _iterations(folder, names, "global_step_") if TRACKER in names else None


def _verls_model(folder: Place, names: list[str]) -> TrainingRun | None:
    inner = verl.weights_folder(folder, names)
    return TrainingRun({}, final=inner, is_surveyed=False) if inner else None


def _trainer(folder: Place, names: list[str]) -> TrainingRun | None:
    steps = _numbered(folder, names, f"checkpoint-{_NUMBER}")
    if not steps:
        return None
    marked = {number for number, step in steps.items() if (folder / str(step.model)).has(_TRAINERS_STATE)}
    if marked:  # or else they were copied without it, and only their weights files are checked
        for number in steps.keys() - marked:
            steps[number] = steps[number]._replace(lacks=steps[number].lacks or f"no {_TRAINERS_STATE}")
    # Where the weights are not gathered, `save_model` leaves them as it does in a step.
    tag = _tracked(folder, names, LATEST)
    return TrainingRun(steps, final=tag if tag in names else model_folder(names))


def _deepspeed(folder: Place, names: list[str]) -> TrainingRun | None:
    tracker = next((name for name in (LATEST, "latest_universal") if name in names), LATEST)
    tag = _tracked(folder, names, tracker)
    if tag is None:
        return None
    found = re.fullmatch(rf"(?P<stem>(?:.*[^0-9])?){_NUMBER}", tag)
    if found is None or found["stem"] == "pytorch_model_":  # accelerate numbers its models so
        steps = _numbered(folder, names, f"global_step{_NUMBER}")
        return TrainingRun(steps, Tracker(tracker, tag, None), final=tag if tag in names else None)
    alike = "[0-9]+".join(map(re.escape, re.split("[0-9]+", found["stem"])))
    steps, number = _numbered(folder, names, alike + _NUMBER), int(found["number"])
    if tag not in names:
        return TrainingRun(steps, Tracker(tracker, tag, None))
    return _with_tracker(steps | {number: Step(tag, why_incomplete(folder / tag))}, tracker, tag, number)


def _litgpt(folder: Place, names: list[str]) -> TrainingRun | None:
    saves = [name for name in names if re.fullmatch(f"step-{_NUMBER}|final", name) and (folder / name).is_folder()]
    if not any(each.startswith("lit_model.pth") for name in saves[:2] for each in (folder / name).names()):
        return None
    steps = _numbered(folder, names, f"step-{_NUMBER}")
    for number, step in steps.items():
        if not step.lacks and not (folder / str(step.model)).has(_LITGPT_CONFIG):
            steps[number] = step._replace(lacks=f"no {_LITGPT_CONFIG}")
    run = TrainingRun(steps)
    # If a step is complete, `final` is checked for completeness later, as any trainer's final model is.
    return run._replace(final="final") if run.newest is None and "final" in saves else run


def _torchtitan(folder: Place, names: list[str]) -> TrainingRun | None:
    steps = _numbered(folder, names, f"step-{_NUMBER}")
    return TrainingRun(steps) if steps else None


def _lightning(folder: Place, names: list[str]) -> TrainingRun | None:
    saved = [name for name in names if any(pattern.fullmatch(name) for pattern in _LIGHTNING)]
    series = _one_series({name: re.split("(?:epoch|step)=", name)[0] for name in saved})
    for pattern in _LIGHTNING:
        if steps := _numbered(folder, series, pattern):
            return TrainingRun(steps)
    return None


def _series(folder: Place, names: list[str]) -> TrainingRun | None:
    """Files, or else folders, whose names differ only in their counters."""
    for pattern in (_FILE, _FOLDER):
        stems = {}
        for found in filter(None, map(pattern.fullmatch, names)):
            if found[0].startswith((".", "tmp_step_")) or is_bookkeeping(found[0]):  # NeMo-RL is still saving that
                continue
            if (folder / found[0]).is_folder() == (pattern is _FOLDER) and not _SHARE.search(found[0]):
                # In `epoch_1_step_500` both numbers count, while in `seed1_step_500` the first names a run.
                stems[found[0]] = re.sub(f"({COUNTER})[-_=]?[0-9]+", r"\1", found[0][: found.start("number")])
        if series := _one_series(stems):
            may_be_parts = pattern is _FILE and not re.search("step|iter|epoch", series[0])
            return TrainingRun(_numbered(folder, series, pattern), may_be_parts=may_be_parts)
    return None


def _one_series(stems: dict[str, str]) -> list[str]:
    """The names of the only stem, or of the only one that has several. Two series are two models, and no run."""
    by_stem: dict[str, list[str]] = {}
    for name, stem in stems.items():
        by_stem.setdefault(stem, []).append(name)
    groups = [names for stem, names in by_stem.items() if not ASIDE.search(stem)] or list(by_stem.values())
    if len(groups) > 1:
        groups = [names for names in groups if len(names) > 1]
    return groups[0] if len(groups) == 1 else []


def _inner(folder: Place, names: list[str]) -> TrainingRun | None:
    inner = inner_folder(folder, names)
    return TrainingRun({}, final=inner) if inner else None


def require_not_stale(final: Place, folder: Place) -> None:
    """Refuse the model in `final` if Trainer saved it before the newest complete step of the run in `folder`."""
    state = final.find(_TRAINERS_STATE) or folder.find(_TRAINERS_STATE)
    recorded = _GLOBAL_STEP.search(state.read(0, _BEFORE_THE_LOG)) if state else None
    run = _trainer(folder, folder.names()) if recorded else None
    if recorded and run and run.newest is not None and int(recorded[1]) < run.newest:
        cause = (
            f"the final model was saved at step {int(recorded[1])}, according to {state}, but the checkpoints go up "
            f"to step {run.newest}. Either training resumed after that model was saved, or two runs shared the folder"
        )
        advice = (
            f"For the newest step, pass {folder / str(run.steps[run.newest].model)} as the source. "
            "For the final model, pass its weights file."
        )
        raise run_error("Trainer run", run, folder, cause, advice, details=[])


def folders_of_the_run(place: Place) -> list[Place]:
    """Return the parents of a step, up to its run folder. They may hold the step's config and tokenizer."""
    above = []
    if model_folder([place.name]):
        place = place.parent
        above.append(place)
    if re.fullmatch(_STEP, place.name):
        above.append(place.parent)
    return above


# The first row that finds a run reads the folder.
RUN_FOLDERS = (
    RunFolder("llm.c run", _llmc),
    RunFolder("Trainer run", _trainer),
    RunFolder("DeepSpeed run", _deepspeed),
    RunFolder("Megatron run", _megatron),
    RunFolder("verl run", _verl),
    RunFolder("litgpt run", _litgpt),
    RunFolder("torchtitan run", _torchtitan),
    RunFolder("Lightning run", _lightning),
    RunFolder("numbered checkpoints", _series),
    RunFolder("verl's folder", _verls_model),
    RunFolder("a trainer's folder", _inner),
)
