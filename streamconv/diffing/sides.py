"""One side of a comparison: a source's model, with its weights as numbers and under Hugging Face's names if known."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeGuard

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.names import covering
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import (
    ConfigError,
    LayoutError,
    MismatchError,
    ReadOptionError,
    SourceError,
    UsageError,
)
from streamconv.mapping import finding
from streamconv.mapping.rules import Layout
from streamconv.model import quantization
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model
from streamconv.model.opening import Opened, open_source
from streamconv.model.resolve import Purpose, resolve
from streamconv.options import DiffOptions, Options, parse_options, require_among
from streamconv.planning.bookkeeping import bookkeeping
from streamconv.planning.casting import cast
from streamconv.planning.vocabulary import without_padding
from streamconv.support import allowance

BYTES_A_TENSOR = 800  # of either side, for meeting the other and for its line of the result
_OF_THE_RUN = ("max_memory", "workers", "no_mmap")


class Side(Struct, frozen=True, kw_only=True):
    label: str  # A or B
    checkpoint: Checkpoint
    model: Model
    faults: list[str]  # for which its tensors are not the model that its config describes

    @property
    def layout(self) -> Layout | None:
        """Its layout, if it is exactly a model of a known architecture."""
        return self.model.layout if is_known(self.model) else None

    @property
    def parts(self) -> dict[str, Model]:
        """Its own model and any components, by folder."""
        components = self.model.components if isinstance(self.model, LibraryFolder) else []
        return {"": self.model} | {each.library.weights.folder: each for each in components}

    @property
    def checks(self) -> list[Check]:
        return [check for part in self.parts.values() for check in part.checks]

    @property
    def notes(self) -> list[Note]:
        notes = [note.about(self.label) for note in self.checkpoint.notes]
        for folder, part in self.parts.items():
            if scheme := quantizer(part):
                how = "as it is stored" if part.source.quantized else "by the weights that it dequantizes to"
                notes.append(
                    Note(
                        "names",
                        f"{self.label}{folder and ': '}{folder} is quantized ({scheme}), and is compared {how}.",
                    )
                )
        return notes

    def flag(self, name: str) -> str:
        """How the command line spells one of this side's options."""
        return f"--{name}" if self.label == "A" else f"--b-{name}"


def require_diff_options(of_a: Mapping[str, Any], of_b: object) -> None:
    if not isinstance(of_b, Mapping):
        raise UsageError("b_options", f"this {type(of_b).__name__} is no mapping", 'Give one such as {"step": 100}.')
    require_among({**of_a, **of_b}, DiffOptions)
    if shared := [name for name in _OF_THE_RUN if name in of_b]:
        raise UsageError(shared[0], "applies to the whole comparison", "Give it as a keyword, and not in b_options.")


def read_sides(a: str, of_a: Mapping[str, Any], b: str, of_b: Mapping[str, Any]) -> tuple[Side, Side]:
    """Both, within the one --max-memory, which is among A's options."""
    with allowance.of(parse_options(of_a).max_memory):
        return _read_side("A", a, of_a), _read_side("B", b, of_b)


def _read_side(label: str, location: str, given: Mapping[str, Any]) -> Side:
    with advising_on(label):
        options = parse_options(given)
        opened = open_source(location, options)
        count = len(opened.everything.tensors)
        memory = bookkeeping(opened.everything, ()).lasting + BYTES_A_TENSOR * count
        later = allowance.AMPLE_FOR_A_TENSOR * count
        if label == "A":  # B is most likely as large
            later += memory
        allowance.reserve(opened.everything.place, memory, later=later)
        return _read(label, opened, options)


@contextmanager
def advising_on(label: str) -> Iterator[None]:
    """Add to an error about B where its advice would otherwise change A."""
    try:
        yield
    except (UsageError, ReadOptionError, ConfigError, LayoutError, MismatchError) as error:
        if label == "B":
            error.advice += " B's options begin with --b-, as in --b-set."
        raise


def _read(label: str, opened: Opened, options: Options) -> Side:
    faults = list[str]()
    try:
        model = _resolved(opened, options)
    except MismatchError as mismatch:
        # A folder that lacks a tensor is just what someone may want to compare with a sound one.
        if options.from_ is not None:
            raise
        model, faults = _resolved(opened, replace(options, from_=finding.NO_LAYOUT)), mismatch.details
        if model.source.document is None and not opened.components:
            raise
    model = cast(without_padding(model, online=False), options.cast)
    return Side(label=label, checkpoint=opened.everything, model=model, faults=faults)


def _resolved(opened: Opened, options: Options) -> Model:
    """The model, dequantized where that can be done."""
    try:
        return resolve(opened, options, Purpose.WRITE, dequantize=True)
    except SourceError:
        if options.cast:
            raise
        return resolve(opened, options, Purpose.WRITE, dequantize=False)


def is_known(model: Model | None) -> TypeGuard[KnownModel | HeldWeights]:
    """Whether it is exactly a model of a known architecture."""
    return isinstance(model, KnownModel | HeldWeights) and model.layout is not None


def quantizer(model: Model) -> str | None:
    """How its source is quantized, whether or not that has been undone."""
    configs = model.source.configs
    settings = configs.class_config or configs.given or configs.json
    scheme = quantization.scheme(settings.values if settings else None, model.source.checkpoint)
    return scheme.name if scheme else None


def own_tensors(model: Model) -> dict[str, Recipe]:
    """Its tensors. A known architecture's have their usual prefix, and lose the buffers that old files hold."""
    if not isinstance(model, HeldWeights) or model.layout is None:
        return dict(model.tensors)
    architecture, tensors = model.layout.architecture, {}
    prefix = "" if architecture.embedding in model.tensors else architecture.optional_prefix
    weights = architecture.weights_of(model.config)
    for name, recipe in model.tensors.items():
        if prefix + name in weights:
            tensors[prefix + name] = recipe
        elif not covering(model.layout.drop, name):
            tensors[name] = recipe
    return {name: tensors[name] for name in weights if name in tensors} | tensors
