"""GLM-4.5's forward pass."""

from streamconv.architectures import moe
from streamconv.core.tensors import Array
from streamconv.inference.models.llama import LlamaDecoder
from streamconv.inference.models.routing import Routes, sigmoid_routes
from streamconv.inference.runtime.scheduler import Steps


class Glm4MoeDecoder(LlamaDecoder):
    """Llama's attention, with sigmoid routing and shared experts."""

    def routes(self, layer: int, logits: Array) -> Routes:
        settings = self.settings
        experts, weights = sigmoid_routes(
            logits,
            self.vector(f"model.layers.{layer}.mlp.gate.e_score_correction_bias"),
            settings[moe.TOP_K],
            groups=settings["n_group"],
            kept_groups=settings["topk_group"],
            rescaled=settings["norm_topk_prob"],
        )
        return Routes(experts, weights * settings["routed_scaling_factor"])

    def shared_experts(self, layer: int, normed: Array, out: Array) -> Steps:
        if self.settings["n_shared_experts"]:
            yield from self.add_mlp(f"model.layers.{layer}.mlp.shared_experts", normed, out)
