"""What stands for an object of a pickle, which is never built."""

from typing import Any, NamedTuple

from streamconv.core.views import Shape
from streamconv.support import limits

PERSISTENT = "a storage"
PLAIN_TENSOR = "torch._utils._rebuild_tensor_v2"


class Record:
    """A name from the pickle, with the arguments it would have been called with and what would have been put in it."""

    __slots__ = ("args", "entries", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None

    @property
    def fields(self) -> dict[Any, Any]:
        states = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for state in states if isinstance(state, dict) for key, value in state.items()}


class Form(NamedTuple):
    """All that torch.save says of a tensor, but for its storage's key. Tensors of one shape mostly share it."""

    storage_class: Record
    device: str
    elements: int
    offset: int
    shape: Shape
    strides: Shape
    requires_grad: bool


class PlainTensor(Record):
    """The commonest record, in a quarter of the memory. Its arguments are put together when they are asked for."""

    __slots__ = ("form", "key")

    def __init__(self, form: Form, key: str) -> None:
        self.name, self.state, self.entries = PLAIN_TENSOR, None, None
        self.form, self.key = form, key

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        storage_class, device, elements, *rest = self.form
        return Record(PERSISTENT, ("storage", storage_class, self.key, device, elements)), *rest, {}


def form_and_key(args: tuple[Any, ...]) -> tuple[Form, str] | None:
    """What a `PlainTensor` keeps of these arguments. None unless they are just as torch.save writes them."""
    match args:
        case (Record() as storage, int(offset), tuple(shape), tuple(strides), bool(requires_grad), dict(hooks)):
            pass
        case _:
            return None
    if storage.name != PERSISTENT or hooks or max(len(shape), len(strides)) > limits.AXES:
        return None
    match storage.args:
        case ("storage", Record() as storage_class, str(key), str(device), int(elements)):
            numbers = (elements, offset, *shape, *strides)
            if all(type(number) is int and abs(number) < limits.ELEMENTS for number in numbers):
                return Form(storage_class, device, elements, offset, shape, strides, requires_grad), key
    return None
