"""The last pass over configs and metadata: --set FILE:KEY, taking out credentials, and finding local paths."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from streamconv.core.file_names import MANIFEST, is_index
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.mapping.overrides import overridden
from streamconv.model.kinds import LibraryFolder, Model
from streamconv.storage.documents import json_bytes
from streamconv.support import limits
from streamconv.support.privacy import (
    absolute_paths,
    file_without_secrets,
    has_absolute_path,
    without_secrets,
    without_tokens,
)
from streamconv.support.text import suggestion

METADATA = "metadata"  # how --set names the safetensors metadata
# Other JSON files may be vocabularies or data, in which `secret` is only a word.
_JSON_SETTINGS = re.compile(
    r"(config|args|param|setting|index|modules|meta|info|result|train|run|opt|recipe)[^/]*\.json\Z", re.IGNORECASE
)
_TEXT_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg")
_OTHER_TEXT = (".json", ".txt", ".md", ".py", ".sh", ".log", ".ipynb")
_WORD_LISTS = re.compile(r"(vocab|label|class|merges|token)[^/]*\Z", re.IGNORECASE)

Assignments = Mapping[str, Mapping[str, Any]]  # by file


class Findings(NamedTuple):
    notes: list[str]
    paths: list[str]  # where an absolute path stays, each with the way to clear it


def assignments_of(model: Model) -> Assignments:
    """What --set changes in files. In a folder of another library than transformers, a plain key is its config's."""
    options = model.source.options
    assignments = dict(options.set_in_files)
    if isinstance(model, LibraryFolder) and model.document is None and options.set:
        main = model.library.config_file
        assignments[main] = options.set | assignments.get(main, {})
    return assignments


def edited_files(files: list[SideFile], assignments: Assignments) -> tuple[list[SideFile], Findings]:
    """The files after that pass, and what it found. One in which nothing changes keeps its bytes."""
    names = [file.name for file in files if _is_json_settings(file)]
    if unknown := assignments.keys() - {*names, METADATA}:
        name = min(unknown)
        raise ConfigError(
            "--set", f"{name} is no JSON config of the output", suggestion(name, names) + "`plan` lists it."
        )
    edited, findings = [], Findings([], [])
    for file in files:
        own = Findings([], [])
        if _is_json_settings(file):
            file, own = _edited_json(file, assignments.get(file.name, {}))
        elif file.make is None and file.size <= limits.CONFIG_BYTES and not _WORD_LISTS.search(file.name):
            if file.name.endswith(_TEXT_SETTINGS):
                file, own = _edited_text(file, is_config=True)
            elif file.name.endswith(_OTHER_TEXT):
                file, own = _edited_text(file, is_config=False)
        edited.append(file)
        findings = Findings(findings.notes + own.notes, findings.paths + own.paths)
    return edited, findings


def edited_metadata(metadata: dict[str, str], assignments: Assignments) -> tuple[dict[str, str], Findings]:
    changed = metadata | dict(assignments.get(METADATA, {}))
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in changed.items() if v is not None}
    kept, removed = without_secrets(texts)
    return kept, _findings(METADATA, kept, removed)


def refuse_to_publish(paths: list[str], repo_id: str) -> None:
    if paths:
        cause = "the upload would publish these paths of your machine:"
        raise ConfigError(repo_id, cause, "Clear each, or set a hub id where the model needs one.", paths)


def _is_json_settings(file: SideFile) -> bool:
    ours = file.name == MANIFEST or is_index(file.name)
    return (
        bool(_JSON_SETTINGS.search(file.name)) and not ours and file.make is None and file.size <= limits.CONFIG_BYTES
    )


def _edited_json(file: SideFile, assignments: Mapping[str, Any]) -> tuple[SideFile, Findings]:
    try:
        document = json.loads(b"".join(file.blocks()))
        if assignments:
            document = document | overridden(document, assignments, document)
        document, removed = without_secrets(document)
        findings = _findings(file.name, document, removed)
    except (ValueError, TypeError, AttributeError, RecursionError):
        if assignments:
            raise ConfigError(file.name, "holds no keys and values for --set to change", "Mend the file.") from None
        return _edited_text(file, is_config=True)  # what else is wrong with it is its library's business
    return SideFile(file.name, json_bytes(document)) if assignments or removed else file, findings


def _edited_text(file: SideFile, *, is_config: bool) -> tuple[SideFile, Findings]:
    text = b"".join(file.blocks()).decode(errors="surrogateescape")
    kept = file_without_secrets(text) if is_config else without_tokens(text)
    lines = text.split("\n")
    with_paths = [n for n, line in enumerate(lines, 1) if is_config and has_absolute_path(line)]
    paths = [f"{file.name}, line {n}: edit the source's" for n in with_paths]
    if kept == text:
        return file, Findings([], paths)
    unchanged = set(kept.split("\n"))
    changed = [str(n) for n, line in enumerate(lines, 1) if line not in unchanged]
    note = f"Removed from {file.name}, as private: a value on line {', '.join(changed)}"
    return SideFile(file.name, kept.encode(errors="surrogateescape")), Findings([note], paths)


def _findings(name: str, document: Any, removed: list[str]) -> Findings:
    notes = [f"Removed from {name}, as private: {', '.join(removed)}"] if removed else []
    paths = [f"--set '{name}:{key}=null'" if key else f"{name}: edit the source's" for key in absolute_paths(document)]
    return Findings(notes, paths)
