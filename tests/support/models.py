"""The oracles: random models and plain forward passes, each in its own code base's terms, without streamconv."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, POSITIONS, LAYERS, HEADS, KV_HEADS, HEAD = 100, 16, 2, 6, 2, 8
WIDTH, MLP, KV = HEADS * HEAD, 80, KV_HEADS * HEAD
TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35, 89, 79, 32, 38]])


def random(*shape):
    return torch.randn(shape) * 0.3


def attend(q, k, v, window=math.inf):
    """Each is (positions, heads, size). The window counts the current token."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.shift = nn.Parameter(random(width)), nn.Parameter(random(width))

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], self.scale, self.shift, 1e-5)


class Block(nn.Module):
    def __init__(self, width, heads, bias, gelu):
        super().__init__()
        self.heads, self.gelu, self.ln1, self.ln2 = heads, gelu, Norm(width), Norm(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width, bias), "out_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x):
        x = x + self.attn.out_proj(attend(*self.attn.qkv(self.ln1(x)).unflatten(1, (3, self.heads, -1)).unbind(1)))
        return x + self.mlp.fc2(F.gelu(self.mlp.fc1(self.ln2(x)), approximate=self.gelu))


class LinearGpt2(nn.Module):
    """GPT-2 as a textbook writes it."""

    def __init__(
        self, vocab=VOCAB, positions=POSITIONS, layers=LAYERS, width=WIDTH, heads=HEADS, bias=True, gelu="tanh"
    ):
        super().__init__()
        self.tok_embed, self.pos_embed = nn.Embedding(vocab, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(Block(width, heads, bias, gelu) for _ in range(layers)))
        self.final_ln, self.lm_head = Norm(width), nn.Linear(width, vocab, bias=False)
        self.lm_head.weight = self.tok_embed.weight

    @torch.no_grad()
    def forward(self, tokens=TOKENS):
        x = self.tok_embed(tokens[0]) + self.pos_embed.weight[: tokens.shape[1]]
        return self.lm_head(self.final_ln(self.blocks(x)))


def nanogpt_state(model):
    names = {"tok_embed": "transformer.wte", "pos_embed": "transformer.wpe", "final_ln": "transformer.ln_f"}
    names |= {"blocks": "transformer.h", "ln1": "ln_1", "ln2": "ln_2", "scale": "weight", "shift": "bias"}
    names |= {"qkv": "c_attn", "out_proj": "c_proj", "fc1": "c_fc", "fc2": "c_proj"}
    return {".".join(names.get(part, part) for part in name.split(".")): t for name, t in model.state_dict().items()}


def rms_norm(x, weight, eps):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight


def angles(positions, theta, scaled=False, size=HEAD, factor=8, linear=1):
    frequencies = theta ** -(torch.arange(0, size, 2) / size)
    if scaled:  # Llama 3.1: slow waves are slowed by the factor, fast ones stay, and those between are blended
        blend = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequencies = frequencies * (blend + (1 - blend) / factor)
    return torch.polar(torch.ones(1), torch.outer(torch.arange(positions) / linear, frequencies))[:, None]


def rotate_halves(x, turns):
    turned = torch.complex(*x.chunk(2, -1)) * turns
    return torch.cat([turned.real, turned.imag], -1)


def rotate_pairs(x, turns):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(2)


def fused_state(bias=False, tied=True):
    linear = {"attn.qkv_proj": (WIDTH + 2 * KV, WIDTH), "attn.out_proj": (WIDTH, WIDTH)}
    linear |= {"ffn.gate_proj": (MLP, WIDTH), "ffn.up_proj": (MLP, WIDTH), "ffn.down_proj": (WIDTH, MLP)}
    state = {"embedding.weight": random(VOCAB, WIDTH) / 100, "norm.weight": random(WIDTH) * 30}  # so that eps matters
    for i in range(LAYERS):
        state |= {f"layers.{i}.{norm}.weight": random(WIDTH) for norm in ("attn_norm", "ffn_norm")}
        for name, shape in linear.items():
            state[f"layers.{i}.{name}.weight"] = random(*shape)
            state |= {f"layers.{i}.{name}.bias": random(shape[0])} if bias else {}
    return state | {"lm_head.weight": state["embedding.weight"] if tied else random(VOCAB, WIDTH)}


