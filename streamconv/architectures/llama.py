"""LlamaForCausalLM."""

from typing import Any

from streamconv.architectures.base import (
    EPSILON_KEYS,
    HEAD,
    TIED,
    TOKEN_FIELDS,
    Activation,
    Architecture,
    Config,
    Count,
    Field,
    Positive,
    Slot,
    dropout,
)

_WIDTH, _MLP, _QUERIES, _KEYS = "hidden_size", "intermediate_size", "query_width", "key_value_width"
_HEADS, _KV_HEADS = "num_attention_heads", "num_key_value_heads"
_FIELDS = {
    "vocab_size": Field(Count),
    _WIDTH: Field(Count),
    _MLP: Field(Count),
    "num_hidden_layers": Field(Count),
    _HEADS: Field(Count, computes=True),
    _KV_HEADS: Field(Count),
    "head_dim": Field(Count, computes=True),
    "max_position_embeddings": Field(Count),
    "hidden_act": Field(Activation, usual="silu", computes=True),
    "rms_norm_eps": Field(Positive, transformers=1e-6, computes=True, lookalike=EPSILON_KEYS),
    "rope_theta": Field(
        Positive, transformers=10000.0, computes=True, lookalike=r"(rope|rotary).*(theta|base)$|^theta$"
    ),
    "rope_scaling": Field(dict[str, Any] | None, usual=None, computes=True),
    "attention_bias": Field(bool, transformers=False),
    "mlp_bias": Field(bool, transformers=False),
    TIED: Field(bool, transformers=False),
    "attention_dropout": dropout(0.0),
    **TOKEN_FIELDS,
}
_SLOTS = {
    "model.embed_tokens.weight": Slot(("vocab_size", _WIDTH)),
    "model.layers.{i}.input_layernorm.weight": Slot((_WIDTH,)),
    "model.layers.{i}.self_attn.q_proj.weight": Slot((_QUERIES, _WIDTH)),
    "model.layers.{i}.self_attn.q_proj.bias": Slot((_QUERIES,), "attention_bias"),
    "model.layers.{i}.self_attn.k_proj.weight": Slot((_KEYS, _WIDTH)),
    "model.layers.{i}.self_attn.k_proj.bias": Slot((_KEYS,), "attention_bias"),
    "model.layers.{i}.self_attn.v_proj.weight": Slot((_KEYS, _WIDTH)),
    "model.layers.{i}.self_attn.v_proj.bias": Slot((_KEYS,), "attention_bias"),
    "model.layers.{i}.self_attn.o_proj.weight": Slot((_WIDTH, _QUERIES)),
    "model.layers.{i}.self_attn.o_proj.bias": Slot((_WIDTH,), "attention_bias"),
    "model.layers.{i}.post_attention_layernorm.weight": Slot((_WIDTH,)),
    "model.layers.{i}.mlp.gate_proj.weight": Slot((_MLP, _WIDTH)),
    "model.layers.{i}.mlp.gate_proj.bias": Slot((_MLP,), "mlp_bias"),
    "model.layers.{i}.mlp.up_proj.weight": Slot((_MLP, _WIDTH)),
    "model.layers.{i}.mlp.up_proj.bias": Slot((_MLP,), "mlp_bias"),
    "model.layers.{i}.mlp.down_proj.weight": Slot((_WIDTH, _MLP)),
    "model.layers.{i}.mlp.down_proj.bias": Slot((_WIDTH,), "mlp_bias"),
    "model.norm.weight": Slot((_WIDTH,)),
    HEAD: Slot(("vocab_size", _WIDTH)),
}
_SCALING_KEYS = {
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "longrope": ["short_factor", "long_factor"],
}


class Llama(Architecture):
    name = "llama"
    model_class = "LlamaForCausalLM"
    embedding = "model.embed_tokens.weight"
    layer_count = "num_hidden_layers"
    head_count = _HEADS
    fields = _FIELDS
    slots = _SLOTS
    derived = ("ffn_multiple_of", "ffn_dim_multiplier")

    def complete(self, config: Config) -> list[str]:
        scaled = bool(config.get("rope_scaling"))
        origin = f"not recorded; the usual length {'with' if scaled else 'without'} scaled RoPE"
        config.default("max_position_embeddings", 131072 if scaled else 2048, origin)
        # Meta's code and llm.c round multiplier x 8/3 x width up to a multiple. This pair gives any MLP width.
        config.put("ffn_multiple_of", config[_MLP], "derived")
        config.put("ffn_dim_multiplier", config[_MLP] / 2 / (8 * config[_WIDTH] // 3), "derived")
        return _scaling_problems(config) + (_head_problems(config) if _HEADS in config else [])

    def hf_config(self, config: Config) -> dict[str, Any]:
        config.require(_HEADS, "rms_norm_eps", "rope_theta")
        return {key: config.get(key) for key in self.fields}

    def usual(self, config: Config, key: str) -> Any:
        return config[_WIDTH] // config[_HEADS] if key == "head_dim" else super().usual(config, key)

    def normalised(self, document: dict[str, Any]) -> dict[str, Any]:
        document = with_classic_rope(super().normalised(document))
        scaling = document.get("rope_scaling")
        if isinstance(scaling, dict):
            kind = scaling.get("rope_type", scaling.get("type"))
            rest = {key: value for key, value in scaling.items() if key != "type"}
            scaling = None if kind == "default" else rest | ({"rope_type": kind} if kind else {})
            return document | {"rope_scaling": scaling}
        return document


def with_classic_rope(document: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves only `rope_parameters`, which transformers 4 and others silently ignore."""
    parameters = document.get("rope_parameters")
    if not isinstance(parameters, dict) or "rope_theta" not in parameters:
        return document
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    plain = scaling.keys() <= {"rope_type", "type"} and set(map(str, scaling.values())) <= {"default"}
    return document | {"rope_theta": parameters["rope_theta"], "rope_scaling": None if plain else scaling}


def _scaling_problems(config: Config) -> list[str]:
    scaling = config.get("rope_scaling")
    if not scaling:
        return []
    needed = {"rope_type", *_SCALING_KEYS.get(str(scaling.get("rope_type")), ["factor"])}
    lacking = sorted(needed - scaling.keys())
    return [f"{config.describe('rope_scaling')} lacks {', '.join(lacking)}"] if lacking else []


def _head_problems(config: Config) -> list[str]:
    heads, queries, keys = config[_HEADS], config[_QUERIES], config[_KEYS]
    config.default("head_dim", max(1, config[_WIDTH] // heads), f"{_WIDTH} / {_HEADS}")
    size = config["head_dim"]
    if heads * size != queries:
        given = f"{config.describe(_HEADS)} times {config.describe('head_dim')}"
        return [f"{given} is not {queries}, the queries' width by the shapes (is this one rank of several?)"]
    if size % 2 or keys % size or heads % (keys // size):
        return [f"{config.describe(_HEADS)} of size {size} do not fit keys of width {keys} under RoPE"]
    config.default(_KV_HEADS, keys // size, "the shapes")
    if config[_KV_HEADS] != keys // size:
        return [f"{config.describe(_KV_HEADS)}, but the shapes give {keys // size}"]
    return []
