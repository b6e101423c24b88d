"""Gather parameters from every rank's file, opened a few at a time so that a thousand ranks need little memory."""

from functools import partial
from typing import Any, NamedTuple

from streamconv.core.checksums import Checksums
from streamconv.core.files import File, Place
from streamconv.core.tensors import Stored
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.distributed.deepspeed import files, partitions, states
from streamconv.formats.distributed.deepspeed.files import Tag
from streamconv.formats.distributed.rank_set import ONE_SAVE, require_ranks, require_same_save
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.file import open_archive
from streamconv.formats.torch.objects import attributes
from streamconv.storage.read_ahead import read_each

_BYTES_A_VECTOR = 250


class Gathered(NamedTuple):
    tensors: dict[str, Stored]  # by their names in the model file
    files: list[File]  # in the order of the ranks
    checksums: Checksums
    memory: int  # that parsing took
    step: float | None = None  # the optimizer's own count


def masters(tag: Tag, model: Archive, *, stage_3: bool) -> Gathered:
    """The trained parameters, from the optimizer files. `model` is the first model file, which names them."""
    top = attributes(model.root)
    if not isinstance(top.get("param_shapes"), list):
        cause = "has no list of param_shapes, so nothing says which master weight is which"
        raise SourceError(model.file, cause, states.USE_ITS_TOOLS)
    groups = [states.shapes(model.file, saved) for saved in top["param_shapes"]]
    ranks, opened, memory = _optimizer_states(tag, model, stage_3=stage_3)
    first = ranks[0]
    if len(first.groups) != len(groups) or len(first.gaps or groups) != len(groups):
        cause = f"is of another run than {model.file}: it has {len(first.groups)} groups, and not {len(groups)}"
        raise SourceError(opened[0], cause, ONE_SAVE)
    if stage_3:
        every_group = [*groups, states.shapes(model.file, top.get("frozen_param_shapes") or {})]
        every_shape = [shape for group in every_group for shape in group.values()]
        partitions.require_room_for_slices(tag.folder, every_shape, len(ranks))
    tensors: dict[str, Stored] = {}
    for number, shapes in enumerate(groups):
        vectors = [rank.groups[number] for rank in ranks]
        if stage_3:
            tensors |= partitions.sliced(shapes, vectors)
        else:
            tensors |= partitions.end_to_end(shapes, first.gaps[number] if first.gaps else None, vectors)
    checksums = Checksums(*(rank.checksums for rank in ranks))
    memory += _BYTES_A_VECTOR * len(groups) * len(ranks)
    return Gathered(tensors, opened, checksums, memory, first.marks.get(states.STEP))


def _optimizer_states(
    tag: Tag, model: Archive, *, stage_3: bool
) -> tuple[list[states.OptimizerState], list[File], int]:
    name_of = partial(files.optimizer_name, tag.optimizer_prefix())
    top = attributes(model.root)
    if not tag.folder.has(name_of(0)):
        if not tag.optimizer_ranks:
            raise _no_optimizer_files(model.file, stage_3=stage_3)
        stated = top.get("dp_world_size")
        require_ranks(tag.folder, max(stated, 1) if isinstance(stated, int) else 1, name_of, tag.optimizer_ranks)

    def read_rank(place: Place) -> tuple[Archive, states.OptimizerState]:
        archive = open_archive(place.open())
        states.refuse_if_renamed(archive.file, place.name)
        return archive, states.optimizer_state(archive, stage_3=stage_3)

    archive, first = read_rank(tag.folder / name_of(0))
    require_ranks(tag.folder, first.world, name_of, tag.optimizer_ranks)
    if own := states.settings(attributes(archive.root)):
        require_same_save(archive.file, own, model.file, states.settings(top) or own)
    ranks, opened, memory = [first], [archive.file], archive.memory
    others = (tag.folder / name_of(rank) for rank in range(1, first.world))
    for archive, state in read_each(others, read_rank, memory=lambda read: read[0].memory):
        require_same_save(archive.file, state.marks, name_of(0), first.marks)
        ranks.append(state._replace(marks={}, gaps=None))  # only the first rank's are needed
        opened.append(archive.file)
        memory = max(memory, archive.memory)
    return ranks, opened, memory


def _no_optimizer_files(model: File, *, stage_3: bool) -> SourceError:
    if stage_3:
        cause = "is of ZeRO stage 3, so it holds empty placeholders. The weights are in *_optim_states.pt"
        advice = "Name the folder, such as global_step100, that has every rank's files."
        return SourceError(model, f"{cause}, and none lies beside it", advice)
    advice = "Copy them from every rank into its folder, or leave out --master-weights."
    return ReadOptionError(model, "has no *_optim_states.pt beside it, which hold the master weights", advice)


def frozen(tag: Tag, model: Archive, world: int) -> Gathered:
    """Stage 3's frozen parameters, from the model files. These are read even if there are none, for their steps."""
    require_ranks(tag.folder, world, files.model_name, tag.model_ranks)
    first = attributes(model.root)
    shapes = states.shapes(model.file, first.get("frozen_param_shapes") or {})
    marks = _marks(model.file, first)
    fragments: dict[str, list[states.Vector]] = {name: [] for name in shapes}
    opened, checksums, memory = [], Checksums(), 0

    def read_rank(place: Place) -> tuple[Archive, list[states.Vector]]:
        archive = model if place.name == files.model_name(0) else open_archive(place.open())
        top = attributes(archive.root)
        require_same_save(archive.file, _marks(archive.file, top), files.model_name(0), marks)
        if shapes or archive is model:  # only rank 0's records the ties
            states.refuse_if_renamed(archive.file, place.name)
        saved = attributes(top.get("frozen_param_fragments"))
        return archive, [states.vector(f"its fragment of {name}", saved.get(name), archive) for name in shapes]

    places = (tag.folder / files.model_name(rank) for rank in range(world))
    for archive, vectors in read_each(places, read_rank, memory=lambda read: read[0].memory):
        for name, vector in zip(shapes, vectors, strict=True):
            fragments[name].append(vector)
        opened.append(archive.file)
        checksums.extend(archive.checksums)
        memory = max(memory, archive.memory)
    tensors: dict[str, Stored] = {}
    for name, shape in shapes.items():
        tensors |= partitions.sliced({name: shape}, fragments.pop(name))
    return Gathered(tensors, opened, checksums, memory)


def _marks(file: File, top: dict[Any, Any]) -> dict[str, Any]:
    """What a model file records of its save, with each parameter's shape and place."""
    marks = states.model_marks(top)
    groups = top.get("param_shapes")
    for number, group in enumerate(groups if isinstance(groups, list) else []):
        for at, (name, shape) in enumerate(states.shapes(file, group).items()):
            marks[f"parameter {at} of group {number}"] = (name, shape)
    return marks | {"number of frozen parameters": len(attributes(top.get("frozen_param_shapes")))}
