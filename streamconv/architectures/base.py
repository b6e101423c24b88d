"""What an architecture declares: its config's fields, and its tensors' names and shapes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct

from streamconv.core.views import Shape
from streamconv.errors import ConfigError

Count = Annotated[int, Meta(gt=0, lt=1 << 40)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Activation = Literal[
    "gelu",
    "gelu_new",
    "gelu_10",
    "gelu_accurate",
    "quick_gelu",
    "silu",
    "relu",
    "relu2",
    "relu6",
    "leaky_relu",
    "mish",
    "tanh",
    "sigmoid",
    "linear",
    "laplace",
]
EPSILON_KEYS = r"((?<!grad_)norm|rms|ln)_?eps(ilon)?$"
_SAME_ACTIVATION = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "gelu_python": "gelu", "swish": "silu"}
TIED = "tie_word_embeddings"
HEAD = "lm_head.weight"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Field(Struct, frozen=True):
    type: Any
    usual: Any = UNSET  # holds for every layout that does not say otherwise
    transformers: Any = UNSET  # what its absence from a Hugging Face config means
    computes: bool = False  # it changes the model's output, and shapes cannot reveal it
    lookalike: str | None = None  # a pattern for keys that probably mean it, and so forbid falling back on a default


def dropout(transformers: float) -> Field:
    return Field(Annotated[float, Meta(ge=0, le=1)], usual=0.0, transformers=transformers)


TOKEN_FIELDS = {key: Field(int | list[int] | None) for key in TOKEN_IDS}


def as_ids(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Slot(NamedTuple):
    """A tensor's shape, each axis a dimension's name or a multiple of one, such as (3, "n_embd")."""

    axes: tuple[str | tuple[int, str], ...]
    when: str | None = None  # the flag without which it does not exist
    output_axis: int = 0  # along which layouts fuse, split and pad it

    @property
    def terms(self) -> list[tuple[int, str]]:
        return [(1, axis) if isinstance(axis, str) else axis for axis in self.axes]

    def shape(self, config: Config) -> Shape:
        return tuple(times * config[dimension] for times, dimension in self.terms)


class Value(Struct, frozen=True):
    value: Any
    origin: str


class Config:
    """A model's values under Hugging Face's keys, each with where it came from."""

    def __init__(self, where: object) -> None:
        self.where = str(where)
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.spellings: dict[str, str] = {}  # the source layout's own keys, for messages

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __getitem__(self, key: str) -> Any:
        self.require(key)
        return self.values[key]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def put(self, key: str, value: Any, origin: str) -> None:
        self.values[key], self.origins[key] = value, origin

    def default(self, key: str, value: Any, origin: str) -> None:
        if key not in self.values:
            self.put(key, value, origin)

    def describe(self, key: str) -> str:
        return f"{key} = {self.values[key]} ({self.origins[key]})"

    def require(self, *keys: str) -> None:
        if unknown := [key for key in keys if key not in self.values]:
            names = [
                key + (f" ({self.spellings[key]})" if self.spellings.get(key, key) != key else "") for key in unknown
            ]
            flags = " ".join(f"--set {key}=VALUE" for key in unknown)
            cause = f"no config gives {', '.join(names)}, which the shapes cannot reveal"
            raise ConfigError(self.where, cause, f"Give --config FILE, or {flags}")


class Architecture(ABC):
    name: str  # Hugging Face's model_type
    model_class: str
    embedding: str
    layer_count: str
    head_count: str
    fields: dict[str, Field]
    slots: dict[str, Slot]
    derived: tuple[str, ...] = ()  # keys that `complete` adds, for layouts that record them

    def slots_of(self, config: Config) -> dict[str, Slot]:
        """Every tensor of this model, the head too, in the order in which the model uses them."""
        slots = [(name, slot) for name, slot in self.slots.items() if not slot.when or config[slot.when]]
        first = next(n for n, (name, _) in enumerate(slots) if "{i}" in name)
        layered = [(name, slot) for name, slot in slots if "{i}" in name]
        layers = [
            (name.replace("{i}", str(i)), slot) for i in range(config[self.layer_count]) for name, slot in layered
        ]
        return dict(slots[:first] + layers + slots[first + len(layered) :])

    @abstractmethod
    def complete(self, config: Config) -> list[str]:
        """Add the values that follow from others, and list the contradictions among them."""

    @abstractmethod
    def hf_config(self, config: Config) -> dict[str, Any]:
        """The keys of config.json that are this architecture's own."""

    def usual(self, config: Config, key: str) -> Any:
        """What a layout with no word on `key` computes with, or UNSET."""
        return self.fields[key].usual

    def normalised(self, document: dict[str, Any]) -> dict[str, Any]:
        """A config, with keys that have several spellings brought to one."""
        activations = {key: document.get(key) for key, field in self.fields.items() if field.type is Activation}
        return document | {
            key: _SAME_ACTIVATION.get(a.lower(), a.lower()) for key, a in activations.items() if isinstance(a, str)
        }
