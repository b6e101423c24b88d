"""What all block types share: their interface, the packing of codes into bytes, and float16 scales."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from streamconv.core.casts import narrow, widen
from streamconv.core.dtypes import BF16, F16, DType
from streamconv.core.tensors import Array


class Plane(NamedTuple):
    """A field that holds `bits` bits of every code.

    Its first `run` bytes have the first `run` codes in their lowest bits, the next `run` codes above those, and so on
    until they are full. Then the next `run` bytes are filled.
    """

    field: str
    bits: int
    run: int

    def pack(self, blocks: Array, codes: Array, shift: int = 0) -> None:
        """Store the bits from `shift` up of codes that are one byte each."""
        if self.run == 1:
            packed = np.packbits(codes & (1 << shift), bitorder="little")
        else:
            runs = codes.reshape(-1).view(f"V{self.run}").reshape(-1, 8 // self.bits)
            layers = runs.T.copy().view(np.uint32)
            if shift:
                layers >>= shift
            layers &= self._mask
            packed = layers[0]
            for number in range(1, len(layers)):
                layers[number] <<= number * self.bits
                packed |= layers[number]
        blocks[self.field] = packed.view(blocks.dtype[self.field])

    def unpack(self, blocks: Array) -> Array:
        """Return these bits of each code, as the lowest of one byte each."""
        packed = np.array(blocks[self.field])
        if self.run == 1:
            return np.unpackbits(packed.view(np.uint8), bitorder="little")
        layers = packed.view(np.uint32) >> np.arange(0, 8, self.bits, dtype=np.uint32)[:, None]
        layers &= self._mask
        return layers.view(f"V{self.run}").T.copy().reshape(-1).view(np.uint8)

    @property
    def _mask(self) -> int:
        return ((1 << self.bits) - 1) * 0x01010101


class BlockType:
    """One of ggml's block types. Blocks are a vector of `layout`, and values have a row for each block.

    Fields have ggml's names. Those of codes are raw bytes, since numpy copies those much faster than short rows.
    """

    dtype: ClassVar[DType]
    layout: ClassVar[np.dtype[Any]]
    planes: ClassVar[tuple[Plane, ...]]  # from the codes' lowest bits up

    @property
    def top(self) -> int:
        """The highest code."""
        return (1 << sum(plane.bits for plane in self.planes)) - 1

    def encode(self, values: Array, blocks: Array) -> None:
        """Fill the blocks from float32 values, or from bfloat16 ones as uint16.

        A block with a value that is not finite, or too large, gets a scale that is not finite.
        """
        raise NotImplementedError

    def decode(self, blocks: Array, values: Array) -> None:
        """Write the blocks' float32 values."""
        raise NotImplementedError

    def first_unusable(self, blocks: Array) -> int | None:
        """Return the number of the first block that has a scale which is NaN or infinite, if there is one."""
        for field in self.layout.names or ():
            if self.layout[field] == np.float16:
                exponents = blocks[field].view(np.uint16) & 0x7C00
                if exponents.max() == 0x7C00:
                    return int(exponents.argmax())
        return None

    def _store(self, blocks: Array, codes: Array) -> None:
        shift = 0
        for plane in self.planes:
            plane.pack(blocks, codes, shift)
            shift += plane.bits

    def _codes(self, blocks: Array, zero: int = 0) -> Array:
        """The codes as a vector of int8, minus the code that stands for zero."""
        lowest, *others = self.planes
        codes = lowest.unpack(blocks)
        for plane in others:
            high = plane.unpack(blocks).view(np.uint32)
            high <<= lowest.bits
            codes |= high.view(np.uint8)
        if zero:
            codes -= zero
        return codes.view(np.int8)


def expand(values: Array, codes: Array, scales: Array, offsets: Array | None = None) -> None:
    """Write code * scale + offset, where each scale and offset serves a group of consecutive codes."""
    values, group = values.reshape(-1), codes.size // scales.size
    values[...] = codes
    values *= scales.astype(np.float32, copy=False).repeat(group)
    if offsets is not None:
        values += offsets.astype(np.float32, copy=False).repeat(group)


def halves(scales: Array) -> Array:
    """Round float32 scales to float16."""
    return narrow(scales, F16).view(np.float16)


def ratio(numerator: Array | float, denominators: Array) -> Array:
    """Divide in float32, but give 0 where a denominator is 0."""
    quotients: Array = numerator / denominators
    quotients[denominators == 0] = 0
    return quotients


def widened(values: Array) -> Array:
    """Return a new vector of float32, from float32 values or from bfloat16 ones as uint16."""
    return values.flatten() if values.dtype == np.float32 else widen(values, BF16).reshape(-1)
