"""What became of every tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

from msgspec import Struct

from streamconv.core.names import fold
from streamconv.core.notes import Conflict
from streamconv.errors import MismatchError
from streamconv.support.text import counted


class TensorStatus(Enum):
    """What became of a tensor. The last four are faults."""

    MAPPED = "mapped"
    TIED = "tied"  # its remark is the name of the original
    DROPPED = "dropped"
    ZEROED = "zeroed"
    UNREADABLE = "unreadable"
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    WRONG_SHAPE = "wrong shape"


_FAULTS = (TensorStatus.UNREADABLE, TensorStatus.MISSING, TensorStatus.UNEXPECTED, TensorStatus.WRONG_SHAPE)
Statuses = dict[str, tuple[TensorStatus, str]]  # by name: the tensor's one status, and a remark


def marked(status: TensorStatus, names: Mapping[str, str] | Iterable[str]) -> Statuses:
    """The same status for each of these names. A mapping gives their remarks."""
    if isinstance(names, Mapping):
        return {name: (status, remark) for name, remark in names.items()}
    return dict.fromkeys(names, (status, ""))


class Report(Struct, frozen=True):
    """The status of every tensor, and any conflicts with the config."""

    statuses: Statuses = {}
    conflicts: list[Conflict] = []
    keys: frozenset[str] = frozenset()  # of the config, that the faults contradict

    def __repr__(self) -> str:
        counts = Counter(status.value for status, _ in self.statuses.values())
        return f"<Report: {', '.join(f'{count:,} {status}' for status, count in counts.items()) or 'no tensors'}>"

    def then(self, later: Report) -> Report:
        """This report, and that of a later step, which decides the status of the tensors that reached it."""
        statuses = (
            self.statuses | later.statuses if self.statuses and later.statuses else self.statuses or later.statuses
        )
        return Report(statuses, self.conflicts + later.conflicts, self.keys | later.keys)

    def with_status(self, status: TensorStatus) -> dict[str, str]:
        return {name: remark for name, (own, remark) in self.statuses.items() if own is status}

    @property
    def mapped(self) -> list[str]:
        return [name for name, (status, _) in self.statuses.items() if status is TensorStatus.MAPPED]

    @property
    def tied(self) -> dict[str, str]:
        return self.with_status(TensorStatus.TIED)

    @property
    def dropped(self) -> dict[str, str]:
        return self.with_status(TensorStatus.DROPPED)

    @property
    def zeroed(self) -> dict[str, str]:
        return self.with_status(TensorStatus.ZEROED)

    @property
    def unreadable(self) -> dict[str, str]:
        return self.with_status(TensorStatus.UNREADABLE)

    @property
    def missing(self) -> dict[str, str]:
        return self.with_status(TensorStatus.MISSING)

    @property
    def unexpected(self) -> dict[str, str]:
        return self.with_status(TensorStatus.UNEXPECTED)

    @property
    def wrong_shape(self) -> dict[str, str]:
        return self.with_status(TensorStatus.WRONG_SHAPE)

    def problems(self) -> list[str]:
        """A line for each fault, with numbered names folded."""
        lines = [f"config: {conflict}" for conflict in self.conflicts]
        for status in _FAULTS:
            lines += [f"{status.value}: {line}" for line in fold(self.with_status(status).items())]
        return lines

    def require_clean(self, where: object, cause: str, advice: str, arguments: Sequence[str] = ()) -> None:
        """Raise a `MismatchError` that lists the faults, if there are any."""
        if problems := self.problems():
            error = MismatchError(where, cause, advice, problems, arguments)
            error.report = self
            raise error


def padding_rows(stored: int, kept: int) -> str:
    """The reason for dropping the end of a padded tensor."""
    return f"{counted(stored - kept, 'padding row')}, from {stored:,} to {kept:,}"
