"""Refuse an upload whose configs or metadata hold absolute paths of the user's machine."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from streamconv.core.files import File
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.planning import roles, scanning
from streamconv.planning.assigning import METADATA
from streamconv.support import limits
from streamconv.support.privacy import absolute_paths, has_absolute_path


def refuse_to_publish(repo_id: str, files: Iterable[SideFile], metadata: Iterable[Mapping[str, str]]) -> None:
    paths = [path for file in files for path in _in_a_file(file)]
    paths += [path for each in metadata for path in _in_a_document(METADATA, each)]
    if paths:
        cause = "the upload would publish these paths of your machine:"
        advice = "Clear each, or set a hub id where the model needs one."
        raise ConfigError(repo_id, cause, advice, list(dict.fromkeys(paths)))


def _in_a_file(file: SideFile) -> Iterator[str]:
    """The way to clear each of its paths."""
    if not roles.is_settings(file.name) or file.size > limits.CONFIG_BYTES or not isinstance(file.source, bytes | File):
        return
    if (document := roles.json_document(file)) is not None:
        with suppress(RecursionError):
            yield from _in_a_document(file.name, document)
            return
    for number, line in scanning.numbered_lines(file.source):
        if has_absolute_path(line):
            yield f"{file.name}, line {number}: edit the source's"


def _in_a_document(name: str, document: Any) -> Iterator[str]:
    return (f"--set '{name}:{key}=null'" if key else f"{name}: edit the source's" for key in absolute_paths(document))
