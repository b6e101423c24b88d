"""--layers, against the whole model in transformers with the other layers skipped."""

from pathlib import Path

import pytest
import torch
import transformers

import streamconv
from streamconv import ConfigError, UsageError
from streamconv.errors import ReadOptionError
from tests.support import classes, gguf_files
from tests.support.classes import TOKENS
from tests.support.multimodal import TEXT, VISION, randomized
from tests.support.numpy_models import random_adapter, random_llama
from tests.support.outputs import assert_same_bits, load, tensors
from tests.support.plain import document, noted, refusal, write

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 3}
QWENS_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LINEAR = {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")} | {"shared_expert_intermediate_size": 8}
# For each model type: its config, and the keys that older releases of transformers did not save.
MODELS = {
    "llama": ({}, []),
    "gpt2": ({}, []),
    "qwen2": (QWENS_WINDOW, ["layer_types"]),
    "qwen3_moe": (EXPERTS | {"num_experts": 4, "decoder_sparse_step": 2}, []),
    "gemma2": (WINDOW, ["layer_types"]),
    "gemma3_text": (WINDOW | {"sliding_window_pattern": 3}, []),
    "glm4_moe": (ROUTED | {"first_k_dense_replace": 3}, []),
    "smollm3": ({"no_rope_layer_interval": 3}, ["no_rope_layers", "layer_types"]),
    "llama4_text": (
        {
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 24,
            "num_local_experts": 2,
            "attention_chunk_size": 3,
        },
        ["no_rope_layers", "layer_types", "moe_layers"],
    ),
    "qwen3_next": (EXPERTS | LINEAR | {"num_experts": 4}, ["layer_types"]),
    "granitemoehybrid": (
        {
            "layer_types": ["mamba", "attention", "mamba"] * 2,
            "mamba_n_heads": 4,
            "mamba_d_state": 4,
            "mamba_chunk_size": 8,
        },
        [],
    ),
    "gpt_neo": ({"attention_types": [[["global", "local"], 3]], "window_size": 3, "num_layers": 6}, []),
    "exaone4": (WINDOW | {"sliding_window_pattern": "LLG", "layer_types": [SLIDING, SLIDING, FULL] * 2}, []),
    "cohere2": (WINDOW | {"layer_switch": 4, "order_of_interleaved_layers": "local_attn_first"}, ["layer_types"]),
    "lfm2": ({"full_attn_idxs": [2, 5]}, ["layer_types"]),
}


def saved(model_type, folder="hf", absent=(), **values):
    sizes = TEXT | {"num_hidden_layers": 6}
    if model_type == "gpt2":
        sizes = {key: sizes[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")}
    config = transformers.AutoConfig.for_model(model_type, **sizes | values)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    write(f"{folder}/config.json", {k: v for k, v in document(f"{folder}/config.json").items() if k not in absent})
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS, use_cache=False).logits


def with_only(model, kept, layers=None):
    """The logits of the model, while each other layer passes its input on."""
    layers = layers or next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for number, layer in enumerate(layers):
        if number not in kept:
            layer.register_forward_hook(lambda _, given, out: (given[0], *out[1:]) if type(out) is tuple else given[0])
    return logits(model)


@pytest.mark.parametrize("model_type", MODELS)
def test_each_kept_layer_computes_what_it_did(model_type):
    values, absent = MODELS[model_type]
    model = saved(model_type, absent=absent, **values)
    streamconv.convert("hf", "out", layers="0,2-3,5", tokenizer="none")
    torch.testing.assert_close(logits(load()), with_only(model, [0, 2, 3, 5]), atol=1e-4, rtol=1e-4)
    streamconv.verify("hf", "out", layers=[0, 2, 3, 5], tokenizer="none")
    assert streamconv.diff("hf", "out", layers="{0,2-3,5}").same


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3_moe"])
def test_a_model_that_is_read_through_its_layout(model_type):
    model = saved(model_type, **MODELS[model_type][0])
    streamconv.convert("hf", "out", layers="1-2,4", from_="hf", tokenizer="none")
    torch.testing.assert_close(logits(load()), with_only(model, [1, 2, 4]), atol=1e-4, rtol=1e-4)


def test_from_a_trainers_layout():
    model = saved("llama")
    streamconv.convert("hf", "megatron", to="megatron")
    streamconv.convert("megatron", "out", layers="1,4")
    torch.testing.assert_close(logits(load()), with_only(model, [1, 4]), atol=1e-4, rtol=1e-4)


def test_layers_may_be_reordered_and_repeated():
    model, order = saved("qwen2", **QWENS_WINDOW), [4, 0, 4, 1]
    notes = streamconv.convert("hf", "out", layers=order).plan.notes
    model.model.layers = torch.nn.ModuleList(model.model.layers[layer] for layer in order)
    model.config.layer_types = [model.config.layer_types[layer] for layer in order]
    torch.testing.assert_close(logits(load()), logits(model), atol=1e-4, rtol=1e-4)
    assert noted(notes, "config", "max_window_layers")


def test_a_multimodal_model_keeps_its_vision_tower_of_the_same_depth():
    config = transformers.Gemma3Config(
        text_config=TEXT | {"num_hidden_layers": 3}, vision_config=VISION | {"num_hidden_layers": 3}
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained("hf")
    streamconv.convert("hf", "out", layers="0,2")
    towers = [{name: t for name, t in tensors(folder).items() if "vision" in name} for folder in ("out", "hf")]
    assert_same_bits(*towers)
    torch.testing.assert_close(logits(load()), with_only(model, [0, 2], model.model.language_model.layers))


def test_a_layer_that_predicts_drafts_follows_the_kept_ones():
    saved("glm4_moe", **ROUTED)
    write("hf/config.json", document("hf/config.json") | {"num_hidden_layers": 5, "num_nextn_predict_layers": 1})
    streamconv.convert("hf", "out", layers="0,3")
    name = "model.layers.{}.input_layernorm.weight"
    assert [tensors()[name.format(n)].tolist() for n in range(3)] == [
        tensors("hf")[name.format(n)].tolist() for n in (0, 3, 5)
    ]


def test_an_adapter_is_merged_by_the_sources_numbers():
    random_llama()
    random_adapter([f"model.layers.{layer}.mlp.up_proj" for layer in range(2)])
    streamconv.convert("hf", "merged", lora="adapter")
    report = streamconv.convert("hf", "out", lora="adapter", layers=1).plan.report
    name = "model.layers.{}.mlp.up_proj.weight"
    assert torch.equal(tensors()[name.format(0)], tensors("merged")[name.format(1)])
    assert report.dropped["model.layers.0.mlp.down_proj.weight"] == "--layers"


def test_to_gguf_into_a_module_and_sampled():
    gguf_files.saved_model("qwen3", num_hidden_layers=4)
    streamconv.convert("hf", "out", layers="3,1")
    streamconv.convert("hf", "out.gguf", layers="3,1")
    gguf_files.assert_same_outputs("out.gguf", "out")
    assert streamconv.sample("hf", layers="3,1", tokens=0).perplexity == streamconv.sample("out", tokens=0).perplexity
    module = randomized(load())
    streamconv.load_into(module, "hf", layers="3,1")
    torch.testing.assert_close(logits(module), logits(load()))


@pytest.mark.parametrize(
    ("model_type", "values", "layers", "names"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "0,2", ["scale_attn_by_inverse_layer_idx"]),
        ("diffllama", {}, "1-2", ["diffllama"]),
        ("minimax", {"num_local_experts": 2}, "0-1", ["minimax", "--layers"]),
        ("glm4_moe", ROUTED, "3,0", ["first_k_dense_replace"]),
        ("llama", {"skipped_layers": [1]}, "1-2", ["skipped_layers"]),
    ],
)
def test_a_role_that_no_config_can_record_is_refused(model_type, values, layers, names):
    saved(model_type, **values)
    for destination in ("out", "out.pt"):
        with refusal(ConfigError, *names):
            streamconv.convert("hf", destination, layers=layers, tokenizer="none")


def test_the_first_layers_keep_their_numbers():
    model = saved("gpt2", scale_attn_by_inverse_layer_idx=True)
    streamconv.convert("hf", "out", layers=range(3), tokenizer="none")
    torch.testing.assert_close(logits(load()), with_only(model, range(3)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("T5ForConditionalGeneration", 0), ("AlbertForMaskedLM", 0), ("ModernBertForMaskedLM", 1), ("BertModel", 2)],
)
def test_layers_that_cannot_be_chosen(name, layers):
    classes.tiny(name).save_pretrained("hf")
    with refusal(ReadOptionError, "--layers"):
        streamconv.convert("hf", "out", layers=layers)


def test_a_class_with_code_of_its_own_needs_unchecked():
    random_llama()
    own = {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}
    write("hf/config.json", document("hf/config.json") | own)
    Path("hf/mine.py").touch()
    with refusal(ReadOptionError, "--unchecked"):
        streamconv.convert("hf", "out", layers=1)
    streamconv.convert("hf", "out", layers=1, unchecked=True)
    assert document("out/config.json")["num_hidden_layers"] == 1


@pytest.mark.parametrize("layers", ["", "3-1", "-1", "1,,2", "first", "0-99999999", [], [1.5]])
def test_what_is_no_list_of_layers(layers):
    with refusal(UsageError, "--layers"):
        streamconv.plan("hf", layers=layers)
