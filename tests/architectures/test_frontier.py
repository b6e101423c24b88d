"""DeepSeek-V3, GLM-4.5, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3 go through every verb and transform."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import streamconv
from streamconv.core.rope_spec import linear_scaling, llama3_scaling
from streamconv.errors import ConfigError, DataError, LayoutError, MismatchError
from tests.support.frontier import MODEL_TYPES, loaded_logits, logits_of, tiny, with_mtp
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import raised

WITH_MTP = MODEL_TYPES[:5]


def as_megatron(model_type, **settings):
    model = tiny(model_type, **settings)
    model.save_pretrained("hf")
    if model_type in WITH_MTP:
        with_mtp(Path("hf"))
    streamconv.convert("hf", "megatron", to="megatron")
    return model


def assert_logits(model, folder="out"):
    torch.testing.assert_close(loaded_logits(folder), logits_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_trainers_checkpoint_is_the_model_that_it_was_made_from(model_type, tiny_tiles):
    model = as_megatron(model_type)
    streamconv.convert("megatron", "out")
    streamconv.verify("megatron", "out")
    assert_logits(model)
    torch.testing.assert_close(tensors(), tensors("hf"))
    assert streamconv.diff("hf", "megatron", tolerance=1e-6).same
    assert streamconv.diff("out", "hf", tolerance=1e-6).same
    assert not streamconv.diff("megatron", "hf", tolerance=1e-6, set={"rope_theta": 123.0}).same

    streamconv.convert("megatron", "again", to="megatron")
    torch.testing.assert_close(tensors("again"), tensors("megatron"))


@pytest.mark.parametrize("source", ["hf", "megatron"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_load_into_fills_a_transformers_module(model_type, source):
    model, module = as_megatron(model_type), tiny(model_type, seed=5)
    streamconv.load_into(module, source)
    torch.testing.assert_close(module.state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_fewer_layers_are_the_same_from_either_source(model_type):
    as_megatron(model_type)
    streamconv.convert("hf", "expected", layers="1-2")
    streamconv.convert("megatron", "out", layers="1-2")
    torch.testing.assert_close(loaded_logits("out"), loaded_logits("expected"), atol=1e-4, rtol=1e-4)
    streamconv.convert("megatron", "again", layers="1-2", to="megatron")
    assert streamconv.diff("again", "expected", tolerance=1e-6).same


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_next", "qwen3_5_text"])
def test_an_adapter_merges_into_a_fused_tensor(model_type):
    model = as_megatron(model_type)
    modules = ["q_proj", "kv_b_proj", "in_proj_qkvz", "in_proj_qkv"]
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=modules, init_lora_weights=False))
    adapted.save_pretrained("adapter")
    streamconv.convert("megatron", "out", lora="adapter")
    assert_logits(adapted)


@pytest.mark.parametrize(
    "settings",
    [
        {"q_lora_rank": None, "rope_scaling": None},
        {"n_shared_experts": 0},
        {"rope_interleave": None},
        {"first_k_dense_replace": 0, "tie_word_embeddings": True},
        {"first_k_dense_replace": 5},
    ],
    ids=str,
)
def test_deepseeks_optional_parts(settings):
    keys = '[config]\nrope_interleave = "pairs"'
    Path("mine.toml").write_text(f'architecture = "deepseek_v3"\nextends = "megatron-deepseek-v3"\n{keys}')
    model = tiny("deepseek_v3", **settings)
    model.save_pretrained("hf")
    streamconv.convert("hf", "theirs", to="mine.toml")
    assert all(tensor.numel() for tensor in tensors("theirs").values())
    streamconv.convert("theirs", "out")
    assert_same_bits(tensors(), tensors("hf"))
    assert_logits(model)


@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_qwen_with_one_kind_of_attention(kind):
    model = tiny("qwen3_5_text", layer_types=[kind] * 3, use_cache=False)
    model.save_pretrained("hf")
    streamconv.convert("hf", "megatron", to="megatron")
    streamconv.convert("megatron", "out")
    torch.testing.assert_close(tensors(), tensors("hf"))


def test_gpt_oss_with_plain_rope_does_not_get_yarn():
    model = as_megatron("gpt_oss", rope_scaling={"rope_type": "default"})
    streamconv.convert("megatron", "out")
    assert_logits(model)


def test_a_selection_bias_is_float32_however_it_was_stored():
    tiny("glm4_moe").bfloat16().save_pretrained("hf")
    streamconv.convert("hf", "megatron", to="megatron")
    streamconv.convert("megatron", "out", dtype="fp16")
    wide = {name for name, tensor in tensors().items() if tensor.dtype != torch.float16}
    assert wide == {f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in (1, 2)}


def test_a_multi_token_layer_with_an_embedding_of_its_own_is_not_given_the_shared_one():
    tiny("deepseek_v3").save_pretrained("hf")
    state = with_mtp(Path("hf"))
    state["model.layers.3.embed_tokens.weight"] += 1
    save_file(state, "hf/model.safetensors")
    with raised(DataError, "layers.3.embed_tokens"):
        streamconv.convert("hf", "megatron", to="megatron")
    streamconv.convert("hf", "megatron", to="megatron", drop="model.layers.3.*")
    assert not any(name.startswith("mtp") for name in tensors("megatron"))


@pytest.mark.parametrize(
    ("model_type", "wrong"),
    [
        ("deepseek_v3", {"num_attention_heads": 2}),
        ("deepseek_v3", {"n_group": 3}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("glm4_moe", {"n_shared_experts": 1}),
        ("glm4_moe", {"partial_rotary_factor": 0.45}),
        ("qwen3_next", {"linear_num_key_heads": 4}),
        ("qwen3_next", {"layer_types": ["full_attention"] * 3}),
        ("gemma3_text", {"layer_types": ["full_attention"]}),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_tensors_is_refused_by_its_key(model_type, wrong):
    as_megatron(model_type)
    with raised(MismatchError, next(iter(wrong))):
        streamconv.plan("megatron", "out", set=wrong)


def test_deepseeks_config_tells_servers_how_to_route():
    as_megatron("deepseek_v3")
    streamconv.convert("megatron", "out")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["scoring_func"], config["topk_method"], config["num_nextn_predict_layers"]) == (
        "sigmoid",
        "noaux_tc",
        1,
    )


@pytest.mark.parametrize("table", [{"rope_type": "default"}, llama3_scaling(2.0, context=64)], ids=["plain", "scaled"])
def test_multimodal_rope_is_plain_rope_for_text(table):
    sections = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    model = as_megatron("qwen3_5_text", rope_scaling=table | sections)
    streamconv.convert("megatron", "out", config="hf")
    assert_logits(model)
    assert streamconv.diff("hf", "megatron", tolerance=1e-6).same


def test_a_token_id_that_nothing_gives_is_no_difference():
    as_megatron("gemma3_text", pad_token_id=None)
    streamconv.convert("megatron", "out")
    assert streamconv.diff("megatron", "out").same


def test_gemma_refuses_one_rope_table_for_all_layers():
    as_megatron("gemma3_text")
    config = json.loads(Path("hf/config.json").read_text())
    Path("hf/config.json").write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 100.0}}))
    with raised(ConfigError, "rope_parameters"):
        streamconv.plan("hf", "again", to="megatron")


@pytest.mark.parametrize(
    ("keys", "same"),
    [
        ({"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "code.DeepseekV3ForCausalLM"}}, True),
        ({"ep_size": 1, "seq_aux": True}, True),
        ({"auto_map": {"AutoModelForCausalLM": "code.AnotherForCausalLM"}}, False),
        ({"scoring_func": "softmax"}, False),
    ],
    ids=str,
)
def test_diff_counts_only_those_of_a_releases_keys_that_may_compute(keys, same):
    as_megatron("deepseek_v3")
    Path("hf/code.py").touch()
    Path("hf/config.json").write_text(json.dumps(json.loads(Path("hf/config.json").read_text()) | keys))
    assert streamconv.diff("hf", "megatron", ignore_key="code.py").same is same


@pytest.mark.parametrize(
    "settings",
    [{"num_experts_per_tok": 3}, {"norm_topk_prob": False}, {"num_experts_per_tok": 1, "topk_group": 4}],
    ids=str,
)
def test_a_router_that_megatron_would_run_otherwise_is_not_written_for_it(settings):
    tiny("glm4_moe", **settings).save_pretrained("hf")
    with raised(LayoutError, "Megatron"):
        streamconv.plan("hf", "out", to="megatron")


def test_a_scaling_without_a_type_is_not_taken_for_none():
    as_megatron("deepseek_v3")
    config = json.loads(Path("megatron/args.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"rope_scaling": {"factor": 40}}))
    with raised(MismatchError, "rope_type"):
        streamconv.plan("megatron", "out", config="config.json")


@pytest.mark.parametrize(
    ("layout", "settings"),
    [("torchtitan-deepseek-v3", {}), ("megatron-deepseek-v3", {"rope_scaling": linear_scaling(2.0)})],
)
def test_a_copy_of_a_trainers_layout_refuses_the_rope_that_the_trainer_lacks(layout, settings):
    tiny("deepseek_v3", **settings).save_pretrained("hf")
    Path("copy.toml").write_text(streamconv.layouts(layout))
    with raised((ConfigError, LayoutError), "rope_scaling"):
        streamconv.plan("hf", "out", to="copy.toml")
