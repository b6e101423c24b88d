"""What became of every tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum

from msgspec import Struct

from streamconv.core.names import fold
from streamconv.core.notes import Conflict
from streamconv.errors import MismatchError


class Fate(Enum):
    MAPPED = "mapped"
    TIED = "tied"  # its remark is the name of the original
    DROPPED = "dropped"
    ZEROED = "zeroed"
    UNREADABLE = "unreadable"
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    WRONG_SHAPE = "wrong shape"


_FAULTS = (Fate.UNREADABLE, Fate.MISSING, Fate.UNEXPECTED, Fate.WRONG_SHAPE)
Fates = dict[str, tuple[Fate, str]]  # by name: the tensor's one fate, and a remark


def fated(fate: Fate, names: Mapping[str, str] | Iterable[str]) -> Fates:
    """The same fate for each of these names. A mapping gives their remarks."""
    if isinstance(names, Mapping):
        return {name: (fate, remark) for name, remark in names.items()}
    return dict.fromkeys(names, (fate, ""))


class Report(Struct, frozen=True):
    fates: Fates = {}
    conflicts: list[Conflict] = []
    keys: frozenset[str] = frozenset()  # of the config, that the faults contradict

    def then(self, later: Report) -> Report:
        """This report, and that of a later step, which decides the fate of the tensors that reached it."""
        fates = self.fates | later.fates if self.fates and later.fates else self.fates or later.fates
        return Report(fates, self.conflicts + later.conflicts, self.keys | later.keys)

    def with_fate(self, fate: Fate) -> dict[str, str]:
        return {name: remark for name, (own, remark) in self.fates.items() if own is fate}

    @property
    def mapped(self) -> list[str]:
        return [name for name, (fate, _) in self.fates.items() if fate is Fate.MAPPED]

    @property
    def tied(self) -> dict[str, str]:
        return self.with_fate(Fate.TIED)

    @property
    def dropped(self) -> dict[str, str]:
        return self.with_fate(Fate.DROPPED)

    @property
    def zeroed(self) -> dict[str, str]:
        return self.with_fate(Fate.ZEROED)

    @property
    def unreadable(self) -> dict[str, str]:
        return self.with_fate(Fate.UNREADABLE)

    @property
    def missing(self) -> dict[str, str]:
        return self.with_fate(Fate.MISSING)

    @property
    def unexpected(self) -> dict[str, str]:
        return self.with_fate(Fate.UNEXPECTED)

    @property
    def wrong_shape(self) -> dict[str, str]:
        return self.with_fate(Fate.WRONG_SHAPE)

    def problems(self) -> list[str]:
        lines = [f"config: {conflict}" for conflict in self.conflicts]
        for fate in _FAULTS:
            lines += [f"{fate.value}: {line}" for line in fold(self.with_fate(fate).items())]
        return lines

    def require_clean(self, where: object, cause: str, advice: str) -> None:
        if problems := self.problems():
            error = MismatchError(where, cause, advice, problems)
            error.report = self
            raise error
