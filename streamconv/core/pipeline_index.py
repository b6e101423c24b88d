"""The subfolders that diffusers' model_index.json or sentence-transformers' modules.json lists."""

import json
from collections.abc import Iterator
from pathlib import PureWindowsPath

from streamconv.core.file_names import MODULES, PIPELINE
from streamconv.core.files import File, Place
from streamconv.errors import ConfigError, SourceError
from streamconv.support import limits

PIPELINE_INDEXES = (PIPELINE, MODULES)


def inner_path(path: str) -> str | None:
    """Normalize a path that an index gives, or return None if it could lead out of the index's folder.

    The folder itself is "". Both kinds of slash and drive letters count on every system, and so do control codes.
    """
    parsed = PureWindowsPath(path)
    if parsed.anchor or ".." in parsed.parts or not path.isprintable():
        return None
    return "/".join(parsed.parts)


def component_paths(index: File, name: str) -> list[str]:
    """Return the components' paths, unchecked, from an index whose `name` is one of `PIPELINE_INDEXES`."""
    try:
        listing = json.loads(index.read_all(limits.CONFIG_BYTES))
        if name == PIPELINE:  # a component is [library, class], and one that was left out is [null, null]
            paths = [key for key, value in listing.items() if isinstance(value, list) and value and all(value)]
        else:
            paths = [module["path"] for module in listing]
        if not all(isinstance(path, str) for path in paths):
            raise TypeError("a module's path is not a string")
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(index, f"this file is damaged: {error}", "Download or save the folder again.") from None
    return paths


def listed_folders(folder: Place) -> Iterator[str]:
    """Yield the subfolders that this folder's index lists. Refuse a damaged index, or a path outside the folder."""
    for name in PIPELINE_INDEXES:
        index = folder.find(name)
        if index is None:
            continue
        for path in component_paths(index, name):
            inner = inner_path(path)
            if inner is None:
                cause = f"this file lists {path}, which is outside its folder"
                advice = "Move that component into the folder, and correct its path in this file."
                raise SourceError(index, cause, advice)
            if inner:
                yield inner
