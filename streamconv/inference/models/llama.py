"""Llama's forward pass, whose steps the later models replace one by one."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from streamconv.architectures import moe
from streamconv.core.layer_types import SLIDING
from streamconv.core.rope_spec import UNSCALED, Rope
from streamconv.core.tensors import Array
from streamconv.inference.models.decoder import ArraySteps, Decoder, unit_rms
from streamconv.inference.models.layers import ACTIVATIONS, RotaryEmbedding, attend, require_computable
from streamconv.inference.models.routing import Routes, softmax_routes
from streamconv.inference.runtime.network import Network
from streamconv.inference.runtime.scheduler import Steps


class LlamaDecoder(Decoder):
    """Llama, with biases, norms on q and k, partial RoPE, a sliding window and experts where the model has them."""

    norm_offset: ClassVar[int] = 0  # which is added to the norms' weights
    activation_key: ClassVar[str] = "hidden_act"
    query_module: ClassVar[str] = "q_proj"

    @classmethod
    def require_runnable(cls, network: Network) -> None:
        super().require_runnable(network)
        require_computable(cls.rope(network), network.config)

    @classmethod
    def rope(cls, network: Network) -> Rope:
        """Return RoPE's settings in the layers of full attention."""
        config = network.config
        scaling = config["rope_scaling"] or UNSCALED
        return Rope(config["rope_theta"], cls.rotary_size(network), scaling, network.context)

    @classmethod
    def rotary_size(cls, network: Network) -> int:
        return network.architecture.rotary_size(network.config)

    def layer(self, layer: int, hidden: Array) -> Steps:
        at = f"model.layers.{layer}"
        yield from self.attention(layer, self.norm(f"{at}.input_layernorm", hidden), hidden)
        yield from self.mlp(layer, self.norm(f"{at}.post_attention_layernorm", hidden), hidden)

    def final_norm(self, hidden: Array) -> Array:
        return self.norm("model.norm", hidden)

    def norm(self, module: str, values: Array, epsilon: float | None = None) -> Array:
        normed = unit_rms(values, epsilon or self.settings["rms_norm_eps"])
        normed *= self.vector(f"{module}.weight") + self.norm_offset
        return normed

    def attention(self, layer: int, normed: Array, out: Array) -> Steps:
        """Add the layer's attention to `out`."""
        heads = yield from self.attended(layer, normed)
        yield from self.add_linear(f"model.layers.{layer}.self_attn.o_proj", heads, out)

    def attended(self, layer: int, normed: Array) -> ArraySteps:
        """Return the outputs of the layer's heads, side by side."""
        at = f"model.layers.{layer}.self_attn"
        queries = yield from self._heads(f"{at}.{self.query_module}", f"{at}.q_norm", normed)
        keys = yield from self._heads(f"{at}.k_proj", f"{at}.k_norm", normed)
        values = yield from self._heads(f"{at}.v_proj", f"{at}.v_norm", normed)
        rotary = self.rotary(self.rope_of(layer))
        rotary.apply(queries)
        rotary.apply(keys)
        queries *= self.query_scale()
        window = self.settings.get("sliding_window") if self.slides(layer) else None
        sinks = self.sinks(layer)
        attend(queries, keys, values, layer=layer, start=self.start, cache=self.cache, window=window, sinks=sinks)
        return queries.reshape(len(normed), -1)

    def _heads(self, module: str, norm: str, normed: Array) -> ArraySteps:
        features = yield from self.linear(module, normed)
        heads = features.reshape(len(normed), -1, self.settings["head_dim"])
        return self.norm(norm, heads) if self.has(norm) else heads

    def rope_of(self, layer: int) -> Rope:
        return self.rope(self.network)

    def rotary(self, rope: Rope) -> RotaryEmbedding:
        key = repr(rope)
        if key not in self._rotaries:
            positions = self.start, self.start + len(self.ids)
            self._rotaries[key] = RotaryEmbedding(rope._replace(length=self.length), *positions)
        return self._rotaries[key]

    @cached_property
    def _rotaries(self) -> dict[str, RotaryEmbedding]:
        """This pass's tables, which its layers share."""
        return {}

    def query_scale(self) -> float:
        return float(self.settings["head_dim"] ** -0.5)

    def slides(self, layer: int) -> bool:
        """Return whether the layer heeds the model's window, if that has one."""
        types = self.settings.get("layer_types")
        return not types or types[layer] == SLIDING

    def sinks(self, layer: int) -> Array | None:
        return None

    def mlp(self, layer: int, normed: Array, out: Array) -> Steps:
        """Add the layer's MLP to `out`. Of its experts, only those that some token has chosen are read."""

        def module(template: str, expert: int = 0) -> str:
            return self.network.architecture.own_name(template).format(i=layer, e=expert).removesuffix(".weight")

        if not self.has(module(moe.ROUTER)):
            yield from self.add_mlp(f"model.layers.{layer}.mlp", normed, out)
            return
        routes = self.routes(layer, (yield from self.linear(module(moe.ROUTER), normed)))
        yield from self.shared_experts(layer, normed, out)
        for expert in np.unique(routes.experts).tolist():
            tokens, ranks = np.nonzero(routes.experts == expert)
            inner = yield from self._gated(module(moe.GATE, expert), module(moe.UP, expert), normed[tokens])
            result = yield from self.linear(module(moe.DOWN, expert), inner)
            result *= routes.weights[tokens, ranks, None]
            out[tokens] += result
            del inner, result  # before the next expert's are made

    def add_mlp(self, module: str, normed: Array, out: Array) -> Steps:
        """Add the output of the gated MLP with this name to `out`."""
        inner = yield from self._gated(f"{module}.gate_proj", f"{module}.up_proj", normed)
        yield from self.add_linear(f"{module}.down_proj", inner, out)

    def _gated(self, gate: str, up: str, normed: Array) -> ArraySteps:
        inner = yield from self.linear(gate, normed, self.activation)
        yield from self.multiply_linear(up, normed, inner, self.up_activation)
        return inner

    def activation(self, values: Array) -> Array:
        return ACTIVATIONS[self.network.config[self.activation_key]](values)

    def up_activation(self, values: Array) -> Array:
        return values

    def routes(self, layer: int, logits: Array) -> Routes:
        """Choose each token's experts, from the router's output."""
        rescaled = (self.network.architecture.implied | self.settings)["norm_topk_prob"]
        return softmax_routes(logits, self.settings[moe.TOP_K], rescaled=rescaled)

    def shared_experts(self, layer: int, normed: Array, out: Array) -> Steps:
        """Add the output of any experts that every token uses to `out`."""
        yield from ()
