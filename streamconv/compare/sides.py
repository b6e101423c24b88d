"""One side of a comparison: a source's model, with its weights as numbers and under Hugging Face's names if known."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.names import covering
from streamconv.core.notes import Note
from streamconv.core.sources import Sources
from streamconv.core.tensors import Check, Recipe
from streamconv.errors import (
    ConfigError,
    LayoutError,
    MismatchError,
    ReadOptionError,
    UsageError,
)
from streamconv.hf.config import HfConfig
from streamconv.layout import registry
from streamconv.memory import costs, guard
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource, open_source
from streamconv.model.resolve import Purpose
from streamconv.options import DiffOptions, Options, parse_options, require_among
from streamconv.planning.budget import table_memory
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline

_B_OPTIONS = " B's options begin with --b-, as in --b-set."
_OF_THE_RUN = ("max_memory", "workers", "no_mmap")


class Side(Struct, frozen=True, kw_only=True):
    """One of the two sources of `diff`."""

    label: str  # A or B
    options: Options
    sources: Sources
    model: Model
    faults: list[str]  # for which its tensors are not the model that its config describes

    @property
    def notes(self) -> list[Note]:
        notes = [note.about(self.label) for note in self.model.source.checkpoint.notes]
        for folder, part in self.model.parts.items():
            if scheme := part.source.quantizer:
                how = "as it is stored" if part.source.quantized else "by the weights that it dequantizes to"
                subject = f"{self.label}: {folder}" if folder else self.label
                notes.append(Note("dtype", f"{subject} is quantized ({scheme}), and is compared {how}."))
        return notes

    @property
    def checks(self) -> list[Check]:
        """Those on its values. B's advice says how its options are spelled."""
        copies = [check for part in self.model.parts.values() for check in _stored_ties(part)]
        checks = [check for check in self.model.all_checks if check not in copies]
        return checks if self.label == "A" else [replace(check, advice=check.advice + _B_OPTIONS) for check in checks]

    def flag(self, name: str) -> str:
        """How the command line spells one of this side's options."""
        return f"--{name}" if self.label == "A" else f"--b-{name}"


def require_diff_options(of_a: Mapping[str, Any], of_b: object, tolerance: Any) -> None:
    """Refuse keywords that `diff` does not take, those of the whole run among B's, and a senseless tolerance."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise UsageError(
            "--tolerance", f"{tolerance!r} is no distance", "Give a finite number from 0 up, such as 1e-6."
        )
    if not isinstance(of_b, Mapping):
        raise UsageError("b_options", f"this {type(of_b).__name__} is no mapping", 'Give one such as {"step": 100}.')
    require_among({**of_a, **of_b}, DiffOptions)
    if shared := [name for name in _OF_THE_RUN if name in of_b]:
        raise UsageError(shared[0], "applies to the whole comparison", "Give it as a keyword, and not in b_options.")


def read_sides(a: str, of_a: Mapping[str, Any], b: str, of_b: Mapping[str, Any]) -> tuple[Side, Side]:
    """Open and resolve both sources, within the one --max-memory, which is among A's options."""
    with guard.limit_to(parse_options(of_a).max_memory):
        return _read_side("A", a, of_a), _read_side("B", b, of_b)


def _read_side(label: str, location: str, given: Mapping[str, Any]) -> Side:
    with _advising_on(label):
        options = parse_options(given)
        opened = open_source(location, options)
        count = opened.sources.tensor_count
        memory = table_memory(opened.sources).held + costs.DIFFING_A_TENSOR * count
        later = costs.TENSOR_AT_MOST * count
        if label == "A":  # B is most likely as large
            later += memory
        guard.reserve(opened.sources.place, memory, later=later)
        return _read(label, opened, options)


@contextmanager
def _advising_on(label: str) -> Iterator[None]:
    """Add to an error about B where its advice would otherwise change A."""
    try:
        yield
    except (UsageError, ReadOptionError, ConfigError, LayoutError, MismatchError) as error:
        if label == "B":
            error.advice += _B_OPTIONS
        raise


def _read(label: str, opened: OpenedSource, options: Options) -> Side:
    context = TransformContext(options=options, opened=opened, dequantize="yes" if options.cast else "where possible")
    faults = list[str]()
    try:
        model = Pipeline(context).model(Purpose.WRITE)
    except MismatchError as mismatch:
        # A folder that lacks a tensor is just what someone may want to compare with a sound one.
        if options.from_ is not None:
            raise
        as_stored = replace(context, options=replace(options, from_=registry.NO_LAYOUT))
        model, faults = Pipeline(as_stored).model(Purpose.WRITE), mismatch.details
        if model.source.hf_config is None and not opened.components:
            raise
    return Side(label=label, options=options, sources=opened.sources, model=model, faults=faults)


def stated_config(model: Model) -> HfConfig | None:
    """The transformers config that describes it; or else the source's own, which its tensors do not fit."""
    stored, own = model.source.hf_config, model.source.configs.json
    if model.loader is Loader.TIMM and own:  # transformers loads such a folder too, and saves it with a model type
        stored = HfConfig(own.values) | {"model_type": "timm_wrapper"}
    return model.class_config or (stored and stored.with_overrides(model.source.overrides, None))


def fits_its_class(model: Model) -> bool:
    """Whether its names and shapes were validated against the class that its config describes."""
    return model.has_class and model.model_class is not None and not model.unchecked


def own_tensors(model: Model) -> dict[str, Recipe]:
    """A model's tensors. A known architecture's have their usual prefix, and lose the buffers that old files hold."""
    if model.is_mapped or model.layout is None:
        return dict(model.tensors)
    weights = {name: model.tensors[key] for name, key in model.weight_names.items()}
    keys = set(model.weight_names.values())
    others = (name for name in model.tensors if name not in keys and not covering(model.layout.drop, name))
    head = {check.tensor.name: check.tensor for check in _stored_ties(model)}
    return weights | {name: model.tensors[name] for name in others} | head


def tied_copies(model: Model) -> list[tuple[Recipe, Recipe]]:
    """Each tensor that it stores although its config ties it, with its original."""
    if model.layout:
        return [(check.tensor, check.other) for check in _stored_ties(model) if check.other]
    return [(model.tensors[copy], model.tensors[original]) for copy, original in model.binding.stored_ties.items()]


def _stored_ties(model: Model) -> list[Check]:
    """The check that a folder's stored head equals the embedding. It is compared instead, as transformers unties it."""
    if model.library is None or model.layout is None or model.is_mapped or model.dtype or model.merge:
        return []
    return [check for check in model.checks if check.relation == "equal" and check.tensor.name == HEAD]
