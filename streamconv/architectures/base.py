"""What an architecture's table holds: its config's fields, and its weights' names and shapes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct
from msgspec.structs import replace

from streamconv.architectures.key_words import DECODER_TRAITS, EPSILON_KEYS, Traits
from streamconv.core.config import TOKEN_IDS, Config, Value
from streamconv.core.names import LAYER, MTP, Template
from streamconv.core.notes import Conflict
from streamconv.core.views import Shape

HEAD = "lm_head.weight"
PARTIAL_ROTARY = "partial_rotary_factor"
UNIT = "1"  # the dimension of an axis whose length is always one

Count = Annotated[int, Meta(gt=0, lt=1 << 40)]
Index = Annotated[int, Meta(ge=0, lt=1 << 40)]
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
_SAME_ACTIVATION = {
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_tanh": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_python": "gelu",
    "swish": "silu",
    "swiglu": "silu",
}


class LayerList(NamedTuple):
    """How a config key says which layers have some weights. Each function also takes the number of ordinary layers."""

    numbers: Callable[[Any, int], Collection[int]]  # the layers that a value of the key stands for
    value: Callable[[list[int], int], Any]  # the value that stands for these layers


# Values of a key. Where they depend on the config, or need other keys to change too, a function gives each one's --set.
Alternatives = tuple[Any, ...] | Callable[[Config], Iterable[dict[str, Any]]]


class Field(Struct, frozen=True):
    """One key of Hugging Face's config: its type, its defaults, and whether it changes the model's output."""

    type: Any
    usual: Any = UNSET  # the value in every layout that gives no other; a function if it depends on the config
    transformers: Any = UNSET  # what its absence from a Hugging Face config means
    computes: bool = False  # it changes the model's output, and shapes cannot reveal it
    training_only: bool = False
    spellings: tuple[str, ...] = ()  # patterns for trainers' keys that surely mean the same, the best first
    # Such a key's value in this field's form, or UNSET if it says nothing.
    from_spelling: Callable[[Any], Any] = lambda value: value
    lookalike: str | None = None  # a pattern for trainers' keys that probably mean the same
    alternatives: Alternatives = ()  # the values that `sample --diagnose` tries, the likeliest first
    fine_alternatives: Alternatives = ()  # further ones, which only a float32 reference can tell apart
    comparable: Callable[[Any], Any] = lambda value: value  # a form in which values that mean the same are equal
    layers: LayerList = LayerList(lambda value, _: value, lambda numbers, _: numbers)  # for `only_in` and `not_in`


def dropout(transformers: float) -> Field:
    """Return the field for a dropout rate that has this default in config.json."""
    return Field(Annotated[float, Meta(ge=0, le=1)], usual=0.0, transformers=transformers, training_only=True)


def epsilon(**defaults: Any) -> Field:
    """Return the field for the norms' epsilon, with these `usual` or `transformers` defaults."""
    common = (1e-5, 1e-6, 1e-4, 1e-7, 1e-8, 1e-12)
    spellings = (r"((rms|layer)?_?norm|rms|ln)_eps(ilon)?",)
    return Field(
        Positive, computes=True, spellings=spellings, lookalike=EPSILON_KEYS, fine_alternatives=common, **defaults
    )


def tied(transformers: bool) -> Field:
    """Return the field for whether the head is the embedding, with this default in config.json."""
    spellings = (r"tied?_(word_)?(emb|embed|embeddings?|weights)|weight_tying",)
    return Field(bool, transformers=transformers, spellings=spellings)


HEAD_COUNT = Field(Count, computes=True, spellings=(r"(att(n|ention)_)?(n|num)_?(attention_)?heads?",))

TOKEN_FIELDS = {key: Field(int | list[int] | None) for key in TOKEN_IDS}


def activation_name(spelling: str) -> str:
    """Return the one name that we use for an activation that has several, such as `silu` for `swish`."""
    return _SAME_ACTIVATION.get(spelling.lower(), spelling.lower())


