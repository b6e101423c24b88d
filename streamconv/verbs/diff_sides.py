"""Check the options of `diff` and read its two sources. This runs before numpy is imported."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from msgspec.structs import replace

from streamconv.compare.sides import B_OPTIONS, Side
from streamconv.errors import (
    ConfigError,
    LayoutError,
    MismatchError,
    ReadOptionError,
    UsageError,
)
from streamconv.layout import registry
from streamconv.memory import costs, guard
from streamconv.model.open_source import OpenedSource, open_source
from streamconv.model.resolve import Purpose
from streamconv.option_table import option_for
from streamconv.options import DiffOptions, Options, parse_options, require_among
from streamconv.planning.budget import table_memory
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline

_OF_THE_RUN = ("max_memory", "workers", "no_mmap")


def require_diff_options(of_a: Mapping[str, Any], of_b: object, tolerance: Any) -> None:
    """Refuse keywords that `diff` does not take, those of the whole run among B's, and a senseless tolerance."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise UsageError(
            "--tolerance", f"{tolerance!r} is not a valid tolerance", "Give a finite number, 0 or more, such as 1e-6."
        )
    if not isinstance(of_b, Mapping):
        raise UsageError(
            "b_options", f"expected a dict, but got this {type(of_b).__name__}", 'Give a dict such as {"step": 100}.'
        )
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
            error.advice += B_OPTIONS
            error.arguments = [f"--b-{each[2:]}" if option_for(each) else each for each in error.arguments]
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
