"""Each command parses its options, calls the verb of the same name and prints what that returns."""

import atexit
import gc
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import takewhile
from typing import Any

import click

from streamconv import api
from streamconv.cli.retry import error_text
from streamconv.cli.streams import discard_output, print_error, print_json, print_lines, print_text
from streamconv.errors import StreamconvError, UsageError
from streamconv.memory.process import claim_process
from streamconv.options import FORMATS
from streamconv.support.text import public
from streamconv.transforms.table import TransformOption, transform_options

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _assignments(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for assignment in given:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise click.BadParameter("each must be KEY=VALUE")
        try:
            values[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            values[key] = text
    return values


def _of_a_transform(option: TransformOption) -> _Decorator:
    def value(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> object:
        if option.is_repeatable:
            return given or None
        if option.why_once and len(given) > 1:
            raise click.BadParameter(option.why_once)
        return given[-1] if given else None

    if option.metavar is None:
        return click.option(option.flag, is_flag=True, help=option.help)
    return click.option(option.flag, metavar=option.metavar, multiple=True, callback=value, help=option.help)


def _options(*decorators: _Decorator) -> _Decorator:
    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _for_b(options: _Decorator) -> _Decorator:
    """The same options for `diff`'s second source, each as --b-NAME."""

    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(click.command()(options(lambda: None)).params):
            assert isinstance(option, click.Option)
            flag, fields = option.opts[0], ("type", "metavar", "multiple", "is_flag", "callback")
            same = {field: getattr(option, field) for field in fields if getattr(option, field)}
            command = click.option(f"--b-{flag[2:]}", f"b_{option.name}", help=f"{flag}, for B.", **same)(command)
        return command

    return apply


_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_printing = _options(_json, click.option("-q", "--quiet", is_flag=True, help="Print nothing but errors."))
_reading = _options(
    click.option(
        "--from",
        "from_",
        metavar="LAYOUT",
        help="The source's layout: a name, a TOML file or none. [default: detected]",
    ),
    click.option(
        "--config",
        metavar="FILE|FOLDER",
        help="The model's config, or a model's folder or URL that has the files that the source lacks.",
    ),
    click.option(
        "--set",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_assignments,
        help="A config value, under Hugging Face's key. FILE:KEY is one in another of the output's files.",
    ),
    click.option(
        "--ignore-key", metavar="KEY", multiple=True, help="A config key that changes nothing that the model computes."
    ),
    click.option(
        "--ignore-file",
        metavar="PATTERN",
        multiple=True,
        help="Leave out the files that match: they are not the model's.",
    ),
    click.option("--key", metavar="PATH", help="Where the weights are in a PyTorch checkpoint, such as ema."),
    click.option(
        "--drop", metavar="PATTERN", multiple=True, help="Discard the tensors that match, such as '*.value_head.*'."
    ),
    click.option("--keep", metavar="PATTERN", multiple=True, help="Discard all tensors but those that match."),
    click.option("--step", type=int, metavar="N", help="The step of a run folder. [default: the newest complete]"),
    click.option("--master-weights", is_flag=True, help="Take the float32 masters of DeepSpeed or llm.c."),
    click.option("--unchecked", is_flag=True, help="Keep the config although the tensors do not fit its class."),
    *(_of_a_transform(option) for option in transform_options() if not option.only_for_files),
)
_for_files = _options(*(_of_a_transform(option) for option in transform_options() if option.only_for_files))
_tokenizer = click.option(
    "--tokenizer", metavar="PATH|HUB_ID|none", help="[default: beside the source, else GPT-2's for its vocabulary]"
)
_running = _options(
    click.option("--max-memory", metavar="SIZE", help="The most that the whole process may use. [default: 128MiB]"),
    click.option("--workers", type=int, metavar="N", help="Threads. [default: by cores and memory]"),
    click.option("--no-mmap", is_flag=True, help="Read the source without mapping it."),
)
_comparing = _options(
    _reading,
    _for_files,
    click.option("--tokenizer", metavar="PATH|HUB_ID", help="Cut a padded vocabulary to this tokenizer's."),
)
_converting = _options(
    click.option("--to", metavar="LAYOUT", help="The layout to write: a name or a TOML file. [default: hf]"),
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        help="Of a folder. dcp is the distributed checkpoint that Megatron and torchtitan load. [default: safetensors]",
    ),
    _for_files,
    _reading,
    _tokenizer,
    click.option("--max-shard-size", metavar="SIZE", help="[default: 5GB for a folder; one GGUF file is not split]"),
    _running,
    click.option("--ignore-checksums", is_flag=True, help="Convert a PyTorch file whose CRCs fail."),
    click.option("--overwrite", is_flag=True, help="Replace the model in DST."),
    click.option("--ray", metavar="ADDRESS", help="Write the shards on this Ray cluster."),
    click.option("--push-to-hub", metavar="REPO_ID", help="Upload the finished model."),
    click.option("--public", is_flag=True, help="Make a new repository public."),
    _printing,
)
_verbose = click.option("-v", "--verbose", is_flag=True, help="List every tensor.")
_source = click.argument("source", metavar="SRC")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="streamconv")
def streamconv() -> None:
    """Convert huge model checkpoints on small machines."""


@streamconv.command()
@_options(_source, _reading, _verbose, _printing)
def inspect(source: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Say what SRC is: format, layout, config, tensors."""
    from streamconv.cli import as_data, as_text

    result = api.inspect(source, **options)
    _show(as_json, quiet, lambda: as_data.of_inspection(result), as_text.of_inspection(result, verbose))


@streamconv.command()
@_options(_source, click.argument("destination", metavar="[DST]", required=False), _converting, _verbose)
def plan(source: str, destination: str | None, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Say what convert would do. Reads headers, writes nothing."""
    from streamconv.cli import as_data, as_text

    result = api.plan(source, destination, **options)
    _show(as_json, quiet, lambda: as_data.of_plan(result), as_text.of_plan(result, verbose))


@streamconv.command()
@_options(_source, click.argument("destination", metavar="DST"), _converting, _verbose)
def convert(source: str, destination: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Convert SRC to DST. After an interruption, the same command resumes."""
    from streamconv.cli import as_data, as_text

    with _progress_bar(quiet) as progress, redirect_stdout(sys.stderr):  # where Ray would report a lost worker
        result = api.convert(source, destination, progress=progress, **options)
    _show(as_json, quiet, lambda: as_data.of_conversion(result), as_text.of_conversion(result, verbose))


@streamconv.command()
@_options(_source, click.argument("destination", metavar="DST"), _converting)
def verify(source: str, destination: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare DST with SRC, element by element. Give it convert's options."""
    from streamconv.cli import as_data, as_text

    with _progress_bar(quiet) as progress:
        result = api.verify(source, destination, progress=progress, **options)
    _show(as_json, quiet, lambda: as_data.of_verification(result), as_text.of_verification(result))


@streamconv.command()
@_options(click.argument("a"), click.argument("b"), _comparing, _for_b(_comparing))
@click.option("--tensors-only", is_flag=True, help="Let the tensors alone decide, whatever the configs say.")
@click.option("--tolerance", type=float, default=0, metavar="X", help="Allow each weight to differ by X, absolutely.")
@_options(_running, _verbose, _printing)
def diff(a: str, b: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare two models, in any formats. Exits with 0 if they are the same, 1 if not, and 2 after an error.

    Options say how to read A. B has the same ones, as --b-from, --b-set and so on.
    """
    from streamconv.cli import as_data, diff_text

    b_options: Any = {name[2:]: options.pop(name) for name in list(options) if name.startswith("b_")}
    with _progress_bar(quiet) as progress:
        result = api.diff(a, b, b_options=b_options, progress=progress, **options)
    try:
        _show(as_json, quiet, lambda: as_data.of_difference(result), diff_text.of_difference(result, verbose))
    except BrokenPipeError:  # click would exit with 1
        discard_output()
        sys.exit(2)
    if not result.same:
        sys.exit(1)


@streamconv.command()
@_source
@click.option("--prompt", default=api.DEFAULT_PROMPT, show_default=True, metavar="TEXT")
@click.option("--tokens", type=int, metavar="N", help="How many to write. [default: 40, or fewer for a large model]")
@click.option("--text", metavar="FILE", help="The text whose perplexity is measured. [default: a fixed paragraph]")
@click.option("--diagnose", is_flag=True, help="Try the likely mistakes in its layout and its config.")
@click.option("--reference", metavar="FILE", help="Compare it with the ids and logits that your own model gave.")
@_options(_reading, _tokenizer, _running, _printing)
@click.option("-v", "--verbose", is_flag=True, help="List every alternative, and every layer's error.")
def sample(source: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Run the model in SRC: write a few tokens, measure its perplexity, or look for mistakes."""
    from streamconv.cli import as_data, sample_text

    with _progress_bar(quiet) as progress, _shown_as_it_comes(as_json or quiet) as show:
        result = api.sample(source, show=show, progress=progress, **options)
    _show(as_json, quiet, lambda: as_data.of_sample(result), sample_text.of_sample(result, verbose))
    if not result.passed:
        sys.exit(1)


@streamconv.command()
@_options(click.argument("name", required=False), _json)
def layouts(name: str | None, as_json: bool) -> None:
    """List the layouts, or print one to copy and edit."""
    if as_json:
        print_json(api.layouts(name) if name else api.layouts())
    elif name:
        print_text(public(api.layouts(name)))
    else:
        layouts = api.layouts()
        width = max(map(len, layouts)) + 2
        print_lines(f"{name:<{width}}{description}" for name, description in layouts.items())


def _show(as_json: bool, quiet: bool, data: Callable[[], object], lines: Iterator[str]) -> None:
    if as_json:
        print_json(data())
    elif not quiet:
        print_lines(lines)


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    bars: list[tqdm[Any]] = []

    def progress(done: int, total: int) -> None:
        if not bars:  # the first call says how much an earlier run did, which must not count toward the rate
            bars.append(tqdm(total=total, initial=done, unit="B", unit_scale=True, leave=False))
        bars[0].update(done - bars[0].n)
        if done == total:  # text may follow, or another round with a bar of its own
            bars.pop().close()

    try:
        yield progress
    finally:
        for bar in bars:
            bar.close()


@contextmanager
def _shown_as_it_comes(quiet: bool) -> Iterator[Callable[[str], None] | None]:
    """Prints pieces of text, and in the end an empty line after them."""
    shown = []

    def show(text: str) -> None:
        shown.append(text)
        print_text(text)

    try:
        yield None if quiet else show
    finally:
        if shown:
            print_text("\n\n")


def main() -> None:
    """Run the command line, and exit with its status."""
    from streamconv.support.background import exit_if_busy

    claim_process()
    try:
        _run()
    except SystemExit as ending:
        exit_if_busy(int(ending.code or 0))
        raise
    exit_if_busy(0)


def _run() -> None:
    # numpy's BLAS would start a thread for each core, each with address space of its own. Our workers are threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # a plan is many small objects that all stay, so collecting often only costs time
    atexit.register(gc.freeze)  # or the interpreter's last collections would go through all of them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = "--json" in takewhile(lambda argument: argument != "--", sys.argv[1:])
    failure = 2 if sys.argv[1:2] == ["diff"] else 1  # as diff(1) does, that verb keeps 1 for a difference
    try:
        streamconv.main(prog_name="streamconv", standalone_mode=False)
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        usage = UsageError("the command line", error.format_message(), "See streamconv --help.")
        print_error(shown.getvalue().rstrip(), usage if as_json else None)
        sys.exit(error.exit_code)
    except StreamconvError as error:
        print_error(error_text(error, sys.argv[1:]), error if as_json else None)
        sys.exit(2 if isinstance(error, UsageError) else failure)
    except (click.Abort, KeyboardInterrupt) as interruption:
        advice = str(interruption.__cause__ or interruption)
        stopped = StreamconvError("streamconv", "interrupted", advice)
        print_error(f"Interrupted. {advice}".strip(), stopped if as_json else None)
        sys.exit(130)
    except OSError as error:  # the verbs raise only our own errors, so this is from printing
        print_error(f"error: standard output: {error.strerror}. The command's own work is done.", None)
        discard_output()
        sys.exit(failure)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(failure)
