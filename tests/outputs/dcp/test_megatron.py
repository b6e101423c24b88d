"""`--to megatron --format dcp`. The slow tests load the result in the real Megatron, and compare with transformers."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from torch.distributed.checkpoint import FileSystemReader

import streamconv
from streamconv.core.layer_types import FULL, LINEAR
from streamconv.errors import DataError, LayoutError
from tests.support import frontier, sources
from tests.support.models import TOKENS
from tests.support.outputs import tensors
from tests.support.real_megatron import megatrons_logits

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
MTP = {"num_nextn_predict_layers": 1}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3, "max_position_embeddings": 16384}),
    "llama with biases": ("llama", {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", WINDOW | {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 8}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", MTP),
    "kimi_k2": ("deepseek_v3", {"rope_scaling": YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}}),
    "moonlight": ("deepseek_v3", {"rope_scaling": None, "q_lora_rank": None}),
    "glm4_moe": ("glm4_moe", MTP | {"first_k_dense_replace": 0}),
    "qwen3_next": ("qwen3_next", {"num_experts": 4}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"mtp_num_hidden_layers": 1, "layer_types": [LINEAR, FULL, FULL]}),
    "qwen3_5": ("qwen3_5_text", {}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4}),
    "gemma3": ("gemma3_text", {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}),
}
STRICT, LOCAL = ("--dist-ckpt-strictness", "raise_all"), ("--transformer-impl", "local")


def saved(model_type, settings):
    """Save a model as hf/, and return its logits."""
    settings = json.loads(json.dumps(settings))  # transformers changes the tables that it is given
    model = (frontier.tiny if model_type in frontier.MODEL_TYPES else sources.hf_model)(model_type, **settings)
    model.save_pretrained("hf")
    if settings.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}:
        frontier.with_mtp(Path("hf"))
    return frontier.logits_of(model)


def convert(source="hf", **options):
    return streamconv.convert(source, "ckpt", to="megatron", format="dcp", **options)


def entries():
    return FileSystemReader("ckpt/release").read_metadata().state_dict_metadata


def flags():
    return {flag: value for flag, *value in map(shlex.split, Path("ckpt/megatron_args.txt").read_text().splitlines())}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given", "sizes"),
    [
        *((name, STRICT, {}) for name in MODELS),
        *((name, LOCAL, {}) for name in ("llama", "qwen3_moe", "glm4_moe", "gpt_oss")),
        ("llama", ("--use-checkpoint-args",), {"tensor": 2, "pipeline": 2}),
        ("mixtral", (*STRICT, "--no-moe-grouped-gemm"), {"tensor": 2, "expert": 2}),
        ("deepseek_v3", STRICT, {"expert": 2}),
        ("qwen3_next", STRICT, {"tensor": 2}),
        ("gpt_oss", STRICT, {"tensor": 2}),
        ("gemma3", (), {"tensor": 2}),
    ],
    ids=str,
)
def test_megatron_gives_transformers_logits(name, given, sizes):
    expected = saved(*MODELS[name])
    convert()
    logits = megatrons_logits("ckpt", TOKENS, *given, **sizes)
    torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_megatron_loads_smollm2_on_three_ranks(hub):
    published = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    convert(published)
    logits = megatrons_logits("ckpt", TOKENS, *STRICT, tensor=3)
    torch.testing.assert_close(logits, frontier.loaded_logits(published), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_read_again_as_the_same_model(name):
    saved(*MODELS[name])
    convert()
    streamconv.convert("hf", "expected", from_="hf")
    streamconv.convert("ckpt", "out")
    torch.testing.assert_close(tensors("out"), tensors("expected"), atol=2e-7, rtol=0)  # a norm is stored minus one
    actual, expected = (json.loads(Path(folder, "config.json").read_text()) for folder in ("out", "expected"))
    assert actual.items() <= expected.items()


def test_layers_that_are_alike_are_stacked_with_an_extra_state_for_each():
    saved(*MODELS["mixtral"])
    convert(dtype="bf16")
    stored = entries()
    assert stored["decoder.layers.mlp.experts.experts.linear_fc1.weight"].size == (2, 4, 160, 48)
    assert stored["decoder.layers.pre_mlp_layernorm.weight"].size == (2, 48)
    assert "decoder.layers.mlp.experts.experts.linear_fc2._extra_state/shard_1.3_2.4" in stored
    assert Path("ckpt/latest_checkpointed_iteration.txt").read_text() == "release"
    assert flags().items() >= {"--bf16": [], "--vocab-size": ["100"], "--padded-vocab-size": ["128"]}.items()


def test_other_layers_are_numbered_and_the_selection_bias_stays_float32():
    saved(*MODELS["deepseek_v3"])
    convert(dtype="bf16")
    stored = entries()
    assert {"decoder.layers.0.mlp.linear_fc1.layer_norm_weight", "decoder.layers.1.pre_mlp_layernorm.weight"} < {
        *stored
    }
    assert stored["mtp.layers.0.transformer_layer.mlp.router.expert_bias"].properties.dtype == torch.float32
    assert flags().items() >= {"--moe-layer-freq": ["[0]*1+[1]*2"], "--mtp-num-layers": ["1"]}.items()


@pytest.mark.parametrize("name", ["kimi_k2", "moonlight", "gemma3"])
def test_a_model_that_no_flags_build_gets_megatron_bridges_settings(name):
    saved(*MODELS[name])
    convert()
    assert yaml.safe_load(Path("ckpt/release/run_config.yaml").read_text())["model"]["num_layers"] == 3
    assert not Path("ckpt/megatron_args.txt").exists()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_theta": 1234.5}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.5}}),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8}}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("deepseek_v3", {"rope_scaling": YARN | {"truncate": False}}),
        ("deepseek_v3", MTP | {"first_k_dense_replace": 4}),
        ("glm4_moe", {"rope_scaling": YARN}),
        ("glm4_moe", MTP | {"rope_scaling": YARN, "partial_rotary_factor": 1.0}),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
    ],
    ids=str,
)
def test_a_model_that_megatron_cannot_compute_is_refused(model_type, settings):
    saved(model_type, settings)
    with pytest.raises(LayoutError):
        convert()


def test_no_text_of_a_config_becomes_a_flag():
    saved("qwen2", {})
    with pytest.raises(LayoutError):
        convert(set={"rope_scaling": YARN | {"beta_fast": "32 --spec mine"}})


def test_a_bias_that_megatron_lacks_must_be_zero():
    saved("qwen3_next", {"attention_bias": True})
    with pytest.raises(DataError):
        convert()