# What a weight does in its layer. `sample --diagnose` uses it to try the weights that are often confused.
Role = Literal[
    # In attention, and in an MLP.
    "query", "key", "value", "qkv", "output_gate", "gate", "up",
    # The norms on their inputs and on their outputs.
    "attention_norm", "mlp_norm", "attention_output_norm", "mlp_output_norm", "query_norm", "key_norm", "other_norm",
    # In a delta net.
    "delta_query", "delta_key", "delta_value", "delta_gate", "beta", "alpha",
    "query_kernel", "key_kernel", "delta_norm",
]  # fmt: skip
_HELD_TOGETHER: tuple[tuple[Role, ...], ...] = (("query", "key", "value"), ("delta_query", "delta_key", "delta_value"))


class WeightSpec(NamedTuple):
    """The shape of one kind of weight, and the configs and layers in which it exists.

    Each axis is a dimension's name, a multiple of one such as (3, "n_embd"), or UNIT. A dimension is a field, or a size
    that only the shapes give, such as Llama's `query_width`, which `complete` then checks against the fields.
    """

    axes: tuple[str | tuple[int, str], ...]
    when: str | None = None  # the flag, or the size, without which it does not exist
    output_axis: int = 0  # along which layouts fuse, split and pad it
    only_in: str | None = None  # a key that lists the only layers that have it
    not_in: str | None = None  # a key that lists the layers that lack it
    role: Role | None = None
    unless: str | None = None  # the size with which it does not exist
    minus_one: bool = False  # Hugging Face stores this norm minus one
    float32: bool = False  # it is kept in float32, whatever it was stored in
    copy_of: str | None = None  # the weight that it repeats, and that a trainer may store in its place

    @property
    def terms(self) -> list[tuple[int, str]]:
        return [(1, axis) if isinstance(axis, str) else axis for axis in self.axes]

    def shape(self, config: Config) -> Shape:
        return tuple(times if dimension == UNIT else times * config[dimension] for times, dimension in self.terms)

    def is_empty(self, config: Config) -> bool:
        return any(config.get(dimension) == 0 for _, dimension in self.terms)

    def is_switched_on(self, config: Config) -> bool:
        if any(dimension in config and config[dimension] is None for _, dimension in self.terms):
            return False
        return (self.when is None or bool(config[self.when])) and not (self.unless and config[self.unless])


class FusedTensor(NamedTuple):
    """A tensor in which Hugging Face joins weights along their output features, as a layout's `concat` does.

    It is a stack along any index that the weights' names have and its own name lacks.
    """

    weights: tuple[str, ...]
    groups: int | str = 1  # each weight is cut into this many shares, and the weights' shares take turns
    transpose: bool = False


# Adds the values that follow from others, and lists the contradictions among them.
Completion = Callable[[Config], tuple[Config, list[Conflict]]]