def fused_logits(state, theta=5e5):
    def linear(x, name):
        return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    def rotate(x):
        return rotate_halves(x, angles(len(x), theta))

    x = state["embedding.weight"][TOKENS[0]]
    for at in (f"layers.{i}" for i in range(LAYERS)):
        qkv = linear(rms_norm(x, state[f"{at}.attn_norm.weight"], 1e-6), f"{at}.attn.qkv_proj")
        q, k, v = qkv.unflatten(1, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + linear(attend(rotate(q), rotate(k), v), f"{at}.attn.out_proj")
        h = rms_norm(x, state[f"{at}.ffn_norm.weight"], 1e-6)
        x = x + linear(F.silu(linear(h, f"{at}.ffn.gate_proj")) * linear(h, f"{at}.ffn.up_proj"), f"{at}.ffn.down_proj")
    return linear(rms_norm(x, state["norm.weight"], 1e-6), "lm_head")


def meta_state(tied=False):
    layer = {
        "attention_norm": (WIDTH,),
        "ffn_norm": (WIDTH,),
        "attention.wq": (WIDTH, WIDTH),
        "attention.wk": (KV, WIDTH),
    }
    layer |= {"attention.wv": (KV, WIDTH), "attention.wo": (WIDTH, WIDTH), "feed_forward.w1": (MLP, WIDTH)}
    layer |= {"feed_forward.w2": (WIDTH, MLP), "feed_forward.w3": (MLP, WIDTH)}
    state = {"tok_embeddings.weight": random(VOCAB, WIDTH), "norm.weight": random(WIDTH)}
    state |= {f"layers.{i}.{name}.weight": random(*shape) * 2 for i in range(LAYERS) for name, shape in layer.items()}
    return state | {"output.weight": state["tok_embeddings.weight"] if tied else random(VOCAB, WIDTH)}


def meta_logits(state, theta=1e4, scaled=False):
    """With interleaved RoPE, as in Meta's code, llama2.c and llm.c."""

    def rotate(x):
        return rotate_pairs(x, angles(len(x), theta, scaled))

    x = state["tok_embeddings.weight"][TOKENS[0]]
    for i in range(LAYERS):
        w = {name.split(".")[-2]: tensor for name, tensor in state.items() if name.startswith(f"layers.{i}.")}
        h = rms_norm(x, w["attention_norm"], 1e-5)
        q, k, v = ((h @ w[name].T).unflatten(1, (-1, HEAD)) for name in ("wq", "wk", "wv"))
        x = x + attend(rotate(q), rotate(k), v) @ w["wo"].T
        h = rms_norm(x, w["ffn_norm"], 1e-5)
        x = x + (F.silu(h @ w["w1"].T) * (h @ w["w3"].T)) @ w["w2"].T
    return rms_norm(x, state["norm.weight"], 1e-5) @ state["output.weight"].T


def random_state(shapes):
    """Norms are near one, so that every layer and expert moves the logits."""
    return {name: 1 + random(*shape) if "norm" in name else random(*shape) / 2 for name, shape in shapes.items()}


def under(prefix, state):
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def ungroup(qkv, kv_heads, size):
    """For each KV head come its query heads, then its key, then its value."""
    groups = qkv.unflatten(1, (kv_heads, -1, size))
    return groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]


def mix(outputs, weights, chosen):
    """Each token's weighted sum over its chosen experts, from a list of every expert's outputs."""
    shares = torch.zeros(len(weights), len(outputs)).scatter(1, chosen, weights)
    return torch.einsum("te,etd->td", shares, torch.stack(outputs))
