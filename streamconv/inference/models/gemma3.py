"""The forward pass of Gemma 3's text model."""

import math

import numpy as np

from streamconv.core.rope_spec import UNSCALED, Rope
from streamconv.core.tensors import Array
from streamconv.inference.models.llama import LlamaDecoder
from streamconv.inference.runtime.scheduler import Deliver, Steps


class Gemma3Decoder(LlamaDecoder):
    """Llama, with a norm on each side of attention and of the MLP, and another RoPE in the layers that slide."""

    norm_offset, activation_key = 1, "hidden_activation"

    def embedded(self) -> Array:
        return super().embedded() * math.sqrt(self.network.width)

    def layer(self, layer: int, hidden: Array) -> Steps:
        at = f"model.layers.{layer}"
        for block, before, after in (
            (self.attention, "input_layernorm", "post_attention_layernorm"),
            (self.mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ):
            out = np.zeros_like(hidden)
            yield from block(layer, self.norm(f"{at}.{before}", hidden), out)
            hidden += self.norm(f"{at}.{after}", out)

    def rope_of(self, layer: int) -> Rope:
        rope = super().rope_of(layer)
        if self.slides(layer):
            return rope._replace(theta=self.network.config["rope_local_base_freq"], scaling=UNSCALED)
        return rope

    def query_scale(self) -> float:
        return float(self.settings["query_pre_attn_scalar"] ** -0.5)

    def logits(self, hidden: Array, deliver: Deliver) -> Steps:
        cap = self.settings["final_logit_softcapping"]

        def capped(columns: slice, logits: Array) -> None:
            deliver(columns, cap * np.tanh(logits / cap))

        return super().logits(hidden, capped if cap else deliver)
