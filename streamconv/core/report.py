"""What became of every tensor."""

from msgspec import Struct

from streamconv.core.names import fold
from streamconv.errors import MismatchError


class Report(Struct):
    """Each dict maps a tensor's name to a remark."""

    mapped: list[str] = []
    tied: dict[str, str] = {}
    dropped: dict[str, str] = {}
    zeroed: dict[str, str] = {}
    missing: dict[str, str] = {}
    unexpected: dict[str, str] = {}
    wrong_shape: dict[str, str] = {}
    unreadable: dict[str, str] = {}
    conflicts: list[str] = []  # between the config and the tensors

    def problems(self) -> list[str]:
        kinds = {
            "unreadable": self.unreadable,
            "missing": self.missing,
            "unexpected": self.unexpected,
            "wrong shape": self.wrong_shape,
        }
        lines = [f"{kind}: {line}" for kind, names in kinds.items() for line in fold(names.items())]
        return [f"config: {conflict}" for conflict in self.conflicts] + lines

    def require_clean(self, where: object, cause: str, advice: str) -> None:
        if problems := self.problems():
            error = MismatchError(where, cause, advice, problems)
            error.report = self
            raise error
