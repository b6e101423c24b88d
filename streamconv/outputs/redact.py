"""The last pass over side files and metadata, so that no credential is written.

A config that loaders parse loses its credentials. Any other text file is never edited: if it holds one it is left out,
or refused if the model needs it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from streamconv.core.file_names import MANIFEST
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.layout.schema import Layout
from streamconv.outputs import credential_scan, side_file_roles
from streamconv.outputs.assignments import METADATA, Assignments
from streamconv.storage.documents import document_bytes, parse_json, parse_yaml, read_document, require_writable
from streamconv.storage.read_ahead import each_read_ahead
from streamconv.support import limits
from streamconv.support.credentials import Rigor
from streamconv.support.privacy import absolute_paths, has_absolute_path, without_secrets
from streamconv.support.text import MiB, listed

_SCANNED_BY_A_PLAN = 64 * MiB  # in all
_COST_OF_A_REMOTE_BYTE = 32
_LARGEST_RECORD = 1 << 18  # of a run's settings that is parsed, which takes many times its size. The rest are scanned


class Redacted(NamedTuple):
    files: list[SideFile]
    notes: list[Note]


def redacted_files(files: list[SideFile], layout: Layout | None, *, in_full: bool) -> Redacted:
    """The files that may be written. `layout` is the target's, whose config we have built.

    Unless `in_full`, only the smallest files are scanned, and a note names the others.
    """
    kept, notes, left_out, unscanned = {file.name: file for file in files}, list[Note](), list[Note](), []
    allowed = _SCANNED_BY_A_PLAN
    by_cost = sorted(files, key=_cost)
    for file in each_read_ahead(by_cost, lambda file: credential_scan.first_reads(_content(file))):
        is_config = side_file_roles.is_loaded_config(file.name) or _is_built(file, layout)
        rigor, place = _rigor(file), None
        if (document := _document(file, layout)) is not None:
            document, removed = without_secrets(document, is_a_record=not is_config)
            if is_config or file.name.lower().endswith(".json"):  # which has no comments
                rigor = Rigor.SHAPES  # for what parsing hides, such as the first of two values for a key
            if removed and is_config:
                require_writable(file.name, document)
                file = kept[file.name] = SideFile(file.name, document_bytes(file.name, document))
                notes += notes_on_removed(file.name, removed)
            elif removed:
                place = f"key {removed[0]}"
        if place is None and credential_scan.is_text(_content(file)):
            allowed -= _cost(file)
            if allowed < 0 and not in_full:
                unscanned.append(file.name)
            elif line := credential_scan.line_of_a_credential(_content(file), rigor):
                place = f"line {line}"
        if place:
            if is_config or side_file_roles.is_needed(file.name, files):
                raise _refusal(file, place)
            del kept[file.name]
            left_out.append(Note("files", f"Left out, as it holds a credential: {file.name}, {place}"))
    if unscanned:
        notes.append(
            Note("files", f"Too large for a plan to scan, so convert will check for credentials: {listed(unscanned)}")
        )
    return Redacted(list(kept.values()), sorted(notes) + sorted(left_out))


def redacted_metadata(metadata: Mapping[str, str], assignments: Assignments) -> tuple[dict[str, str], list[Note]]:
    """A safetensors file's metadata after --set, and notes on what it loses."""
    changed = {**metadata, **assignments.get(METADATA, {})}
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in changed.items() if v is not None}
    kept, removed = without_secrets(texts)
    return kept, notes_on_removed(METADATA, removed)


def notes_on_removed(name: str, keys: list[str]) -> list[Note]:
    return [Note("files", f"Removed from {name}, as private: {listed(keys)}")] if keys else []


def _content(file: SideFile) -> credential_scan.Content:
    """What it is a copy of, or is made from."""
    return file.source if isinstance(file.source, File) else b"".join(file.blocks())


def _cost(file: SideFile) -> int:
    return file.size * (_COST_OF_A_REMOTE_BYTE if isinstance(file.source, File) and file.source.remote else 1)


def _rigor(file: SideFile) -> Rigor:
    if side_file_roles.is_settings(file.name) and file.size <= limits.CONFIG_BYTES:
        return Rigor.SETTINGS
    return (
        Rigor.SHAPES
        if side_file_roles.is_tokenizers(file.name) and not side_file_roles.is_loaded_config(file.name)
        else Rigor.TEXT
    )


def _is_built(file: SideFile, layout: Layout | None) -> bool:
    """Whether it is the config that we have built in a trainer's keys, or the manifest."""
    return isinstance(file.source, bytes) and file.name in (MANIFEST, layout and layout.config_file)


def _document(file: SideFile, layout: Layout | None) -> Any:
    """Its parsed content, or None if it is to be scanned as text."""
    if _is_built(file, layout):
        return (parse_json if file.name.endswith(".json") else parse_yaml)(b"".join(file.blocks()), file.name)
    if file.size > _LARGEST_RECORD and not side_file_roles.is_loaded_config(file.name):
        return None
    if isinstance(file.source, File) and file.name.lower().endswith((".yaml", ".yml", ".toml")):
        with suppress(ConfigError):
            return read_document(file.source)
    return side_file_roles.json_document(file)


def _refusal(file: SideFile, place: str) -> ConfigError:
    where = file.source if isinstance(file.source, File) else file.name
    cause = f"{place} holds a credential, and the model needs this file in order to load"
    return ConfigError(where, cause, "Remove the credential from the file, and run the command again.")


def refuse_to_publish(repo_id: str, files: Iterable[SideFile], metadata: Iterable[Mapping[str, str]]) -> None:
    paths = [path for file in files for path in _in_a_file(file)]
    paths += [path for each in metadata for path in _in_a_document(METADATA, each)]
    if paths:
        cause = "the upload would publish these paths of your machine:"
        advice = "Clear each, or set a hub id where the model needs one."
        raise ConfigError(repo_id, cause, advice, list(dict.fromkeys(paths)))


def _in_a_file(file: SideFile) -> Iterator[str]:
    """The way to clear each of its paths."""
    if (
        not side_file_roles.is_settings(file.name)
        or file.size > limits.CONFIG_BYTES
        or not isinstance(file.source, bytes | File)
    ):
        return
    if (document := side_file_roles.json_document(file)) is not None:
        with suppress(RecursionError):
            yield from _in_a_document(file.name, document)
            return
    for number, line in credential_scan.numbered_lines(file.source):
        if has_absolute_path(line):
            yield f"{file.name}, line {number}: edit the source's"


def _in_a_document(name: str, document: Any) -> Iterator[str]:
    return (f"--set '{name}:{key}=null'" if key else f"{name}: edit the source's" for key in absolute_paths(document))
