"""The inert records that stand for a pickle's objects, and the walk over its mappings, lists and nn.Modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from streamconv.core.files import File
from streamconv.core.views import Shape
from streamconv.formats.torch.state_dicts import Path
from streamconv.support import limits

PERSISTENT = "a storage"
PLAIN_TENSOR = "torch._utils._rebuild_tensor_v2"
MOST_OBJECTS = 5 * limits.TENSORS
_LARGE = 1000


class PickleRecord:
    """An object that the pickle would have built: its class or function, and its arguments, state and entries."""

    __slots__ = ("args", "entries", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None

    @property
    def fields(self) -> dict[Any, Any]:
        states = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for state in states if isinstance(state, dict) for key, value in state.items()}


SKIPPED = PickleRecord("too many values to keep")  # the first item, or a key, of a container that has lost its items
CONTAINERS = (PickleRecord, dict, list, tuple)


class TensorSpec(NamedTuple):
    """All that torch.save records about a tensor except its storage's key. Tensors of one shape mostly share one."""

    storage_class: PickleRecord
    device: str
    elements: int
    offset: int
    shape: Shape
    strides: Shape
    requires_grad: bool


class PlainTensor(PickleRecord):
    """The record of an ordinary tensor, in a quarter of the memory. Its `args` are rebuilt on demand."""

    __slots__ = ("form", "key")

    def __init__(self, form: TensorSpec, key: str) -> None:
        self.name, self.state, self.entries = PLAIN_TENSOR, None, None
        self.form, self.key = form, key

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        storage_class, device, elements, *rest = self.form
        return PickleRecord(PERSISTENT, ("storage", storage_class, self.key, device, elements)), *rest, {}


def spec_and_key(args: tuple[Any, ...]) -> tuple[TensorSpec, str] | None:
    """Return what a `PlainTensor` keeps of a tensor's arguments, or None if they differ from torch.save's usual."""
    match args:
        case (PickleRecord() as storage, int(offset), tuple(shape), tuple(strides), bool(requires_grad), dict(hooks)):
            pass
        case _:
            return None
    if storage.name != PERSISTENT or hooks or max(len(shape), len(strides)) > limits.AXES:
        return None
    match storage.args:
        case ("storage", PickleRecord() as storage_class, str(key), str(device), int(elements)):
            numbers = (elements, offset, *shape, *strides)
            if all(type(number) is int and abs(number) < limits.ELEMENTS for number in numbers):
                return TensorSpec(storage_class, device, elements, offset, shape, strides, requires_grad), key
    return None


def is_abridged(value: Any) -> bool:
    """Return whether the value is a container whose items the unpickler skipped."""
    if isinstance(value, dict):
        return SKIPPED in value
    return isinstance(value, list | tuple) and len(value) > 0 and value[0] is SKIPPED


def contents(value: Any) -> Iterable[Any]:
    """Return the values that a record or a container refers to directly."""
    if isinstance(value, PickleRecord):
        return value.args, value.state, value.entries
    if isinstance(value, dict):
        return chain(value, value.values())
    return value if isinstance(value, list | tuple) else ()


def is_module(value: Any) -> bool:
    """Return whether the value is the record of an nn.Module."""
    return isinstance(value, PickleRecord) and isinstance(value.state, dict) and "_modules" in value.state


def attributes(value: Any) -> dict[Any, Any]:
    """Return the entries of a mapping or the fields of an object. For any other value, return an empty dict."""
    if isinstance(value, PickleRecord):
        return value.entries or value.fields
    return value if isinstance(value, dict) else {}


def leaves(file: File, root: Any) -> dict[Path, Any]:
    """Return every value under `root` that is not a container, by its path.

    A list of plain values counts as one value, and so does a large container with no torch object in it.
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
            if isinstance(item, PickleRecord) and item.name.startswith(("torch.", PERSISTENT)):
                visit(looked_at // 16)
                return False
            if id(item) not in seen and id(item) not in plain:
                seen.add(id(item))
                waiting += (each for each in contents(item) if isinstance(each, CONTAINERS))
                looked_at += 1 if isinstance(item, PickleRecord) else len(item)
        plain.update(seen)
        return True

    def walk(path: Path, value: Any, enclosing: tuple[int, ...], prefix: str = "") -> Iterator[tuple[Path, Any]]:
        limits.enforce(file, "the pickle's nesting depth", len(enclosing), limits.NESTING)
        members = None if is_bulk(value) else _members(value)
        visit(1 + len(members or ()) // 16 + len(path) // 4)
        if members is None or _is_plain_list(value):
            yield path or ("tensor",), value
            return
        if id(value) in enclosing:
            return
        visit(len(members))
        for name, member in members.items():
            label = f"({name.name})" if isinstance(name, PickleRecord) else str(name)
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
    return value.entries if isinstance(value, PickleRecord) else None


def _module_members(fields: dict[Any, Any]) -> dict[Any, Any]:
    transient = fields.get("_non_persistent_buffers_set")
    if isinstance(transient, PickleRecord) and transient.args:
        transient = transient.args[0]  # protocol 2 spells a set as a call on a list
    hidden = {name for name in transient if isinstance(name, str)} if isinstance(transient, list) else set()
    members: dict[Any, Any] = {}
    for kind in ("_parameters", "_buffers", "_modules"):
        if isinstance(fields.get(kind), dict):
            members |= fields[kind]
    return {name: member for name, member in members.items() if member is not None and name not in hidden}
