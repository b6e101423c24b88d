"""The four kinds of model that a source can hold."""

from __future__ import annotations

from typing import Any, ClassVar

from msgspec import Struct

from streamconv.core.config import Config
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe
from streamconv.mapping.rules import Layout
from streamconv.mapping.unread import UnreadKey
from streamconv.model.libraries import Library
from streamconv.model.lora.adapter import Adapter
from streamconv.model.source import Source


class Merge(Struct, frozen=True, kw_only=True):
    adapter: Adapter
    changed: int  # how many of the model's tensors
    new_rows: int  # of the vocabulary; negative if it has shrunk


class Model(Struct, frozen=True, kw_only=True):
    kind: ClassVar[str]

    source: Source
    tensors: dict[str, Recipe]  # a tied weight is here once, under the embedding's name
    config: Config
    report: Report
    checks: list[Check]
    notes: list[Note] = []
    merge: Merge | None = None  # what --lora has done to it


class KnownModel(Model, frozen=True, kw_only=True):
    """An architecture and a layout fit it exactly. Its tensors have Hugging Face's names, and go to any layout."""

    kind = "known model"

    layout: Layout
    document: dict[str, Any] | None  # the source's Hugging Face config, whose other keys are kept
    unread: list[UnreadKey]
    config_files: list[File]  # which the layout read, beyond the source's own


class HeldWeights(Model, frozen=True, kw_only=True):
    """Weights that keep their arrangement, held against the class that their config names."""

    document: dict[str, Any] | None  # that config, after --set
    model_class: str | None
    unchecked: str | None  # why they could not be held against it
    layout: Layout | None  # Hugging Face's, where the class is an architecture's and so was checked exactly
    ties: dict[str, str]  # the names that the class ties to another, and that are not written


class LibraryFolder(HeldWeights, frozen=True, kw_only=True):
    """A library's weight names beside its config. Only the weights' files and dtype change."""

    kind = "library folder"

    library: Library
    components: list[LibraryFolder] = []  # in subfolders, such as a pipeline's `unet/`


class JoinedWeights(HeldWeights, frozen=True, kw_only=True):
    """Any other weights, with a config that names their class."""

    kind = "joined weights"


class PlainTensors(Model, frozen=True, kw_only=True):
    """No config names their class. They are written under their own names, with no config."""

    kind = "plain tensors"


def with_components(model: Model) -> list[Model]:
    return [model, *model.components] if isinstance(model, LibraryFolder) else [model]
