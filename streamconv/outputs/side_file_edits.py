"""The edits that side files get: --set FILE:KEY=VALUE, and the removal of credentials.

A config loses only the keys that hold a credential. Any other file with one is left out, or refused if the model
needs it. Nothing that names a path of this machine is uploaded.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from streamconv.core.file_names import MANIFEST, MODULES, OF_A_TOKENIZER, PIPELINE, is_index, library_weights, role_of
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.layout.config.overrides import overridden
from streamconv.layout.schema import Layout
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs import credential_scan
from streamconv.storage.document_cost import ParsingCost
from streamconv.storage.documents import (
    document_bytes,
    json_bytes,
    parse_json,
    parse_yaml,
    read_document,
    require_writable,
)
from streamconv.storage.read_ahead import each_read_ahead
from streamconv.support import limits
from streamconv.support.credentials import Rigor
from streamconv.support.privacy import absolute_paths, has_absolute_path, without_secrets
from streamconv.support.text import MiB, flag_for_each, listed, set_flags, suggestion

# Other JSON files may be vocabularies or data, in which `secret` is only a word.
_SETTINGS = re.compile(
    r"(config|args|param|setting|index|modules|meta|info|result|train|run|opt|recipe)[^/]*\.json\Z"
    r"|\.(ya?ml|toml|ini|cfg)\Z",
    re.IGNORECASE,
)
# "module.Class", "owner/repo--module.Class", or diffusers' ["module", "Class"]
_CODE_REFERENCE = re.compile(r'(?:"|--)(\w+)(?:\.|",\s*")(?=[a-z0-9_]*[A-Z])\w+"')
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+[\w.]+[ \t]+)?import[ \t]+(?:\([^()]*|[^#\n]*)", re.MULTILINE)


def is_loaded_config(name: str) -> bool:
    """Whether it is a JSON config that loaders parse, so that it can lose a key but cannot be left out."""
    path = PurePosixPath(name)
    return path.name in (MODULES, PIPELINE) or (path.suffix == ".json" and "config" in path.stem.split("_"))


def is_settings(name: str) -> bool:
    """Whether it holds keys and values, for a loader or as the record of a run."""
    return bool(_SETTINGS.search(name)) and not is_index(name)


def is_tokenizers(name: str) -> bool:
    """Whether it is a vocabulary, a chat template, or another of a tokenizer's files that is not code."""
    return role_of(name) in OF_A_TOKENIZER


def is_needed(name: str, files: list[SideFile]) -> bool:
    """Whether the model needs it in order to load. `files` are all of the output's side files."""
    is_weights = library_weights(PurePosixPath(name).name) is not None
    return is_weights or is_tokenizers(name) or (name.endswith(".py") and name in _own_code(files))


def is_json_settings(file: SideFile) -> bool:
    """Whether it is a JSON file of settings that is small enough to parse."""
    is_json = file.name.lower().endswith(".json") and file.make is None and file.size <= limits.CONFIG_BYTES
    return is_json and is_settings(file.name)


def json_document(file: SideFile) -> Any:
    """The content of JSON settings, or None. A file that is invalid or beyond our limits is its library's business."""
    if not is_json_settings(file):
        return None
    data = b"".join(file.blocks())
    try:
        cost = ParsingCost(file.name, len(data))
        cost.add(sum(map(data.count, b",:[{")))
        cost.require_room()
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _own_code(files: list[SideFile]) -> set[str]:
    """The Python files that a config names, as in `auto_map`, and those that they import."""
    unreached = [file for file in files if file.name.endswith(".py")]
    configs = (file for file in files if is_loaded_config(file.name))
    named = {module for file in configs for module in _CODE_REFERENCE.findall(_start_of(file))}
    needed: set[str] = set()
    while reached := [file for file in unreached if _module_of(file) in named]:
        needed.update(file.name for file in reached)
        unreached = [file for file in unreached if file.name not in needed]
        for file in reached:
            named.update(re.findall(r"\w+", " ".join(_IMPORT.findall(_start_of(file)))))
    return needed


def _module_of(file: SideFile) -> str:
    return PurePosixPath(file.name.removesuffix("/__init__.py")).stem


