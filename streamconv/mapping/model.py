"""A source after its layout has been read: tensors under Hugging Face's names, or under their own."""

from msgspec import Struct

from streamconv.architectures.base import HEAD, TIED, Architecture, Config, Value
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe


class Model(Struct):
    layout: str
    architecture: Architecture | None  # None where the names are not an architecture's, or need not be
    tensors: dict[str, Recipe]  # without the head, when it is tied
    config: Config
    report: Report
    checks: list[Check] = []

    @property
    def config_values(self) -> dict[str, Value]:
        hidden = self.architecture.derived if self.architecture else ()
        return {
            key: Value(value, self.config.origins[key])
            for key, value in self.config.values.items()
            if key not in hidden
        }

    @property
    def tied(self) -> bool:
        return bool(self.config.get(TIED)) and HEAD not in self.tensors
