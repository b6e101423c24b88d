"""What both ways of running a model share: the request and the result of `sample`, and its texts."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from msgspec import Struct

from streamconv.core.notes import Note
from streamconv.core.result import Result
from streamconv.core.tensors import Array
from streamconv.errors import ConfigError, ReadOptionError, SourceError, UsageError, os_errors
from streamconv.inference.diagnose.fix_search import Diagnosis
from streamconv.inference.reference import Agreement
from streamconv.inference.runtime.logit_sinks import MOST_TOKENS
from streamconv.support.progress import Progress

USUAL_TOKENS = 40


def checked_tokens(tokens: int | None) -> int | None:
    """Return the value of --tokens, or raise if it is out of range."""
    if tokens is not None and not (isinstance(tokens, int) and 0 <= tokens <= MOST_TOKENS):
        raise UsageError("--tokens", f"cannot generate {tokens!r} tokens", f"Give a number from 0 to {MOST_TOKENS}.")
    return tokens


class Request(Struct, frozen=True, kw_only=True):
    """What the user asked `sample` to do."""

    prompt: str
    tokens: int | None  # to write; None leaves that to the model's size
    text: str | None  # the path of a file to score, in place of the paragraph
    reference: str | None
    diagnose: bool = False
    show: Callable[[str], None] | None = None
    progress: Progress | None

    @property
    def scores_text(self) -> bool:
        """Whether a text is scored, which needs a tokenizer. A reference alone needs none."""
        return self.reference is None or self.text is not None or self.tokens != 0


class Sample(Result, Struct, frozen=True, kw_only=True):
    """The result of `sample`: the generated text, the perplexity, and any comparison or diagnosis."""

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


PARAGRAPH = (
    "The village lies at the foot of the mountains, where the river leaves the forest and turns toward the sea. "
    "Most of the people who live there work on farms, and in the summer they sell fruit and bread at the market. "
    "When winter comes, the road is often closed by snow, and the children walk to school along the river."
)
MOST_CHARACTERS = 8 * MOST_TOKENS
_NOTABLE_LOSS, _HOPELESS_LOSS = 0.02, 0.9  # of a text's characters


def read_text(path: str | None) -> str:
    """Return the built-in paragraph, or the start of the file, with one character more if it is too long to score."""
    if path is None:
        return PARAGRAPH
    with (
        os_errors(SourceError, path or "--text", "Check the path given as --text."),
        open(path, encoding="utf-8-sig") as file,
    ):
        try:
            return file.read(MOST_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            raise SourceError(path, f"is not UTF-8 text: {error.reason}", "Save it as UTF-8.") from None


def ids_to_score(where: object, text: str, ids: Sequence[int], context: int, fewest: int) -> tuple[Array, list[Note]]:
    """Return as many of a text's ids as fit the model's context, and a note if that is not all of them."""
    kept = ids[: min(context, MOST_TOKENS)]
    if len(kept) < fewest:
        advice = "Add --text FILE with a longer text." if len(kept) == len(ids) else "Use --reference FILE instead."
        raise ReadOptionError(where, f"only {len(kept)} tokens can be scored, but at least {fewest} are needed", advice)
    notes: list[Note] = []
    if len(kept) < len(ids) or len(text) > MOST_CHARACTERS:
        limit = "the model's context" if len(kept) == context else "the limit of `sample`"
        notes.append(Note("sampling", f"Only the first {len(kept):,} tokens of the text are scored, which is {limit}."))
    return np.array(kept), notes


def prompt_ids(where: object, ids: Sequence[int], starts: Sequence[int], context: int) -> Array:
    """Return the end of the prompt, leaving half of the context free. An empty prompt becomes the first of `starts`."""
    kept = ids[-max(1, min(context // 2, MOST_TOKENS)) :] or starts[:1]
    if not kept:
        raise ConfigError(where, "the prompt is empty, and the model has no BOS token", "Add --prompt TEXT.")
    return np.array(kept)


def check_encoded(tokenizer: object, losses: Sequence[float]) -> list[Note]:
    """Return notes on the characters that the tokenizer dropped, or raise if it dropped nearly all.

    `losses` are the shares of the text's and the prompt's characters that gave no token.
    """
    notes: list[Note] = []
    for loss, name in zip(losses, ("text", "prompt"), strict=True):
        cause = f"has no token for at least {loss:.0%} of the characters in the {name}"
        if loss > _HOPELESS_LOSS:
            raise ConfigError(tokenizer, cause, f"Use --{name} with characters that the model was trained on.")
        if loss > _NOTABLE_LOSS:
            notes.append(Note("sampling", f"The tokenizer {cause}. Those characters are skipped."))
    return notes


def notes_on_score(perplexity: float | None, vocabulary: int, tokens: int | None = None) -> list[Note]:
    """Return a note if the model does worse than one that gives every token the same probability.

    `tokens` is the size of the tokenizer, if that may differ from the model's vocabulary.
    """
    if perplexity is None or perplexity < vocabulary + 1:
        return []
    worse = f"The perplexity is worse than uniform guessing, which scores {vocabulary:,}"
    text = f"{worse}. The model is barely trained, or its tokenizer, config or layout is wrong."
    if tokens and tokens < vocabulary:
        text += (
            f" If its code uses only the tokenizer's {tokens:,} logits, the rest are padding, and need a `pad` rule."
        )
    return [Note("sampling", text)]


def require_in_vocabulary(tokenizer: object, ids: Sequence[int], vocabulary: int) -> None:
    """Raise if the tokenizer gave an id for which the embedding has no row."""
    if max(ids, default=0) >= vocabulary:
        cause = f"the tokenizer produced the id {max(ids):,}, but the embedding has only {vocabulary:,} rows"
        raise ConfigError(tokenizer, cause, "Add --tokenizer PATH with the tokenizer that the model was trained with.")


class TextStream:
    """Turns tokens into text as they come, and gives `show` the prompt and then each new piece."""

    def __init__(
        self,
        prompt: str,
        ids: Array,
        decode: Callable[[list[int]], str],
        stops: Collection[int],
        show: Callable[[str], None] | None,
    ) -> None:
        self._ids, self._decode, self._stops, self._show = ids.tolist(), decode, stops, show
        # Decoding the new tokens alone would lose the space that some tokenizers put before them.
        self._start = len(decode(self._ids))
        self._prompt, self._shown, self.continuation = prompt, 0, ""

    @property
    def has_begun(self) -> bool:
        return self._shown > 0

    def wants_more(self, token: int) -> bool:
        self._ids.append(token)
        self.continuation = self._decode(self._ids)[self._start :]
        self._show_through(self.continuation.rstrip("\N{REPLACEMENT CHARACTER}"))  # which may be half a character
        return token not in self._stops

    def finish(self) -> None:
        self._show_through(self.continuation)

    def _show_through(self, continuation: str) -> None:
        piece = (self._prompt + continuation)[self._shown :]
        self._shown += len(piece)
        if self._show and piece:
            self._show(piece)
