"""The Python modules that a config's `auto_map` names, with those that they import. They are only read as text."""

import re

from streamconv.core.files import File, Place
from streamconv.support.text import MiB

_CLASS = re.compile(r"'(\w+)\.\w+'")  # one in another repository has that repository's name before it
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from +\.(?:(\w+)|[ \t]+import[ \t]+([\w, ]+))", re.MULTILINE)
_VOCABULARY_FILE = re.compile(r"""["']\w+_file["']\s*:\s*["'](\w[\w.-]*)["']""")  # as in vocab_files_names


def named_modules(auto_map: object) -> list[str]:
    """The Python files that an `auto_map` names."""
    return sorted({f"{module}.py" for module in _CLASS.findall(str(auto_map))})


def named_model_classes(auto_map: object) -> set[str]:
    """The model classes that an `auto_map` names, without their modules and repositories."""
    entries = auto_map.items() if isinstance(auto_map, dict) else ()
    return {str(dotted).rpartition(".")[2] for auto_class, dotted in entries if str(auto_class).startswith("AutoModel")}


def code_files(auto_map: object, *folders: Place) -> dict[str, File | None]:
    """Each module, and each vocabulary that one opens, from the first folder that has it. None where none has."""
    files: dict[str, File | None] = {}
    pending = named_modules(auto_map)
    while pending:
        name = pending.pop()
        if name in files:
            continue
        files[name] = file = next(filter(None, (folder.find(name) for folder in folders)), None)
        if file and name.endswith(".py"):
            text = file.read(0, MiB).decode(errors="replace")
            imported = (
                each.split()[:1] for found in _RELATIVE_IMPORT.findall(text) for each in "".join(found).split(",")
            )
            pending += [*(f"{module}.py" for first in imported for module in first), *_VOCABULARY_FILE.findall(text)]
    return files
