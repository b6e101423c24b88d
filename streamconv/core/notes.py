"""What a run tells its user beside the result. Code goes by a message's kind, and never by its text."""

from collections.abc import Iterable
from typing import Literal

NoteKind = Literal[
    "source",  # what was read
    "step",  # which step of a run folder was chosen
    "config",
    "class",  # what the model's class makes of its tensors
    "names",
    "fused",  # the tensors are written as transformers 5 fuses them in memory
    "dtype",
    "adapter",
    "tokenizer",
    "files",  # which are copied, left out or removed
    "memory",
    "output",
    "sampling",
]
# set: a value from --set is at fault. tensors: they show another size or count. config: anything else.
ConflictKind = Literal["set", "tensors", "config"]


class Note(str):
    """A remark for people. It is a string, so that results print and join as plain text."""

    kind: NoteKind

    def __new__(cls, kind: NoteKind, text: str) -> "Note":
        note = super().__new__(cls, text)
        note.kind = kind
        return note

    def __reduce__(self) -> tuple[type["Note"], tuple[NoteKind, str]]:
        return Note, (self.kind, str(self))

    def about(self, subject: str) -> "Note":
        """The same note, with the source or component that it is about in front."""
        return Note(self.kind, f"{subject}: {self}") if subject else self


class Conflict(str):
    """A contradiction within a config, or between the config and the tensors."""

    kind: ConflictKind

    def __new__(cls, kind: ConflictKind, text: str) -> "Conflict":
        conflict = super().__new__(cls, text)
        conflict.kind = kind
        return conflict

    def __reduce__(self) -> tuple[type["Conflict"], tuple[ConflictKind, str]]:
        return Conflict, (self.kind, str(self))


def without_kind(notes: Iterable[Note], *kinds: NoteKind) -> list[Note]:
    """The notes that still hold after a step has outdated those of these kinds."""
    return [note for note in notes if note.kind not in kinds]
