"""GPT-2's forward pass."""

import numpy as np

from streamconv.core.tensors import Array
from streamconv.inference.models.decoder import Decoder, unit_rms
from streamconv.inference.models.layers import ACTIVATIONS, attend
from streamconv.inference.runtime.scheduler import Steps


class Gpt2Decoder(Decoder):
    """GPT-2: learned positions, LayerNorm, a fused qkv, and matrices stored as (in, out)."""

    is_in_by_out = True

    def embedded(self) -> Array:
        box = ((self.start, self.start + len(self.ids)), (0, self.network.width))
        return np.asarray(super().embedded() + self.reader.floats(self.network.tensors["transformer.wpe.weight"], box))

    def layer(self, layer: int, hidden: Array) -> Steps:
        yield from self._attention(layer, hidden)
        at, activation = f"transformer.h.{layer}", ACTIVATIONS[self.settings["activation_function"]]
        inner = yield from self.linear(f"{at}.mlp.c_fc", self._norm(f"{at}.ln_2", hidden), activation)
        yield from self.add_linear(f"{at}.mlp.c_proj", inner, hidden)

    def final_norm(self, hidden: Array) -> Array:
        return self._norm("transformer.ln_f", hidden)

    def _attention(self, layer: int, hidden: Array) -> Steps:
        at = f"transformer.h.{layer}"
        fused = yield from self.linear(f"{at}.attn.c_attn", self._norm(f"{at}.ln_1", hidden))
        queries, keys, values = fused.reshape(len(hidden), 3, self.settings["n_head"], -1).swapaxes(0, 1)
        if self.settings["scale_attn_weights"]:
            queries /= queries.shape[2] ** 0.5
        if self.settings["scale_attn_by_inverse_layer_idx"]:
            queries /= layer + 1
        attend(queries, keys, values, layer=layer, start=self.start, cache=self.cache, window=None)
        yield from self.add_linear(f"{at}.attn.c_proj", queries.reshape(hidden.shape), hidden)

    def _norm(self, module: str, hidden: Array) -> Array:
        normed = unit_rms(hidden - hidden.mean(axis=1, keepdims=True), self.settings["layer_norm_epsilon"])
        normed *= self.vector(f"{module}.weight")
        normed += self.vector(f"{module}.bias")
        return normed
