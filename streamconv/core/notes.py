"""What a run tells its user beside the result. Code goes by a message's kind, and never by its text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self

NoteKind = Literal[
    "source",  # what was read
    "step",  # which step of a run folder was chosen
    "config",
    "class",  # what the model's class makes of its tensors
    "names",
    "dtype",
    "adapter",
    "tokenizer",
    "files",  # which are copied, left out or removed
    "memory",
    "output",
    "sampling",
]
# set: a value from --set is at fault. tensors: they show another size or count. unset: a default is at
# fault, and the text says what to set. config: anything else.
ConflictKind = Literal["set", "tensors", "unset", "config"]


_Kind = TypeVar("_Kind", bound=str)


class _Message(str, Generic[_Kind]):
    """Text with a kind. It is a string, so that results print and join as plain text."""

    kind: _Kind

    def __new__(cls, kind: _Kind, text: str) -> "Self":
        message = super().__new__(cls, text)
        message.kind = kind
        return message

    def __reduce__(self) -> tuple[type["Self"], tuple[_Kind, str]]:
        return type(self), (self.kind, str(self))


class Note(_Message[NoteKind]):
    """A remark for people."""

    def about(self, subject: str) -> "Note":
        """The same note, with the source or component that it is about in front."""
        return Note(self.kind, f"{subject}: {self}") if subject else self


class Conflict(_Message[ConflictKind]):
    """A contradiction within a config, or between the config and the tensors."""


def without_kind(notes: Iterable[Note], *kinds: NoteKind) -> list[Note]:
    """The notes that still hold after a step has outdated those of these kinds."""
    return [note for note in notes if note.kind not in kinds]
