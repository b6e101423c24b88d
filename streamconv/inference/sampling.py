"""What `sample` is asked, and what it answers, whichever way the model is run."""

from collections.abc import Callable

from msgspec import Struct

from streamconv.core.notes import Note
from streamconv.errors import UsageError
from streamconv.inference.diagnosis import Diagnosis
from streamconv.inference.listeners import MOST_TOKENS
from streamconv.inference.reference import Agreement
from streamconv.support.progress import Progress

USUAL_TOKENS = 40


def checked_tokens(tokens: int | None) -> int | None:
    if tokens is not None and not (isinstance(tokens, int) and 0 <= tokens <= MOST_TOKENS):
        raise UsageError("--tokens", f"cannot write {tokens!r} tokens", f"Give a number from 0 to {MOST_TOKENS}.")
    return tokens


class Request(Struct, frozen=True, kw_only=True):
    prompt: str
    tokens: int | None  # to write; None leaves that to the model's size
    text: str | None  # the path of a file to score, in place of the paragraph
    reference: str | None
    diagnose: bool
    show: Callable[[str], None] | None
    progress: Progress | None

    @property
    def scores_text(self) -> bool:
        """A reference alone needs no tokenizer."""
        return self.reference is None or self.text is not None or self.tokens != 0


class Sample(Struct, frozen=True, kw_only=True):
    prompt: str
    continuation: str
    perplexity: float | None  # None if only a reference was asked for
    device: str
    text: str | None  # the file that was scored, if it was not the fixed paragraph
    reference: Agreement | None = None
    diagnosis: Diagnosis | None = None
    notes: list[Note] = []
    seconds: float = 0
    peak_rss: int = 0

    @property
    def passed(self) -> bool:
        """Whether it matches any reference, and no mistake was found."""
        differs = self.reference is not None and not self.reference.matches
        return not differs and not (self.diagnosis and self.diagnosis.mistakes)
