"""--set FILE:KEY=VALUE, which changes a JSON config of the output or the safetensors metadata."""

from collections.abc import Mapping
from typing import Any

from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.layout.config.overrides import overridden
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs import side_file_roles
from streamconv.storage.documents import json_bytes, require_writable
from streamconv.support.text import suggestion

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
    names = [file.name for file in files if side_file_roles.is_json_settings(file)]
    if unknown := assignments.keys() - {*names, METADATA}:
        name = min(unknown)
        raise ConfigError(
            "--set", f"{name} is no JSON config of the output", suggestion(name, names) + "`plan` lists it."
        )
    changed = assignments.keys() - {METADATA}
    return [_assigned(file, assignments[file.name]) if file.name in changed else file for file in files]


def _assigned(file: SideFile, values: Mapping[str, Any]) -> SideFile:
    document = side_file_roles.json_document(file)
    if not isinstance(document, dict):
        raise ConfigError(file.name, "holds no keys and values for --set to change", "Fix the file.")
    require_writable(file.name, document)
    return SideFile(file.name, json_bytes(document | overridden(document, values, document)))
