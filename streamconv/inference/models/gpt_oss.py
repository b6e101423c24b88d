"""gpt-oss's forward pass."""

import numpy as np

from streamconv.core.tensors import Array
from streamconv.inference.models.layers import sigmoid
from streamconv.inference.models.llama import LlamaDecoder


class GptOssDecoder(LlamaDecoder):
    """Mixtral, with attention sinks and a clamped SwiGLU."""

    def sinks(self, layer: int) -> Array:
        return self.vector(f"model.layers.{layer}.self_attn.sinks")

    def activation(self, values: Array) -> Array:
        gate = np.minimum(values, self.settings["swiglu_limit"])
        return np.asarray(gate * sigmoid(self.settings["swiglu_alpha"] * gate))

    def up_activation(self, values: Array) -> Array:
        limit = self.settings["swiglu_limit"]
        return np.asarray(np.clip(values, -limit, limit) + 1)
