"""The command line. Only `build` and `accuracy` import torch and transformers."""

import difflib
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import click
import msgspec

from streamconv.hf.catalogue.reader import DATA

from .archive import Catalogue, load, save
from .pins import ROOT, CatalogueError, installed_versions, pinned_versions, require_pinned
from .text import differences, entry_lines

_FOLDER = click.Path(file_okay=False, path_type=Path)
_IN_GIT = "streamconv/hf/catalogue/catalogue.zip"


@click.group()
def main() -> None:
    """Build, print and compare the catalogue, which records the tensors of each of transformers' model classes.

    Run this in a checkout, after `scripts/setup dev`. The docstring of scripts/catalogue/__init__.py has the method.

    The generator uses private names of transformers, so it needs the versions that pyproject.toml's `dev` extra and
    scripts/catalogue/transformers-4.txt pin. To upgrade, change a pin, run `scripts/setup dev` and `build`, and review
    the result with `diff`.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a backbone's config


@main.command()
@click.argument("classes", nargs=-1)
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), default=DATA, help="The data file to write.")
@click.option("--work", type=_FOLDER, help="Keep results here, and resume from them. Empty it after editing the code.")
@click.option(
    "--transformers-4",
    type=_FOLDER,
    envvar="TRANSFORMERS_4",
    show_envvar=True,
    default=Path(sys.prefix, "transformers-4"),
    help="The folder in which transformers 4 is installed, if not where scripts/setup puts it.",
)
@click.option("--processes", type=click.IntRange(min=1), default=1, help="How many classes to study at once.")
def build(classes: tuple[str, ...], file: Path, work: Path | None, transformers_4: Path, processes: int) -> None:
    """Regenerate the data file, or only the entries of CLASSES in it.

    Starting takes about 40 s, and all classes take about 35 minutes of CPU time. Build all of them after changing the
    generator, because a change for one class often affects others. A slow test regenerates a sample of classes, and
    fails if they differ from the committed entries.
    """
    require_pinned(installed_versions(transformers_4), "this environment", "Run scripts/setup dev.")
    kept = {}
    if classes:
        existing = _load(file, str(file))
        require_pinned(existing.index.versions, str(file), "Build all classes, so that they are of one version.")
        kept = existing.classes

    from .generate import generate

    with tempfile.TemporaryDirectory() as scratch:
        catalogue = generate(list(classes), kept, _for_versions(work or Path(scratch)), transformers_4, processes)
    save(catalogue, file)
    click.echo(f"{file}: {len(catalogue.classes):,} classes in {file.stat().st_size:,} bytes")


@main.command()
@click.argument("model_class", metavar="CLASS")
@click.option("--file", default=str(DATA), help="A data file or a git revision, instead of the working file.")
def show(model_class: str, file: str) -> None:
    """Print a class's entry.

    `#` is a layer's number, and `?` is an axis that is not checked. `if` is followed by config keys and a truth table
    over their values. For values that are not in that table, the tensor may be present or absent.
    """
    classes = _open(file).classes
    if model_class not in classes:
        similar = difflib.get_close_matches(model_class, classes)
        advice = f" Similar names: {', '.join(similar)}." if similar else ""
        raise CatalogueError(f"The catalogue has no class named {model_class}.{advice}")
    click.echo("\n".join(entry_lines(classes[model_class])))


@main.command()
@click.argument("old", default="HEAD")
@click.argument("new", default=str(DATA))
def diff(old: str, new: str) -> None:
    """Print how two catalogues differ, and exit with 1 if they do.

    Each is a data file or a git revision. OLD is HEAD and NEW is the working file, unless they are given.
    """
    if lines := list(differences(_open(old), _open(new))):
        click.echo("\n".join(lines))
        sys.exit(1)


@main.command()
@click.argument("pattern", default="")
@click.option("--work", type=_FOLDER, required=True, help="The folder that `build` was given.")
def accuracy(pattern: str, work: Path) -> None:
    """Count the correct models that are refused and the damaged ones that are accepted.

    It tests all classes, or those that match PATTERN. An unseen config is a new mixture of changes, with sizes that the
    catalogue was not built from. These are the results for all classes of transformers 5.27.1:

    \b
    Correct models                             Cases  Refused
    The configs that it was built from         5,283       18
    Unseen configs, names in memory            3,425       14
    Unseen configs, names on disk              3,415       10
    State dicts of transformers 4.57           1,184       11

    \b
    Damaged models                             Cases  Accepted  As a folder
    One tensor missing                         1,752         5            5
    The last layer missing                     1,752        34           34
    An extra layer                             1,752        42           56
    One module under an unknown name           1,752         0            1
    An extra norm in a layer                   1,752         9           13
    Half the rows of each layer's matrices     1,694        39           39
    Another vocabulary size                      994         0            0

    A missing layer is accepted where no formula was learned for the number of layers. Nearly all of those are in vision
    or audio models, such as EfficientNet, SAM 2 and HiFi-GAN. A correct model is refused where a rare combination of
    keys adds a tensor, as in Inkling2, or in 4.57's ColPali and RT-DETR. Of 33 published folders, checked separately by
    their headers, none was refused.
    """
    from .accuracy import measure

    measure(_for_versions(work), pattern)


def _for_versions(work: Path) -> Path:
    """Return a subfolder for the pinned versions, so that no run resumes from the results of other versions."""
    return work / "_".join(pinned_versions().values())


def _open(source: str) -> Catalogue:
    """Load a data file, or else the data file of a git revision."""
    if Path(source).is_file():
        return _load(Path(source), source)
    command = ["git", "cat-file", "blob", "--end-of-options", f"{source}:{_IN_GIT}"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True)
    if shown.returncode:
        raise CatalogueError(f"{source} is neither a file nor a git revision that has {_IN_GIT}.")
    return _load(io.BytesIO(shown.stdout), source)


def _load(file: Path | io.BytesIO, name: str) -> Catalogue:
    try:
        return load(file)
    except (OSError, KeyError, zipfile.BadZipFile, msgspec.DecodeError) as error:
        raise CatalogueError(f"{name} is not a catalogue in the current format: {error}") from None


if __name__ == "__main__":
    main()
