"""A torch.save file: its weights, and whatever config was saved with them."""

import re
from collections.abc import Iterator
from typing import Any

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.files import File, Place
from streamconv.formats.torch import state_dicts
from streamconv.formats.torch.archives import LEGACY_MAGIC, ZIP_MAGIC, Archive, LegacyArchive, ZipArchive
from streamconv.formats.torch.pickles import Record
from streamconv.formats.torch.state_dicts import Path
from streamconv.formats.torch.tensors import Unreadable, element_count, is_tensor, locate
from streamconv.support import limits

_CONFIG_KEYS = ("model_args", "model_config", "hyper_parameters", "hparams", "config", "cfg", "args", "params")
_MOST_OBJECTS = 5 * limits.TENSORS


def matches(head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC) or (head.startswith(b"\x80") and LEGACY_MAGIC in head)


def read(place: Place, file: File, key: str | None) -> Checkpoint:
    archive: Archive
    if file.read(0, 4) == ZIP_MAGIC:
        archive = ZipArchive(file, 0, file.size)
        archive.refuse_if_saved_without_data()
    else:
        archive = LegacyArchive(file)
    leaves = dict(_leaves(file, archive.root))
    sizes = {path: element_count(value) for path, value in leaves.items() if is_tensor(value)}
    root, names, left_out = state_dicts.select(file, sizes, (path for path in leaves if path not in sizes), key)
    kind = "zip" if isinstance(archive, ZipArchive) else "pre-zip"
    checkpoint = Checkpoint(place, f"PyTorch {kind}", {}, [file], dropped=left_out, parsing_memory=archive.memory)
    if root != state_dicts.WHOLE:
        checkpoint.notes.append(f"The weights are those under `{root}`.")
    for name, path in names.items():
        value = leaves[path]
        if state_dicts.is_extra_state(name):
            checkpoint.dropped[name] = "a module's extra state, not a weight"
        elif is_tensor(value):
            try:
                checkpoint.tensors[name] = locate(name, value, archive)
            except Unreadable as reason:
                checkpoint.unreadable[name] = str(reason)
        elif isinstance(value, Record) and (name.endswith(("weight", "bias")) or _wraps_a_tensor(value)):
            checkpoint.unreadable[name] = f"an object that only running {value.name} could rebuild"
        else:
            checkpoint.dropped[path[0] if root == state_dicts.WHOLE else name] = "not a tensor"
    checkpoint.checksums = list(archive.checksums.values())
    checkpoint.configs = list(_saved_configs(archive.root))
    return checkpoint


def _is_module(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and "_modules" in value.state


def _members(value: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, or those of a pickled module's state dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Record):
        return None
    if not _is_module(value):
        return value.entries
    fields = value.fields
    parts = [fields.get(part) for part in ("_parameters", "_buffers", "_modules")]
    transient = fields.get("_non_persistent_buffers_set")
    while isinstance(transient, Record) and transient.args and isinstance(transient.args[0], list):
        transient = transient.args[0]  # protocol 2 spells a set as a call on a list
    hidden = {name for name in transient if isinstance(name, str)} if isinstance(transient, list) else set()
    entries = (entry for part in parts if isinstance(part, dict) for entry in part.items())
    return {name: member for name, member in entries if member is not None and name not in hidden}


def _leaves(file: File, root: Any) -> Iterator[tuple[Path, Any]]:
    """Everything that is not a container, with its path. A list without tensors counts as one thing."""
    visited = 0

    def walk(path: Path, value: Any, enclosing: tuple[int, ...], prefix: str = "") -> Iterator[tuple[Path, Any]]:
        nonlocal visited
        limits.enforce(file, "the pickle's nesting", len(enclosing), limits.NESTING)
        listed = isinstance(value, list | tuple)
        members = dict(enumerate(value)) if listed else _members(value)
        # A container counts each time it is reached, or shared references could multiply without end.
        visited += 1 + len(members or ()) + len(path) // 4
        limits.enforce(file, "the number of objects in the pickle", visited, _MOST_OBJECTS)
        if members is None or (listed and not any(isinstance(v, Record | dict | list | tuple) for v in value)):
            yield path or ("tensor",), value
        elif id(value) not in enclosing:
            for name, member in members.items():
                label = str(name) if not isinstance(name, Record) else f"({name.name})"
                limits.enforce(file, "the length of a key", len(prefix + label), limits.NAME_LENGTH)
                if _is_module(value) and _is_module(member):  # one state dict, with dotted names
                    yield from walk(path, member, (*enclosing, id(value)), f"{prefix}{label}.")
                else:
                    yield from walk((*path, prefix + label), member, (*enclosing, id(value)))

    return walk((), root, ())


def _wraps_a_tensor(record: Record) -> bool:
    return any(map(is_tensor, (*(record.args or ()), *record.fields.values())))


def _saved_configs(root: Any) -> Iterator[ConfigSource]:
    for key in _CONFIG_KEYS:
        values = _plain(root.get(key), 5, [10_000]) if isinstance(root, dict) else None
        if isinstance(values, dict):
            yield ConfigSource(f"`{key}` in the checkpoint", values)


def _plain(value: Any, depth: int, budget: list[int]) -> Any:
    """A dict, a Namespace or a dataclass as JSON would hold it. Other objects become `<class>`, which no key takes."""
    budget[0] -= 1
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Record):
        if value.name.startswith("torch.") and value.args is None:  # a dtype
            return value.name.removeprefix("torch.")
        if is_tensor(value) or not (value.entries or value.fields):
            return f"<{value.name}>"
        # A transformers config keeps its model_type on its class.
        family = re.match(r"transformers\.models\.(\w+)\.", value.name)
        value = ({"model_type": family[1]} if family else {}) | (value.entries or value.fields)
    if depth and budget[0] > 0 and isinstance(value, dict):
        return {key: _plain(item, depth - 1, budget) for key, item in value.items() if isinstance(key, str)}
    if depth and budget[0] > 0 and isinstance(value, list | tuple):
        return [_plain(item, depth - 1, budget) for item in value]
    return None
