"""The forward pass of Qwen3-Next and Qwen3.5."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from streamconv.core.config import Config
from streamconv.core.tensors import Array
from streamconv.core.views import Shape
from streamconv.engine.tiles import even_cuts
from streamconv.inference.models.decoder import ArraySteps, unit_rms
from streamconv.inference.models.delta_net import CHUNK, convolve, delta_rule
from streamconv.inference.models.layers import ACTIVATIONS, sigmoid
from streamconv.inference.models.llama import LlamaDecoder
from streamconv.inference.runtime.network import Network
from streamconv.inference.runtime.scheduler import Steps

_UNIT_EPSILON = 1e-6  # added to the squared length of the delta net's queries and keys
_STATE_AT_ONCE = 1 << 17  # floats: eight heads of 128 by 128. The rest of a layer's state waits in the cache
_STATE_COPIES = 4  # itself, its change, and a chunk's temporaries


class Qwen3NextDecoder(LlamaDecoder):
    """Qwen3, with gated attention in some layers and a gated delta net in the others, and a gated shared expert."""

    norm_offset, query_module = 1, "query"

    @classmethod
    def floats_held(cls, network: Network, longest: int) -> int:
        state = max(_STATE_AT_ONCE, _state_of_a_key_head(network.config))
        return max(super().floats_held(network, longest), _STATE_COPIES * state)

    def attention(self, layer: int, normed: Array, out: Array) -> Steps:
        at = f"model.layers.{layer}.linear_attn"
        if self.has(f"{at}.out_proj"):
            yield from self.add_linear(f"{at}.out_proj", (yield from self._delta_net(at, normed)), out)
        else:
            yield from super().attention(layer, normed, out)

    def attended(self, layer: int, normed: Array) -> ArraySteps:
        heads = yield from super().attended(layer, normed)
        yield from self.multiply_linear(f"model.layers.{layer}.self_attn.output_gate", normed, heads, sigmoid)
        return heads

    def shared_experts(self, layer: int, normed: Array, out: Array) -> Steps:
        at, result = f"model.layers.{layer}.mlp.shared_expert", np.zeros_like(out)
        yield from self.add_mlp(at, normed, result)
        result *= yield from self.linear(f"{at}_gate", normed, sigmoid)
        out += result

    def _delta_net(self, at: str, normed: Array) -> ArraySteps:
        """Return the outputs of the delta net's heads, side by side."""
        key_heads = self.settings["linear_num_key_heads"]
        key_size, value_size = self.settings["linear_key_head_dim"], self.settings["linear_value_head_dim"]

        def heads(features: Array, size: int) -> Array:
            return features.reshape(len(normed), key_heads, -1, size)

        queries = _unit_length(heads((yield from self._convolved(at, "q", normed)), key_size))
        queries /= math.sqrt(key_size)
        keys = _unit_length(heads((yield from self._convolved(at, "k", normed)), key_size))
        values = heads((yield from self._convolved(at, "v", normed)), value_size)
        rates = heads((yield from self.linear(f"{at}.in_proj_b", normed, sigmoid)), 1)
        steps = (yield from self.linear(f"{at}.in_proj_a", normed)) + self.vector(f"{at}.dt_bias")
        log_decays = heads(-np.exp(self.vector(f"{at}.A_log")) * np.logaddexp(steps, 0), 1)

        group = values.shape[2]
        for cut in even_cuts(key_heads, max(1, _STATE_AT_ONCE // _state_of_a_key_head(self.network.config))):
            with self._carried((at, cut.start), (cut.stop - cut.start, group, key_size, value_size)) as state:
                delta_rule(queries[:, cut], keys[:, cut], values[:, cut], log_decays[:, cut], rates[:, cut], state)

        values = unit_rms(values, self.settings["rms_norm_eps"])
        values *= self.vector(f"{at}.norm.weight")  # the one norm that is not stored minus one
        outputs = values.reshape(len(normed), -1)
        yield from self.multiply_linear(f"{at}.in_proj_z", normed, outputs, ACTIVATIONS["silu"])
        return outputs

    def _convolved(self, at: str, part: str, normed: Array) -> ArraySteps:
        """Return the delta net's q, k or v, after its convolution and the activation."""
        kernel = self.vector(f"{at}.conv_{part}.weight")[:, 0]
        channels, taps = kernel.shape
        out = np.empty((len(normed), channels), np.float32)
        with self._carried((at, part), (taps - 1, channels)) as earlier:

            def store(features: slice, values: Array) -> None:
                out[:, features] = self.activation(convolve(values, kernel[features], earlier[:, features]))

            yield from self.linear_into(f"{at}.in_proj_{part}", normed, store)
        return out

    @contextmanager
    def _carried(self, key: Hashable, shape: Shape) -> Iterator[Array]:
        """A state that starts a text as zeros, and goes from each pass to the next."""
        state = np.zeros(shape, np.float32)
        if self.cache:
            self.cache.restore(key, state)
        yield state
        if self.cache:
            self.cache.save(key, state)


def _state_of_a_key_head(config: Config) -> int:
    """The floats in the states of one key head's value heads, or in a chunk of their values if those are more."""
    values = config["linear_num_value_heads"] // config["linear_num_key_heads"] * config["linear_value_head_dim"]
    return int(max(config["linear_key_head_dim"], CHUNK) * values)


def _unit_length(heads: Array) -> Array:
    heads /= np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + _UNIT_EPSILON)
    return heads
