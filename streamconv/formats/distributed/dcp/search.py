"""Find the chunks of the wanted tensors of a distributed checkpoint, in one pass over each of its files."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from streamconv.core.checksums import Checksums
from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.tensors import Chunk, Stored
from streamconv.core.views import Shape
from streamconv.formats.discovery.trainer_state import is_weight
from streamconv.formats.distributed.dcp.files import SAVE_AGAIN
from streamconv.formats.distributed.dcp.table import Box, Entry, Home, Table
from streamconv.formats.distributed.dcp.zips import Located, Locator, ends_of, reading
from streamconv.formats.distributed.shards import Placed, Subject, place_boxes
from streamconv.formats.torch.tensor_records import Unreadable, named_dtype
from streamconv.storage.read_ahead import each_read_ahead

TRANSFORMED = "compressed or otherwise transformed; save it without DCP extensions"
_DIVERGED = "whole on several ranks, but with other values on each; save it as a DTensor or a ShardedTensor"


class _Cut:
    """One way to cut a shape, which all the tensors that are cut so share."""

    def __init__(self, boxes: Iterable[Box]) -> None:
        self.boxes = sorted(box for box in boxes if all(box.shape))
        self.numbers: dict[Shape | None, int] = {box.origin: number for number, box in enumerate(self.boxes)}
        self.covers = False  # once that has been checked


class _Wanted(NamedTuple):
    dtype: DType
    shape: Shape
    cut: _Cut
    chunks: list[Chunk | None]  # for each box, once it is found
    crcs: list[int]  # of the same, where there may be replicas


class Search:
    """With `has_replicas`, ranks saved without agreeing who writes what, so a box may have been saved by several."""

    def __init__(self, table: Table, names: Iterable[str], *, has_replicas: bool) -> None:
        self.checksums = Checksums()
        self.unreadable: dict[str, str] = {}
        self.diverged: set[str] = set()  # the buffers whose replicas differ, as running statistics do
        self._table, self._has_replicas, self._locator = table, has_replicas, Locator()
        self._cuts: dict[tuple[Shape, tuple[Box, ...]], _Cut] = {}
        self._wanted: dict[str, _Wanted] = {}
        for name in names:
            try:
                if name in table.transformed:
                    raise Unreadable(TRANSFORMED)
                if entry := table.entries[name]:
                    self._wanted[name] = self._want(entry)
            except Unreadable as reason:
                self.unreadable[name] = str(reason)

    def needed_files(self) -> Iterator[str]:
        return (file_name for file_name, _ in self._needed_homes())

    def run(self, open_file: Callable[[str, str], File], *, remote: bool) -> None:
        """`open_file` is given a file's name, and that of a tensor which needs it."""
        needed = ((open_file(file_name, homes[0].name), homes) for file_name, homes in self._needed_homes())
        if not remote:
            for file, homes in needed:
                self._record(self._locate(file, homes))
            return
        zips = ((file, home) for file, homes in needed for home in homes)
        for file, home in each_read_ahead(zips, lambda each: ends_of(*each)):
            self._record(self._locate(file, [home]))

    def tensors(self, listing: File) -> dict[str, Stored]:
        tensors = {}
        for name, wanted in self._wanted.items():
            if name in self.unreadable:
                continue
            tensor = Stored(wanted.dtype, wanted.shape, tuple(filter(None, wanted.chunks)))
            if not wanted.cut.covers or len(tensor.chunks) < len(wanted.chunks):
                _require_cover(Subject(listing, name, SAVE_AGAIN), tensor, wanted.cut)
                wanted.cut.covers = True
            tensors[name] = tensor
        return tensors

    def _want(self, entry: Entry) -> _Wanted:
        boxes = tuple(dict.fromkeys(entry.boxes) if self._has_replicas else entry.boxes)
        if (entry.shape, boxes) not in self._cuts:
            self._cuts[entry.shape, boxes] = _Cut(boxes)
        cut = self._cuts[entry.shape, boxes]
        crcs = [0] * len(cut.boxes) if self._has_replicas else []
        return _Wanted(named_dtype(entry.dtype), entry.shape, cut, [None] * len(cut.boxes), crcs)

    def _needed_homes(self) -> Iterator[tuple[str, list[Home]]]:
        """A file that holds only empty chunks is not opened."""
        for file_name, homes in self._table.homes(set(self._wanted)):
            if filled := [home for home in homes if home.origin in self._wanted[home.name].cut.numbers]:
                yield file_name, filled

    def _locate(self, file: File, homes: list[Home]) -> list[tuple[Home, Located]]:
        found = []
        with reading(file, homes) as stream:
            for home in homes:
                wanted = self._wanted[home.name]
                box = wanted.cut.boxes[wanted.cut.numbers[home.origin]]
                try:
                    found.append((home, self._locator.locate(file, stream, home, wanted.dtype, box)))
                except Unreadable as reason:
                    self.unreadable[home.name] = str(reason)
        return found

    def _record(self, found: list[tuple[Home, Located]]) -> None:
        for home, (chunk, data, others) in found:
            wanted = self._wanted[home.name]
            number = wanted.cut.numbers[home.origin]
            if wanted.chunks[number] is None:
                wanted.chunks[number] = chunk
                self.checksums.extend((*others, data) if data.crc32 else others)
                if self._has_replicas:
                    wanted.crcs[number] = data.crc32
            elif self._has_replicas and wanted.crcs[number] != data.crc32:
                if is_weight(home.name):
                    self.unreadable[home.name] = _DIVERGED
                else:
                    self.diverged.add(home.name)


def _require_cover(subject: Subject, tensor: Stored, cut: _Cut) -> None:
    if len(tensor.chunks) < len(cut.boxes):
        raise subject.refusal(f"the shards of {subject.name} overlap, or one of them is in no file")
    if any(not len(box.origin) == len(box.shape) == len(tensor.shape) for box in cut.boxes):
        raise subject.refusal(f"a shard of {subject.name} has another number of axes than the whole")
    place_boxes(subject, tensor.dtype, tensor.shape, [Placed((0,) * len(tensor.shape), tensor)])
