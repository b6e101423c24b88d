"""The verbs. Each imports what it needs when called, so that `--help` and `plan` start at once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from streamconv.errors import (
    ConfigError,
    LayoutError,
    MismatchError,
    ReadOptionError,
    StreamconvError,
    UsageError,
    VerificationError,
    causes,
)
from streamconv.memory import process
from streamconv.option_table import advice_in_python, as_keywords, documented
from streamconv.options import (
    ConvertOptions,
    DiffOptions,
    DraftOptions,
    ReadOptions,
    SampleOptions,
    options_of,
    parse_options,
    require_among,
)

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from streamconv.core.plans import Plan
    from streamconv.inference.sampling import Sample
    from streamconv.model.open_source import OpenedSource
    from streamconv.options import Options, StrPath
    from streamconv.support.progress import Progress
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.diff import Difference
    from streamconv.verbs.draft import Draft
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.load_into import LoadReport
    from streamconv.verbs.open import OpenModel
    from streamconv.verbs.verify import Verification

DEFAULT_PROMPT = "The history of the city begins"
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _takes(keywords: type) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """List these options in a verb's docstring, and have its errors spell flags as keywords."""

    def decorate(verb: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @wraps(verb)
        def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
            try:
                return verb(*arguments, **options)
            except StreamconvError as error:
                error.keywords = as_keywords(error.arguments)
                error.advice_in_python = advice_in_python(str(error), error.keywords)
                raise

        call.__doc__ = (verb.__doc__ or "").rstrip() + documented(options_of(keywords))
        return call

    return decorate


@_takes(ConvertOptions)
def inspect(source: StrPath, **options: Unpack[ConvertOptions]) -> Inspection:
    """Describe a checkpoint from its headers: its format, layout, config and tensors.

    `source` is a file, a folder or a URL. If `convert` would refuse it, the result's `obstacle` says why.

    Example:
        found = streamconv.inspect("run/", step=2000)
        print(found.architecture, found.config["hidden_size"].value)
    """
    from streamconv.storage.remote.places import reporting_refusals
    from streamconv.verbs import inspect

    with reporting_refusals():
        return inspect.inspect(_path("source", source), parse_options(options))


@_takes(ConvertOptions)
def plan(source: StrPath, destination: StrPath | None = None, **options: Unpack[ConvertOptions]) -> Plan:
    """Work out what `convert` would do. This reads only headers, writes nothing, and fetches no tokenizer.

    Example:
        plan = streamconv.plan("hf://openai-community/gpt2", "gpt2.gguf", quantize="q8_0")
        print(plan.disk_needed, plan.budget.peak)
    """
    path = None if destination is None else _path("destination", destination)
    planned, parsed = _plan(source, path, options, online=False)
    from streamconv.verbs import plan  # only now, so that the interpreter measures as it does for `convert`

    return plan.plan(planned, path, parsed)


@_takes(ConvertOptions)
def convert(
    source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Unpack[ConvertOptions]
) -> Conversion:
    """Convert a checkpoint. The destination is written whole or not at all, and the same call resumes a stopped run.

    `source` is a file, a folder or a URL. `destination` is a Hugging Face folder, unless it ends with .gguf,
    .safetensors, .pt or .pth. `progress` is called with the bytes done and the bytes in all.

    Example:
        print(streamconv.convert("base/", "merged/", lora="adapter/", dtype="bf16"))
    """
    started = time.perf_counter()
    path = _path("destination", destination)
    planned, parsed = _plan(source, path, options, online=True)
    planned = _with_numpy(planned, parsed)
    from streamconv.publishing.upload import Upload
    from streamconv.verbs import convert

    upload = Upload(parsed.push_to_hub, public=parsed.public) if parsed.push_to_hub else None
    return convert.convert(planned, path, parsed, upload, progress, started)


@_takes(ConvertOptions)
def verify(
    source: StrPath, destination: StrPath, *, progress: Progress | None = None, **options: Unpack[ConvertOptions]
) -> Verification:
    """Check every value and file that `convert` wrote against the source, or raise `VerificationError`.

    Give it the options that `convert` had. If one is missing, the error names it. `progress` is as for `convert`.

    Example:
        streamconv.verify("model.pt", "out/", dtype="bf16", set={"n_head": 12})
    """
    started = time.perf_counter()
    path = _path("destination", destination)

    def planned(keywords: Mapping[str, Any]) -> Plan:
        return _with_numpy(*_plan(source, path, keywords, online=False, verifying=True))

    def compared() -> Verification:
        plan = planned(options)
        from streamconv.verbs import verify

        return verify.verify(plan, path, progress, started)

    try:
        return compared()
    except (VerificationError, ConfigError, LayoutError, MismatchError, ReadOptionError) as error:
        from traceback import clear_frames

        for each in causes(error):
            clear_frames(each.__traceback__)  # they hold the plan, whose memory the next plans need
        from streamconv.verbs.forgotten_options import name_forgotten_options

        name_forgotten_options(error, planned, options, path)
        raise


@_takes(DiffOptions)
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
    """Compare two models in any formats. The result's `same` is the verdict.

    The keywords below say how to read `a`, and `b_options` is a dict of the same keywords for `b`. Weights that are at
    most `tolerance` apart count as equal. `tensors_only` ignores the configs. `progress` is as for `convert`.

    Example:
        streamconv.diff("run/", "run/", step=1000, b_options={"step": 2000}).same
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


@_takes(ReadOptions)
def load_into(
    module: torch.nn.Module,
    source: StrPath,
    layout: StrPath | None = None,
    *,
    strict: bool = True,
    **options: Unpack[ReadOptions],
) -> LoadReport:
    """Stream a checkpoint into a live `torch.nn.Module`, without a second copy of the model in memory.

    `layout` describes the module's parameter names: a layout's name or TOML file. By default it is detected.
    `from_` is the source's layout. `strict=False` allows missing and unexpected names. After a mismatch the module is
    unchanged. Parameters keep their memory, dtype and device, and floats are never cast to integers or FP8.

    Example:
        streamconv.load_into(MyGPT(), "hf://openai-community/gpt2", layout="gpt2-linear")
    """
    from streamconv.verbs import load_into

    opened, parsed = _open(source, options)
    spec = None if layout is None else _path("layout", layout)
    return load_into.load_into(module, opened, spec, parsed, strict=strict)


@_takes(DiffOptions)
def open(source: StrPath, **options: Unpack[DiffOptions]) -> OpenModel:
    """Open the model that `convert` would write: its `config`, and its tensors by name, to read whole or by slice.

    Example:
        with streamconv.open("run/", average_last=3) as model:
            rows = model["model.embed_tokens.weight"][:10]  # a numpy array
    """
    require_among(options, DiffOptions)
    opened, parsed = _open(source, options)
    from streamconv.verbs.open import OpenModel

    return OpenModel(opened, parsed)


@_takes(SampleOptions)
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
    """Run a model: continue `prompt` by `tokens` tokens, and measure its perplexity.

    `folder` is any source. `text` is the path of a text to score. `reference` is the path of a file with the `ids` and
    `logits` of your own model, to compare with. `diagnose` searches for mistakes in the layout and the config. `show`
    is called with each piece of new text, and `progress` is as for `convert`. The result's `passed` is the verdict.

    Example:
        print(streamconv.sample("out/", "Once upon a time", tokens=20).continuation)
    """
    started = time.perf_counter()
    _measure_interpreter()
    process.import_numpy()  # before anything else imports it
    from streamconv.inference.sampling import Request, checked_tokens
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


@_takes(DraftOptions)
def draft_layout(
    source: StrPath,
    *,
    text: StrPath | None = None,
    reference: StrPath | None = None,
    progress: Progress | None = None,
    **options: Unpack[DraftOptions],
) -> Draft:
    """Draft a layout for a checkpoint whose tensor names are unknown. The result's `text` is the layout file.

    With a tokenizer or a `reference`, the model is run to settle what no shape shows. `text`, `reference` and
    `progress` are as for `sample`. Each remaining guess is marked in a comment, and listed in the result's `guesses`.

    Example:
        draft = streamconv.draft_layout("model.pt", tokenizer="tokenizer.json")
        pathlib.Path("mine.toml").write_text(draft.text)
    """
    started = time.perf_counter()
    _measure_interpreter()
    process.import_numpy()  # before anything else imports it
    from streamconv.inference.sampling import Request
    from streamconv.verbs import draft

    require_among(options, DraftOptions)
    request = Request(
        prompt=DEFAULT_PROMPT,
        tokens=0,
        text=None if text is None else _path("text", text),
        reference=None if reference is None else _path("reference", reference),
        progress=progress,
    )
    return draft.draft(*_open(source, options), request, started)


@overload
def layouts() -> dict[str, str]: ...
@overload
def layouts(name: StrPath) -> str: ...
def layouts(name: StrPath | None = None) -> dict[str, str] | str:
    """Return each built-in layout's description by name, or the TOML text of the layout with this `name`.

    Example:
        pathlib.Path("mine.toml").write_text(streamconv.layouts("meta"))
    """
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
        raise LayoutError(name, "is a group of layouts, one for each architecture", f"Name one of them: {names}.")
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
        raise UsageError(argument, f"expected a path, but got this {type(value).__name__}", advice)
    return path
