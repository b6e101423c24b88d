"""What a side file is to the model, which decides what may be done to it."""

import json
import re
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from streamconv.core.file_names import MODULES, PIPELINE, is_index, library_weights
from streamconv.core.file_roles import OF_A_TOKENIZER, role_of
from streamconv.core.plans import SideFile
from streamconv.storage.document_cost import ParsingCost
from streamconv.support import limits
from streamconv.support.text import MiB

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
