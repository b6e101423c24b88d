"""Gather parameters from the flat vectors of ZeRO's ranks. ZeRO cuts them in two ways, and both ignore rows."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from streamconv.core.files import File, Place
from streamconv.core.tensors import Stored
from streamconv.core.views import Shape
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.distributed.deepspeed import states, tag_folder
from streamconv.formats.distributed.deepspeed.states import FlatVector
from streamconv.formats.distributed.deepspeed.tag_folder import TagFolder
from streamconv.formats.distributed.rank_set import ONE_SAVE, Rank, RankSet, require_same_save
from streamconv.formats.distributed.shards import ElementRun, ErrorContext, count_chunks, gather_runs
from streamconv.formats.torch.archives import Archive
from streamconv.formats.torch.file import open_archive
from streamconv.formats.torch.objects import attributes
from streamconv.memory import costs, guard


class GatheredParameters(NamedTuple):
    """Whole parameters, and the ranks whose files hold them."""

    tensors: dict[str, Stored]  # by their names in the model file
    ranks: RankSet
    memory: int  # that parsing took
    step: float | None = None  # the optimizer's own count


def gather_masters(tag: TagFolder, model: Archive, *, stage_3: bool) -> GatheredParameters:
    """Gather the trained parameters from the optimizer files. `model`, rank 0's model file, has their names."""
    top = attributes(model.root)
    if not isinstance(top.get("param_shapes"), list):
        cause = "the file has no param_shapes list, so the master weights cannot be matched to parameter names"
        raise SourceError(model.file, cause, states.USE_ITS_TOOLS)
    groups = [states.shapes(model.file, saved) for saved in top["param_shapes"]]
    ranks, rank_0 = _optimizer_ranks(tag, model, stage_3=stage_3)
    held = [state.groups for state in ranks.read(partial(_read_optimizer, stage_3=stage_3), rank_0)]
    first = rank_0.content
    if len(first.groups) != len(groups) or len(first.gaps or groups) != len(groups):
        cause = (
            f"this file has {len(first.groups)} parameter groups, but {model.file} has {len(groups)}, "
            "so they are from different runs"
        )
        raise SourceError(rank_0.file, cause, ONE_SAVE)
    if stage_3:
        every_group = [*groups, states.shapes(model.file, top.get("frozen_param_shapes") or {})]
        every_shape = [shape for group in every_group for shape in group.values()]
        _require_room_for_slices(tag.folder, every_shape, len(ranks))
    tensors: dict[str, Stored] = {}
    for number, shapes in enumerate(groups):
        vectors = [own[number] for own in held]
        if stage_3:
            tensors |= _sliced(shapes, vectors)
        else:
            tensors |= _end_to_end(shapes, first.gaps[number] if first.gaps else None, vectors)
    memory = ranks.memory + costs.ZERO_VECTOR * len(groups) * len(ranks)
    return GatheredParameters(tensors, ranks, memory, rank_0.identity.get(states.STEP))


def _optimizer_ranks(tag: TagFolder, model: Archive, *, stage_3: bool) -> tuple[RankSet, Rank[states.OptimizerState]]:
    """The set of optimizer files, and the first of them, which says how many there are."""
    name_of = partial(tag.optimizer_name, tag.optimizer_prefix())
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
        cause = (
            "this ZeRO stage 3 model file contains only empty placeholders. The weights are in *_optim_states.pt files"
        )
        advice = "Pass the folder that has every rank's files, such as global_step100, as the source."
        return SourceError(model, f"{cause}, and there are none in this folder", advice)
    advice = "Copy every rank's *_optim_states.pt into that folder, or leave out --master-weights."
    return ReadOptionError(
        model,
        "the master weights are stored in *_optim_states.pt files, and there are none in this file's folder",
        advice,
    )


def gather_frozen(tag: TagFolder, model: Archive, world: int) -> GatheredParameters:
    """Gather stage 3's frozen parameters from the model files. Those are always read, to check their steps."""
    ranks = RankSet.find(tag.folder, world, tag.model_name, tag.model_files)
    shapes = states.shapes(model.file, attributes(model.root).get("frozen_param_shapes") or {})

    def read_rank(place: Place) -> Rank[list[states.FlatVector]]:
        archive = model if place.name == tag_folder.FIRST_RANK else open_archive(place.open())
        top = attributes(archive.root)
        saved = attributes(top.get("frozen_param_fragments"))
        vectors = [states.vector(f"this rank's fragment of {name}", saved.get(name), archive) for name in shapes]
        return Rank(
            place=place,
            file=archive.file,
            identity=_identity(archive.file, top),
            content=vectors,
            checksums=archive.checksums,
            memory=archive.memory,
        )

    fragments = list(ranks.read(read_rank))
    tensors: dict[str, Stored] = {}
    for number, (name, shape) in enumerate(shapes.items()):
        tensors |= _sliced({name: shape}, [own[number] for own in fragments])
    return GatheredParameters(tensors, ranks, ranks.memory + costs.ZERO_VECTOR * len(shapes) * world)


