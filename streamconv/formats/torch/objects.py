"""Walk what a pickle holds: mappings, lists and nn.Modules."""

from collections.abc import Iterator
from typing import Any

from streamconv.core.files import File
from streamconv.formats.torch.pickles import Record
from streamconv.formats.torch.state_dicts import Path
from streamconv.support import limits

MOST_OBJECTS = 5 * limits.TENSORS
CONTAINERS = (Record, dict, list, tuple)


def is_module(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and "_modules" in value.state


def attributes(value: Any) -> dict[Any, Any]:
    """The entries of a mapping or the fields of an object, whichever it has. Anything else has none."""
    if isinstance(value, Record):
        return value.entries or value.fields
    return value if isinstance(value, dict) else {}


def leaves(file: File, root: Any) -> dict[Path, Any]:
    """Everything that is not a container, by its path. A list of plain values counts as one thing."""
    visited = 0

    def walk(path: Path, value: Any, enclosing: tuple[int, ...], prefix: str = "") -> Iterator[tuple[Path, Any]]:
        nonlocal visited
        limits.enforce(file, "the pickle's nesting", len(enclosing), limits.NESTING)
        members = _members(value)
        # A container counts each time it is reached, or shared references could multiply without end.
        visited += 1 + len(members or ()) + len(path) // 4
        limits.enforce(file, "the number of objects in the pickle", visited, MOST_OBJECTS)
        if members is None or _is_plain_list(value):
            yield path or ("tensor",), value
            return
        if id(value) in enclosing:
            return
        for name, member in members.items():
            label = f"({name.name})" if isinstance(name, Record) else str(name)
            limits.enforce(file, "the length of a key", len(prefix + label), limits.NAME_LENGTH)
            if is_module(value) and is_module(member):  # one state dict, with dotted names
                yield from walk(path, member, (*enclosing, id(value)), f"{prefix}{label}.")
            else:
                yield from walk((*path, prefix + label), member, (*enclosing, id(value)))

    return dict(walk((), root, ()))


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(item, CONTAINERS) for item in value)


def _members(value: Any) -> dict[Any, Any] | None:
    """The items of a list, the entries of a mapping, or those of a pickled module's state dict."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_module(value):
        return _module_members(value.fields)
    return value.entries if isinstance(value, Record) else None


def _module_members(fields: dict[Any, Any]) -> dict[Any, Any]:
    transient = fields.get("_non_persistent_buffers_set")
    if isinstance(transient, Record) and transient.args:
        transient = transient.args[0]  # protocol 2 spells a set as a call on a list
    hidden = {name for name in transient if isinstance(name, str)} if isinstance(transient, list) else set()
    members: dict[Any, Any] = {}
    for kind in ("_parameters", "_buffers", "_modules"):
        if isinstance(fields.get(kind), dict):
            members |= fields[kind]
    return {name: member for name, member in members.items() if member is not None and name not in hidden}
