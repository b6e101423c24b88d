"""Megatron-Bridge's checkpoints, whose only record is run_config.yaml."""

from pathlib import Path

import pytest
import torch
import yaml

import streamconv
from streamconv.errors import ConfigError
from tests.support import megatron
from tests.support.megatron_runs import train
from tests.support.models import VOCAB
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits
from tests.support.plain import document, refusal, write

STEP = Path("run/iter_0000500")
MODELS = "megatron.bridge.models"
SAME = ("num_layers", "num_attention_heads", "num_query_groups", "kv_channels", "layernorm_epsilon", "rotary_base")
SAME += ("window_size", "qk_layernorm", "add_qkv_bias", "moe_router_topk", "moe_ffn_hidden_size")


def save(provider="gpt_provider.GPTModelProvider", member="llama", trained_with=None, **settings):
    """Returns the logits, and the config that Megatron's own arguments give."""
    expected = train(member=member, release=16, tokenizer_type="TikTokenizer", **trained_with or {})
    streamconv.convert("run", "reference", ignore_key="*factor")
    torch.save({"checkpoint_version": 3.0, "iteration": 500}, STEP / "common.pt")
    args = megatron.arguments(member)
    model = {key: getattr(args, key) for key in SAME} | {
        "_target_": f"{MODELS}.{provider}",
        "num_moe_experts": args.num_experts,
        "share_embeddings_and_output_weights": False,
        "gated_linear_unit": True,
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "transformer_layer_spec": {"_call_": False, "_target_": f"{MODELS}.gpt_provider.default_layer_spec"},
        "persist_layer_norm": True,
        "rope_scaling": False,
        "rope_scaling_factor": 1.0,
        "vocab_size": VOCAB,
        "should_pad_vocab": True,
    }
    write(STEP / "run_config.yaml", yaml.safe_dump({"model": model | settings, "optimizer": {"adam_eps": 1e-8}}))
    return expected[:, :VOCAB], document("reference/config.json")


@pytest.mark.parametrize(
    ("provider", "member"),
    [
        ("gpt_provider.GPTModelProvider", "qwen3"),
        ("llama.llama_provider.Llama3ModelProvider8B", "llama"),
        ("mistral.mistral_provider.MistralModelProvider", "mistral"),
        ("qwen.qwen_provider.Qwen25ModelProvider1P5B", "qwen2"),
        ("qwen.qwen_provider.Qwen3MoEModelProvider30B_A3B", "qwen3_moe"),
    ],
)
def test_it_stands_in_for_the_arguments(provider, member):
    expected, _ = save(provider, member)
    streamconv.convert("run", "out")
    assert_logits(expected)


def test_a_builders_config_nests_its_settings_and_names_its_activation():
    expected, _ = save("gpt.model_config.BridgeGPTModelConfig", activation_func="silu", transformer_layer_spec=None)
    model = yaml.safe_load((STEP / "run_config.yaml").read_text())["model"]
    outer = {key: model.pop(key) for key in ("_target_", "rotary_base", "vocab_size", "should_pad_vocab")}
    inner = model | {"_target_": f"{MODELS}.transformer_config.TransformerConfig"}
    write(STEP / "run_config.yaml", yaml.safe_dump({"model": outer | {"transformer": inner}}))
    streamconv.convert("run", "out")
    assert_logits(expected)


LLAMA3 = {"use_rope_scaling": True, "rope_scaling_factor": 32.0}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}


@pytest.mark.parametrize(
    ("provider", "trained_with", "settings"),
    [
        ("gpt_provider.GPTModelProvider", LLAMA3, {"rope_scaling": True, "rope_scaling_factor": 32.0}),
        ("llama.llama_provider.Llama32ModelProvider1B", LLAMA3, {"scale_factor": 32.0, **BANDS}),
        (
            "gpt_provider.GPTModelProvider",
            {"rotary_seq_len_interpolation_factor": 4},
            {"seq_len_interpolation_factor": 4.0},
        ),
    ],
)
def test_rope_scaling_is_kept(provider, trained_with, settings):
    expected, _ = save(provider, trained_with=trained_with, **settings)
    streamconv.convert("run", "out")
    assert_logits(expected)
    assert document("out/config.json")["rope_scaling"]["factor"] in settings.values()


def test_a_providers_own_bands_are_kept():
    save("llama.llama_provider.Llama31ModelProvider", scale_factor=8.0, **BANDS | {"old_context_len": 4096})
    assert streamconv.plan("run").config["rope_scaling"].value["original_max_position_embeddings"] == 4096


@pytest.mark.parametrize(
    "code", [{"provider": "mine.MyModelProvider"}, {"transformer_layer_spec": {"_target_": "mine.layer_spec"}}]
)
def test_with_other_code_it_can_contradict_a_config_but_not_replace_one(code):
    expected, config = save(member="mistral", **code)
    with refusal(ConfigError, "mine.") as caught:
        streamconv.convert("run", "out")
    assert caught.value.arguments[0] == "--config"
    with refusal(ConfigError, "sliding_window"):
        streamconv.convert("run", "out", config=config | {"sliding_window": None})
    streamconv.convert("run", "out", config=config)
    assert_logits(expected)


def test_another_activation_is_refused():
    save(activation_func="gelu")
    with refusal(ConfigError, "activation_func", "swiglu"):
        streamconv.convert("run", "out")


def test_the_tokenizer_in_the_steps_folder_is_written():
    save()
    bare_tokenizer(STEP / "tokenizer/tokenizer.json", VOCAB)
    streamconv.convert("run", "out")
    assert Path("out/tokenizer.json").exists()
