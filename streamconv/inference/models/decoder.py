"""What the forward passes of all architectures share."""

from collections.abc import Callable, Generator
from typing import ClassVar

import numpy as np

from streamconv.architectures.base import HEAD
from streamconv.core.tensors import Array
from streamconv.inference.runtime.kv_cache import KvCache
from streamconv.inference.runtime.network import BoxReader, Network
from streamconv.inference.runtime.scheduler import Deliver, MatMul, Steps

ArraySteps = Generator[MatMul, None, Array]  # steps that end with a result
Elementwise = Callable[[Array], Array]
EMBEDDING, NORMED = "the embedding", "the final norm"
Watch = Callable[[str, Array], None]  # takes a stage's name and its output


def layer_stage(layer: int) -> str:
    """Return the name of a layer's output, as a comparison with a reference reports it."""
    return f"layer {layer}"


class Decoder:
    """The base class of forward passes. A subclass implements `layer` and `final_norm`.

    An instance is one pass of some tokens, from position `start` in a text of `length`. Hidden states are (token,
    feature). Methods that multiply by a matrix are generators, so call them with `yield from`.
    """

    is_in_by_out: ClassVar[bool] = False  # of the matrices in its layers

    def __init__(
        self, network: Network, reader: BoxReader, ids: Array, start: int, length: int, cache: KvCache | None
    ) -> None:
        self.network, self.reader, self.ids = network, reader, ids
        self.start, self.length, self.cache = start, length, cache
        self.settings = network.settings()

    @classmethod
    def require_runnable(cls, network: Network) -> None:
        """Raise if the config lacks a value that the pass needs, or has one that it cannot compute with."""
        network.settings()

    @classmethod
    def floats_held(cls, network: Network, longest: int) -> int:
        """Return how many floats a layer holds however short its pass, in a text of `longest` tokens.

        In plain attention those are one head's keys and values.
        """
        return 2 * longest * network.architecture.head_size(network.config)

    def embedded(self) -> Array:
        return self.reader.rows(self.network.embedding, self.ids)

    def layer(self, layer: int, hidden: Array) -> Steps:
        """Add the layer's attention and MLP to the hidden state."""
        raise NotImplementedError

    def final_norm(self, hidden: Array) -> Array:
        raise NotImplementedError

    def final_state(self, watch: Watch) -> ArraySteps:
        hidden = self.embedded()
        watch(EMBEDDING, hidden)
        for layer in range(self.network.layers):
            yield from self.layer(layer, hidden)
            watch(layer_stage(layer), hidden)
        hidden = self.final_norm(hidden)
        watch(NORMED, hidden)
        return hidden

    def logits(self, hidden: Array, deliver: Deliver) -> Steps:
        yield MatMul(HEAD, self.network.head, hidden, deliver)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.network.tensors

    def vector(self, name: str) -> Array:
        return self.reader.floats(self.network.tensors[name])

    def linear_into(self, module: str, inputs: Array, deliver: Deliver) -> Steps:
        """Give `deliver` the output of the linear module with this name, some features at a time."""
        bias = self.vector(f"{module}.bias") if f"{module}.bias" in self.network.tensors else None

        def with_bias(features: slice, values: Array) -> None:
            deliver(features, values if bias is None else values + bias[features])

        name = f"{module}.weight"
        yield MatMul(name, self.network.tensors[name], inputs, with_bias, self.is_in_by_out)

    def linear(self, module: str, inputs: Array, activation: Elementwise = np.asarray) -> ArraySteps:
        """Return the output of the linear module with this name, with any bias and then the activation."""
        features = self.network.tensors[f"{module}.weight"].shape[self.is_in_by_out]
        out = np.empty((len(inputs), features), np.float32)

        def store(features: slice, values: Array) -> None:
            out[:, features] = activation(values)

        yield from self.linear_into(module, inputs, store)
        return out

    def add_linear(self, module: str, inputs: Array, out: Array) -> Steps:
        """Add the output of the linear module with this name to `out`."""

        def add(features: slice, values: Array) -> None:
            out[:, features] += values

        yield from self.linear_into(module, inputs, add)

    def multiply_linear(self, module: str, inputs: Array, out: Array, activation: Elementwise) -> Steps:
        """Multiply `out` by the output of the linear module with this name, after the activation."""

        def multiply(features: slice, values: Array) -> None:
            out[:, features] *= activation(values)

        yield from self.linear_into(module, inputs, multiply)


def unit_rms(values: Array, epsilon: float) -> Array:
    """Return the values scaled to a root mean square of one along their last axis."""
    return np.asarray(values / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + epsilon))
