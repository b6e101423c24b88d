"""A layout in the making: its rules and config values, what is still a guess, and its text."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from msgspec import Struct, toml

from streamconv.architectures.base import Architecture
from streamconv.core.config import Basis, Value
from streamconv.core.names import Template
from streamconv.layout import toml_format
from streamconv.layout.schema import GUESS, Layout, TensorRule
from streamconv.layout.toml_format import as_toml, line_of
from streamconv.support.text import printable

ROWS, REFERENCE, TOKENIZER = "the embedding's rows", "the reference", "the tokenizer"  # origins of values
_WIDTH = 118


class Guess(Struct, frozen=True):
    """Something that the draft had to assume."""

    subject: str  # in a few words
    about: str  # the stored name or the config key above whose line it is written, or "" for the whole layout
    comment: str
    instead: Sequence[str] = ()  # the lines of the likeliest alternative


class Proposal(Struct, frozen=True, kw_only=True):
    """All that a drafted layout says."""

    architecture: Architecture
    rules: list[TensorRule]
    values: dict[str, Value] = {}  # that the layout fixes, under Hugging Face's keys
    masks: dict[Template, str] = {}  # with the positions that their ones mark: "seen" or "hidden"
    dropped: list[Template] = []
    unmapped: list[Template] = []  # tensors that the architecture has no place for
    guesses: list[Guess] = []
    outcome: str = ""  # of running the model

    def layout(self, ignored: Sequence[str] = ()) -> Layout:
        """Return the layout to try the model with. It drops the unmapped tensors, and ignores these config keys."""
        table = toml.decode(self.text()) | {"drop": [name.text for name in (*self.dropped, *self.unmapped)]}
        layout = toml_format.from_table(table | {"ignore": list(ignored)}, "drafted")
        assert isinstance(layout, Layout)
        return layout

    def text(self) -> str:
        """Return the layout file. It names no path, since layouts get shared."""
        return "\n".join(self._lines()) + "\n"

    def _lines(self) -> Iterator[str]:
        yield from _comment(f"Drafted by `streamconv layouts --draft`. {self.outcome}")
        if self.guesses:
            yield from _comment("Check each guess below against your model's code, and then delete its comment.")
        yield ""
        yield from self._guesses_about("")
        yield f"architecture = {as_toml(self.architecture.name)}"
        if self.dropped:
            yield f"drop = {as_toml([name.text for name in self.dropped])}"
        yield from ("", "[config]")
        for key, value in self.values.items():
            yield from self._guesses_about(key)
            yield f"{key} = {as_toml({'default': value.value})}{_origin(value)}"
        yield from ("", "[tensors]")
        for rule in self.rules:
            yield from self._guesses_about(rule.stored.text)
            yield line_of(rule) + ("  # written as zeros" if rule.optional else "")
        if self.masks:
            yield from ("", "[masks]  # Converting checks that these are causal masks, and drops them.")
            for name, ones in self.masks.items():
                yield f"{as_toml(name.text)} = {as_toml({'ones': ones, 'optional': True})}"

    def _guesses_about(self, name: str) -> Iterator[str]:
        for guess in self.guesses:
            if guess.about == name:
                yield from _comment(f"{GUESS} {guess.comment}")
                yield from (f"#   {line}" for line in guess.instead)


def _origin(value: Value) -> str:
    """Return the comment that says where a known value is from. Any other origin may be a path."""
    read = value.origin if value.origin in (ROWS, REFERENCE) else "the checkpoint or a config"
    return {Basis.SET: "  # from --set", Basis.READ: f"  # from {read}"}.get(value.basis, "")


def _comment(text: str) -> list[str]:
    """Return the lines of a comment. A name from the checkpoint cannot end one, since control codes are escaped."""
    return [f"# {line}" for line in wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)]