def _identity(file: File, top: dict[Any, Any]) -> dict[str, Any]:
    """What a model file records of its save, with each parameter's shape and place."""
    identity = states.model_identity(top)
    groups = top.get("param_shapes")
    for number, group in enumerate(groups if isinstance(groups, list) else []):
        for at, (name, shape) in enumerate(states.shapes(file, group).items()):
            identity[f"parameter {at} of group {number}"] = (name, shape)
    return identity | {"number of frozen parameters": len(attributes(top.get("frozen_param_shapes")))}


def _sliced(shapes: Mapping[str, Shape], ranks: Sequence[FlatVector]) -> dict[str, Stored]:
    """Stage 3: every rank holds an equal slice of each parameter in turn, the last ones padded.

    With parameters a and b of 7 and 2 elements on 3 ranks, where a dot is padding:

        rank 0: a0 a1 a2 b0      rank 1: a3 a4 a5 b1      rank 2: a6 . . .
    """
    world, dtype = len(ranks), ranks[0].dtype
    lengths = {name: -(-prod(shape) // world) for name, shape in shapes.items()}
    expected = sum(lengths.values())
    for rank in ranks:
        if (rank.dtype, rank.run.elements) != (dtype, expected):
            held = f"{rank.run.elements:,} {rank.dtype.name} parameters"
            wanted = f"{_listed(shapes)} split over {world} ranks needs {expected:,} in {dtype.name}"
            raise SourceError(rank.run.file, f"the file is from a different run: it has {held}, but {wanted}", ONE_SAVE)
    tensors, start = {}, 0
    for name, shape in shapes.items():
        length, elements = lengths[name], prod(shape)
        runs = []
        for number, (_, run) in enumerate(ranks):
            if (left := elements - number * length) > 0:
                runs.append(ElementRun(run.file, run.offset + start * dtype.size, min(length, left)))
        tensors[name] = gather_runs(ErrorContext(ranks[0].run.file, name, ONE_SAVE), dtype, shape, runs)
        start += length
    return tensors


def _require_room_for_slices(where: object, shapes: Collection[Shape], world: int) -> None:
    """Refuse a --max-memory that `_sliced` would pass."""
    chunks = 0
    for shape, times in Counter(shapes).items():
        if elements := prod(shape):
            length = -(-elements // world)
            lengths = tuple(min(length, elements - start) for start in range(0, elements, length))
            chunks += times * count_chunks(shape, lengths)
    guard.require_for_chunks(where, chunks, tensors=len(shapes), in_all=chunks)


def _end_to_end(
    shapes: Mapping[str, Shape], gaps: Sequence[int] | None, ranks: Sequence[FlatVector]
) -> dict[str, Stored]:
    """Stages 1 and 2: the parameters follow one another in one vector, of which each rank holds a stretch.

    With the same parameters, the vector is padded from 9 elements to a multiple of twice the ranks:

        rank 0: a0 a1 a2 a3      rank 1: a4 a5 a6 b0      rank 2: b1 . . .
    """
    first, dtype = ranks[0].run.file, ranks[0].dtype
    gaps = [0] * len(shapes) if gaps is None else gaps
    edges = [0, *accumulate(rank.run.elements for rank in ranks)]
    expected = sum(map(prod, shapes.values())) + sum(gaps)
    if len(gaps) != len(shapes) or not 0 <= edges[-1] - expected < 2 * len(ranks):
        held = f"{edges[-1]:,} parameters for {_listed(shapes)}, but the model file expects {expected:,}"
        cause = f"the optimizer files are from a different run than the model file: the {len(ranks)} ranks have {held}"
        raise SourceError(first, cause, ONE_SAVE)
    tensors, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        runs, stop = [], start + prod(shape)
        while start < stop:
            number = bisect_right(edges, start) - 1
            run, end = ranks[number].run, min(stop, edges[number + 1])
            runs.append(ElementRun(run.file, run.offset + (start - edges[number]) * dtype.size, end - start))
            start = end
        tensors[name] = gather_runs(ErrorContext(first, name, ONE_SAVE), dtype, shape, runs)
        start += gap
    return tensors


def _listed(shapes: Mapping[str, Shape]) -> str:
    first = next(iter(shapes), "no parameter")
    return first if len(shapes) < 2 else f"{first} and {len(shapes) - 1:,} more"
