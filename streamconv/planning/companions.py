"""The files that loaders look for beside a model, found by name. This serves where a folder is not copied whole."""

import re
from collections.abc import Iterable
from typing import Any

from streamconv.core.file_names import ADAPTER, ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODULES, PIPELINE
from streamconv.core.files import File, Place
from streamconv.model.opening import listed_folders
from streamconv.model.quantization import SETTINGS_FILES
from streamconv.storage.documents import read_document
from streamconv.support.text import MiB
from streamconv.tokenizers import finding

PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SETTINGS = (*PROCESSORS, *SETTINGS_FILES)
_OF_A_LIBRARY = (
    CONFIG,
    GENERATION_CONFIG,
    MODULES,
    PIPELINE,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "normalizer.json",
    ADAPTER_CONFIG,
    f"{ADAPTER}.safetensors",
    f"{ADAPTER}.bin",
    "README.md",
    "LICENSE",
    "LICENSE.md",
    "LICENSE.txt",
    "NOTICE",
    "USE_POLICY.md",
)
_OF_A_PART = (CONFIG, "scheduler_config.json", *PROCESSORS, *finding.NAMES)
_CODE_REFERENCE = re.compile(r"'(\w+)\.\w+'")
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(?: import )?(\w+)", re.MULTILINE)


def of_a_model(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Processor and quantizer settings, and the modules that an `auto_map` names, with those they import."""
    files = _present(folder, SETTINGS)
    naming_code = [*files.values(), *_present(folder, [finding.SETTINGS]).values()]
    maps = [document.get("auto_map"), *(read_document(file).get("auto_map") for file in naming_code)]
    pending = sorted(set(_CODE_REFERENCE.findall(str(maps))))
    while pending:
        name = f"{pending.pop()}.py"
        if name not in files and (file := folder.find(name)):
            files[name] = file
            pending += _RELATIVE_IMPORT.findall(file.read(0, MiB).decode(errors="replace"))
    return files


def of_a_library(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Those of a model, the licence and the card, and what a library keeps in the subfolders that it lists."""
    in_parts = (f"{path}/{name}" for path in listed_folders(folder) for name in _OF_A_PART)
    return of_a_model(folder, document) | _present(folder, [*_OF_A_LIBRARY, *in_parts])


def _present(folder: Place, names: Iterable[str]) -> dict[str, File]:
    return {name: (folder / name).open() for name in names if folder.has(name)}