class Architecture(Struct, frozen=True, kw_only=True, eq=False):
    """One of Hugging Face's model classes as a table: its config's fields, its weights and its forward pass.

    Most are made with `extend`, as in qwen3.py, and gpt2.py has one that starts from nothing. Once it is listed in
    `ARCHITECTURES`, its `hf-NAME` layout is generated. Each of these is a further step:

    - Megatron needs a row in formats/distributed/megatron/translation/table.py, and a layout that extends `megatron`.
    - GGUF needs a row in formats/gguf/architectures.py, and a name for any new kind of weight in layout/gguf.py.
    - A new computation needs a subclass of `Decoder` in inference/models/.

    tests/inference/test_forward.py fails until the architecture's forward pass is compared with transformers there.
    """

    name: str  # Hugging Face's model_type
    other_types: tuple[str, ...] = ()  # the model types of releases that are this architecture under another name
    ancestors: tuple[str, ...] = ()  # the names of those that it extends, whose layouts serve it too
    model_class: str
    # Its forward pass, as "module:Class". That is imported only by `sample`, which uses transformers if it is None.
    decoder: str | None
    embedding: str  # the token embedding's name
    context_key: str  # the key of the longest sequence that it takes
    head_count: str  # the key of the number of query heads
    kv_head_count: str  # the key of the number of key and value heads
    query_width: str  # the dimension of all query heads together
    kv_width: str  # the dimension of all key heads together
    counts: dict[str, str]  # for each index in the weights' names, the key that says how many there are
    fields: dict[str, Field]
    weights: dict[str, WeightSpec]  # unfused, and in the order in which the model uses them
    complete: Completion
    implied: dict[str, Any] = {}  # its fixed value for a relative's field that has no `usual`
    synonyms: dict[str, str] = {}  # what a relative calls a key or a weight, and its own name for it
    fused: dict[str, FusedTensor] = {}  # the tensors that Hugging Face saves in place of some of these weights
    in_memory: dict[str, FusedTensor] = {}  # further ones, in which transformers only holds them
    # The key that counts its multi-token prediction layers. Among `weights` they are numbered on from the others.
    mtp_count: str | None = None
    mtp_prefix: str | None = None  # how their saved names begin, if those are numbered from zero
    # The catalogue alone validates its Hugging Face folders, since releases hold more than this table has.
    has_irregular_releases: bool = False
    text_model_of: tuple[str, ...] = ()  # multimodal model types that, without an image, compute just what it does
    may_be_zero: tuple[str, ...] = ()  # dimensions of weights that a trainer may lack, and that are then empty
    derived: tuple[str, ...] = ()  # keys that `complete` adds, for layouts that record them
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict  # a config, with several spellings brought to one
    spell: Callable[[dict[str, Any]], dict[str, Any]] = dict  # the fields' values, as config.json should have them
    # A config.json after --set changed these keys, with those that depend on them made to agree.
    after_set: Callable[[dict[str, Any], Collection[str]], dict[str, Any]] = lambda document, _: document
    traits: Traits = DECODER_TRAITS  # for checking a trainer's keys that no layout reads
    buffers: tuple[str, ...] = ()  # patterns of the buffers that Hugging Face has saved with the weights
    optional_prefix: str = ""  # a prefix of the weights' names that published files may lack
    bare_values: dict[str, Any] = {}  # what Hugging Face's names imply, where there is no config

    def extend(
        self,
        name: str,
        model_class: str,
        *,
        decoder: str | None,
        fields: Mapping[str, Field] | None = None,
        weights: Mapping[str, WeightSpec] | None = None,
        counts: Mapping[str, str] | None = None,
        without: Collection[str] = (),
        new_family: bool = False,
        **changes: Any,
    ) -> Architecture:
        """Return another member of the family, which this one's layouts serve too, or the first of a `new_family`.

        `decoder` is never inherited, because the parent's forward pass would run and give wrong logits.
        `without` names fields and weights to remove; removing a flag removes its weights. `changes` replace the rest.
        Use `new_family` where a name or a key of the parent's layouts would mean something else, as Gemma's
        `post_attention_layernorm` does.
        """
        for key, field in (fields or {}).items():
            needs_own_rules = bool(counts) or new_family
            if field.computes and field.usual is UNSET and key not in self.fields and not needs_own_rules:
                raise ValueError(f"{key} needs a `usual` value, or the family's layouts would silently lose it")
        all_fields = {key: field for key, field in {**self.fields, **(fields or {})}.items() if key not in without}
        kept = {n: w for n, w in {**self.weights, **(weights or {})}.items() if {n, w.when}.isdisjoint(without)}
        all_counts = {index: key for index, key in {**self.counts, **(counts or {})}.items() if key not in without}
        ancestors = () if new_family else (*self.ancestors, self.name)
        identity: dict[str, Any] = {"name": name, "model_class": model_class, "ancestors": ancestors}
        return replace(self, fields=all_fields, weights=kept, counts=all_counts, decoder=decoder, **identity, **changes)

    @property
    def family(self) -> str:
        """The name of the architecture that it extends in the end, or else its own name."""
        return self.ancestors[0] if self.ancestors else self.name

    @property
    def computing(self) -> tuple[str, ...]:
        """The keys that change the output, and that have no usual value."""
        return tuple(key for key, field in self.fields.items() if field.computes and field.usual is UNSET)

    @property
    def width_key(self) -> str:
        """The key of the hidden state's width."""
        return self.weights[self.embedding].terms[1][1]

    @property
    def has_learned_positions(self) -> bool:
        """Whether a weight has a row for each position, so that the model cannot run on a longer sequence."""
        return any(self.context_key in weight.axes for weight in self.weights.values())

    def head_size(self, config: Config) -> int:
        """Return the number of features in one attention head."""
        return int(config[self.query_width] // config[self.head_count])

    def rotary_size(self, config: Config) -> int:
        """Return how many of an attention head's leading features RoPE rotates."""
        share = config[PARTIAL_ROTARY] if PARTIAL_ROTARY in self.fields else 1
        return int(config["head_dim"] * share)

    def widest(self, config: Config) -> int:
        """Return the most features that a token has at once inside a layer: its q, k and v, or a matrix's output."""
        sizes, by_role = [], {}
        for name, weight in self.weights.items():
            if LAYER in Template(name).indices and not weight.copy_of:
                times, dimension = weight.terms[weight.output_axis]
                sizes.append(times * (config.get(dimension) or 0))
                by_role[weight.role] = sizes[-1]
        return int(max(*sizes, *(sum(by_role.get(role, 0) for role in roles) for roles in _HELD_TOGETHER)))

    @property
    def saved_names(self) -> list[str]:
        """The names that Hugging Face saves, in order. A fusion stands in the place of its weights."""
        fusing = {weight: name for name, fusion in self.fused.items() for weight in fusion.weights}
        return list(dict.fromkeys(fusing.get(name, name) for name in self.weights))

    def is_of_mtp(self, weight: WeightSpec) -> bool:
        """Return whether only multi-token prediction has this weight."""
        return self.mtp_count is not None and self.mtp_count in (weight.when, weight.only_in)

    def own_name(self, name: str) -> str:
        """Return this architecture's name for a key or a weight that a relative names differently."""
        return self.synonyms.get(name, name)

    def counts_in(self, config: Config) -> dict[str, int]:
        """Return how many layers, multi-token prediction layers and experts the config gives, by their index."""
        mtp_layers = config[self.mtp_count] if self.mtp_count else 0
        return {index: config[key] for index, key in self.counts.items()} | {MTP: mtp_layers}

    def weights_of(self, config: Config) -> dict[str, WeightSpec]:
        """Return every unfused weight of a model with this config, the head too, in order of layers."""
        counts = self.counts_in(config)
        kinds = [(Template(name), weight) for name, weight in self.weights.items() if weight.is_switched_on(config)]
        keys = {key for _, weight in kinds for key in (weight.only_in, weight.not_in) if key}
        listed = {key: set(self.fields[key].layers.numbers(config[key], counts[LAYER])) for key in keys}

        def is_in(weight: WeightSpec, layer: int) -> bool:
            is_left_out = weight.not_in and layer in listed[weight.not_in]
            return not is_left_out and (weight.only_in is None or layer in listed[weight.only_in])

        first = next(n for n, (template, _) in enumerate(kinds) if LAYER in template.indices)
        layered = [(template, weight) for template, weight in kinds if LAYER in template.indices]
        found = {template.text: weight for template, weight in kinds[:first]}
        for layer in range(counts[LAYER] + counts[MTP]):
            ranked = []
            for template, weight in layered:
                if is_in(weight, layer):
                    for at in template.each(counts | {LAYER: 1}):
                        ranked.append((tuple(at.values()), template.format(at | {LAYER: layer}), weight))
            found.update((sys.intern(name), weight) for _, name, weight in sorted(ranked, key=itemgetter(0)))
        found.update((template.text, weight) for template, weight in kinds[first:] if LAYER not in template.indices)
        return found

    def weights_with_one_expert(self, config: Config) -> dict[str, WeightSpec]:
        """Return the same without the other experts, which is quicker where only the kinds of weight matter."""
        one = {key: Value(1, "") for index, key in self.counts.items() if index != LAYER}
        return self.weights_of(config.with_values(one))

    def usual(self, config: Config, key: str) -> Any:
        """Return the value that a layout uses if it does not mention `key`, or UNSET if there is none."""
        usual = self.fields[key].usual
        return usual(config) if callable(usual) else usual

    def normalised(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a config with one spelling for its activations, its synonyms and its RoPE settings."""
        activations = {
            key: activation_name(document[key])
            for key, field in self.fields.items()
            if field.type is Activation and isinstance(document.get(key), str)
        }
        own_keys = {key: value for key, value in self.with_own_keys(document).items() if key not in self.synonyms}
        return self.respell(own_keys | activations)

    def with_own_keys(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a config with our own key added for each synonym. transformers 5 reads both, and 4 only ours."""
        for synonym, own in self.synonyms.items():
            if synonym in document:
                document = document | dict.fromkeys((synonym, own), document.get(own, document[synonym]))
        return document

    def hf_config(self, config: Config) -> dict[str, Any]:
        """Return this architecture's keys for config.json. Raise if a value that changes the output is unknown."""
        config.require(*self.computing)
        return self.spell({key: config.get(key) for key in self.fields})
