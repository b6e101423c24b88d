"""Gather parameters from every rank's file, opened a few at a time so that a thousand ranks need little memory."""

from functools import partial
from typing import Any, NamedTuple

from streamconv.core.files import File, Place
from streamconv.core.tensors import Stored
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.distributed.deepspeed import files, partitions, states
from streamconv.formats.distributed.deepspeed.files import Tag
from streamconv.formats.distributed.rank_set import ONE_SAVE, Rank, RankSet, require_same_save
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.file import open_archive
from streamconv.formats.torch.objects import attributes

_BYTES_A_VECTOR = 250


class Gathered(NamedTuple):
    tensors: dict[str, Stored]  # by their names in the model file
    ranks: RankSet
    memory: int  # that parsing took
    step: float | None = None  # the optimizer's own count


def masters(tag: Tag, model: Archive, *, stage_3: bool) -> Gathered:
    """The trained parameters, from the optimizer files. `model` is the first model file, which names them."""
    top = attributes(model.root)
    if not isinstance(top.get("param_shapes"), list):
        cause = "has no list of param_shapes, so nothing says which master weight is which"
        raise SourceError(model.file, cause, states.USE_ITS_TOOLS)
    groups = [states.shapes(model.file, saved) for saved in top["param_shapes"]]
    ranks, rank_0 = _optimizer_ranks(tag, model, stage_3=stage_3)
    held = [state.groups for state in ranks.read(partial(_read_optimizer, stage_3=stage_3), rank_0)]
    first = rank_0.content
    if len(first.groups) != len(groups) or len(first.gaps or groups) != len(groups):
        cause = f"is of another run than {model.file}: it has {len(first.groups)} groups, and not {len(groups)}"
        raise SourceError(rank_0.file, cause, ONE_SAVE)
    if stage_3:
        every_group = [*groups, states.shapes(model.file, top.get("frozen_param_shapes") or {})]
        every_shape = [shape for group in every_group for shape in group.values()]
        partitions.require_room_for_slices(tag.folder, every_shape, len(ranks))
    tensors: dict[str, Stored] = {}
    for number, shapes in enumerate(groups):
        vectors = [own[number] for own in held]
        if stage_3:
            tensors |= partitions.sliced(shapes, vectors)
        else:
            tensors |= partitions.end_to_end(shapes, first.gaps[number] if first.gaps else None, vectors)
    memory = ranks.memory + _BYTES_A_VECTOR * len(groups) * len(ranks)
    return Gathered(tensors, ranks, memory, rank_0.identity.get(states.STEP))


def _optimizer_ranks(tag: Tag, model: Archive, *, stage_3: bool) -> tuple[RankSet, Rank[states.OptimizerState]]:
    """The set of optimizer files, and the first of them, which says how many there are."""
    name_of = partial(files.optimizer_name, tag.optimizer_prefix())
    top = attributes(model.root)
    if not tag.folder.has(name_of(0)):
        if not tag.optimizer_files:
            raise _no_optimizer_files(model.file, stage_3=stage_3)
        stated = top.get("dp_world_size")
        RankSet.find(tag.folder, max(stated, 1) if isinstance(stated, int) else 1, name_of)  # which refuses
    place = tag.folder / name_of(0)
    archive = open_archive(place.open())
    first = states.optimizer_rank(place, archive, stage_3=stage_3)
    ranks = RankSet.find(tag.folder, first.content.world, name_of, tag.optimizer_files)
    if own := states.settings(attributes(archive.root)):
        require_same_save(archive.file, own, model.file, states.settings(top) or own)
    return ranks, first


def _read_optimizer(place: Place, *, stage_3: bool) -> Rank[states.OptimizerState]:
    return states.optimizer_rank(place, open_archive(place.open()), stage_3=stage_3)


def _no_optimizer_files(model: File, *, stage_3: bool) -> SourceError:
    if stage_3:
        cause = "is of ZeRO stage 3, so it holds empty placeholders. The weights are in *_optim_states.pt"
        advice = "Name the folder, such as global_step100, that has every rank's files."
        return SourceError(model, f"{cause}, and none lies beside it", advice)
    advice = "Copy them from every rank into its folder, or leave out --master-weights."
    return ReadOptionError(model, "has no *_optim_states.pt beside it, which hold the master weights", advice)


def frozen(tag: Tag, model: Archive, world: int) -> Gathered:
    """Stage 3's frozen parameters, from the model files. These are read even if there are none, for their steps."""
    ranks = RankSet.find(tag.folder, world, files.model_name, tag.model_files)
    shapes = states.shapes(model.file, attributes(model.root).get("frozen_param_shapes") or {})

    def read_rank(place: Place) -> Rank[list[states.Vector]]:
        archive = model if place.name == files.model_name(0) else open_archive(place.open())
        top = attributes(archive.root)
        saved = attributes(top.get("frozen_param_fragments"))
        vectors = [states.vector(f"its fragment of {name}", saved.get(name), archive) for name in shapes]
        return Rank(
            place=place,
            file=archive.file,
            identity=_marks(archive.file, top),
            content=vectors,
            checksums=archive.checksums,
            memory=archive.memory,
        )

    fragments = list(ranks.read(read_rank))
    tensors: dict[str, Stored] = {}
    for number, (name, shape) in enumerate(shapes.items()):
        tensors |= partitions.sliced({name: shape}, [own[number] for own in fragments])
    return Gathered(tensors, ranks, ranks.memory + _BYTES_A_VECTOR * len(shapes) * world)


def _marks(file: File, top: dict[Any, Any]) -> dict[str, Any]:
    """What a model file records of its save, with each parameter's shape and place."""
    marks = states.model_marks(top)
    groups = top.get("param_shapes")
    for number, group in enumerate(groups if isinstance(groups, list) else []):
        for at, (name, shape) in enumerate(states.shapes(file, group).items()):
            marks[f"parameter {at} of group {number}"] = (name, shape)
    return marks | {"number of frozen parameters": len(attributes(top.get("frozen_param_shapes")))}
