"""What comes of holding weights against a class."""

from typing import Any

from msgspec import Struct

from streamconv.core.config import Config
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe
from streamconv.mapping.rules import Layout


class Holding(Struct, frozen=True, kw_only=True):
    """The weights as they would be written. Their problems are in the report; none of them is raised."""

    tensors: dict[str, Recipe]
    document: dict[str, Any] | None
    config: Config
    report: Report
    checks: list[Check] = []
    notes: list[Note] = []
    ties: dict[str, str] = {}
    model_class: str | None = None
    unchecked: str | None = None
    layout: Layout | None = None
    advice: str | None = None  # for its problems, where they have a known cause
    renamed: bool = False  # some names are not the source's own
    prefix: str = ""  # that the source's names have lost
