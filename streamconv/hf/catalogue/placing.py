"""Stored tensors as a loaded model has them: under its names in memory, joined or split, and tied."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from streamconv.architectures.tables import HEAD
from streamconv.core.config import TIED
from streamconv.core.views import Shape
from streamconv.hf.catalogue.assembly import Assembly
from streamconv.hf.catalogue.entries import Condition
from streamconv.hf.catalogue.excuses import Excuses
from streamconv.hf.catalogue.judge import assemble
from streamconv.hf.catalogue.naming import Landing, Naming
from streamconv.hf.catalogue.values import decide

_BASE_PREFIX = re.compile(r"^(model|transformer)\.")


class Share(NamedTuple):
    """Rows of a tensor in memory, or of one of its experts, that lie in a stored tensor from the row `at` on."""

    stored: str
    start: int
    stop: int
    at: int = 0
    expert: int | None = None


class Slot(NamedTuple):
    """A tensor in memory."""

    shape: Shape
    stored: str | None  # the stored tensor that it is; None if loading joins or splits it
    shares: tuple[Share, ...] = ()  # in that case; and none if loading does more to it


class Placing:
    """Where the catalogue lacks the class, names in memory are taken to be the stored ones, and no tie is known."""

    def __init__(
        self, model_class: str | None, config: Mapping[str, Any], shapes: Mapping[str, Shape], asked: Collection[str]
    ) -> None:
        """`asked` are the names that `name_of` will be given."""
        self._shapes = shapes
        self._model = model = assemble(model_class, config) if model_class else None
        self._naming = Naming(model, shapes) if model else None
        self._asked = Naming(model, asked) if model else None
        self._sources: dict[str, dict[str, Landing]] = {}
        self._pieces: dict[tuple[object, ...], str] = {}
        self._landings: dict[str, Landing] = {}
        for stored in shapes:
            landing = self._naming.land(stored) if self._naming else Landing((stored,))
            if landing:
                self._landings[stored] = landing
                self._pieces[_piece(landing)] = stored
                for target in landing.targets:
                    self._sources.setdefault(target, {})[stored] = landing

    @property
    def knows_class(self) -> bool:
        return self._model is not None

    @property
    def names(self) -> Collection[str]:
        """The names in memory of all that is stored."""
        return self._sources.keys()

    @property
    def strays(self) -> list[str]:
        """The stored tensors for which the class has no place."""
        return [stored for stored in self._shapes if stored not in self._landings]

    @property
    def lacking_prefix(self) -> str:
        """The base model's prefix, if the class has it before names that are stored without it."""
        if self._model is None or self._model.entry.base_prefix not in self._model.entry.tree.children:
            return ""
        is_bare = bool(self._landings) and all(landing.shifted for landing in self._landings.values())
        return f"{self._model.entry.base_prefix}." if is_bare else ""

    def value(self, key: str) -> Any:
        """What transformers takes for a dotted key of the config, which may be a default. None for an unknown class."""
        return self._model.value(key) if self._model else None

    def name_of(self, given: str) -> str | None:
        """The name in memory of a tensor as any version of transformers calls it. None if the class has no such.

        transformers 4 holds apart some tensors that 5 joins. Such a one goes by its stored name.
        """
        if self._asked is None:
            spellings = (given, _BASE_PREFIX.sub("", given), f"model.{given}", f"transformer.{given}")
            return next((name for name in spellings if name in self._shapes), None)
        if direct := self._asked.unrenamed(given):
            return direct.targets[0]
        landing = self._landings.get(given) or self._asked.land(given)
        if landing is None:
            return None
        return self._pieces.get(_piece(landing)) if landing.rule else landing.targets[0]

    def lacks_base_prefix(self, given: str) -> bool:
        """Whether it is a name of the model inside this class, without the head."""
        landing = self._asked.land(given) if self._asked else None
        return bool(landing and landing.shifted and len(landing.targets[0]) > len(given))

    def stored_name(self, name: str) -> str | None:
        """The name under which to store a tensor in memory. None if saving does more than rename it."""
        return self._naming.saved(name) if self._naming else name

    def slot(self, name: str) -> Slot | None:
        """None if it is not stored."""
        sources = self._sources.get(name)
        if sources is None:
            is_piece = name in self._landings and self._landings[name].rule is not None
            return Slot(self._shapes[name], name) if is_piece else None
        stored, landing = next(iter(sources.items()))
        fusion, shape = landing.rule.fusion if landing.rule else None, self._shapes[stored]
        if fusion is None:
            return Slot(shape, stored)
        is_by_rows = fusion.axis in ((None, 1) if fusion.stacks else (0,))
        if not fusion.plain or not is_by_rows or not shape:
            return Slot(shape, None)
        if len(landing.targets) > 1:
            length = shape[0] // len(landing.targets)
            share = Share(stored, 0, length, at=length * landing.targets.index(name))
            return Slot((length, *shape[1:]), None, (share,) if len(sources) == 1 else ())
        shares, lengths = [], dict[int, int]()
        for stored, landing in sorted(sources.items(), key=lambda item: item[1].source):
            start = lengths.get(landing.expert, 0)
            stop = lengths[landing.expert] = start + self._shapes[stored][0]
            shares.append(Share(stored, start, stop, expert=landing.expert if fusion.stacks else None))
        experts = (len(lengths),) if fusion.stacks else ()
        return Slot((*experts, max(lengths.values()), *shape[1:]), None, tuple(shares))

    def ties(self) -> dict[str, str]:
        """Each tensor in memory that is tied to another, and that other. One that may be and is not stored, is."""
        return self._ties(self._model, lambda copy, holds: bool(holds) or copy not in self._sources)

    def ties_under(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Those that another config might tie."""
        model = assemble(self._model.name, config) if self._model else None
        return self._ties(model, lambda _, holds: holds is not False)

    @staticmethod
    def _ties(model: Assembly | None, counts: Callable[[str, bool | None], bool]) -> dict[str, str]:
        ties = {}
        for path, part in model.parts() if model else ():
            for tie in part.entry.ties:
                holds = decide(tie.holds, part.value)
                if tie.copy == HEAD and tie.holds is None and part.value(TIED) is False:
                    holds = False  # version 4 obeys the key even where 5 overrules it, as for T5
                if holds is None and tie.holds and _is_switched_off(tie.holds, part):
                    holds = False
                if counts(path + tie.copy, holds):
                    ties[path + tie.copy] = path + tie.original
        for copy in ties:
            for _ in ties:
                ties[copy] = ties.get(ties[copy], ties[copy])
        return ties

    def is_draft_layer(self, name: str) -> bool:
        """Whether it lies in a layer for multi-token prediction, which is stored but never loaded."""
        return bool(self._model and self._naming and Excuses(self._model, self._naming, ()).is_draft_layer(name))


def _is_switched_off(condition: Condition, model: Assembly) -> bool:
    """Whether every key by which it might tie is false. The catalogue need not have seen that combination."""
    switches = [model.value(operand) for operand in condition.operands if operand.endswith(TIED)]
    return bool(switches) and all(value is False for value in switches)


def _piece(landing: Landing) -> tuple[object, ...]:
    return landing.targets, landing.source, landing.expert
