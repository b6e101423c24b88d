"""Each command parses its options, calls the verb of the same name and prints what that returns."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import takewhile
from typing import Any

import click

from streamconv import api
from streamconv.cli import parameters
from streamconv.cli.error_lines import error_lines
from streamconv.cli.help import GroupedCommand
from streamconv.cli.parameters import OF_THE_RUN, option, path_argument, printing, shared
from streamconv.cli.streams import discard_output, print_error, print_json, print_lines, print_text
from streamconv.core.result import Result
from streamconv.errors import StreamconvError, UsageError
from streamconv.memory.process import claim_process
from streamconv.options import ConvertOptions, DiffOptions, DraftOptions, ReadOptions, SampleOptions
from streamconv.support.text import printable, public

_source = path_argument("source", "SRC")


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="""\b
Examples:
  streamconv inspect checkpoint/          # what is it?
  streamconv convert checkpoint/ out/     # to a Hugging Face folder
  streamconv sample out/                  # does it run?
  streamconv convert --help               # the options of a command

\b
Tab completion in bash (for zsh, write zsh_source):
  eval "$(_STREAMCONV_COMPLETE=bash_source streamconv)"
""",
)
@click.version_option(package_name="streamconv")
def streamconv() -> None:
    """Convert huge model checkpoints on small machines."""


streamconv.command_class = GroupedCommand


@streamconv.command(
    epilog="""
    streamconv inspect checkpoint.pt
    streamconv inspect https://huggingface.co/openai-community/gpt2
    streamconv inspect run/ --step 2000 -v
    """
)
@_source
@shared(ReadOptions, without=(*OF_THE_RUN, "ignore_checksums"))
@printing
def inspect(source: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Describe a checkpoint: its format, config and tensors.

    SRC is a file, a folder or a URL. Only headers are read.
    """
    from streamconv.cli import as_data

    result = api.inspect(source, **options)
    _show(as_json, quiet, lambda: as_data.of_inspection(result), _summary(result, verbose))


