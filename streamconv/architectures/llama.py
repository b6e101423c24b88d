"""LlamaForCausalLM."""

from typing import Annotated, Any

from msgspec import UNSET, Meta
from msgspec.structs import replace

from streamconv.architectures.base import (
    HEAD,
    HEAD_COUNT,
    PARTIAL_ROTARY,
    TOKEN_FIELDS,
    Activation,
    Architecture,
    Count,
    Field,
    Positive,
    WeightSpec,
    dropout,
    epsilon,
    tied,
)
from streamconv.architectures.key_words import (
    ACTIVATION_KEYS,
    DECODER_TRAITS,
    MLP_WIDTH_KEYS,
    POSITION_KEYS,
    ROPE_SCALING_KEYS,
    WIDTH_KEYS,
    WINDOW_KEYS,
    Traits,
    as_number,
)
from streamconv.architectures.rope_config import effective_rope, with_yarn_defaults
from streamconv.core.config import TIED, Basis, Config, Value
from streamconv.core.names import LAYER
from streamconv.core.notes import Conflict
from streamconv.core.rope_spec import linear_scaling, llama3_scaling

_WIDTH, _MLP, _QUERIES, _KEYS = "hidden_size", "intermediate_size", "query_width", "key_value_width"
_HEADS, _KV_HEADS = "num_attention_heads", "num_key_value_heads"
_ACTIVATIONS = ("silu", "gelu_new", "gelu", "relu", "relu2")
_CONTEXT_KEYS = (
    r"max_(seq|sequence)_?len(gth)?|context_(len|length|size)|max_position_embeddings|n_positions|n_ctx",
    "block_size|seq_len(gth)?",
)
# Positions are divided by these, in litgpt, nanotron and NeMo.
_LINEAR_SCALING_KEYS = ("rope_condense_ratio|(rope_)?seq_len_interpolation_factor",)
_ROTARY_SHARE_KEYS = r"^(partial_rotary_factor|(rotary|rope)_(pct|percent|percentage|fraction))$"
_FIELDS = {
    "vocab_size": Field(Count),
    _WIDTH: Field(Count),
    _MLP: Field(Count),
    "num_hidden_layers": Field(Count),
    _HEADS: HEAD_COUNT,
    _KV_HEADS: Field(Count),
    "head_dim": Field(Count, usual=lambda config: config[_WIDTH] // config[_HEADS], computes=True),
    "max_position_embeddings": Field(Count, spellings=_CONTEXT_KEYS),
    "hidden_act": Field(Activation, usual="silu", computes=True, lookalike=ACTIVATION_KEYS, alternatives=_ACTIVATIONS),
    "rms_norm_eps": epsilon(transformers=1e-6),
    "rope_theta": Field(
        Positive,
        transformers=10000.0,
        computes=True,
        spellings=(r"(rope|rotary|position)_(emb_|embedding_|freq_)?(theta|base)|theta", r"(rope_)?max_wavelength"),
        lookalike=r"(rope|rotary).*(theta|base)$|^theta$",
        alternatives=(1e4, 1e5, 5e5, 1e6),
        fine_alternatives=(1e3, 2e4, 2.5e4, 3e4, 5e4, 2e5, 2.5e5, 2e6, 5e6, 1e7, 5e7, 1e8),
    ),
    "rope_scaling": Field(
        dict[str, Any] | None,
        usual=None,
        computes=True,
        spellings=_LINEAR_SCALING_KEYS,
        from_spelling=lambda factor: UNSET if as_number(factor) == 1 else linear_scaling(factor),
        lookalike=ROPE_SCALING_KEYS,
        comparable=with_yarn_defaults,
        alternatives=(None,),
        fine_alternatives=(llama3_scaling(8.0), llama3_scaling(32.0)),
    ),
    "attention_bias": Field(bool, transformers=False),
    "mlp_bias": Field(bool, transformers=False),
    TIED: tied(False),
    "attention_dropout": dropout(0.0),
    **TOKEN_FIELDS,
}
_WEIGHTS = {
    "model.embed_tokens.weight": WeightSpec(("vocab_size", _WIDTH)),
    "model.layers.{i}.input_layernorm.weight": WeightSpec((_WIDTH,), role="attention_norm"),
    "model.layers.{i}.self_attn.q_proj.weight": WeightSpec((_QUERIES, _WIDTH), role="query"),
    "model.layers.{i}.self_attn.q_proj.bias": WeightSpec((_QUERIES,), "attention_bias", role="query"),
    "model.layers.{i}.self_attn.k_proj.weight": WeightSpec((_KEYS, _WIDTH), role="key"),
    "model.layers.{i}.self_attn.k_proj.bias": WeightSpec((_KEYS,), "attention_bias", role="key"),
    "model.layers.{i}.self_attn.v_proj.weight": WeightSpec((_KEYS, _WIDTH), role="value"),
    "model.layers.{i}.self_attn.v_proj.bias": WeightSpec((_KEYS,), "attention_bias", role="value"),
    "model.layers.{i}.self_attn.o_proj.weight": WeightSpec((_WIDTH, _QUERIES)),
    "model.layers.{i}.self_attn.o_proj.bias": WeightSpec((_WIDTH,), "attention_bias"),
    "model.layers.{i}.post_attention_layernorm.weight": WeightSpec((_WIDTH,), role="mlp_norm"),
    "model.layers.{i}.mlp.gate_proj.weight": WeightSpec((_MLP, _WIDTH), role="gate"),
    "model.layers.{i}.mlp.gate_proj.bias": WeightSpec((_MLP,), "mlp_bias", role="gate"),
    "model.layers.{i}.mlp.up_proj.weight": WeightSpec((_MLP, _WIDTH), role="up"),
    "model.layers.{i}.mlp.up_proj.bias": WeightSpec((_MLP,), "mlp_bias", role="up"),
    "model.layers.{i}.mlp.down_proj.weight": WeightSpec((_WIDTH, _MLP)),
    "model.layers.{i}.mlp.down_proj.bias": WeightSpec((_WIDTH,), "mlp_bias"),
    "model.norm.weight": WeightSpec((_WIDTH,), role="other_norm"),
    HEAD: WeightSpec(("vocab_size", _WIDTH)),
}
_SCALING_KEYS = {
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "longrope": ["short_factor", "long_factor"],
}


# For the members that attend only to the last so many tokens. Llama itself has no such key.
SLIDING_WINDOW = Field(Count | None, usual=None, computes=True, lookalike=WINDOW_KEYS, fine_alternatives=(None,))


PARTIAL_ROTARY_FIELD = Field(
    Annotated[float, Meta(gt=0, le=1)],
    computes=True,
    spellings=(_ROTARY_SHARE_KEYS,),
    lookalike=_ROTARY_SHARE_KEYS,
    alternatives=(0.25, 0.5, 1.0),
)


def context_field(usual: int, transformers: int) -> dict[str, Field]:
    """Return the field for the longest sequence, for a model whose releases have the length `usual`."""
    key = "max_position_embeddings"
    return {key: replace(_FIELDS[key], usual=usual, transformers=transformers)}


def stored_minus_one(weights: dict[str, WeightSpec]) -> dict[str, WeightSpec]:
    """Return these weights, with the norms among them marked as stored minus one."""
    return {name: weight._replace(minus_one=name.endswith("norm.weight")) for name, weight in weights.items()}


def defaults(**values: Any) -> dict[str, Field]:
    """Return these fields of Llama's with other defaults, for a member whose config class has its own."""
    return {key: replace(_FIELDS[key], transformers=value) for key, value in values.items()}


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    if _KV_HEADS in document and document[_KV_HEADS] is None and "model_type" in document:
        document = document | {_KV_HEADS: document.get(_HEADS)}  # null is not the class's default
    scaling = document.get("rope_scaling")
    if isinstance(scaling, dict) and "enabled" in scaling and "transformers_version" not in document:
        rest = {key: value for key, value in scaling.items() if key != "enabled"}
        document = document | {"rope_scaling": rest if scaling["enabled"] else None}
    return effective_rope(document)


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    if config.get("rope_scaling"):
        length = Value(131072, "not recorded; the usual length with scaled RoPE", Basis.ASSUMED)
    else:
        length = Value(2048, "not recorded; the usual length without scaled RoPE", Basis.ASSUMED)
    # Meta's code and llm.c round multiplier x 8/3 x width up to a multiple. This pair gives any MLP width.
    multiplier = config[_MLP] / 2 / (8 * config[_WIDTH] // 3)
    config = config.with_defaults({"max_position_embeddings": length}).with_values(
        {
            "ffn_multiple_of": Value(config[_MLP], "derived", Basis.DERIVED),
            "ffn_dim_multiplier": Value(multiplier, "derived", Basis.DERIVED),
        }
    )
    if config.basis("head_dim") is Basis.DERIVED:  # a norm's shape gave it
        heads = Value(max(1, config[_QUERIES] // config["head_dim"]), "the shapes", Basis.DERIVED)
        config = config.with_defaults({_HEADS: heads})
    if _HEADS not in config:
        return config, scaling_problems(config)
    head_size = max(1, config[_WIDTH] // config[_HEADS])
    config = config.with_defaults({"head_dim": Value(head_size, f"{_WIDTH} / {_HEADS}", Basis.DERIVED)})
    kv_heads = Value(config[_KEYS] // config["head_dim"], "the shapes", Basis.DERIVED)
    config = config.with_defaults({_KV_HEADS: kv_heads})
    return config, scaling_problems(config) + _head_problems(config)


def scaling_problems(config: Config) -> list[Conflict]:
    """Return a conflict if `rope_scaling` lacks an entry that its type needs."""
    scaling = config.get("rope_scaling")
    if not scaling:
        return []
    needed = {"rope_type", *_SCALING_KEYS.get(str(scaling.get("rope_type")), ["factor"])}
    lacking = sorted(needed - scaling.keys())
    return (
        [config.conflict(f"{config.describe('rope_scaling')} needs the entries {', '.join(lacking)}", "rope_scaling")]
        if lacking
        else []
    )


def _head_problems(config: Config) -> list[Conflict]:
    heads, queries, keys = config[_HEADS], config[_QUERIES], config[_KEYS]
    size = config["head_dim"]
    if heads * size != queries:
        given = f"{config.describe(_HEADS)} times {config.describe('head_dim')}"
        text = f"{given} is {heads * size}, but the query projection has {queries} output features."
        if queries < heads * size:
            text += " Is this file only one tensor-parallel rank of several?"
        if queries % heads == 0 and config.basis("head_dim") is not Basis.READ:
            text += f" If each head has {queries // heads} features, add --set head_dim={queries // heads}"
            if queries > heads * size and config.basis("head_dim") is not Basis.SET:
                return [Conflict("unset", text)]
        return [config.conflict(text, _HEADS, "head_dim")]
    if PARTIAL_ROTARY in config and int(size * config[PARTIAL_ROTARY]) % 2:
        text = (
            f"with {config.describe(PARTIAL_ROTARY)}, RoPE would cover an odd number of a head's {size} dimensions, "
            "but it needs pairs"
        )
        return [config.conflict(text, PARTIAL_ROTARY)]
    if (size % 2 and PARTIAL_ROTARY not in config) or keys % size or heads % (keys // size):
        return [
            config.conflict(
                f"{config.describe(_HEADS)} with a head size of {size} is impossible for a key projection of {keys} "
                "features: RoPE needs an even head size, and the KV heads must divide the heads evenly",
                _HEADS,
            )
        ]
    if config[_KV_HEADS] != keys // size:
        return [config.conflict(f"{config.describe(_KV_HEADS)}, but the tensor shapes imply {keys // size}", _KV_HEADS)]
    return []


LLAMA = Architecture(
    name="llama",
    model_class="LlamaForCausalLM",
    decoder="streamconv.inference.models.llama:LlamaDecoder",
    embedding="model.embed_tokens.weight",
    context_key="max_position_embeddings",
    head_count=_HEADS,
    kv_head_count=_KV_HEADS,
    query_width=_QUERIES,
    kv_width=_KEYS,
    counts={LAYER: "num_hidden_layers"},
    fields=_FIELDS,
    weights=_WEIGHTS,
    complete=_complete,
    derived=("ffn_multiple_of", "ffn_dim_multiplier"),
    respell=_respell,
    traits=DECODER_TRAITS
    | Traits(
        fixed={
            POSITION_KEYS: ("rope", "rotary"),
            r"^(use_)?(rms_?norm|swiglu|gated(_mlp|_linear_unit)?|rope|rotary(_position)?(_emb|_embeddings?)?)$": (
                True,
            ),
            _ROTARY_SHARE_KEYS: (1,),
        },
        words=("rmsnorm", "rms", "fusedrmsnorm", "rope", "rotary", "swiglu", "glu", "silu", "gqa", "mqa"),
        inert=("no_position_embedding", "max_position_embeddings"),  # their words suggest a learned table
        sizes={
            MLP_WIDTH_KEYS: _MLP,
            WIDTH_KEYS: _WIDTH,
            r"^(rope|rotary)_(emb_|head_)?(dims?|size|n_elem)$": "head_dim",
        },
    ),
    buffers=("*.rotary_emb.inv_freq",),
)
