"""Llama's forward pass."""

from functools import cached_property

import numpy as np

from streamconv.architectures import moe
from streamconv.core.tensors import Array
from streamconv.inference.models.decoder import ArraySteps, Decoder, unit_rms
from streamconv.inference.models.layers import ACTIVATIONS, RotaryEmbedding, attend
from streamconv.inference.runtime.network import Network
from streamconv.inference.runtime.scheduler import Steps


class LlamaDecoder(Decoder):
    """Llama, with biases, norms on q and k, a sliding window and experts where the model has them."""

    @classmethod
    def require_runnable(cls, network: Network) -> None:
        super().require_runnable(network)
        for length in (1, network.context):  # a scaling may differ for a long text
            RotaryEmbedding(network.config, 0, 1, length)

    def layer(self, layer: int, hidden: Array) -> Steps:
        yield from self._attention(layer, hidden)
        at = f"model.layers.{layer}"
        normed = self._norm(f"{at}.post_attention_layernorm", hidden)
        if f"{at}.mlp.gate_proj.weight" in self.network.tensors:
            inner = yield from self._gated(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj", normed)
            yield from self.add_linear(f"{at}.mlp.down_proj", inner, hidden)
        else:
            yield from self._mixture(layer, normed, hidden)

    def final_norm(self, hidden: Array) -> Array:
        return self._norm("model.norm", hidden)

    @cached_property
    def _rope(self) -> RotaryEmbedding:
        return RotaryEmbedding(self.network.config, self.start, self.start + len(self.ids), self.length)

    def _attention(self, layer: int, hidden: Array) -> Steps:
        at = f"model.layers.{layer}"
        normed = self._norm(f"{at}.input_layernorm", hidden)
        queries = yield from self._heads(f"{at}.self_attn.q", normed)
        keys = yield from self._heads(f"{at}.self_attn.k", normed)
        values = yield from self._heads(f"{at}.self_attn.v", normed)
        self._rope.apply(queries)
        self._rope.apply(keys)
        queries /= self.settings["head_dim"] ** 0.5
        attend(queries, keys, values, layer=layer, start=self.start, cache=self.cache, window=self._window(layer))
        yield from self.add_linear(f"{at}.self_attn.o_proj", queries.reshape(len(hidden), -1), hidden)

    def _heads(self, stem: str, normed: Array) -> ArraySteps:
        features = yield from self.linear(f"{stem}_proj", normed)
        heads = features.reshape(len(normed), -1, self.settings["head_dim"])
        if f"{stem}_norm.weight" in self.network.tensors:
            return self._norm(f"{stem}_norm", heads)
        return heads

    def _window(self, layer: int) -> int | None:
        types = self.settings.get("layer_types")
        if types and types[layer] != "sliding_attention":
            return None
        return self.settings.get("sliding_window")

    def _gated(self, gate: str, up: str, normed: Array) -> ArraySteps:
        inner = yield from self.linear(gate, normed, ACTIVATIONS[self.settings["hidden_act"]])

        def multiply(features: slice, values: Array) -> None:
            inner[:, features] *= values

        yield from self.linear_into(up, normed, multiply)
        return inner

    def _mixture(self, layer: int, normed: Array, hidden: Array) -> Steps:
        """Only the experts that some token has chosen are read."""
        architecture = self.network.architecture

        def module(template: str, expert: int = 0) -> str:
            return architecture.own_name(template).format(i=layer, e=expert).removesuffix(".weight")

        scores = yield from self.linear(module(moe.ROUTER), normed)
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        chosen = np.argsort(-shares, axis=1, kind="stable")[:, : self.settings[moe.TOP_K]]
        if (architecture.implied | self.settings)["norm_topk_prob"]:
            shares /= np.take_along_axis(shares, chosen, axis=1).sum(axis=1, keepdims=True)
        for expert in np.unique(chosen).tolist():
            tokens = np.flatnonzero((chosen == expert).any(axis=1))
            inner = yield from self._gated(module(moe.GATE, expert), module(moe.UP, expert), normed[tokens])
            out = yield from self.linear(module(moe.DOWN, expert), inner)
            out *= shares[tokens, expert, None]
            hidden[tokens] += out
            del inner, out  # before the next expert's are made

    def _norm(self, module: str, values: Array) -> Array:
        normed = unit_rms(values, self.settings["rms_norm_eps"])
        normed *= self.vector(f"{module}.weight")
        return normed