@streamconv.command(
    epilog="""
    streamconv plan checkpoint/ out/ --dtype bf16
    streamconv plan hf://openai-community/gpt2 gpt2.gguf --quantize q8_0 -v
    """
)
@_source
@path_argument("destination", "[DST]", required=False)
@shared(ConvertOptions)
@printing
def plan(source: str, destination: str | None, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Show what convert would do, without writing anything.

    It takes the same arguments as convert, reads only headers, and gives the memory and the disk space that are needed.
    """
    from streamconv.cli import as_data

    result = api.plan(source, destination, **options)
    _show(as_json, quiet, lambda: as_data.of_plan(result), _summary(result, verbose))


@streamconv.command(
    epilog="""
    streamconv convert checkpoint/ out/ --dtype bf16
    streamconv convert model/ model.gguf --quantize q4_k_m
    streamconv convert base/ merged/ --lora adapter/
    streamconv convert model.pt out/ --config base/ --from mine.toml
    streamconv convert model/ ckpt/ --to megatron --format dcp
    """
)
@_source
@path_argument("destination", "DST")
@shared(ConvertOptions)
@printing
def convert(source: str, destination: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Convert a checkpoint to a model that loads.

    SRC is a file, a folder or a URL. DST is a Hugging Face folder, unless it ends with .gguf, .safetensors, .pt or
    .pth. After an interruption, the same command resumes.
    """
    from streamconv.cli import as_data

    with _progress_bar(quiet) as progress, redirect_stdout(sys.stderr):  # where Ray would report a lost worker
        result = api.convert(source, destination, progress=progress, **options)
    _show(as_json, quiet, lambda: as_data.of_conversion(result), _summary(result, verbose))


@streamconv.command(
    epilog="""
    streamconv verify checkpoint/ out/ --dtype bf16
    streamconv verify model/ model.gguf --quantize q4_k_m -v
    """
)
@_source
@path_argument("destination", "DST")
@shared(ConvertOptions)
@printing
def verify(source: str, destination: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Check every value that convert wrote against the source.

    Give it the same SRC, DST and options as convert. If an option is missing, the error names it.
    """
    from streamconv.cli import as_data

    with _progress_bar(quiet) as progress:
        result = api.verify(source, destination, progress=progress, **options)
    _show(as_json, quiet, lambda: as_data.of_verification(result), _summary(result, verbose))


@streamconv.command(
    epilog="""
    streamconv diff checkpoint.pt out/
    streamconv diff base/ merged/ --lora adapter/ --tolerance 1e-3
    streamconv diff run/ run/ --step 1000 --b-step 2000
    """
)
@path_argument("a", "A")
@path_argument("b", "B")
@option("Comparing", "--tensors-only", None, "Ignore differences between the configs.")
@option("Comparing", "--tolerance", "X", "Count weights that differ by at most X as equal.", type=float, default=0)
@shared(DiffOptions, without=("ignore_checksums",))
@shared(DiffOptions, without=(*OF_THE_RUN, "ignore_checksums"), for_b=True)
@printing
def diff(a: str, b: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare two models, in any formats.

    The exit status is 0 if they are the same, 1 if they differ, and 2 after an error. The options that read or change a
    model apply to A. For B, write each with --b- in front: --b-from, --b-set, --b-step and so on.
    """
    from streamconv.cli import as_data

    b_options: Any = {name[2:]: options.pop(name) for name in list(options) if name.startswith("b_")}
    with _progress_bar(quiet) as progress:
        result = api.diff(a, b, b_options=b_options, progress=progress, **options)
    try:
        _show(as_json, quiet, lambda: as_data.of_difference(result), _summary(result, verbose))
    except BrokenPipeError:  # click would exit with 1
        discard_output()
        sys.exit(2)
    if not result.same:
        sys.exit(1)


@streamconv.command(
    epilog="""
    streamconv sample out/ --prompt 'Once upon a time'
    streamconv sample model.pt --from mine.toml --tokenizer base/ --diagnose
    streamconv sample out/ --reference logits.safetensors
    """
)
@_source
@option("Running", "--prompt", "TEXT", "The text to continue.", default=api.DEFAULT_PROMPT, show_default=True)
@option("Running", "--tokens", "N", "How many tokens to generate. [default: 40, or fewer for a large model]")
@option("Running", "--text", "PATH", "A text file to measure the perplexity on. [default: a fixed paragraph]")
@option("Running", "--diagnose", None, "Search for mistakes in the layout and the config.")
@option("Running", "--reference", "PATH", "Compare with a file that has the ids and logits of your own model.")
@shared(SampleOptions, without=("ignore_checksums",))
@printing
def sample(source: str, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """Run a model: generate text and measure its perplexity.

    SRC is any checkpoint that convert can read. The exit status is 1 if --diagnose or --reference finds a mistake.
    """
    from streamconv.cli import as_data

    with _progress_bar(quiet) as progress, _shown_as_it_comes(as_json or quiet) as show:
        result = api.sample(source, show=show, progress=progress, **options)
    from streamconv.summaries import lines_in
    from streamconv.summaries.sample import of_scores

    _show(as_json, quiet, lambda: as_data.of_sample(result), lines_in(of_scores(result, verbose), verbose))
    if not result.passed:
        sys.exit(1)


@streamconv.command(
    epilog="""
    streamconv layouts
    streamconv layouts meta > mine.toml
    streamconv layouts --draft model.pt --tokenizer tokenizer.json > mine.toml
    streamconv layouts --draft model.pt --reference reference.pt > mine.toml
    """
)
@click.argument("name", required=False, shell_complete=parameters.complete_layout)
@option("Drafting", "--draft source", "SRC", "Draft a layout for this checkpoint. The other options need this one.")
@option("Drafting", "--reference", "PATH", "Settle it by a file that has the ids and logits of your own model.")
@option("Drafting", "--text", "PATH", "Settle it by the perplexity of this text. [default: an English paragraph]")
@shared(DraftOptions)
@printing
def layouts(name: str | None, source: str | None, verbose: bool, as_json: bool, quiet: bool, **options: Any) -> None:
    """List the built-in layouts, print one, or draft one for your checkpoint.

    A layout is a TOML file that maps a checkpoint's tensor names to Hugging Face's. --from and --to take one.

    --draft pairs the tensors by their shapes, names and order. With a tokenizer or a reference, it also runs the model
    to settle what no shape shows. Each remaining guess is marked in a comment.
    """
    if source is not None and name is None:
        _draft(source, verbose, as_json, quiet, options)
    elif source is not None or any(options.values()):
        raise click.UsageError("Give either the NAME of a layout, or --draft SRC with its options.")
    elif as_json:
        print_json(api.layouts(name) if name else api.layouts())
    elif name:
        text = public(api.layouts(name))
        print_text("" if quiet else text)
    elif not quiet:
        layouts = api.layouts()
        width = max(map(len, layouts)) + 2
        print_lines(printable(f"{name:<{width}}{description}") for name, description in layouts.items())


def _draft(source: str, verbose: bool, as_json: bool, quiet: bool, options: dict[str, Any]) -> None:
    """The layout goes to standard output, so that it can be redirected, and the summary to standard error."""
    from streamconv.cli import as_data

    with _progress_bar(quiet) as progress:
        result = api.draft_layout(source, progress=progress, **options)
    if as_json:
        print_json(as_data.of_draft(result))
    else:
        print_text(result.text)
    if not (as_json or quiet):
        print_error(_summary(result, verbose), None)
    if result.matches_reference is False:
        sys.exit(1)


def _summary(result: Result, verbose: bool) -> Iterator[str]:
    """Its lines, which are made only if they are printed."""
    from streamconv.summaries import lines_of

    yield from lines_of(result, verbose)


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


def _arguments() -> list[str]:
    """Windows' shells leave `~` to the program. click would expand that, but also every pattern, such as --drop's."""
    homes = ("~/", "~\\") if sys.platform == "win32" else ()
    return [os.path.expanduser(each) if each.startswith(homes) else each for each in sys.argv[1:]]


def _run() -> None:
    # numpy's BLAS would start a thread for each core, each with address space of its own. Our workers are threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # a plan is many small objects that all stay, so collecting often only costs time
    atexit.register(gc.freeze)  # or the interpreter's last collections would go through all of them
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output would be in the locale's encoding, and a layout must be UTF-8.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")
    flags = set(takewhile(lambda argument: argument != "--", sys.argv[1:]))
    as_json, verbose = "--json" in flags, not flags.isdisjoint({"-v", "--verbose"})
    failure = 2 if sys.argv[1:2] == ["diff"] else 1  # as diff(1) does, that verb keeps 1 for a difference
    try:
        streamconv.main(_arguments(), prog_name="streamconv", standalone_mode=False)
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        usage = UsageError("the command line", error.format_message(), "See streamconv --help.")
        print_error(map(printable, shown.getvalue().rstrip().split("\n")), usage if as_json else None)
        sys.exit(error.exit_code)
    except StreamconvError as error:
        print_error(error_lines(error, sys.argv[1:], verbose), error if as_json else None)
        sys.exit(2 if isinstance(error, UsageError) else failure)
    except (click.Abort, KeyboardInterrupt) as interruption:
        advice = str(interruption.__cause__ or interruption)
        stopped = StreamconvError("streamconv", "interrupted", advice)
        print_error([printable(f"Interrupted. {advice}".strip())], stopped if as_json else None)
        sys.exit(130)
    except OSError as error:  # the verbs raise only our own errors, so this is from printing
        print_error([f"error: the command finished, but cannot print to standard output: {error.strerror}"], None)
        discard_output()
        sys.exit(failure)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(failure)
