"""One translation of Megatron's arguments, to which each part of an architecture adds."""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any, NamedTuple

from streamconv.core.config import PLACEHOLDER
from streamconv.core.names import is_matched
from streamconv.core.notes import Note
from streamconv.options import Options
from streamconv.support.text import set_arguments


class Layer(NamedTuple):
    """What one layer is made of."""

    is_linear: bool  # its attention is a delta net
    has_experts: bool
    slides: bool  # its attention has the window


class Translation:
    """The arguments, and what has been made of them so far.

    An argument counts as read once a part has taken it. Any other is refused, unless its value changes nothing. So a
    part names only what its class can express.
    """

    def __init__(self, args: Mapping[str, Any], options: Options, *, is_whole: bool = True) -> None:
        self.args, self.options = args, options
        self.is_whole = is_whole  # or else an absent argument has no default, and its key is left to another config
        self.layers: list[Layer] = []
        self.mtp_layers: list[Layer] = []
        self.taken: set[str] = set()
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}  # the argument that gave each value
        self.assumed: set[str] = set()  # the keys whose values no argument records
        self.refused: dict[str, Any] = {}
        self.answers: dict[str, tuple[str, ...]] = {}
        self.notes: list[Note] = []

    @property
    def has_experts(self) -> bool:
        """Whether any layer has experts."""
        return any(layer.has_experts for layer in self.layers)

    def take(self, argument: str, default: Any = None) -> Any:
        """Mark an argument as read, and return its value. The default stands for one that is absent or None."""
        self.taken.add(argument)
        value = self.args.get(argument)
        return default if value is None else value

    def number(self, argument: str, default: float) -> float:
        """Take an argument with which the caller computes. Anything but a finite number from 0 up is refused."""
        value = self.take(argument, default)
        if isinstance(value, int | float) and value < 1 << 64 and isfinite(value) and value >= 0:
            return value
        self.refuse(argument)
        return default

    def ignore(self, *arguments: str) -> None:
        """Take arguments that Megatron itself makes no use of in this model."""
        self.taken.update(arguments)

    def state(self, key: str, value: Any, argument: str) -> None:
        """Give a key of Hugging Face's the value that follows from an argument."""
        self.taken.add(argument)
        if self.is_whole or argument in self.args:
            self.values[key], self.sources[key] = value, argument

    def assume(self, key: str, value: Any) -> None:
        """Give a key a value that another config may overrule, unless it has one."""
        if self.is_whole and key not in self.values:
            self.values[key] = value
            self.assumed.add(key)

    def copy(self, **arguments: str) -> None:
        """Give each key the value of an argument as it is, if that is recorded."""
        for key, argument in arguments.items():
            if (value := self.take(argument)) is not None:
                self.state(key, value, argument)

    def require(self, argument: str, *values: Any, but: str = "") -> None:
        """Take an argument, and refuse it if it is recorded with another value than these."""
        if self.take(argument) not in values and argument in self.args:
            self.refuse(argument, but)

    def refuse(self, argument: str, but: str = "", answer: tuple[str, ...] = ()) -> None:
        """Refuse an argument, with the reason and any option that gets a correct checkpoint past it."""
        value = self.take(argument)
        self.refused.setdefault(argument, f"{value}, but {but}" if but else value)
        if answer:
            self.answers[argument] = answer

    def ask(self, argument: str, but: str, key: str) -> None:
        """Refuse an argument that leaves a key in doubt, unless --set gives that key or the table that it is in."""
        if self.options.set.keys().isdisjoint((key, key.partition(".")[0])):
            self.refuse(argument, but, set_arguments({key: PLACEHOLDER}))

    def is_ignored(self, argument: str) -> bool:
        """Return whether --ignore-key names an argument."""
        return is_matched(argument, self.options.ignore_key)


# Reads the arguments of one subject.
Part = Callable[[Translation], None]
