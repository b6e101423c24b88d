"""A weights file whose tensors do not lie end to end, as in a zip."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from streamconv.core.plans import WeightsFile
from streamconv.core.tensors import Recipe


class FramedFile(WeightsFile, frozen=True, dict=True):
    """A header, each tensor between two records of its own, and an ending.

    A tensor's CRC-32 appears only after its bytes, so the file can be written in one pass. No record's length depends
    on a CRC, so every offset is known beforehand.
    """

    def before(self, number: int, offset: int) -> bytes:
        """The record that starts at `offset` and leads to the tensor of this number."""
        raise NotImplementedError

    def after(self, number: int, crc: int) -> bytes:
        raise NotImplementedError

    def crc_in(self, after: bytes) -> int:
        """The CRC that a record from `after` holds."""
        raise NotImplementedError

    def ending(self, crcs: Sequence[int]) -> Iterator[bytes]:
        raise NotImplementedError

    @cached_property
    def size(self) -> int:
        last = max((end for _, _, end in self.frames()), default=len(self.header))
        return last + sum(map(len, self.ending(bytes(len(self.tensors)))))

    def frames(self) -> Iterator[tuple[int, int, int]]:
        """For each tensor: where its first record starts, where its bytes do, and where its second record ends."""
        offset = len(self.header)
        for number, tensor in enumerate(self.tensors):
            start = offset + len(self.before(number, offset))
            end = start + tensor.nbytes + len(self.after(number, 0))
            yield offset, start, end
            offset = end

    def placed(self) -> Iterator[tuple[Recipe, int]]:
        return zip(self.tensors, (start for _, start, _ in self.frames()), strict=True)
