"""The heirs of Meta's Llama code in their own terms: torchtitan's three generations, and Mistral's."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support import models
from tests.support.distributed import save_dcp
from tests.support.models import HEADS, KV_HEADS, LAYERS, MLP, TOKENS, VOCAB, WIDTH, rms_norm, under
from tests.support.plain import write

HEAD, EXPERTS, CHOSEN, EXPERT_MLP, THETA, EPSILON = 12, 5, 3, WIDTH // 2, 3e4, 3e-3
GENERATIONS = ("0.2", "0.3", "0.4")
SELECTION_BIAS = {"0.2": "moe.expert_bias", "0.3": "moe.expert_bias_E"}
ROUTERS = {
    "0.2": "moe.router.gate.weight",
    "0.3": "moe.router.gate.weight",
    "0.4": "feed_forward.router.gate.weight",
    "mistral": "feed_forward.gate.weight",
}
STACKED_EXPERTS = {
    "0.2": [f"moe.experts.{name}" for name in ("w1", "w3", "w2")],
    "0.3": [f"moe.routed_experts.inner_experts.{name}" for name in ("w1_EFD", "w3_EFD", "w2_EDF")],
}


def swiglu(x, w1, w3, w2):
    return (F.silu(x @ w1.T) * (x @ w3.T)) @ w2.T


def mlp_shapes(prefix, width):
    shapes = {"w1": (width, WIDTH), "w3": (width, WIDTH), "w2": (WIDTH, width)}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


@dataclass
class Model:
    """A random model. `code` is one of torchtitan's generations, or "mistral"."""

    code: str
    member: str
    tied: bool = False
    window: float = math.inf

    def __post_init__(self):
        self.qwen = self.member.startswith("qwen3")
        self.sparse = self.member in ("qwen3_moe", "mixtral")
        self.head = "lm_head.weight" if self.code in ("0.3", "0.4") else "output.weight"
        self.qkv = "attention.qkv_linear" if self.code in ("0.3", "0.4") else "attention"
        shapes = {"tok_embeddings.weight": (VOCAB, WIDTH), "norm.weight": (WIDTH,), self.head: (VOCAB, WIDTH)}
        layer = self.attention_shapes() | (self.expert_shapes() if self.sparse else self.dense_shapes())
        shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
        self.state = models.random_state(shapes)
        if self.sparse and self.code in SELECTION_BIAS:
            self.state |= {f"layers.{i}.{SELECTION_BIAS[self.code]}": torch.zeros(EXPERTS) for i in range(LAYERS)}
        if self.tied:
            self.state[self.head] = self.state["tok_embeddings.weight"]

    def attention_shapes(self):
        heads = {"wqkv": HEADS + 2 * KV_HEADS} if self.code == "0.4" else {"wq": HEADS, "wk": KV_HEADS, "wv": KV_HEADS}
        shapes = {f"{self.qkv}.{name}": (count * HEAD, WIDTH) for name, count in heads.items()}
        shapes |= {"attention.wo": (WIDTH, HEADS * HEAD), "attention_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
        if self.qwen:
            shapes |= {"attention.q_norm": (HEAD,), "attention.k_norm": (HEAD,)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def dense_shapes(self):
        if self.code == "0.4":
            return {"feed_forward.w13.weight": (2, MLP, WIDTH), "feed_forward.w2.weight": (WIDTH, MLP)}
        return mlp_shapes("feed_forward", MLP)

    def expert_shapes(self):
        shapes = {ROUTERS[self.code]: (EXPERTS, WIDTH)}
        if self.code == "mistral":
            for e in range(EXPERTS):
                shapes |= mlp_shapes(f"feed_forward.experts.{e}", MLP)
        elif self.code == "0.4":
            shapes["feed_forward.routed_experts.w13.weight"] = (EXPERTS, 2, EXPERT_MLP, WIDTH)
            shapes["feed_forward.routed_experts.w2.weight"] = (EXPERTS, WIDTH, EXPERT_MLP)
        else:
            w1, w3, w2 = STACKED_EXPERTS[self.code]
            shapes |= dict.fromkeys((w1, w3), (EXPERTS, EXPERT_MLP, WIDTH)) | {w2: (EXPERTS, WIDTH, EXPERT_MLP)}
        return shapes

    def attention(self, layer, x):
        if self.code == "0.4":
            q, k, v = models.ungroup(x @ layer[f"{self.qkv}.wqkv.weight"].T, KV_HEADS, HEAD)
        else:
            q, k, v = ((x @ layer[f"{self.qkv}.w{name}.weight"].T).unflatten(1, (-1, HEAD)) for name in "qkv")
        if self.qwen:
            q = rms_norm(q, layer["attention.q_norm.weight"], EPSILON)
            k = rms_norm(k, layer["attention.k_norm.weight"], EPSILON)
        turns = models.angles(len(x), THETA, scaled=self.member == "llama", size=HEAD)
        rotate = models.rotate_halves if self.qwen else models.rotate_pairs
        return models.attend(rotate(q, turns), rotate(k, turns), v, self.window) @ layer["attention.wo.weight"].T

    def matrices(self, module):
        """The gate, up and down of one MLP."""
        if self.code == "0.4":
            return *module["w13.weight"], module["w2.weight"]
        return module["w1.weight"], module["w3.weight"], module["w2.weight"]

    def expert(self, layer, e):
        if self.code == "mistral":
            return self.matrices(under(f"feed_forward.experts.{e}.", layer))
        if self.code == "0.4":
            return self.matrices({name: t[e] for name, t in under("feed_forward.routed_experts.", layer).items()})
        return [layer[name][e] for name in STACKED_EXPERTS[self.code]]

    def feed_forward(self, layer, x):
        if not self.sparse:
            return swiglu(x, *self.matrices(under("feed_forward.", layer)))
        weights, chosen = (x @ layer[ROUTERS[self.code]].T).softmax(-1).topk(CHOSEN)
        outputs = [swiglu(x, *self.expert(layer, e)) for e in range(EXPERTS)]
        return models.mix(outputs, weights / weights.sum(-1, keepdim=True), chosen)

    def forward(self):
        x = self.state["tok_embeddings.weight"][TOKENS[0]]
        for i in range(LAYERS):
            layer = under(f"layers.{i}.", self.state)
            x = x + self.attention(layer, rms_norm(x, layer["attention_norm.weight"], EPSILON))
            x = x + self.feed_forward(layer, rms_norm(x, layer["ffn_norm.weight"], EPSILON))
        return rms_norm(x, self.state["norm.weight"], EPSILON) @ self.state[self.head].T

    def hf_config(self):
        """What a user of torchtitan, which records no config, has to give."""
        config = {"model_type": self.member, "vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": MLP}
        config |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        config |= {"head_dim": HEAD, "rope_theta": THETA, "rms_norm_eps": EPSILON, "max_position_embeddings": 16384}
        config["tie_word_embeddings"] = self.tied
        if self.member == "llama":
            config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
            config["rope_scaling"] |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        if self.sparse:
            config |= {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": EXPERT_MLP}
            config["norm_topk_prob"] = True
        return config

    def params(self):
        """Mistral's params.json."""
        params = {"dim": WIDTH, "n_layers": LAYERS, "head_dim": HEAD, "hidden_dim": MLP, "n_heads": HEADS}
        params |= {"n_kv_heads": KV_HEADS, "norm_eps": EPSILON, "vocab_size": VOCAB, "rope_theta": THETA}
        if self.window < math.inf:
            params["sliding_window"] = self.window
        if self.sparse:
            params["moe"] = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
        return params


def save_titan(state, run="run", step=500, optimizer=True):
    """As FSDP leaves it on two ranks. The weights have no prefix, and the training state is at the same level."""
    training = {"train_state": {"step": torch.tensor(step)}}
    if optimizer:
        training["optimizer"] = {f"state.{name}.exp_avg": torch.ones_like(tensor) for name, tensor in state.items()}
    save_dcp(f"{run}/step-{step}", state | training, ranks=2)
    return Path(run)


def save_consolidated(state, params, folder="run"):
    write(f"{folder}/params.json", params)
    save_file(state, f"{folder}/consolidated.safetensors")
    return Path(folder)
