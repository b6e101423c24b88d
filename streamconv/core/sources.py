"""`Sources`: everything that a run reads."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.files import File, Place


class Sources(Struct, frozen=True, dict=True):
    """The budget, the CRC checks, the resume fingerprint and the test for changed files all go by this one list."""

    checkpoints: list[Checkpoint]  # the main one first; then an adapter's, or the other side of a comparison
    other_files: list[File] = []  # such as configs and tokenizers

    def __add__(self, other: Sources) -> Sources:
        return Sources(self.checkpoints + other.checkpoints, self.other_files + other.other_files)

    def with_files(self, files: Iterable[File]) -> Sources:
        return self + Sources([], list(files))

    @property
    def place(self) -> Place:
        """Where the main checkpoint is."""
        return self.checkpoints[0].place

    @cached_property
    def files(self) -> list[File]:
        return [*(file for each in self.checkpoints for file in each.files), *self.other_files]

    @cached_property
    def checksums(self) -> Checksums:
        tables = [each.checksums for each in self.checkpoints if each.checksums]
        return tables[0] if len(tables) == 1 else Checksums(*tables)

    @property
    def tensor_count(self) -> int:
        return sum(len(each.tensors) for each in self.checkpoints)

    def has_tensor(self, name: str) -> bool:
        return any(name in each.tensors for each in self.checkpoints)

    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if any file is no longer the version that was opened."""
        for file in self.files:
            file.check_unchanged()