def _start_of(file: SideFile) -> str:
    return b"".join(islice(file.blocks(), limits.CONFIG_BYTES // MiB)).decode(errors="replace")


METADATA = "metadata"  # how --set names the safetensors metadata

Assignments = Mapping[str, Mapping[str, Any]]  # by file


def assignments_of(model: Model, options: Options) -> Assignments:
    """What --set changes in files. In a folder of another library than transformers, a plain key is its config's."""
    assignments = dict(options.set_in_files)
    if model.library and model.hf_config is None and options.set:
        main = model.library.config_file
        assignments[main] = options.set | assignments.get(main, {})
    return assignments


def assigned_files(files: list[SideFile], assignments: Assignments) -> list[SideFile]:
    """The side files after --set FILE:KEY, which must name a JSON config among them."""
    names = [file.name for file in files if is_json_settings(file)]
    if unknown := assignments.keys() - {*names, METADATA}:
        name = min(unknown)
        cause = f"the output has no JSON config named {name}"
        raise ConfigError("--set", cause, suggestion(name, names) + "`streamconv plan` lists the output's files.")
    changed = assignments.keys() - {METADATA}
    return [_assigned(file, assignments[file.name]) if file.name in changed else file for file in files]


def _assigned(file: SideFile, values: Mapping[str, Any]) -> SideFile:
    document = json_document(file)
    if not isinstance(document, dict):
        raise ConfigError(file.name, "this file is not a JSON object, so --set cannot change it", "Fix the file.")
    require_writable(file.name, document)
    return SideFile(file.name, json_bytes(document | overridden(document, values, document, file.name)))


_SCANNED_BY_A_PLAN = 64 * MiB  # in all
_COST_OF_A_REMOTE_BYTE = 32
_LARGEST_RECORD = 1 << 18  # of a run's settings that is parsed, which takes many times its size. The rest are scanned


class Redacted(NamedTuple):
    """The side files that may be written, and notes on what was removed."""

    files: list[SideFile]
    notes: list[Note]


def redacted_files(files: list[SideFile], layout: Layout | None, *, in_full: bool) -> Redacted:
    """The files that may be written. `layout` is the target's, whose config we have built.

    Unless `in_full`, only the smallest files are scanned, and a note names the others.
    """
    kept, notes, left_out, unscanned = {file.name: file for file in files}, list[Note](), list[Note](), []
    allowed = _SCANNED_BY_A_PLAN
    by_cost = sorted(files, key=lambda file: _cost(file, file.size))
    for file in each_read_ahead(by_cost, lambda file: credential_scan.first_reads(_content(file))):
        is_config = is_loaded_config(file.name) or _is_built(file, layout)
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
        if place is None:
            content = _content(file)
            is_text = credential_scan.is_text(content)
            allowed -= _cost(file, file.size if is_text else min(file.size, credential_scan.BLOCK))
            if allowed < 0 and not in_full:
                unscanned.append(file.name)
            elif not is_text:
                has_one = credential_scan.line_of_a_credential(credential_scan.strings_of(content), rigor)
                place = "a string in it" if has_one else None
            elif line := credential_scan.line_of_a_credential(content, rigor):
                place = f"line {line}"
        if place:
            if is_config or is_needed(file.name, files):
                raise _refusal(file, place)
            del kept[file.name]
            left_out.append(Note("output", f"Not copied, because it contains a credential: {file.name}, {place}"))
    if unscanned:
        notes.append(
            Note("files", f"Too large for plan to scan for credentials, so convert will scan them: {listed(unscanned)}")
        )
    return Redacted(list(kept.values()), sorted(notes) + sorted(left_out))


def redacted_metadata(model: Model, assignments: Assignments) -> tuple[dict[str, str], list[Note]]:
    """The source's string metadata after --set, and notes on what it loses. A change of layout keeps none."""
    changed = {**({} if model.is_mapped else model.source.checkpoint.metadata), **assignments.get(METADATA, {})}
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in changed.items() if v is not None}
    kept, removed = without_secrets(texts)
    return kept, notes_on_removed(METADATA, removed)


def notes_on_lost_metadata(kind: str, metadata: Mapping[str, str]) -> list[Note]:
    """A note on the keys of that metadata, for a `kind` of output that has no place for them."""
    lost = sorted(metadata.keys() - {"format"})
    return [Note("output", f"Metadata not written, because a {kind} cannot store it: {listed(lost)}")] if lost else []


def notes_on_removed(name: str, keys: list[str]) -> list[Note]:
    """A note that these keys of a file held credentials, and were removed."""
    return [Note("files", f"Private values removed from {name}: {listed(keys)}")] if keys else []


def _content(file: SideFile) -> credential_scan.Content:
    """What it is a copy of, or is made from."""
    return file.source if isinstance(file.source, File) else b"".join(file.blocks())


def _cost(file: SideFile, scanned: int) -> int:
    return scanned * (_COST_OF_A_REMOTE_BYTE if isinstance(file.source, File) and file.source.remote else 1)


def _rigor(file: SideFile) -> Rigor:
    if is_settings(file.name) and file.size <= limits.CONFIG_BYTES:
        return Rigor.SETTINGS
    return Rigor.SHAPES if is_tokenizers(file.name) and not is_loaded_config(file.name) else Rigor.TEXT


def _is_built(file: SideFile, layout: Layout | None) -> bool:
    """Whether it is the config that we have built in a trainer's keys, or the manifest."""
    return isinstance(file.source, bytes) and file.name in (MANIFEST, layout and layout.config_file)


def _document(file: SideFile, layout: Layout | None) -> Any:
    """Its parsed content, or None if it is to be scanned as text."""
    if _is_built(file, layout):
        return (parse_json if file.name.endswith(".json") else parse_yaml)(b"".join(file.blocks()), file.name)
    if file.size > _LARGEST_RECORD and not is_loaded_config(file.name):
        return None
    if isinstance(file.source, File) and file.name.lower().endswith((".yaml", ".yml", ".toml")):
        with suppress(ConfigError):
            return read_document(file.source)
    return json_document(file)


def _refusal(file: SideFile, place: str) -> ConfigError:
    where = file.source if isinstance(file.source, File) else file.name
    cause = f"{place} contains a credential, and the file cannot be left out because the model needs it to load"
    return ConfigError(where, cause, "Remove the credential from the file, and run the command again.")


def refuse_to_publish(repo_id: str, files: list[SideFile], metadata: Iterable[Mapping[str, str]]) -> None:
    """Refuse to upload files or metadata that name a path of this machine."""
    paths = [path for file in files for path in _in_a_file(file)]
    paths += [path for each in metadata for path in _in_a_document(METADATA, each)]
    if paths:
        cause = "the upload would publish local paths from your machine:"
        advice = "Remove each path as shown, or replace it with a hub id if the model needs the value."
        raise ConfigError(repo_id, cause, advice, list(dict.fromkeys(paths)))
    # Logs and scripts often mention /data or /tmp, so only a home folder counts. Model cards have their own check.
    checked = {file.name for file in files if is_settings(file.name) or file.name.endswith("README.md")}
    others = (file for file in files if file.name not in checked and not is_needed(file.name, files))
    if names := [file.name for file in others if credential_scan.mentions_a_home_folder(_content(file))]:
        cause = "the upload would publish a path in a home folder, which these files contain:"
        advice = "The model loads without these files. Leave each one out with --ignore-file, or remove its paths."
        raise ConfigError(repo_id, cause, advice, names, flag_for_each("--ignore-file", names))


def _in_a_file(file: SideFile) -> Iterator[str]:
    """The way to clear each of its paths."""
    if not is_settings(file.name) or file.size > limits.CONFIG_BYTES or not isinstance(file.source, bytes | File):
        return
    if (document := json_document(file)) is not None:
        with suppress(RecursionError):
            yield from _in_a_document(file.name, document)
            return
    for number, line in credential_scan.numbered_lines(file.source):
        if has_absolute_path(line):
            yield f"{file.name}, line {number}: edit this file in the source"


def _in_a_document(name: str, document: Any) -> Iterator[str]:
    return (
        set_flags({f"{name}:{key}": None}) if key else f"{name}: edit this file in the source"
        for key in absolute_paths(document)
    )
