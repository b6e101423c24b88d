"""The K types. A block has 256 values in groups of 16 or 32, and each group's scale is a small integer times d."""

from typing import ClassVar

import numpy as np

from streamconv.core.ggml import types
from streamconv.core.ggml.block_type import BlockType, Plane, expand
from streamconv.core.ggml.search import Grids, fit_around_zero, fit_with_minimum
from streamconv.core.tensors import Array


class Q2_K(BlockType):
    """A value is d * scale * code - dmin * minimum, with 2-bit codes and 4-bit factors. It is only decoded."""

    dtype = types.Q2_K
    layout = np.dtype([("scales", "u1", 16), ("qs", "V64"), ("d", "<f2"), ("dmin", "<f2")])
    planes = (Plane("qs", bits=2, run=32),)

    def decode(self, blocks: Array, values: Array) -> None:
        scales, minimums = blocks["scales"] & 15, blocks["scales"] >> 4
        expand(values, self._codes(blocks), _times(blocks["d"], scales), -_times(blocks["dmin"], minimums))


class Q3_K(BlockType):
    """A value is d * (scale - 32) * (code - 4), with 3-bit codes and 6-bit scales. It is only decoded."""

    dtype = types.Q3_K
    layout = np.dtype([("hmask", "V32"), ("qs", "V64"), ("scales", "V8"), ("scales_h", "V4"), ("d", "<f2")])
    planes = (Plane("qs", bits=2, run=32), Plane("hmask", bits=1, run=32))

    def decode(self, blocks: Array, values: Array) -> None:
        scales = Plane("scales", bits=4, run=8).unpack(blocks) | Plane("scales_h", bits=2, run=4).unpack(blocks) << 4
        expand(values, self._codes(blocks, zero=4), _times(blocks["d"], scales.view(np.int8) - 32))


class _WithMinimum(BlockType):
    """A value is d * scale * code - dmin * minimum, and each group of 32 has a 6-bit scale and minimum.

    The first of three words has scales 0 to 3, and the second minimums 0 to 3. The two spare bits of each byte are the
    highest of groups 4 to 7, whose other bits are in the third word: the scale's low and the minimum's high.
    """

    grids: ClassVar[Grids]

    def encode(self, values: Array, blocks: Array) -> None:
        blocks["d"], blocks["dmin"], scales, minimums, codes = fit_with_minimum(values, self.top, self.grids)
        (early, late), (early_minimums, late_minimums) = scales.view("<u4").T, minimums.view("<u4").T
        words = blocks["scales"].T
        words[0] = early | (late & 0x30303030) << 2
        words[1] = early_minimums | (late_minimums & 0x30303030) << 2
        words[2] = late & 0x0F0F0F0F | (late_minimums & 0x0F0F0F0F) << 4
        self._store(blocks, codes)

    def decode(self, blocks: Array, values: Array) -> None:
        first, second, third = blocks["scales"].T
        scales, minimums = (
            np.stack([word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F], axis=1).view(np.uint8)
            for word, low in ((first, third), (second, third >> 4))
        )
        expand(values, self._codes(blocks), _times(blocks["d"], scales), -_times(blocks["dmin"], minimums))


class Q4_K(_WithMinimum):
    """Four bits for each value."""

    dtype = types.Q4_K
    layout = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "<u4", 3), ("qs", "V128")])
    planes = (Plane("qs", bits=4, run=32),)
    grids = Grids(span=1920, steps=(125, 126, 127, 128, 135), starts=(20, 61, 101, 34, 60))


class Q5_K(_WithMinimum):
    """Five bits for each value."""

    dtype = types.Q5_K
    layout = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "<u4", 3), ("qh", "V32"), ("qs", "V128")])
    planes = (Plane("qs", bits=4, run=32), Plane("qh", bits=1, run=32))
    grids = Grids(span=1984, steps=(64, 64, 64, 66), starts=(12, 30, 49, 32))


class Q6_K(BlockType):
    """A value is d * scale * (code - 32), with 6-bit codes, and a signed 8-bit scale for each group of 16."""

    dtype = types.Q6_K
    layout = np.dtype([("ql", "V128"), ("qh", "V64"), ("scales", "i1", 16), ("d", "<f2")])
    planes = (Plane("ql", bits=4, run=64), Plane("qh", bits=2, run=32))
    grids = Grids(span=3800, steps=(118, 119, 120, 121, 127), starts=(59, 59, 60, 60, 63))

    def encode(self, values: Array, blocks: Array) -> None:
        blocks["d"], blocks["scales"], codes = fit_around_zero(values, self.grids)
        self._store(blocks, codes)

    def decode(self, blocks: Array, values: Array) -> None:
        expand(values, self._codes(blocks, zero=32), _times(blocks["d"], blocks["scales"]))


def _times(units: Array, factors: Array) -> Array:
    """Each group's scale or minimum in float32, from its block's float16 unit and its own integer factor."""
    products: Array = units.astype(np.float32).repeat(factors.size // units.size)
    products *= factors.reshape(-1)
    return products
