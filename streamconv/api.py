"""The verbs. Each imports what it needs when called, so that `--help` and `plan` start at once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, overload

from streamconv.errors import LayoutError, UsageError
from streamconv.memory import process

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from streamconv.core.plans import Plan
    from streamconv.inference.sampling import Sample
    from streamconv.model.open_source import OpenedSource
    from streamconv.options import ConvertOptions, DiffOptions, Options, ReadOptions, SampleOptions, StrPath
    from streamconv.support.progress import Progress
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.diff import Difference
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.load_into import LoadReport
    from streamconv.verbs.open import OpenModel
    from streamconv.verbs.verify import Verification

DEFAULT_PROMPT = "The history of the city begins"


def inspect(source: StrPath, **options: Unpack[ConvertOptions]) -> Inspection:
    """What the source is: its format, layout, config and tensors."""
    from streamconv.options import parse_options
    from streamconv.storage.remote.places import reporting_refusals
    from streamconv.verbs import inspect

    with reporting_refusals():
        return inspect.inspect(_path("source", source), parse_options(options))


def plan(source: StrPath, destination: StrPath | None = None, **options: Unpack[ConvertOptions]) -> Plan:
    """What `convert` would do. It reads headers only, writes nothing, and fetches no tokenizer."""
    from streamconv.verbs import plan

    path = None if destination is None else _path("destination", destination)
    planned, parsed = _plan(source, path, options, online=False)
    return plan.plan(planned, path, parsed)


def convert(
    source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Unpack[ConvertOptions]
) -> Conversion:
    """Write the destination whole or not at all. After an interruption, the same call resumes."""
    started = time.perf_counter()
    path = _path("destination", destination)
    planned, parsed = _plan(source, path, options, online=True)
    planned = _with_numpy(planned, parsed)
    from streamconv.publishing.upload import Upload
    from streamconv.verbs import convert

    upload = Upload(parsed.push_to_hub, public=parsed.public) if parsed.push_to_hub else None
    return convert.convert(planned, path, parsed, upload, progress, started)


def verify(
    source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Unpack[ConvertOptions]
) -> Verification:
    """Compare every element of the destination with what the source gives, or raise `VerificationError`."""
    started = time.perf_counter()
    path = _path("destination", destination)
    planned, parsed = _plan(source, path, options, online=False, verifying=True)
    planned = _with_numpy(planned, parsed)
    from streamconv.verbs import verify

    return verify.verify(planned, path, progress, started)


def diff(
    a: StrPath,
    b: StrPath,
    *,
    b_options: DiffOptions | None = None,
    tensors_only: bool = False,
    tolerance: float = 0,
    progress: Progress | None = None,
    **options: Unpack[DiffOptions],
) -> Difference:
    """Compare two sources. `options` say how to read A, and `b_options` B. The result's `same` is the verdict.

    Floating-point weights that are at most `tolerance` apart count as the same.
    """
    started = time.perf_counter()
    _measure_interpreter()
    from streamconv.storage.remote.places import reporting_refusals
    from streamconv.verbs.diff_sides import read_sides, require_diff_options

    b_options = {} if b_options is None else b_options
    require_diff_options(options, b_options, tolerance)
    with reporting_refusals():
        sides = read_sides(_path("a", a), options, _path("b", b), b_options)
    process.import_numpy()  # after the headers, which need its room, and before anything else imports it
    from streamconv.verbs import diff

    return diff.diff(*sides, progress, started, tensors_only=tensors_only, tolerance=float(tolerance))


def load_into(
    module: torch.nn.Module,
    source: StrPath,
    layout: StrPath | None = None,
    *,
    strict: bool = True,
    **options: Unpack[ReadOptions],
) -> LoadReport:
    """Stream the source into the module, whose names follow `layout`. On a mismatch the module is untouched."""
    from streamconv.verbs import load_into

    opened, parsed = _open(source, options)
    spec = None if layout is None else _path("layout", layout)
    return load_into.load_into(module, opened, spec, parsed, strict=strict)


def open(source: StrPath, **options: Unpack[DiffOptions]) -> OpenModel:
    """The model that `convert` would write: its `config`, and its tensors by name, to read whole or by slice.

    with streamconv.open("run/", average_last=3) as model:
        rows = model["model.embed_tokens.weight"][:10]  # a numpy array
    """
    from streamconv.options import DiffOptions, require_among

    require_among(options, DiffOptions)
    opened, parsed = _open(source, options)
    from streamconv.verbs.open import OpenModel

    return OpenModel(opened, parsed)


def sample(
    folder: StrPath,
    prompt: str = DEFAULT_PROMPT,
    *,
    tokens: int | None = None,
    text: StrPath | None = None,
    reference: StrPath | None = None,
    diagnose: bool = False,
    show: Callable[[str], None] | None = None,
    progress: Progress | None = None,
    **options: Unpack[SampleOptions],
) -> Sample:
    """Run the model in `folder`, which may be any source: score a text, continue the prompt, or check it."""
    started = time.perf_counter()
    _measure_interpreter()
    process.import_numpy()  # before anything else imports it
    from streamconv.inference.sampling import Request, checked_tokens
    from streamconv.options import SampleOptions, require_among
    from streamconv.verbs import sample

    require_among(options, SampleOptions)
    only_checks = (diagnose or reference is not None) and prompt == DEFAULT_PROMPT
    request = Request(
        prompt=prompt.encode(errors="replace").decode(),
        tokens=0 if tokens is None and only_checks else checked_tokens(tokens),
        text=None if text is None else _path("text", text),
        reference=None if reference is None else _path("reference", reference),
        diagnose=diagnose,
        show=show,
        progress=progress,
    )
    return sample.sample(*_open(folder, options), request, started)


@overload
def layouts() -> dict[str, str]: ...
@overload
def layouts(name: StrPath) -> str: ...
def layouts(name: StrPath | None = None) -> dict[str, str] | str:
    """Each built-in layout's name and description, or one layout's TOML text."""
    from streamconv.layout import registry

    if name is None:
        return {layout.name: layout.description for layout in registry.builtins()}
    if name in registry.builtin_names():  # `megatron` also names its group
        return registry.builtin(name).text
    found = registry.load(_path("name", name))
    if not isinstance(found, list):
        return found.text
    if len(found) > 1:
        names = " or ".join(layout.name for layout in found)
        raise LayoutError(name, "stands for one layout for each architecture", f"Name {names}.")
    return found[0].text


def _measure_interpreter() -> None:
    """Every verb measures with the same modules loaded, so that one figure in memory/costs.py is the usual for all."""
    import_module("streamconv.planning.planner")
    process.measure_interpreter()


def _with_numpy(planned: Plan, options: Options) -> Plan:
    """Import numpy, which completes the baseline. If it is heavier than the plan assumed, the workers get less."""
    from msgspec.structs import replace

    from streamconv.core.notes import without_kind
    from streamconv.planning.budget import for_baseline, notes_on_growth

    process.import_numpy()
    budget, notes = for_baseline(planned.budget, options, process.baseline()), planned.notes
    if budget.limit != planned.budget.limit:
        notes = without_kind(notes, "memory") + notes_on_growth(options, budget, "this numpy")
    return replace(planned, budget=budget, notes=notes)


def _plan(
    source: StrPath, path: str | None, options: Mapping[str, Any], *, online: bool, verifying: bool = False
) -> tuple[Plan, Options]:
    """The budget counts on numpy, and so the engine, being imported only after this."""
    _measure_interpreter()
    from streamconv.memory import guard
    from streamconv.model.open_source import open_source
    from streamconv.options import parse_options
    from streamconv.planning.planner import make_plan, pipeline_for
    from streamconv.storage.remote.places import reporting_refusals

    parsed = parse_options(options)
    with guard.limit_to(parsed.max_memory), reporting_refusals():
        opened = open_source(_path("source", source), parsed)
        planned = make_plan(pipeline_for(opened, parsed, online=online), path, verifying=verifying)
    process.return_freed_memory()
    return planned, parsed


def _open(source: StrPath, options: Mapping[str, Any]) -> tuple[OpenedSource, Options]:
    from streamconv.memory import guard
    from streamconv.model.open_source import open_source
    from streamconv.options import parse_options
    from streamconv.planning.budget import require_room_to_plan
    from streamconv.storage.remote.places import reporting_refusals

    parsed = parse_options(options)
    with guard.limit_to(parsed.max_memory), reporting_refusals():
        opened = open_source(_path("source", source), parsed)
        require_room_to_plan(opened.sources)
    return opened, parsed


def _path(argument: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        advice = "Give a str or a pathlib.Path. A model or a state dict must be saved to a file first."
        raise UsageError(argument, f"this {type(value).__name__} is no path", advice)
    return path
