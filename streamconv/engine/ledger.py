"""Check the CRCs of a source's zip members from the bytes that the workers read anyway.

A CRC is linear: a member's is the XOR of its pieces', each moved on by the length of what follows it. So any thread or
machine may count any piece, in any order, provided that each byte is counted once.
"""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.core.checksums import Checksum, Checksums
from streamconv.core.files import File
from streamconv.core.tensors import Recipe, chunks_of
from streamconv.errors import DataError

Range = tuple[int, int]
_ADVICE = "Download or copy the source again. If the file was edited in place on purpose, add --ignore-checksums."


class ChecksumError(DataError):
    """Raised when a zip member's bytes do not match the CRC that the zip records."""


class Tally:
    """The partial CRC of one zip member, and the byte ranges that have been claimed for it."""

    def __init__(self) -> None:
        self.edges = array("q")  # start, end, start, end, as offsets in the file
        self.crc = self.counted = 0

    def gaps(self, start: int, end: int) -> list[Range]:
        """What is not taken of this range."""
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, end)
        points = [start, *self.edges[low:high], end][low % 2 :]  # after an odd number of edges, it starts inside
        return [(first, last) for first, last in zip(points[::2], points[1::2], strict=False) if first < last]

    def take(self, start: int, end: int) -> None:
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, end)
        outer_edges = (edge for edge, before in ((start, low), (end, high)) if before % 2 == 0)
        self.edges[low:high] = array("q", outer_edges)

    def ranges(self) -> list[Range]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))


class Ledger:
    """Tracks how much of each zip member's CRC is checked, by its index in `checksums`. Any thread may `count`."""

    def __init__(self, checksums: Checksums | None = None) -> None:
        self.checksums = checksums = checksums or Checksums()
        self.passed = bytearray(len(checksums))
        self.tallies: dict[int, Tally] = {}  # of the members that are begun
        self.pickles: list[int] = []  # and the other members that are no storage
        self._lock = threading.Lock()
        self._members: dict[File, tuple[array[int], array[int]]] = {}  # their offsets, in order, and their numbers
        for number, checksum in enumerate(checksums):
            if checksum.file not in self._members:
                self._members[checksum.file] = array("q"), array("q")
            offsets, numbers = self._members[checksum.file]
            place = bisect_right(offsets, checksum.offset)
            if place and offsets[place - 1] == checksum.offset:  # listed twice
                self.passed[number] = True
                continue
            offsets.insert(place, checksum.offset)
            numbers.insert(place, number)
            if not checksum.name.startswith("data/"):
                self.pickles.append(number)

    def count(self, file: File, offset: int, data: memoryview) -> None:
        """Add bytes that were read to their member's CRC. Raises if that completes the member and it is damaged."""
        number = self._member_at(file, offset)
        if number is None:
            return
        start, length, expected = self.checksums.range_and_crc(number)
        if self.passed[number] or (start == offset and length == len(data) and self._pass(number, data, expected)):
            return
        member_end = start + length
        with self._lock:
            if self.passed[number] or offset >= member_end:
                return
            tally, end = self.tallies.setdefault(number, Tally()), min(offset + len(data), member_end)
            new = tally.gaps(offset, end)
            tally.take(offset, end)
        for start, end in new:
            crc = crc32(data[start - offset : end - offset])
            self._add(number, crc32_combine(crc, 0, member_end - end), end - start)

    def _pass(self, number: int, member: memoryview, expected: int) -> bool:
        """Pass a member that was read whole and is not begun, as a small one is. If it fails, a tally will say so."""
        if number in self.tallies or crc32(member) != expected:
            return False
        self.passed[number] = True
        return True

    def behind(self, recipes: Iterable[Recipe]) -> list[int]:
        """The members that these recipes read from, and that have not passed."""
        if all(self.passed):
            return []
        found = {self._member_at(chunk.file, chunk.offset) for recipe in recipes for chunk in chunks_of(recipe)}
        return sorted(number for number in found if number is not None and not self.passed[number])

    def local(self, numbers: Iterable[int]) -> Iterator[int]:
        """Those of the members that are on this machine. No storage is fetched for the sake of a CRC alone."""
        return (number for number in numbers if not self.checksums[number].file.remote)

    def uncounted(self, numbers: Iterable[int], most: int) -> Iterator[tuple[File, int, int]]:
        """What remains of these members, as a file, an offset and a length of at most `most`."""
        for number in numbers:
            member = self.checksums[number]
            with self._lock:
                tally = self.tallies.get(number, Tally())
                gaps = [] if self.passed[number] else tally.gaps(member.offset, member.offset + member.length)
                has_failed = 0 < tally.counted == member.length
            if has_failed:
                _refuse(member)  # again, as the job that found it may have been given up
            for start, end in gaps:
                for offset in range(start, end, most):
                    yield member.file, offset, min(most, end - offset)

    def adopt(self, numbers: Sequence[int], passed: bytearray, tallies: dict[int, Tally]) -> None:
        """Merge the results of a ledger that had these of our members. A tally that overlaps ours is ignored."""
        for number, has_passed in zip(numbers, passed, strict=True):
            if has_passed:
                self.passed[number] = True
        for position, theirs in tallies.items():
            number = numbers[position]
            if self.passed[number]:
                continue
            ours = self.tallies.setdefault(number, Tally())
            if all(ours.gaps(*each) == [each] for each in theirs.ranges()):
                for each in theirs.ranges():
                    ours.take(*each)
                self._add(number, theirs.crc, theirs.counted)

    def _member_at(self, file: File, offset: int) -> int | None:
        """The last member that starts at or before this byte."""
        offsets, numbers = self._members.get(file) or ((), ())
        place = bisect_right(offsets, offset)
        return numbers[place - 1] if place else None

    def _add(self, number: int, crc: int, length: int) -> None:
        member = self.checksums[number]
        with self._lock:
            tally = self.tallies[number]
            tally.crc ^= crc
            tally.counted += length
            if tally.counted < member.length:
                return
            if tally.crc == member.crc32:
                self.passed[number] = True
                del self.tallies[number]
                return
        _refuse(member)


def _refuse(member: Checksum) -> NoReturn:
    member.file.check_unchanged()
    cause = f"is damaged: the zip entry {member.name}, at byte {member.offset:,}, fails its CRC check"
    raise ChecksumError(member.file, cause, _ADVICE)
