"""Where each parameter lies in the ranks' flat vectors. ZeRO has two ways to cut them, and neither heeds rows."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import prod

from streamconv.core.tensors import Stored
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.deepspeed.states import Vector
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.formats.distributed.shards import Run, Subject, count_chunks, gather_runs
from streamconv.support import allowance


def sliced(shapes: Mapping[str, Shape], ranks: Sequence[Vector]) -> dict[str, Stored]:
    """Stage 3: every rank holds an equal slice of each parameter in turn, the last ones padded.

    With parameters a and b of 7 and 2 elements on 3 ranks, where a dot is padding:

        rank 0: a0 a1 a2 b0      rank 1: a3 a4 a5 b1      rank 2: a6 . . .
    """
    world, dtype = len(ranks), ranks[0].dtype
    lengths = {name: -(-prod(shape) // world) for name, shape in shapes.items()}
    expected = sum(lengths.values())
    for rank in ranks:
        if (rank.dtype, rank.run.elements) != (dtype, expected):
            held = f"{rank.run.elements:,} elements of {rank.dtype.name}"
            wanted = f"{_listed(shapes)} on {world} ranks, which is {expected:,} of {dtype.name}"
            raise SourceError(rank.run.file, f"is of another run: it holds {held} for its share of {wanted}", ONE_SAVE)
    tensors, start = {}, 0
    for name, shape in shapes.items():
        length, elements = lengths[name], prod(shape)
        runs = []
        for number, (_, run) in enumerate(ranks):
            if (left := elements - number * length) > 0:
                runs.append(Run(run.file, run.offset + start * dtype.size, min(length, left)))
        tensors[name] = gather_runs(Subject(ranks[0].run.file, name, ONE_SAVE), dtype, shape, runs)
        start += length
    return tensors


def require_room_for_slices(where: object, shapes: Collection[Shape], world: int) -> None:
    """Refuse a --max-memory that `sliced` would pass."""
    chunks = 0
    for shape, times in Counter(shapes).items():
        if elements := prod(shape):
            length = -(-elements // world)
            lengths = tuple(min(length, elements - start) for start in range(0, elements, length))
            chunks += times * count_chunks(shape, lengths)
    allowance.require_for_chunks(where, chunks, tensors=len(shapes), in_all=chunks)


def end_to_end(shapes: Mapping[str, Shape], gaps: Sequence[int] | None, ranks: Sequence[Vector]) -> dict[str, Stored]:
    """Stages 1 and 2: the parameters follow one another in one vector, of which each rank holds a stretch.

    With the same parameters, the vector is padded from 9 elements to a multiple of twice the ranks:

        rank 0: a0 a1 a2 a3      rank 1: a4 a5 a6 b0      rank 2: b1 . . .
    """
    first, dtype = ranks[0].run.file, ranks[0].dtype
    gaps = [0] * len(shapes) if gaps is None else gaps
    edges = [0, *accumulate(rank.run.elements for rank in ranks)]
    expected = sum(map(prod, shapes.values())) + sum(gaps)
    if len(gaps) != len(shapes) or not 0 <= edges[-1] - expected < 2 * len(ranks):
        held = f"{edges[-1]:,} elements of {_listed(shapes)}, and not {expected:,}"
        raise SourceError(first, f"is of another run than the model file: the {len(ranks)} ranks hold {held}", ONE_SAVE)
    tensors, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        runs, stop = [], start + prod(shape)
        while start < stop:
            number = bisect_right(edges, start) - 1
            run, end = ranks[number].run, min(stop, edges[number + 1])
            runs.append(Run(run.file, run.offset + (start - edges[number]) * dtype.size, end - start))
            start = end
        tensors[name] = gather_runs(Subject(first, name, ONE_SAVE), dtype, shape, runs)
        start += gap
    return tensors


def _listed(shapes: Mapping[str, Shape]) -> str:
    first = next(iter(shapes), "no parameter")
    return first if len(shapes) < 2 else f"{first} and {len(shapes) - 1:,} more"
