"""Read a distributed checkpoint's metadata into a table.

As objects a chunk takes kilobytes, and a large cluster writes millions. So each batch of them is noted in the table as
the pickle is read, and then let go.
"""

import pickle
import re
from typing import Any

from streamconv.core.files import Extent, File
from streamconv.core.views import Shape
from streamconv.errors import SourceError
from streamconv.formats.distributed.dcp.fast_path import BYTES, CHUNK, INDEX, STORAGE_INFO, FastPath
from streamconv.formats.distributed.dcp.metadata_table import SAVE_AGAIN, ChunkBox, MetadataTable, TensorEntry
from streamconv.formats.distributed.rank_set import require_same_save
from streamconv.formats.torch.objects import PickleRecord
from streamconv.formats.torch.pickles import Unpickler
from streamconv.memory import costs
from streamconv.storage.read_ahead import each_read_ahead
from streamconv.support import limits

_TENSOR = "torch.distributed.checkpoint.metadata.TensorStorageMetadata"
# Up to 0.20, Megatron adds every rank's plan as the last field. That refers to each chunk again, and doubles the file.
_PLANS = "all_local_plans"


def read_metadata(files: list[File], *, with_training_state: bool) -> MetadataTable:
    """Parse the metadata files into one table, and refuse ranks that were saved to different folders."""
    table = MetadataTable(with_training_state=with_training_state)
    first: dict[str, str] = {}
    for file in each_read_ahead(files, lambda file: [Extent(file, 0, file.size)]):
        reader = _MetadataUnpickler(file, table)
        try:
            fields = reader.fields()
            if fields["state_dict_metadata"] != {} or fields["storage_data"] != {}:  # the table has taken them
                raise TypeError
        except (LookupError, TypeError, AttributeError):
            raise SourceError(
                file, "the file is damaged, or is not the metadata of a distributed checkpoint", SAVE_AGAIN
            ) from None
        if isinstance(nesting := fields.get("planner_data"), dict):
            table.nesting |= nesting
        table.reading_memory = max(table.reading_memory, reader.memory + costs.DCP_BUFFERS)
        identity = {"original folder": _saved_to(fields.get("storage_meta"))}
        first = first or identity
        require_same_save(file, identity, files[0], first)
    return table


class _PlansReached(Exception):
    """Ends the reading of a pickle, since nothing after this is needed."""


class _MetadataUnpickler(Unpickler):
    """Hands DCP's records to the table, in place of the containers that they were pickled in."""

    def __init__(self, file: File, table: MetadataTable) -> None:
        super().__init__(file, 0, file.size)
        self.table, self.fast_path = table, FastPath(table)
        self.keeps_chunks = True  # of the tensor that is being read
        self.look_ahead(until=pickle.SHORT_BINUNICODE + bytes([len(_PLANS)]) + _PLANS.encode())

    def fields(self) -> dict[str, Any]:
        """Read the pickle, and return the fields of its object."""
        try:
            return dict(self.load().fields)
        except _PlansReached:
            return dict(zip(self.stack[::2], self.stack[1::2], strict=False))

    def text(self, length: int) -> str | PickleRecord:
        text = super().text(length)
        if text == _PLANS and len(self.marks) == 1:
            raise _PlansReached
        return text

    def put(self, index: int) -> None:
        super().put(index)
        top = self.stack[-1]
        if type(top) is not PickleRecord or top.args is None:
            return
        if top.name == _TENSOR:
            self.keeps_chunks = not self.table.only_lists(self.stack[-2])
        elif top.name == BYTES and self._is_between_pairs():
            self.fast_path.take_objects(self)

    def build(self) -> None:
        super().build()
        kind = _class_of(self.stack[-1])
        if kind == CHUNK and self.marks:
            self.fast_path.take_chunks(self, keep=self.keeps_chunks)
        elif kind == STORAGE_INFO and self._is_between_pairs():
            self.fast_path.take_locations(self)

    def _is_between_pairs(self) -> bool:
        return bool(self.marks) and len(self.stack) % 2 == 0

    def extend(self, items: list[Any]) -> bool:
        kind = _class_of(items[0]) if items else None
        if kind == CHUNK and self.keeps_chunks:
            self.stack[-1].extend(item if type(item) is ChunkBox else self._box(item.fields) for item in items)
            self.table.enforce_limits(self.file)
        return kind != CHUNK and super().extend(items)

    def update(self, items: list[Any]) -> bool:
        if not items or not (_class_of(items[0]) == INDEX or _class_of(items[1]) in (_TENSOR, BYTES)):
            return super().update(items)
        for key, value in zip(items[::2], items[1::2], strict=True):
            if isinstance(key, str):
                self.table.add_entry(self.file, key, _entry(value.fields) if value.name == _TENSOR else None)
            elif isinstance(value, PickleRecord):
                self._add_location(key.fields, value.fields)
        self.table.enforce_limits(self.file)
        return False

    def abridge_if_heavy(self, container: Any, mark: object) -> None:
        """`planner_data` is plain, however large, and all of it is needed."""

    def _box(self, chunk: dict[str, Any]) -> ChunkBox:
        return self.table.box(_size(chunk["offsets"]), _size(chunk["sizes"]))

    def _add_location(self, index: dict[str, Any], info: dict[str, Any]) -> None:
        name, file_name, offset = index["fqn"], info["relative_path"], index.get("offset")
        if not isinstance(name, str) or not isinstance(file_name, str):
            raise TypeError
        if self.table.only_lists(name):
            return
        if info.get("transform_descriptors"):
            self.table.transformed.add(name)
        origin = None if offset is None else _size(offset)
        self.table.add_location(file_name, name, origin, offset=info["offset"], length=info["length"])


def _class_of(value: Any) -> str | None:
    return value.name if isinstance(value, PickleRecord) else None


def _entry(fields: dict[str, Any]) -> TensorEntry:
    properties, boxes = fields["properties"].state, fields["chunks"]
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, PickleRecord) or not isinstance(boxes, list) or set(map(type, boxes)) - {ChunkBox}:
        raise TypeError
    return TensorEntry(dtype, _size(fields["size"]), list(boxes))


def _size(record: Any) -> Shape:
    size: Shape = record.args[0][: limits.AXES + 1]
    if type(size) is not tuple or any(type(length) is not int or not 0 <= length < 1 << 60 for length in size):
        raise TypeError
    return size


def _saved_to(storage_meta: Any) -> str:
    """The name of the folder that it was saved to, without any number that only says whose it is."""
    path = storage_meta.fields.get("checkpoint_id") if isinstance(storage_meta, PickleRecord) else None
    last = path.args[-1] if isinstance(path, PickleRecord) and path.args else path
    name = last.rstrip("/").rpartition("/")[2] if isinstance(last, str) else ""
    return re.sub(r"(rank|node)[-_]?[0-9]+", r"\1", name)
