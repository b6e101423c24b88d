"""The forward passes, against transformers' in float32."""

from typing import get_args

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.activations import ACT2FN

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import Activation
from streamconv.errors import ConfigError
from streamconv.inference.models.layers import ACTIVATIONS
from streamconv.inference.runtime.scheduler import Scheduler
from tests.support import frontier, sources
from tests.support.models import TOKENS, VOCAB, LinearGpt2, fused_logits, fused_state, meta_logits, meta_state
from tests.support.outputs import tensors
from tests.support.plain import refusal, write
from tests.support.sampling import loaded, network_logits
from tests.support.sources import hf_model

IDS = torch.randint(VOCAB, (1, 40), generator=torch.Generator().manual_seed(0))
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def scaled(kind, trained_on=None, **entries):
    table = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | entries
    if trained_on is None:
        return {"rope_parameters": table}
    table["original_max_position_embeddings"] = trained_on
    return {"rope_parameters": table, "max_position_embeddings": 4 * trained_on}


LONGROPE = {"short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.0, 2.0, 5.0, 9.0]}
MODELS = [
    ("gpt2", {"n_positions": 40}),
    ("gpt2", {"n_positions": 40, "n_inner": 56, "activation_function": "gelu", "tie_word_embeddings": False}),
    ("gpt2", {"n_positions": 40, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"n_positions": 40, "scale_attn_weights": False}),
    ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "relu2"}),
    ("llama", scaled("linear")),
    ("llama", scaled("dynamic")),
    ("llama", scaled("llama3", 16, low_freq_factor=0.3, high_freq_factor=2.0)),
    ("llama", scaled("yarn", 16)),
    ("llama", scaled("yarn", 16, beta_fast=2.0, beta_slow=0.05, truncate=False, mscale=2.0, mscale_all_dim=0.5)),
    ("llama", scaled("yarn", 16, attention_factor=0.7)),
    ("llama", scaled("longrope", 16, **LONGROPE)),
    ("llama", scaled("longrope", 48, **LONGROPE)),
    ("mistral", {"sliding_window": 5}),
    ("mistral", {"sliding_window": None}),
    ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen2", {"sliding_window": 5}),
    ("qwen3", WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3_moe", QWEN_EXPERTS | WINDOW),
    ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
TIED = {"tie_word_embeddings": True}
FRONTIER = [
    *((model_type, {}) for model_type in frontier.MODEL_TYPES),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None, "attention_bias": True}),
    ("deepseek_v3", {"attention_bias": True, "rms_norm_eps": 0.1, "rope_scaling": YARN, "v_head_dim": 30} | TIED),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale_all_dim": 2.0, "attention_factor": 0.7}, "norm_topk_prob": False}),
    ("deepseek_v3", {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 1}),
    ("deepseek_v3", {"first_k_dense_replace": 3, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ("glm4_moe", {"attention_bias": False, "use_qk_norm": False, "n_group": 2, "topk_group": 1} | TIED),
    ("glm4_moe", {"partial_rotary_factor": 0.75, "rope_scaling": YARN, "hidden_act": "gelu"}),
    ("qwen3_next", {"attention_bias": True, "norm_topk_prob": False, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
    ("qwen3_next", {"decoder_sparse_step": 3, "linear_conv_kernel_dim": 1, "rope_scaling": YARN} | TIED),
    ("qwen3_5_moe_text", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 9, "partial_rotary_factor": 1.0}),
    ("qwen3_5_text", {"linear_key_head_dim": 256, "linear_value_head_dim": 128}),  # its state is held in two parts
    ("gpt_oss", {"attention_bias": False, "rope_scaling": {"rope_type": "default"}, "swiglu_alpha": 1.0} | TIED),
    ("gpt_oss", {"rope_scaling": None, "intermediate_size": 32, "sliding_window": 11}),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "attention_bias": True} | TIED),
    ("gemma3_text", {"rope_scaling": YARN, "rope_local_base_freq": 50.0, "hidden_activation": "silu"}),
]


def our_logits(source, ids, tokens_in_a_pass=512, tile=1 << 20, workers=1, **options):
    return network_logits(loaded(source, **options).network, ids, tokens_in_a_pass, tile, workers)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_every_architecture_is_tried():
    assert {architecture for architecture, _ in MODELS + FRONTIER} == ARCHITECTURES.keys()


@pytest.mark.parametrize(("architecture", "config"), MODELS + FRONTIER)
@torch.no_grad()
def test_logits_are_transformers(architecture, config):
    model = (frontier.tiny if architecture in frontier.MODEL_TYPES else hf_model)(architecture, **config)
    model.save_pretrained("hf")
    expected = model(IDS).logits[0]
    assert_close(our_logits("hf", IDS), expected)
    assert_close(our_logits("hf", IDS, tokens_in_a_pass=7, tile=2000, workers=3), expected)


@pytest.mark.parametrize("name", get_args(Activation))
def test_activations_are_transformers(name):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-200.0, 200.0])])
    with np.errstate(over="ignore"):
        ours = torch.from_numpy(ACTIVATIONS[name](x.numpy()))
    torch.testing.assert_close(ours, ACT2FN[name](x), atol=2e-6, rtol=1e-6)


def test_a_source_runs_in_its_own_layout():
    module = LinearGpt2()
    save_file({name: t.clone() for name, t in module.state_dict().items()}, "linear.safetensors")
    assert_close(our_logits("linear.safetensors", TOKENS, tile=2000, set={"n_head": 6}), module())
    state = fused_state(bias=True)
    assert_close(our_logits(sources.fused(state, folder="fused"), TOKENS, tile=2000), fused_logits(state))
    state = meta_state()
    assert_close(our_logits(sources.meta(state, ranks=2), TOKENS, tile=2000), meta_logits(state))


@torch.no_grad()
def test_a_head_and_an_embedding_that_are_stored_transposed():
    model = hf_model("llama")
    names = ("model.embed_tokens.weight", "lm_head.weight")
    model.save_pretrained("hf")
    state = tensors("hf")
    save_file(state | {name: state[name].T.contiguous() for name in names}, "hf/model.safetensors")
    rules = "".join(f'"{name}" = {{ name = "{name}", transpose = true }}\n' for name in names)
    write("turned.toml", f"[tensors]\n{rules}")
    assert_close(our_logits("hf", IDS, tile=2000, from_="turned.toml"), model(IDS).logits[0])


@torch.no_grad()
def test_only_the_chosen_experts_are_read(monkeypatch):
    model = hf_model("mixtral", num_local_experts=8, num_hidden_layers=1)
    model.save_pretrained("hf")
    chosen = model(IDS[:, :2], output_router_logits=True).router_logits[0].topk(2).indices.unique().tolist()
    read, multiply = [], Scheduler._multiply
    monkeypatch.setattr(Scheduler, "_multiply", lambda self, each: (read.append(each[0].name), multiply(self, each)))
    our_logits("hf", IDS[:, :2])
    assert [int(name.split(".")[5]) for name in read if name.endswith("w2.weight")] == chosen


@pytest.mark.parametrize(
    ("scaling", "names"),
    [
        ({"rope_type": "novel", "factor": 2.0}, ["RoPE", "novel"]),
        (
            {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0] * 3},
            ["rope_scaling", "long_factor"],
        ),
    ],
)
def test_a_rope_that_cannot_be_run_is_refused(scaling, names):
    sources.hf_folder("llama")
    with refusal(ConfigError, *names):
        our_logits("hf", IDS, set={"rope_scaling": scaling | {"original_max_position_embeddings": 8}})
