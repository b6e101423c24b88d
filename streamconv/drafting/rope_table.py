"""Find a stored table of RoPE's frequencies by its values, whatever its name. It shows the head size and theta."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from streamconv.core.dtypes import F32
from streamconv.core.names import Template
from streamconv.core.rope_spec import UNSCALED, Rope, position_axis, position_box
from streamconv.core.tensors import Tensor, copy_of
from streamconv.core.views import box_shape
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
    for stored in names:
        table = first_of(stored, tensors)
        box, is_complex = position_box(table.shape, 1), table.dtype.code == "C64"
        if not (table.dtype.floating or is_complex) or not 1 < prod(box_shape(box)) <= _LONGEST_ROW:
            continue
        elements = reader.elements(copy_of(stored.text, table), table.dtype if is_complex else F32, box)
        row, has_positions = elements.ravel().view("float32"), position_axis(table.shape) is not None
        for size in sizes:
            if theta := theta_of_table(Rope(1, size, UNSCALED, 1), row, has_positions=has_positions):
                return RopeTable(stored, size, theta)
    return None


def are_its_cosines(table: RopeTable, stored: Template, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a kind of tensor has the shape of a table of sines, and only ones at position 0."""
    sines, other = first_of(table.stored, tensors), first_of(stored, tensors)
    if other.shape != sines.shape or position_axis(other.shape) is None:
        return False
    return bool((BoxReader(mmap=False).floats(copy_of(stored.text, other), position_box(other.shape, 0)) == 1).all())
