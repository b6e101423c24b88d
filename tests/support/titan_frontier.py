"""torchtitan's deepseek_v3, gpt_oss and qwen3_5 in the terms of 0.4, and their weights as older releases name them."""

import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support import models
from tests.support.models import HEADS, KV_HEADS, MLP, TOKENS, VOCAB, WIDTH, rms_norm, under

LAYERS, HEAD, EXPERTS, CHOSEN, EXPERT_MLP, THETA, EPSILON = 3, 16, 8, 3, WIDTH, 3e3, 1e-6
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 1.0}


def yarn_turns(size, *, truncate):
    pairs, length = torch.arange(size // 2), YARN["original_max_position_embeddings"]
    low, high = (size * math.log(length / (2 * math.pi * beta)) / (2 * math.log(THETA)) for beta in (4, 1))
    low, high = (math.floor(low), math.ceil(high)) if truncate else (low, high)
    slowed = ((pairs - low) / (high - low)).clamp(0, 1)
    frequencies = THETA ** (-2 * pairs / size) * (1 - slowed + slowed / YARN["factor"])
    return torch.polar(torch.ones(1), torch.outer(torch.arange(TOKENS.shape[1]), frequencies))[:, None]


def yarn_scale(mscale):
    """What torchtitan multiplies the scores by. It never scales RoPE's table."""
    return (1 + 0.1 * mscale * math.log(YARN["factor"])) ** 2


def linear(x, module, name):
    return F.linear(x, module[f"{name}.weight"], module.get(f"{name}.bias"))


def gated(x, module):
    gate, up = x @ module["w13.weight"].mT
    return linear(F.silu(gate) * up, module, "w2")


def mlp_shapes(prefix, width, *stack):
    return {f"{prefix}w13.weight": (*stack, 2, width, WIDTH), f"{prefix}w2.weight": (*stack, WIDTH, width)}


def each_expert(module):
    return [{name: stack[e] for name, stack in under("routed_experts.", module).items()} for e in range(EXPERTS)]


ROUTED = {"router.gate.weight": (EXPERTS, WIDTH)} | mlp_shapes("routed_experts.", EXPERT_MLP, EXPERTS)


class Decoder:
    """A random model. `settings` are what no shape shows, under Hugging Face's keys."""

    def __post_init__(self):
        shapes = {"tok_embeddings.weight": (VOCAB, WIDTH), "norm.weight": (WIDTH,), "lm_head.weight": (VOCAB, WIDTH)}
        for i in range(LAYERS):
            shapes |= self.block_shapes(f"layers.{i}.", i)
        self.state = models.random_state(shapes)

    def block_shapes(self, prefix, i):
        shapes = {"attention_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
        shapes |= {f"attention.{name}": shape for name, shape in self.attention_shapes(i).items()}
        shapes |= {f"feed_forward.{name}": shape for name, shape in self.feed_forward_shapes(i).items()}
        return {prefix + name: shape for name, shape in shapes.items()}

    def norm(self, x, weight):
        return rms_norm(x, weight, EPSILON)

    def forward(self):
        x = self.state["tok_embeddings.weight"][TOKENS[0]]
        for i in range(LAYERS):
            layer = under(f"layers.{i}.", self.state)
            x = x + self.attention(under("attention.", layer), self.norm(x, layer["attention_norm.weight"]), i)
            x = x + self.feed_forward(under("feed_forward.", layer), self.norm(x, layer["ffn_norm.weight"]))
        return linear(self.norm(x, self.state["norm.weight"]), self.state, "lm_head")

    def config(self):
        """With those sizes for which a config.json's silence would mean transformers' defaults."""
        sizes = {"head_dim": HEAD, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        sizes = {"n_shared_experts": 1} if self.model_type == "deepseek_v3" else sizes
        return {"model_type": self.model_type, "max_position_embeddings": 512} | sizes | self.settings()

    def saved_by(self, release):
        """The state as a release of torchtitan saves it."""
        if release == "0.4":
            return self.state
        state = {old: part for name, tensor in self.state.items() for old, part in self.in_0_3(name, tensor).items()}
        routed = {name.partition("feed_forward")[0] for name in state if ".router." in name}
        state = {
            name.replace("feed_forward", "moe") if name.startswith(tuple(routed)) else name: tensor.contiguous()
            for name, tensor in state.items()
        }
        if release == "0.3":
            return state
        shorter = r"qkv_linear\.|routed_experts\.inner_|_E[A-Z]*$"
        return {re.sub(shorter, "", name).replace("lm_head", "output"): tensor for name, tensor in state.items()}

    def in_0_3(self, name, tensor):
        module, _, own = name.removesuffix(".weight").rpartition(".")
        if module.endswith("routed_experts"):
            parts = {"w1_EFD": tensor[:, 0], "w3_EFD": tensor[:, 1]} if own == "w13" else {"w2_EDF": tensor}
            return {f"{module}.inner_experts.{old}": part for old, part in parts.items()}
        if own == "w13":
            return {f"{module}.w1.weight": tensor[0], f"{module}.w3.weight": tensor[1]}
        return {name.replace("inner_attention.", ""): tensor}


@dataclass
class DeepSeek(Decoder):
    q_rank: int = 20
    model_type, KV_RANK, PLAIN, ROTATED, VALUE, GROUPS, MSCALE, SCALE = "deepseek_v3", 14, 6, 12, 10, 4, 0.7, 1.5

    def settings(self):
        settings = {"rms_norm_eps": EPSILON, "rope_theta": THETA, "num_experts_per_tok": CHOSEN, "topk_group": 2}
        settings |= {"n_group": self.GROUPS, "norm_topk_prob": True, "routed_scaling_factor": self.SCALE}
        return settings | {"rope_scaling": YARN | {"mscale": self.MSCALE, "mscale_all_dim": self.MSCALE}}

    def attention_shapes(self, i):
        queries = HEADS * (self.PLAIN + self.ROTATED)
        low_rank = {"wq_a": (self.q_rank, WIDTH), "q_norm": (self.q_rank,), "wq_b": (queries, self.q_rank)}
        shapes = low_rank if self.q_rank else {"wq": (queries, WIDTH)}
        shapes |= {"wkv_a": (self.KV_RANK + self.ROTATED, WIDTH), "kv_norm": (self.KV_RANK,)}
        shapes["inner_attention.wkv_b"] = (HEADS * (self.PLAIN + self.VALUE), self.KV_RANK)
        return {f"{name}.weight": shape for name, shape in (shapes | {"wo": (WIDTH, HEADS * self.VALUE)}).items()}

    def feed_forward_shapes(self, i):
        sparse = ROUTED | mlp_shapes("shared_experts.", EXPERT_MLP) | {"expert_bias_E": (EXPERTS,)}
        return sparse if i else mlp_shapes("", MLP)

    def add_mtp_layer(self):
        own = dict.fromkeys(("enorm", "hnorm", "mtp_norm"), (WIDTH,)) | {"eh_proj": (WIDTH, 2 * WIDTH)}
        shapes = {f"mtp_layers.0.{name}.weight": shape for name, shape in own.items()}
        self.state |= models.random_state(shapes | self.block_shapes("mtp_layers.0.", LAYERS))

    def attention(self, module, x, i):
        if self.q_rank:
            q = linear(self.norm(linear(x, module, "wq_a"), module["q_norm.weight"]), module, "wq_b")
        else:
            q = linear(x, module, "wq")
        q, rotated_q = q.unflatten(1, (HEADS, -1)).split([self.PLAIN, self.ROTATED], -1)
        latent, rotated_k = linear(x, module, "wkv_a").split([self.KV_RANK, self.ROTATED], -1)
        kv = linear(self.norm(latent, module["kv_norm.weight"]), module, "inner_attention.wkv_b")
        k, v = kv.unflatten(1, (HEADS, -1)).split([self.PLAIN, self.VALUE], -1)
        turns = yarn_turns(self.ROTATED, truncate=True)
        q = torch.cat([q, models.rotate_pairs(rotated_q, turns)], -1) * yarn_scale(self.MSCALE)
        k = torch.cat([k, models.rotate_pairs(rotated_k[:, None], turns).expand(-1, HEADS, -1)], -1)
        return linear(models.attend(q, k, v), module, "wo")

    def feed_forward(self, module, x):
        if "w2.weight" in module:
            return gated(x, module)
        scores = linear(x, module, "router.gate").sigmoid()
        groups = (scores + module.get("expert_bias_E", 0)).unflatten(1, (self.GROUPS, -1))
        worst = groups.topk(2).values.sum(-1).topk(self.GROUPS - 2, largest=False).indices
        groups[torch.arange(len(x))[:, None], worst] = -math.inf
        chosen = groups.flatten(1).topk(CHOSEN).indices
        weights = F.normalize(scores.gather(1, chosen), p=1) * self.SCALE
        routed = models.mix([gated(x, expert) for expert in each_expert(module)], weights, chosen)
        return routed + gated(x, under("shared_experts.", module))


@dataclass
class GptOss(Decoder):
    model_type, WINDOW, LIMIT = "gpt_oss", 4, 0.8

    def settings(self):
        settings = {"rms_norm_eps": EPSILON, "rope_theta": THETA, "num_experts_per_tok": CHOSEN}
        settings |= {"sliding_window": self.WINDOW, "swiglu_limit": self.LIMIT}
        return settings | {"rope_scaling": YARN | {"truncate": False}}

    def attention_shapes(self, i):
        rows = (HEADS + 2 * KV_HEADS) * HEAD
        shapes = {"qkv_linear.wqkv.weight": (rows, WIDTH), "qkv_linear.wqkv.bias": (rows,), "sinks": (HEADS,)}
        return shapes | {"wo.weight": (WIDTH, HEADS * HEAD), "wo.bias": (WIDTH,)}

    def feed_forward_shapes(self, i):
        return ROUTED | {name.replace("weight", "bias"): shape[:-1] for name, shape in ROUTED.items()}

    def attention(self, module, x, i):
        q, k, v = models.ungroup(linear(x, module, "qkv_linear.wqkv"), KV_HEADS, HEAD)
        q, k = (models.rotate_halves(each, yarn_turns(HEAD, truncate=False)) for each in (q, k))
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * yarn_scale(1) / math.sqrt(HEAD)
        back = torch.arange(len(x))[:, None] - torch.arange(len(x))
        scores = scores.masked_fill((back < 0) | (back >= (math.inf if i % 2 else self.WINDOW)), -math.inf)
        shares = scores.softmax(-1) * (scores.logsumexp(-1) - module["sinks"][:, None]).sigmoid()[..., None]
        return linear(torch.einsum("hqk,khd->qhd", shares, v).flatten(1), module, "wo")

    def expert(self, module, x):
        gate, up = x @ module["w13.weight"].mT + module["w13.bias"][:, None]
        gate, up = gate.clamp(max=self.LIMIT), up.clamp(-self.LIMIT, self.LIMIT)
        return linear(gate * (1.702 * gate).sigmoid() * (up + 1), module, "w2")

    def feed_forward(self, module, x):
        weights, chosen = linear(x, module, "router.gate").softmax(-1).topk(CHOSEN)
        return models.mix([self.expert(each, x) for each in each_expert(module)], F.normalize(weights, p=1), chosen)

    def in_0_3(self, name, tensor):
        module, own, leaf = ["", "", *name.rsplit(".", 2)][-3:]
        if own == "wqkv":
            parts = tensor.unflatten(0, (KV_HEADS, -1, HEAD)).split([HEADS // KV_HEADS, 1, 1], 1)
            return {f"{module}.w{which}.{leaf}": part.flatten(0, 2) for which, part in zip("qkv", parts, strict=True)}
        if own == "w13":  # gate and up alternate
            old = "mlp1_weight_EGD" if leaf == "weight" else "mlp1_bias_EG"
            return {f"{module}.inner_experts.{old}": tensor.transpose(1, 2).flatten(1, 2)}
        if own == "w2":
            return {f"{module}.inner_experts.{'mlp2_weight_EDF' if leaf == 'weight' else 'mlp2_bias_ED'}": tensor}
        return {name: tensor}


@dataclass
class Qwen35(Decoder):
    model_type: str = "qwen3_5_moe_text"
    KEY_HEADS, KEY, VALUE_HEADS, VALUE, KERNEL, ROTATED = 2, 6, 4, 10, 3, HEAD // 2

    def settings(self):
        settings = {"rms_norm_eps": EPSILON, "rope_theta": THETA, "partial_rotary_factor": self.ROTATED / HEAD}
        routing = {"num_experts_per_tok": CHOSEN} if "moe" in self.model_type else {}
        return settings | {"linear_num_key_heads": self.KEY_HEADS} | routing

    def norm(self, x, weight):
        return rms_norm(x, 1 + weight, EPSILON)

    def attention_shapes(self, i):
        if i == 1:
            shapes = {
                "wq": (2 * HEADS * HEAD, WIDTH),
                "wo": (WIDTH, HEADS * HEAD),
                "q_norm": (HEAD,),
                "k_norm": (HEAD,),
            }
            shapes |= dict.fromkeys(("wk", "wv"), (KV_HEADS * HEAD, WIDTH))
            return {f"{name}.weight": shape for name, shape in shapes.items()}
        keys, values = self.KEY_HEADS * self.KEY, self.VALUE_HEADS * self.VALUE
        rows = {"q": keys, "k": keys, "v": values, "z": values, "a": self.VALUE_HEADS, "b": self.VALUE_HEADS}
        shapes = {f"in_proj_{which}.weight": (count, WIDTH) for which, count in rows.items()}
        shapes |= {f"conv_{which}.weight": (rows[which], 1, self.KERNEL) for which in "qkv"}
        shapes |= dict.fromkeys(("A_log", "dt_bias"), (self.VALUE_HEADS,))
        return shapes | {"norm.weight": (self.VALUE,), "out_proj.weight": (WIDTH, values)}

    def feed_forward_shapes(self, i):
        sparse = ROUTED | mlp_shapes("shared_experts.", MLP) | {"shared_experts.gate.weight": (1, WIDTH)}
        return sparse if "moe" in self.model_type else mlp_shapes("", MLP)

    def attention(self, module, x, i):
        if i != 1:
            return self.delta_net(module, x)
        q, gate = linear(x, module, "wq").unflatten(1, (HEADS, 2, HEAD)).unbind(2)
        k, v = (linear(x, module, name).unflatten(1, (KV_HEADS, HEAD)) for name in ("wk", "wv"))
        turns, cut = models.angles(len(x), THETA, size=self.ROTATED), self.ROTATED
        q, k = self.norm(q, module["q_norm.weight"]), self.norm(k, module["k_norm.weight"])
        q, k = (torch.cat([models.rotate_halves(each[..., :cut], turns), each[..., cut:]], -1) for each in (q, k))
        return linear(models.attend(q, k, v) * gate.sigmoid().flatten(1), module, "wo")

    def delta_net(self, module, x):
        def convolved(which, size):
            past, kernel = F.pad(linear(x, module, f"in_proj_{which}").T, (self.KERNEL - 1, 0)), f"conv_{which}.weight"
            return F.silu(F.conv1d(past, module[kernel], groups=len(past))).T.unflatten(1, (-1, size))

        q, k = (convolved(which, self.KEY).repeat_interleave(self.VALUE_HEADS // self.KEY_HEADS, 1) for which in "qk")
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        decays = (-module["A_log"].exp() * F.softplus(linear(x, module, "in_proj_a") + module["dt_bias"])).exp()
        v, betas = convolved("v", self.VALUE), linear(x, module, "in_proj_b").sigmoid()
        state, outputs = torch.zeros(self.VALUE_HEADS, self.KEY, self.VALUE), []
        for t in range(len(x)):
            state = state * decays[t, :, None, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", betas[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / math.sqrt(self.KEY))
        normed = rms_norm(torch.stack(outputs), module["norm.weight"], EPSILON).flatten(1)
        return linear(normed * F.silu(linear(x, module, "in_proj_z")), module, "out_proj")

    def feed_forward(self, module, x):
        if "w2.weight" in module:
            return gated(x, module)
        weights, chosen = linear(x, module, "router.gate").softmax(-1).topk(CHOSEN)
        routed = models.mix([gated(x, each) for each in each_expert(module)], F.normalize(weights, p=1), chosen)
        shared = under("shared_experts.", module)
        return routed + gated(x, shared) * linear(x, shared, "gate").sigmoid()

    def in_0_3(self, name, tensor):
        return super().in_0_3(name.replace(".attention.", ".attn."), tensor)
