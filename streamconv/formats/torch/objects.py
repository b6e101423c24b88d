"""Walk what a pickle holds: mappings, lists and nn.Modules."""

from collections.abc import Iterator
from typing import Any

from streamconv.core.files import File
from streamconv.formats.torch.pickles import contents, is_abridged
from streamconv.formats.torch.records import PERSISTENT, Record
from streamconv.formats.torch.state_dicts import Path
from streamconv.support import limits

MOST_OBJECTS = 5 * limits.TENSORS
_LARGE = 1000
CONTAINERS = (Record, dict, list, tuple)


def is_module(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and "_modules" in value.state


def attributes(value: Any) -> dict[Any, Any]:
    """The entries of a mapping or the fields of an object, whichever it has. Anything else has none."""
    if isinstance(value, Record):
        return value.entries or value.fields
    return value if isinstance(value, dict) else {}


def leaves(file: File, root: Any) -> dict[Path, Any]:
    """Everything that is not a container, by its path.

    A list of plain values counts as one thing, and so does a large container with nothing of torch's in it.
    """
    visited = 0
    plain: set[int] = set()  # the ids of the containers that are known to hold nothing of torch's

    def visit(count: int) -> None:
        """A container counts each time it is reached, or shared references could multiply without end."""
        nonlocal visited
        visited += count
        limits.enforce(file, "the number of objects in the pickle", visited, MOST_OBJECTS)

    def is_bulk(value: Any) -> bool:
        if not isinstance(value, dict | list | tuple) or not (len(value) >= _LARGE or is_abridged(value)):
            return False
        waiting: list[Any] = [value]
        seen, looked_at = set(), 0
        while waiting:
            item = waiting.pop()
            if isinstance(item, Record) and item.name.startswith(("torch.", PERSISTENT)):
                visit(looked_at // 16)
                return False
            if id(item) not in seen and id(item) not in plain:
                seen.add(id(item))
                waiting += (each for each in contents(item) if isinstance(each, CONTAINERS))
                looked_at += 1 if isinstance(item, Record) else len(item)
        plain.update(seen)
        return True

    def walk(path: Path, value: Any, enclosing: tuple[int, ...], prefix: str = "") -> Iterator[tuple[Path, Any]]:
        limits.enforce(file, "the pickle's nesting", len(enclosing), limits.NESTING)
        members = None if is_bulk(value) else _members(value)
        visit(1 + len(members or ()) // 16 + len(path) // 4)
        if members is None or _is_plain_list(value):
            yield path or ("tensor",), value
            return
        if id(value) in enclosing:
            return
        visit(len(members))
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
