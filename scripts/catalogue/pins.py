"""The versions of the libraries that the catalogue is made from, as the project's requirements pin them."""

import importlib.metadata
import re
from pathlib import Path

import click

ROOT = Path(__file__).parents[2]
TRANSFORMERS_4 = "transformers-4"


class CatalogueError(click.ClickException):
    """A command cannot do what it was asked. The message says why, and what to do."""

    exit_code = 2  # `diff` exits with 1 when it finds differences


def pinned_versions() -> dict[str, str]:
    """Return the pinned version of each library. scripts/setup installs from the same two files."""
    project = (ROOT / "pyproject.toml").read_text()
    older = Path(__file__).with_name("transformers-4.txt").read_text()
    return {
        "transformers": _pin("transformers", project),
        TRANSFORMERS_4: _pin("transformers", older),
        "diffusers": _pin("diffusers", project),
    }


def _pin(package: str, requirements: str) -> str:
    (version,) = re.findall(rf'^\s*"?{package}==([\w.]+)', requirements, re.MULTILINE)
    return version


def installed_versions(transformers_4: Path) -> dict[str, str | None]:
    """Return the installed version of each library, or None. `transformers_4` is the folder that has that release."""
    return {
        "transformers": _installed(name="transformers"),
        TRANSFORMERS_4: _installed(name="transformers", path=[str(transformers_4)]),
        "diffusers": _installed(name="diffusers"),
    }


def _installed(**query: object) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(**query)), None)


def require_pinned(versions: dict[str, str | None], where: str, advice: str) -> None:
    """Raise CatalogueError unless these are exactly the pinned versions."""
    for library, pinned in pinned_versions().items():
        if versions.get(library) != pinned:
            found = versions.get(library) or "none"
            raise CatalogueError(f"{library} is pinned to {pinned}, but {where} has {found}. {advice}")
