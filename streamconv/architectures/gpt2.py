"""GPT2LMHeadModel."""

from typing import Any

from streamconv.architectures.base import (
    HEAD,
    HEAD_COUNT,
    TOKEN_FIELDS,
    Activation,
    Architecture,
    Count,
    Field,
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
    WIDTH_KEYS,
    Traits,
)
from streamconv.core.config import TIED, Config
from streamconv.core.names import LAYER
from streamconv.core.notes import Conflict

_WIDTH, _QKV, _MLP = "n_embd", (3, "n_embd"), "n_inner"
_ACTIVATIONS = ("gelu_new", "gelu", "quick_gelu", "relu", "relu2", "silu")
_FIELDS = {
    "vocab_size": Field(Count),
    "n_positions": Field(Count),
    "n_embd": Field(Count),
    "n_inner": Field(Count),
    "n_layer": Field(Count),
    "n_head": HEAD_COUNT,
    "activation_function": Field(
        Activation, transformers="gelu_new", computes=True, lookalike=ACTIVATION_KEYS, alternatives=_ACTIVATIONS
    ),
    "layer_norm_epsilon": epsilon(usual=1e-5),
    "scale_attn_weights": Field(bool, usual=True, computes=True, alternatives=(True, False)),
    "scale_attn_by_inverse_layer_idx": Field(bool, usual=False, computes=True, alternatives=(True, False)),
    TIED: tied(True),
    "embd_pdrop": dropout(0.1),
    "attn_pdrop": dropout(0.1),
    "resid_pdrop": dropout(0.1),
    **TOKEN_FIELDS,
}
# Its linear layers are Conv1D, stored as (in, out).
_WEIGHTS = {
    "transformer.wte.weight": WeightSpec(("vocab_size", _WIDTH)),
    "transformer.wpe.weight": WeightSpec(("n_positions", _WIDTH)),
    "transformer.h.{i}.ln_1.weight": WeightSpec((_WIDTH,), role="attention_norm"),
    "transformer.h.{i}.ln_1.bias": WeightSpec((_WIDTH,), role="attention_norm"),
    "transformer.h.{i}.attn.c_attn.weight": WeightSpec((_WIDTH, _QKV), output_axis=1, role="qkv"),
    "transformer.h.{i}.attn.c_attn.bias": WeightSpec((_QKV,), role="qkv"),
    "transformer.h.{i}.attn.c_proj.weight": WeightSpec((_WIDTH, _WIDTH), output_axis=1),
    "transformer.h.{i}.attn.c_proj.bias": WeightSpec((_WIDTH,)),
    "transformer.h.{i}.ln_2.weight": WeightSpec((_WIDTH,), role="mlp_norm"),
    "transformer.h.{i}.ln_2.bias": WeightSpec((_WIDTH,), role="mlp_norm"),
    "transformer.h.{i}.mlp.c_fc.weight": WeightSpec((_WIDTH, _MLP), output_axis=1),
    "transformer.h.{i}.mlp.c_fc.bias": WeightSpec((_MLP,)),
    "transformer.h.{i}.mlp.c_proj.weight": WeightSpec((_MLP, _WIDTH), output_axis=1),
    "transformer.h.{i}.mlp.c_proj.bias": WeightSpec((_WIDTH,)),
    "transformer.ln_f.weight": WeightSpec((_WIDTH,), role="other_norm"),
    "transformer.ln_f.bias": WeightSpec((_WIDTH,), role="other_norm"),
    HEAD: WeightSpec(("vocab_size", _WIDTH)),
}


def _complete(config: Config) -> tuple[Config, list[Conflict]]:
    if "n_head" in config and config["n_embd"] % config["n_head"]:
        return config, [
            config.conflict(
                f"{config.describe('n_head')} does not divide {config.describe('n_embd')}", "n_head", "n_embd"
            )
        ]
    return config, []


def _spell(values: dict[str, Any]) -> dict[str, Any]:
    usual_mlp = values["n_inner"] == 4 * values["n_embd"]
    return values | {"n_ctx": values["n_positions"], "n_inner": None if usual_mlp else values["n_inner"]}


GPT2 = Architecture(
    name="gpt2",
    model_class="GPT2LMHeadModel",
    decoder="streamconv.inference.models.gpt2:Gpt2Decoder",
    embedding="transformer.wte.weight",
    context_key="n_positions",
    head_count="n_head",
    kv_head_count="n_head",
    query_width=_WIDTH,
    kv_width=_WIDTH,
    counts={LAYER: "n_layer"},
    fields=_FIELDS,
    weights=_WEIGHTS,
    complete=_complete,
    spell=_spell,
    traits=DECODER_TRAITS
    | Traits(
        fixed={POSITION_KEYS: ("learned", "absolute", "learnedabsolute", True), r"^(use_)?layer_?norm$": (True,)},
        words=("layernorm", "ln", "learned", "absolute"),
        sizes={MLP_WIDTH_KEYS: _MLP, WIDTH_KEYS: _WIDTH},
        inert=("reorder_and_upcast_attn", "summary_activation", "task_specific_params"),
    ),
    buffers=("*.attn.bias", "*.attn.masked_bias"),  # causal masks
    optional_prefix="transformer.",
    bare_values={"activation_function": "gelu_new"},
)
