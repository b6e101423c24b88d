"""DeepSeek, GLM, Qwen3-Next, gpt-oss and Gemma 3 in Megatron's own terms, as GPTModel or as HybridModel.

The forward pass makes each parameter as it reaches it, under its name in a torch_dist checkpoint.
"""

import math
import shutil
from argparse import Namespace

import torch
import torch.nn.functional as F
import yaml

from tests.support import megatron, models
from tests.support.megatron_files import Chunk, common_state, save_chunks, saved, start_step, write_chunk
from tests.support.models import TOKENS, VOCAB, WIDTH, random
from tests.support.plain import write

ARGS = megatron.ARGS | {
    "num_layers": 3,
    "kv_channels": 16,
    "layernorm_epsilon": 1e-6,
    "multi_latent_attention": False,
    "rope_type": None,
    "rotary_scaling_factor": 1.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "yarn_original_max_position_embeddings": 32,
    "yarn_beta_fast": 4.0,
    "yarn_correction_range_round_to_int": None,
    "window_attn_skip_freq": None,
    "softmax_type": "vanilla",
    "softmax_scale": None,
    "quick_geglu": False,
    "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None,
    "attention_output_gate": False,
    "experimental_attention_variant": None,
    "linear_attention_freq": None,
    "hybrid_layer_pattern": None,
    "interleaved_attn_pattern": None,
    "spec": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_topk_scaling_factor": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "mtp_num_layers": None,
    "mtp_use_repeated_layer": False,
}
_EXPERTS = {"num_experts": 8, "moe_router_topk": 4, "moe_ffn_hidden_size": 12}
_SIGMOID = _EXPERTS | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_SIGMOID |= {"moe_router_topk_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 24}
_SIGMOID |= {"moe_layer_freq": [0, 1, 1], "qk_layernorm": True}
_LATENT = {"multi_latent_attention": True, "q_lora_rank": 20, "kv_lora_rank": 14, "qk_head_dim": 6, "v_head_dim": 10}
_LATENT |= {"qk_pos_emb_head_dim": 8, "rotary_scaling_factor": 40.0, "mscale_all_dim": 1.0}
_DELTA_NET = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": [1, 1, 0]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 6, "linear_conv_kernel_dim": 3}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_value_head_dim": 10, "attention_output_gate": True}
_DELTA_NET |= {"qk_layernorm": True, "layernorm_zero_centered_gamma": True, "rotary_percent": 0.5}
_SINKS = {"softmax_type": "learnable", "window_size": (3, 0), "window_attn_skip_freq": 2, "add_bias_linear": True}
_QUICK_GEGLU = {"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": 1.5}
_GEMMA = {"interleaved_attn_pattern": [2, 1], "window_size": 4, "rotary_base": [100, 10000], "swiglu": False}
_GEMMA |= {"softmax_scale": 21**-0.5, "qk_layernorm": True, "layernorm_zero_centered_gamma": True}
MODELS = {
    "llama": {},
    "deepseek_v3": _SIGMOID | _LATENT | {"moe_router_num_groups": 4, "moe_router_group_topk": 2},
    "glm4_moe": _SIGMOID | {"add_qkv_bias": True, "rotary_percent": 0.5},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"moe_shared_expert_intermediate_size": 20, "moe_shared_expert_gate": True},
    "qwen3_5_text": _DELTA_NET,
    "gpt_oss": _EXPERTS | _SINKS | _QUICK_GEGLU | {"position_embedding_type": "yarn", "rotary_scaling_factor": 8.0},
    "gemma3_text": _GEMMA | {"untie_embeddings_and_output_weights": False},
}


def magnitude(factor, mscale):
    return 1 + 0.1 * mscale * math.log(factor)


