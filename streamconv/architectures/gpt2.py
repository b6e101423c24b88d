"""GPT2LMHeadModel."""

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

_WIDTH, _QKV, _MLP = "n_embd", (3, "n_embd"), "n_inner"
_FIELDS = {
    "vocab_size": Field(Count),
    "n_positions": Field(Count),
    "n_embd": Field(Count),
    "n_inner": Field(Count),
    "n_layer": Field(Count),
    "n_head": Field(Count, computes=True),
    "activation_function": Field(Activation, transformers="gelu_new", computes=True),
    "layer_norm_epsilon": Field(Positive, usual=1e-5, computes=True, lookalike=EPSILON_KEYS),
    "scale_attn_weights": Field(bool, usual=True, computes=True),
    "scale_attn_by_inverse_layer_idx": Field(bool, usual=False, computes=True),
    TIED: Field(bool, transformers=True),
    "embd_pdrop": dropout(0.1),
    "attn_pdrop": dropout(0.1),
    "resid_pdrop": dropout(0.1),
    **TOKEN_FIELDS,
}
# Its linear layers are Conv1D, stored as (in, out).
_SLOTS = {
    "transformer.wte.weight": Slot(("vocab_size", _WIDTH)),
    "transformer.wpe.weight": Slot(("n_positions", _WIDTH)),
    "transformer.h.{i}.ln_1.weight": Slot((_WIDTH,)),
    "transformer.h.{i}.ln_1.bias": Slot((_WIDTH,)),
    "transformer.h.{i}.attn.c_attn.weight": Slot((_WIDTH, _QKV), output_axis=1),
    "transformer.h.{i}.attn.c_attn.bias": Slot((_QKV,)),
    "transformer.h.{i}.attn.c_proj.weight": Slot((_WIDTH, _WIDTH), output_axis=1),
    "transformer.h.{i}.attn.c_proj.bias": Slot((_WIDTH,)),
    "transformer.h.{i}.ln_2.weight": Slot((_WIDTH,)),
    "transformer.h.{i}.ln_2.bias": Slot((_WIDTH,)),
    "transformer.h.{i}.mlp.c_fc.weight": Slot((_WIDTH, _MLP), output_axis=1),
    "transformer.h.{i}.mlp.c_fc.bias": Slot((_MLP,)),
    "transformer.h.{i}.mlp.c_proj.weight": Slot((_MLP, _WIDTH), output_axis=1),
    "transformer.h.{i}.mlp.c_proj.bias": Slot((_WIDTH,)),
    "transformer.ln_f.weight": Slot((_WIDTH,)),
    "transformer.ln_f.bias": Slot((_WIDTH,)),
    HEAD: Slot(("vocab_size", _WIDTH)),
}


class Gpt2(Architecture):
    name = "gpt2"
    model_class = "GPT2LMHeadModel"
    embedding = "transformer.wte.weight"
    layer_count = "n_layer"
    head_count = "n_head"
    fields = _FIELDS
    slots = _SLOTS

    def complete(self, config: Config) -> list[str]:
        if "n_head" in config and config["n_embd"] % config["n_head"]:
            return [f"{config.describe('n_head')} does not divide {config.describe('n_embd')}"]
        return []

    def hf_config(self, config: Config) -> dict[str, Any]:
        config.require("n_head", "activation_function")
        values = {key: config.get(key) for key in self.fields}
        usual_mlp = config["n_inner"] == 4 * config["n_embd"]
        return values | {"n_ctx": config["n_positions"], "n_inner": None if usual_mlp else config["n_inner"]}
