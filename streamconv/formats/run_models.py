"""Which model a run folder gives: its own, a final one, or a step. Where other weights leave a doubt, none."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import folders, runs, siblings, table
from streamconv.formats.bookkeeping import NoWeightsError, is_placeholder
from streamconv.formats.run_folders import require_not_stale
from streamconv.formats.subfolders import LATEST, NAME_ONE, leads_to_weights
from streamconv.options import Options


class RunModels(Struct, frozen=True, kw_only=True):
    kind: str
    folder: Place
    run: runs.Run
    options: Options
    open_below: Callable[[Place, Options], Checkpoint]  # a file or a folder in it, whatever that is
    candidate_at: folders.CandidateAt
    read_file: folders.ReadFile

    def chosen(self) -> Checkpoint:
        has_usual_name = folders.usual_name(self.folder) is not None
        if has_usual_name and (own := self._own_model()):
            return self._as_final(own)
        if self.options.step is not None or not self.run.is_surveyed:
            return self._step()

        finals, rivals, notes = siblings.survey(self.folder, self.run)
        if self.options.master_weights:  # which only a trainer's own saves have
            finals = []
        if len(finals) == 1:
            return self._as_final(self.open_below(self.folder / finals[0], self.options))
        if finals:
            raise self._doubt(finals)
        if not has_usual_name and not self.run.has_files and (own := self._own_model()):
            if not self._is_the_same_model(own):
                raise self._doubt([own.place.name])
            return self._as_final(own)
        if any(map(self._may_be_a_model, rivals)):
            raise self._doubt(rivals)
        step = self._step()
        return replace(step, notes=[*step.notes, *notes])

    def _step(self) -> Checkpoint:
        """What the trainer itself would go on from, or else the step that was asked for."""
        run, asked = self.run, self.options.step
        if run.final and (asked is None or not run.steps):
            return self._as_final(self.open_below(self.folder / run.final, self.options))
        inside = replace(self.options, step=None)
        return runs.read(self.kind, self.folder, run, asked, lambda place: self.open_below(place, inside))

    def _as_final(self, checkpoint: Checkpoint) -> Checkpoint:
        require_not_stale(checkpoint.folder, self.folder)
        return runs.with_steps_passed_over(checkpoint, self.folder, self.run)

    def _own_model(self) -> Checkpoint | None:
        """The model beside a trainer's steps or ranks, unless the options ask for what only those have."""
        if self.options.step is not None or self.options.master_weights:
            return None
        has_ranks = self.folder.has(LATEST)
        try:
            model = folders.find(self.folder, self.candidate_at, self.read_file)
        except NoWeightsError:
            if not has_ranks:
                raise
            return None
        return None if model and has_ranks and _was_not_gathered(model) else model

    def _is_the_same_model(self, own: Checkpoint) -> bool:
        """Whether a file of the user's own naming is the final model: one with the tensors of the steps, if any."""
        run = self.run
        if not run.steps and not (run.final and leads_to_weights(self.folder / run.final)):
            return True
        if siblings.ASIDE.search(own.place.name):
            return False
        try:
            return self._step().tensors.keys() == own.tensors.keys()
        except SourceError:
            return False

    def _may_be_a_model(self, name: str) -> bool:
        """False for a file of data, or of training state under a name of the user's own."""
        if (self.folder / name).is_folder():
            return True
        candidate = self.candidate_at(self.folder / name)
        try:
            return table.format_of(candidate) is not None and bool(self.read_file(candidate).tensors)
        except SourceError as error:
            return not isinstance(error, NoWeightsError)

    def _doubt(self, others: list[str]) -> SourceError:
        cause = f"holds several checkpoints: {self.run.final or 'its steps'}, and these:"
        advice = "Name the one you mean as the source, or give --step." if self.run.steps else NAME_ONE
        return runs.refusal(self.kind, self.run, self.folder, cause, advice, others)


def _was_not_gathered(model: Checkpoint) -> bool:
    """Whether it is what some trainers write beside ZeRO-3's ranks: no tensors, or empty placeholders."""
    return not model.tensors or any(is_placeholder(name, tensor) for name, tensor in model.tensors.items())