def yarn(args, size, original, fast, rounded=True):
    """Each position's turn of each pair, with YaRN's gain as its length."""
    factor, theta = args.rotary_scaling_factor, args.rotary_base
    low, high = (size * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta)) for turns in (fast, 1))
    low, high = (math.floor(low), math.ceil(high)) if rounded else (low, high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = ((torch.arange(size // 2) - low) / (high - low)).clamp(0, 1)
    frequencies = theta ** -(torch.arange(0, size, 2) / size) * (1 - slowed + slowed / factor)
    gain = magnitude(factor, args.mscale) / magnitude(factor, args.mscale_all_dim)
    return torch.polar(torch.tensor(gain), torch.outer(torch.arange(TOKENS.shape[1]), frequencies))[:, None]


def attend(q, k, v, scale, window=math.inf, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill((distance < 0) | (distance >= window), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).flatten(1)


def is_on(frequency, number):
    """Whether layer `number`, counted from 1, has a window or a delta net."""
    return frequency[number - 1] if isinstance(frequency, list) else frequency is None or number % frequency


class Model:
    def __init__(self, model_type, without=(), **changes):
        values = ARGS | MODELS[model_type] | changes
        self.args = args = Namespace(**{name: value for name, value in values.items() if name not in without})
        self.state, self.is_gemma = {}, model_type == "gemma3_text"
        embedding = self.parameter("embedding.word_embeddings.weight", args.padded_vocab_size, WIDTH)
        x = embedding[TOKENS[0]] * (WIDTH**0.5 if self.is_gemma else 1)
        x = self.hybrid_stack(x) if args.hybrid_layer_pattern else self.gpt_stack(x)
        if args.untie_embeddings_and_output_weights:
            embedding = self.parameter("output_layer.weight", *embedding.shape)
        self.logits = (x @ embedding.T)[:, :VOCAB]

    def parameter(self, name, *shape):
        return self.state.setdefault(name, random(*shape) / 2)

    def norm(self, x, name, epsilon=None):
        weight = 1 + random(x.shape[-1])
        self.state[name] = weight - 1 if self.args.layernorm_zero_centered_gamma else weight
        return models.rms_norm(x, weight, epsilon or self.args.layernorm_epsilon)

    def linear(self, x, name, size, bias=False):
        bias = self.parameter(f"{name}.bias", size) if bias or self.args.add_bias_linear else None
        y = F.linear(x, self.parameter(f"{name}.weight", size, x.shape[-1]), bias)
        is_last = name.endswith(("linear_proj", "linear_fc2"))
        return self.norm(y, f"{name}.post_layernorm.weight", 1e-5) if self.is_gemma and is_last else y

    def gpt_stack(self, x):
        args = self.args
        for n in range(args.num_layers):
            is_linear = args.experimental_attention_variant and is_on(args.linear_attention_freq, n + 1)
            pair = ("G" if is_linear else "*") + ("E" if megatron.has_experts(args, n) else "-")
            for letter in pair:
                x = self.half(x, letter, f"decoder.layers.{n}", n + 1)
        depths = [pair] * (args.mtp_num_layers or 0)
        return self.finish(x, "final_layernorm", depths, lambda _: "transformer_layer")

    def hybrid_stack(self, x):
        main, *depths = self.args.hybrid_layer_pattern.replace("|", "").split("/")
        self.args.num_layers = len(main)
        for n, letter in enumerate(main):
            x = self.half(x, letter, f"decoder.layers.{n}", n + 1)
        return self.finish(x, "final_norm", depths, lambda half: f"mtp_model_layer.layers.{half}")

    def finish(self, x, final_norm, depths, name_of_half):
        """The multi-token prediction layers are run only to make their parameters."""
        x = self.norm(x, f"decoder.{final_norm}.weight")
        for m, letters in enumerate(depths[:1] if self.args.mtp_use_repeated_layer else depths):
            for norm in ("enorm", "hnorm", "final_layernorm"):
                self.norm(x, f"mtp.layers.{m}.{norm}.weight")
            self.parameter(f"mtp.layers.{m}.eh_proj.weight", WIDTH, 2 * WIDTH)
            for half, letter in enumerate(letters):
                self.half(x, letter, f"mtp.layers.{m}.{name_of_half(half)}", 1)
        return x

    def half(self, x, letter, layer, number):
        at = f"{layer}.self_attention"
        if letter == "E":
            return x + self.experts(self.norm(x, f"{layer}.pre_mlp_layernorm.weight"), f"{layer}.mlp")
        if letter == "-":
            normed = self.norm(x, f"{layer}.mlp.linear_fc1.layer_norm_weight")
            return x + self.mlp(normed, f"{layer}.mlp", self.args.ffn_hidden_size)
        if letter == "G":
            return x + self.delta_net(self.norm(x, f"{at}.in_proj.layer_norm_weight"), at)
        if self.args.multi_latent_attention:
            mixed = self.latent_attention(self.norm(x, f"{layer}.input_layernorm.weight"), at)
        else:
            mixed = self.attention(self.norm(x, f"{at}.linear_qkv.layer_norm_weight"), at, number)
        return x + self.linear(mixed, f"{at}.linear_proj", WIDTH)

    def turns_and_window(self, number):
        args, size = self.args, int(self.args.kv_channels * self.args.rotary_percent)
        if self.is_gemma:
            (local, full), (local_base, base) = args.interleaved_attn_pattern, args.rotary_base
            if (number - 1) % (local + full) < local:
                return models.angles(TOKENS.shape[1], local_base, size=size), args.window_size
            return models.angles(TOKENS.shape[1], base, size=size, linear=args.rope_scaling_factor), math.inf
        window = args.window_size[0] + 1 if args.window_size and is_on(args.window_attn_skip_freq, number) else math.inf
        if args.position_embedding_type == "yarn":  # which takes no notice of rotary_percent
            rounded = args.yarn_correction_range_round_to_int is not False
            return yarn(args, args.kv_channels, args.yarn_original_max_position_embeddings, 4, rounded), window
        is_scaled = args.use_rope_scaling and not args.hybrid_layer_pattern
        return models.angles(TOKENS.shape[1], args.rotary_base, is_scaled, size), window

    def attention(self, x, at, number):
        args, groups = self.args, self.args.num_query_groups
        heads = args.num_attention_heads // groups
        counts = (heads, heads * args.attention_output_gate, 1, 1)
        fused = self.linear(x, f"{at}.linear_qkv", groups * sum(counts) * args.kv_channels, args.add_qkv_bias)
        q, gate, k, v = (part.flatten(1, 2) for part in fused.unflatten(1, (groups, sum(counts), -1)).split(counts, 2))
        if args.qk_layernorm:
            q, k = self.norm(q, f"{at}.q_layernorm.weight"), self.norm(k, f"{at}.k_layernorm.weight")
        turns, window = self.turns_and_window(number)
        rotate, size = models.rotate_pairs if args.rotary_interleaved else models.rotate_halves, 2 * turns.shape[-1]
        q, k = (torch.cat([rotate(each[..., :size], turns), each[..., size:]], -1) for each in (q, k))
        is_learnable = args.softmax_type == "learnable"
        sinks = self.parameter(f"{at}.core_attention.softmax_offset", q.shape[1]) if is_learnable else None
        mixed = attend(q, k, v, args.softmax_scale or args.kv_channels**-0.5, window, sinks)
        return mixed * gate.flatten(1).sigmoid() if args.attention_output_gate else mixed

    def latent_attention(self, x, at):
        args, heads = self.args, self.args.num_attention_heads
        plain, rotated = args.qk_head_dim, args.qk_pos_emb_head_dim

        def up(latent, name, size):
            is_local = args.transformer_impl == "local"
            norm = f"{name}_layernorm.weight" if is_local else f"linear_{name}_up_proj.layer_norm_weight"
            return self.linear(self.norm(latent, f"{at}.{norm}"), f"{at}.linear_{name}_up_proj", heads * size)

        if args.q_lora_rank:
            q = up(self.linear(x, f"{at}.linear_q_down_proj", args.q_lora_rank), "q", plain + rotated)
        else:  # as Megatron-Bridge builds it
            q = self.linear(x, f"{at}.linear_q_proj", heads * (plain + rotated))
        down = self.linear(x, f"{at}.linear_kv_down_proj", args.kv_lora_rank + rotated)
        latent, key = down.split([args.kv_lora_rank, rotated], -1)
        k, v = up(latent, "kv", plain + args.v_head_dim).unflatten(1, (heads, -1)).split([plain, args.v_head_dim], -1)
        is_old = not hasattr(args, "rope_type")  # before 0.14
        if not is_old and args.rope_type == "rope":
            turns = models.angles(len(x), args.rotary_base, size=rotated)
        else:
            original = args.max_position_embeddings if is_old else args.original_max_position_embeddings
            turns = yarn(args, rotated, original, 32)
        q = q.unflatten(1, (heads, -1))
        q = torch.cat([q[..., :plain], models.rotate_pairs(q[..., plain:], turns)], -1)
        k = torch.cat([k, models.rotate_pairs(key[:, None], turns).expand(-1, heads, -1)], -1)
        gain = magnitude(args.rotary_scaling_factor, args.mscale if is_old else args.mscale_all_dim)
        return attend(q, k, v, gain**2 / math.sqrt(plain + rotated))

    def delta_net(self, x, at):
        args, heads = self.args, self.args.linear_num_value_heads
        keys, values = args.linear_num_key_heads * args.linear_key_head_dim, heads * args.linear_value_head_dim

        def projected(piece, size):
            return x @ self.parameter(f"{at}.in_proj.weight.{piece}", size, WIDTH).T

        def convolved(piece, size):
            kernel = self.parameter(f"{at}.conv1d.weight.{piece}", size, 1, args.linear_conv_kernel_dim)
            padded = F.pad(projected(piece, size).T, (args.linear_conv_kernel_dim - 1, 0))
            return F.silu(F.conv1d(padded, kernel, groups=size).T)

        q, k = (convolved(piece, keys).unflatten(1, (args.linear_num_key_heads, -1)) for piece in ("query", "key"))
        q, k = (each * (each.pow(2).sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q, k = (each.repeat_interleave(heads // args.linear_num_key_heads, 1) for each in (q, k))
        v, beta = convolved("value", values).unflatten(1, (heads, -1)), projected("beta", heads).sigmoid()
        step = F.softplus(projected("alpha", heads) + self.parameter(f"{at}.dt_bias", heads))
        decay = (-self.parameter(f"{at}.A_log", heads).exp() * step).exp()
        memory, outputs = torch.zeros(heads, args.linear_key_head_dim, args.linear_value_head_dim), []
        for t in range(len(x)):
            memory = memory * decay[t, :, None, None]
            change = beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], memory))
            memory = memory + torch.einsum("hk,hv->hkv", k[t], change)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], memory) / math.sqrt(args.linear_key_head_dim))
        normed = self.norm(torch.stack(outputs), f"{at}.out_norm.weight").flatten(1)
        return self.linear(normed * F.silu(projected("z", values)), f"{at}.out_proj", WIDTH)

    def gated(self, fused):
        gate, up = fused.chunk(2, -1)
        if limit := self.args.activation_func_clamp_value:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if self.args.quick_geglu:
            return gate * torch.sigmoid(1.702 * gate) * (up + self.args.glu_linear_offset)
        return (F.gelu(gate, approximate="tanh") if self.is_gemma else F.silu(gate)) * up

    def mlp(self, x, at, size):
        return self.linear(self.gated(self.linear(x, f"{at}.linear_fc1", 2 * size)), f"{at}.linear_fc2", WIDTH)

    def route(self, x, at):
        args, k = self.args, self.args.moe_router_topk
        logits = self.linear(x, f"{at}.router", args.num_experts)
        if args.moe_router_score_function == "softmax":
            best, chosen = (logits.softmax(-1) if args.moe_router_pre_softmax else logits).topk(k)
            return best if args.moe_router_pre_softmax else best.softmax(-1), chosen
        ranked = logits.sigmoid()
        if args.moe_router_enable_expert_bias:
            ranked = ranked + self.parameter(f"{at}.router.expert_bias", args.num_experts)
        if kept := args.moe_router_group_topk:
            groups = ranked.unflatten(1, (args.moe_router_num_groups, -1))
            worth = groups.topk(k // kept).values.sum(-1)
            is_cut = worth < worth.topk(kept).values[:, -1:]
            ranked = groups.masked_fill(is_cut[..., None], -math.inf).flatten(1)
        chosen = ranked.topk(k).indices
        weights = logits.sigmoid().gather(1, chosen)
        weights = weights / weights.sum(-1, keepdim=True) if k > 1 else weights
        return weights * (args.moe_router_topk_scaling_factor or 1), chosen

    def experts(self, x, at):
        args = self.args

        def linears(inputs, name, size):
            name = f"{at}.experts.experts.{name}"
            y = inputs @ self.parameter(f"{name}.weight", args.num_experts, size, inputs.shape[-1]).mT
            return y + self.parameter(f"{name}.bias", args.num_experts, size)[:, None] if args.add_bias_linear else y

        outputs = linears(self.gated(linears(x, "linear_fc1", 2 * args.moe_ffn_hidden_size)), "linear_fc2", WIDTH)
        y = models.mix(list(outputs), *self.route(x, at))
        if not (size := args.moe_shared_expert_intermediate_size):
            return y
        shared = self.mlp(x, f"{at}.shared_experts", size)
        if args.moe_shared_expert_gate:
            shared = shared * torch.sigmoid(x @ self.parameter(f"{at}.shared_experts.gate_weight", 1, WIDTH).T)
        return y + shared

    def settings(self):
        """The fields of Megatron's config classes, as Megatron-Bridge and verl record them."""
        settings = dict(vars(self.args))
        del settings["swiglu"], settings["quick_geglu"], settings["group_query_attention"]
        settings["params_dtype"] = "torch.float32"
        settings["num_moe_experts"] = settings.pop("num_experts")
        settings["rope_scaling"] = settings.pop("use_rope_scaling")
        settings["share_embeddings_and_output_weights"] = not settings.pop("untie_embeddings_and_output_weights")
        if self.args.position_embedding_type == "yarn":
            settings |= {f"yarn_{key}": settings.pop(key) for key in ("rotary_scaling_factor", "mscale_all_dim")}
            settings["yarn_mscale"] = settings.pop("mscale")
        function = "fast_gelu" if self.is_gemma else "quick_gelu" if self.args.quick_geglu else "silu"
        return settings | {"activation_func": function, "gated_linear_unit": True, "should_pad_vocab": True}

    def save(self, provider=None, **recorded):
        """Writes run/, with Megatron-LM's `args` or else with the settings of this provider of Megatron-Bridge's."""
        shutil.rmtree("run", ignore_errors=True)
        folder = start_step("run", 500)
        common = {} if provider else common_state(Namespace(**vars(self.args) | recorded), 500, release=21)
        chunks = [Chunk(name, each.shape, (0,) * each.dim(), each, 0) for name, each in self.state.items()]
        save_chunks(folder, chunks, {"common_state/shard_0_1": saved([common])}, write_chunk)
        if provider:
            model = self.settings() | {"_target_": f"megatron.bridge.models.{provider}"} | recorded
            write(folder / "run_config.yaml", yaml.safe_dump({"model": model}))
        return "run"
