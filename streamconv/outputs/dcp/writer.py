"""Lay out a distributed checkpoint: the chunks' files, `.metadata`, and what the layout's trainer adds."""

from collections import Counter
from functools import partial
from math import prod

from msgspec.structs import replace

from streamconv.core.compact import Derived, Generated
from streamconv.core.file_names import DCP_METADATA
from streamconv.core.names import skeleton
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.core.tensors import Recipe
from streamconv.errors import DestinationError, UsageError
from streamconv.formats.distributed.dcp.save import metadata_pickle
from streamconv.formats.torch.save import FRAME_AT_MOST, require_dtypes
from streamconv.layout.matcher import match
from streamconv.layout.schema import Layout, Renaming
from streamconv.memory import costs
from streamconv.memory.projection import Needs
from streamconv.model.model import Model
from streamconv.outputs.dcp.files import chunks_by_tensor, packed
from streamconv.outputs.dcp.grids import ChunkGrid, ChunkSizes, Division, cut
from streamconv.outputs.dcp.megatron import MEGATRON
from streamconv.outputs.dcp.torchtitan import TORCHTITAN
from streamconv.outputs.dcp.trainer import Setup, Trainer
from streamconv.outputs.hf_folder import DEFAULT_SHARD_SIZE, with_side_files
from streamconv.outputs.side_file_edits import assignments_of, notes_on_lost_metadata, redacted_metadata
from streamconv.outputs.side_files import SideFiles, plan_side_files
from streamconv.outputs.summary import describe_tensors
from streamconv.outputs.target import Target, make_target, state_dict_of
from streamconv.outputs.writer import LaidOut, WriteJob
from streamconv.support import limits
from streamconv.support.text import file_size


def _for_pytorch(job: WriteJob, _: SideFiles) -> Setup:
    """`torch.distributed.checkpoint.load` takes any names as they are, but a module may ask for others."""
    model, target = job.model, job.target
    has_saved_names = model.has_class and not target.renaming and (target.layout is None or target.layout.is_hf)
    if has_saved_names and (other := next((name for name in model.binding.names if name not in model.tensors), None)):
        text = (
            f"The tensors have the names that save_pretrained() writes. A loaded {model.model_class} uses other "
            "names, such as"
        )
        return Setup(notes=[Note("names", f"{text} {other}, so it cannot load this checkpoint directly.")])
    return Setup()


TRAINERS = (MEGATRON, TORCHTITAN, Trainer(name="PyTorch", is_for=lambda _: True, set_up=_for_pytorch))


def _trainer_of(layout: Layout | None) -> Trainer:
    return next(trainer for trainer in TRAINERS if trainer.is_for(layout)) if layout else TRAINERS[-1]


def target_of(model: Model, to: list[Layout] | Renaming) -> Target:
    """The model's tensors under the names that the layout's trainer asks for."""
    return _trainer_of(to[0]).target_of(model, to) if isinstance(to, list) and to else make_target(model, to)


def lay_out(job: WriteJob) -> LaidOut:
    """The files of the checkpoint, in a folder with the model's configs and its tokenizer."""
    if job.model.components:
        cause = "a distributed checkpoint stores one model, but the source has weights in these components:"
        advice = "Set SRC to the weights of one component, or remove --format."
        raise DestinationError(job.destination or "DST", cause, advice, list(job.model.components))
    tensors, trainer = state_dict_of(job.model, job.target), _trainer_of(job.target.layout)
    require_dtypes(job.destination or "DST", tensors)
    side = plan_side_files(job)
    setup = trainer.set_up(job, side)

    limit = job.options.max_shard_size or DEFAULT_SHARD_SIZE
    files = packed(_grids(tensors, job.target.layout, trainer, limit), setup.objects, trainer.subfolder, limit)
    metadata = Generated(partial(metadata_pickle, partial(chunks_by_tensor, files), setup.objects))
    folder = with_side_files(job, side, list(files), metadata=[])
    side_files = [replace(file, name=trainer.subfolder + file.name) for file in folder.side_files]
    side_files += [*setup.side_files, SideFile(trainer.subfolder + DCP_METADATA, metadata)]
    strings, _ = redacted_metadata(job.model, assignments_of(job.model, job.options))
    chunks = sum(file.chunk_count for file in files)
    return replace(
        folder,
        side_files=list({file.name: file for file in side_files}.values()),
        subfolder=trainer.subfolder,
        result=[f"a distributed checkpoint for {trainer.name}: {describe_tensors(job.model, job.target)}"],
        settings=setup.settings,
        run=setup.run,
        notes=folder.notes + notes_on_lost_metadata(job.writer.name, strings) + setup.notes,
        needs=Needs(held=costs.CHUNK_GRID * len(tensors) + costs.DCP_FILE * len(files)),
        reopening=costs.DCP_BUFFERS + costs.DCP_ENTRY * len(tensors) + costs.REOPENING_A_CHUNK * chunks,
    )


def _grids(tensors: dict[str, Recipe], layout: Layout | None, trainer: Trainer, limit: int) -> list[ChunkGrid]:
    """A layout's rules say which axes are stacks. Hugging Face's tensors may be stacked in any way, or not at all."""
    rules = match(layout, tensors).rules if layout and not layout.is_hf else {}
    size = sum(tensor.nbytes for tensor in tensors.values())
    sizes = ChunkSizes.of_model(size, room=limit - FRAME_AT_MOST)
    if size > limits.DCP_FILES * max(limit, sizes.most):
        cause = f"{file_size(limit)} would split {file_size(size)} of weights into more than {limits.DCP_FILES:,} files"
        raise UsageError("--max-shard-size", cause, "Use a larger --max-shard-size, or remove the option.")

    stacks = Derived(tensors, lambda name: len(rules[name].rule.stack) if name in rules else 0)
    alike = Counter[str]()
    for name, tensor in tensors.items():
        alike[skeleton(name)] += prod(tensor.shape[: stacks[name]])

    def division(name: str) -> Division:
        rule = rules[name].rule if name in rules else None
        has_halves = bool(rule and len(rule.joined_pieces) == 2 and rule.groups == 1 and not rule.transpose)
        return Division(stacks[name], alike[skeleton(name)], has_halves, trainer.divided_axes(name))

    return [cut(tensor, division(name), sizes) for name, tensor in tensors.items()]
