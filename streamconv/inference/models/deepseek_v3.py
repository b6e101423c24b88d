"""The forward pass of DeepSeek-V3 and Kimi K2."""

import numpy as np

from streamconv.core.config import LATENT_EPSILON
from streamconv.core.rope_spec import yarn_mscale
from streamconv.core.tensors import Array
from streamconv.engine.tiles import even_cuts
from streamconv.inference.models.decoder import ArraySteps
from streamconv.inference.models.glm4_moe import Glm4MoeDecoder
from streamconv.inference.models.layers import query_cuts, weighted_values
from streamconv.inference.runtime.network import Network

_EXPANSION_AT_ONCE = 1 << 19  # weights of kv_b_proj: four of DeepSeek's heads


class DeepseekV3Decoder(Glm4MoeDecoder):
    """Latent attention, with the same experts as GLM-4.5.

    No head's keys or values are ever made, since they are 70 times the size of the latent that kv_b_proj makes them
    from. Its key rows are multiplied into the queries instead, and its value rows are applied to the weighted latent.
    """

    @classmethod
    def rotary_size(cls, network: Network) -> int:
        return int(network.config["qk_rope_head_dim"])

    @classmethod
    def floats_held(cls, network: Network, longest: int) -> int:
        config = network.config
        rank, plain, rotated = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        expansion = max(_EXPANSION_AT_ONCE, (plain + config["v_head_dim"]) * rank)
        return int(longest * (rank + rotated) + expansion)

    def attended(self, layer: int, normed: Array) -> ArraySteps:
        at, settings = f"model.layers.{layer}.self_attn", self.settings
        heads, rank = settings["num_attention_heads"], settings["kv_lora_rank"]
        plain, value_size = settings["qk_nope_head_dim"], settings["v_head_dim"]
        queries = (yield from self._queries(at, normed)).reshape(len(normed), heads, -1)
        queries *= self.query_scale()
        latent = yield from self.linear(f"{at}.kv_a_proj_with_mqa", normed)
        latent[:, :rank] = self.norm(f"{at}.kv_a_layernorm", latent[:, :rank], LATENT_EPSILON)
        rotary = self.rotary(self.rope_of(layer))
        for rotated in (queries[:, :, plain:], latent[:, None, rank:]):
            rotary.apply(rotated, interleaved=settings["rope_interleave"])
        if self.cache:
            latent = self.cache.extended(layer, latent, self.start)

        out = np.empty((len(normed), heads, value_size), np.float32)
        expansion, rows = self.network.tensors[f"{at}.kv_b_proj.weight"], plain + value_size
        for cut in even_cuts(heads, max(1, _EXPANSION_AT_ONCE // (rows * rank))):
            box = ((cut.start * rows, cut.stop * rows), (0, rank))
            self._attend(queries[:, cut], latent, self.reader.floats(expansion, box), out[:, cut])
        return out.reshape(len(normed), -1)

    def query_scale(self) -> float:
        rope = self.rope(self.network)
        mscale = yarn_mscale(rope.factor, rope.scaling.get("mscale_all_dim") or 0)
        return float(mscale**2 * (self.settings["qk_nope_head_dim"] + rope.head_size) ** -0.5)

    def _queries(self, at: str, normed: Array) -> ArraySteps:
        if self.has(f"{at}.q_proj"):
            return (yield from self.linear(f"{at}.q_proj", normed))
        latent = yield from self.linear(f"{at}.q_a_proj", normed)
        return (yield from self.linear(f"{at}.q_b_proj", self.norm(f"{at}.q_a_layernorm", latent, LATENT_EPSILON)))

    def _attend(self, queries: Array, latent: Array, expansion: Array, out: Array) -> None:
        """Write some heads' outputs, given their rows of kv_b_proj and the latents of all tokens so far."""
        tokens, heads, _ = queries.shape
        plain, rank = self.settings["qk_nope_head_dim"], expansion.shape[1]
        to_keys, to_values = np.split(expansion.reshape(heads, -1, rank), [plain], axis=1)
        for cut in query_cuts(tokens, heads * max(latent.shape)):
            absorbed = (queries[cut, :, :plain].swapaxes(0, 1) @ to_keys).swapaxes(0, 1)
            absorbed = np.concatenate([absorbed, queries[cut, :, plain:]], axis=2)
            weighted = weighted_values(absorbed, latent[:, None], latent[:, None, :rank], self.start + cut.start)
            out[cut] = (weighted.swapaxes(0, 1) @ to_values.swapaxes(1, 2)).swapaxes(0, 1)
