"""Find a stored table of RoPE's frequencies by its values, whatever its name. It shows the head size and theta."""

from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from streamconv.core.dtypes import F32
from streamconv.core.names import Template
from streamconv.core.rope_spec import UNSCALED, Rope, position_axis
from streamconv.core.tensors import Tensor, copy_of
from streamconv.drafting.kinds import first_of
from streamconv.engine.rope_frequencies import theta_of_table
from streamconv.inference.runtime.network import BoxReader

_LONGEST_ROW = 1024


class RopeTable(NamedTuple):
    """A kind of tensor that holds unscaled RoPE's frequencies, angles or sines."""

    stored: Template
    head_size: int
    theta: float


def find_rope_table(names: Iterable[Template], tensors: Mapping[str, Tensor], sizes: list[int]) -> RopeTable | None:
    """Return the first of these kinds that is a RoPE table for one of these head sizes."""
    reader = BoxReader(mmap=False)
    for stored, size in product(names, sizes):
        table = first_of(stored, tensors)
        positions = position_axis(table.shape)
        box = tuple((1, 2) if axis == positions else (0, length) for axis, length in enumerate(table.shape))
        is_complex = table.dtype.code == "C64"
        if (table.dtype.floating or is_complex) and 1 < prod(stop - start for start, stop in box) <= _LONGEST_ROW:
            row = reader.elements(copy_of(stored.text, table), table.dtype if is_complex else F32, box)
            rope, has_positions = Rope(1, size, UNSCALED, 1), positions is not None
            if theta := theta_of_table(rope, row.ravel().view("float32"), has_positions=has_positions):
                return RopeTable(stored, size, theta)
    return None


def are_its_cosines(table: RopeTable, stored: Template, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a kind of tensor has the shape of a table of sines, and only ones at position 0."""
    sines, other = first_of(table.stored, tensors), first_of(stored, tensors)
    if other.shape != sines.shape or (positions := position_axis(other.shape)) is None:
        return False
    box = tuple((0, 1) if axis == positions else (0, length) for axis, length in enumerate(other.shape))
    return bool((BoxReader(mmap=False).floats(copy_of(stored.text, other), box) == 1).all())
