"""The Python modules that a config's `auto_map` names, with those that they import. They are only read as text."""

import re

from streamconv.core.files import File, Place
from streamconv.support.text import MiB

_CLASS = re.compile(r"'(\w+)\.\w+'")  # one in another repository has that repository's name before it
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from +\.(?:(\w+)|[ \t]+import[ \t]+([\w, ]+))", re.MULTILINE)
_VOCABULARY_FILE = re.compile(r"""["']\w+_file["']\s*:\s*["'](\w[\w.-]*)["']""")  # as in vocab_files_names
_LISTS_EXPERTS = re.compile(rb"\bexperts\s*=\s*[\w.]*ModuleList\b")


def named_modules(auto_map: object) -> list[str]:
    """The Python files that an `auto_map` names."""
    return sorted({f"{module}.py" for module in _CLASS.findall(str(auto_map))})


def named_model_classes(auto_map: object) -> set[str]:
    """The model classes that an `auto_map` names, without their modules and repositories."""
    entries = auto_map.items() if isinstance(auto_map, dict) else ()
    return {str(dotted).rpartition(".")[2] for auto_class, dotted in entries if str(auto_class).startswith("AutoModel")}


def may_fuse_experts(auto_map: object, *folders: Place) -> bool:
    """Whether a model's own code may hold its experts in stacks, as transformers' class does.

    DeepSeek's and Kimi's list theirs, so stacks with their `auto_map` were saved by transformers' class. Where the
    code is absent, nothing but that class can load the result.
    """
    if "--" in str(auto_map):  # it is in another repository
        return True
    code = [file for name, file in code_files(auto_map, *folders).items() if file and name.endswith(".py")]
    return bool(code) and not any(_LISTS_EXPERTS.search(file.read(0, MiB)) for file in code)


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
