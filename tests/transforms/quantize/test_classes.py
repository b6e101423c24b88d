"""Which modules --quantize fp8 takes, against the real classes and the loaders' own rules for their lists."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.utils import match_named_modules
from transformers.models.auto import modeling_auto
from transformers.quantizers import AutoHfQuantizer

import streamconv
from streamconv.errors import ReadOptionError, StreamconvError
from streamconv.hf import catalogue
from tests.support import classes, multimodal
from tests.support.fp8 import first_output, quantized_names, rounded
from tests.support.hollow import hollow_safetensors
from tests.support.numpy_models import edit_model, random_llama
from tests.support.plain import document

FORMS = ["fp8", "fp8-block"]
TEXT = {"input_ids": classes.TOKENS[:, :3]}
ATTENTION, MLP = "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"
# For each class, the last parts of the names of the stored modules that are quantized.
LEAVES = {
    "Qwen2ForCausalLM": f"{ATTENTION} {MLP}",  # whose head is tied
    "Phi3ForCausalLM": "qkv_proj o_proj gate_up_proj down_proj",
    "GPTBigCodeForCausalLM": "c_attn c_proj c_fc",  # GPT-2's names, for linear layers
    "MixtralForCausalLM": f"{ATTENTION} w1 w2 w3",
    "DeepseekV3ForCausalLM": f"q_proj kv_a_proj_with_mqa kv_b_proj o_proj {MLP}",
    "GptOssForCausalLM": ATTENTION,  # whose experts stay stacked
    "BertForMaskedLM": "query key value dense",
    "T5ForConditionalGeneration": "q k v o wi_0 wi_1",  # whose `wo` is kept in float32
    "LlavaForConditionalGeneration": f"{ATTENTION} {MLP}",
}


def assert_loads(loader, inputs):
    """transformers gives the outputs that it gives for the dequantized folder."""
    streamconv.convert("out", "dequantized", dtype="fp32", overwrite=True)
    wanted = first_output(loader, "dequantized", inputs)
    torch.testing.assert_close(first_output(loader, "out", inputs), wanted, atol=1e-4, rtol=1e-4)


def given_scales(model, settings):
    """The names of the modules that transformers expects scales for, on a GPU, where it does not dequantize."""
    if settings["quant_method"] == "compressed-tensors":
        return {name for name, _ in match_named_modules(model, ["Linear"], settings["ignore"])}
    AutoHfQuantizer.from_config(settings, pre_quantized=True)._process_model_before_weight_loading(model)
    return {name.rpartition(".")[0] for name, _ in model.named_parameters() if name.endswith("_scale_inv")}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LEAVES)
def test_transformers_loads_each_kind_of_class(name, form):
    classes.tiny(name).save_pretrained("hf")
    streamconv.convert("hf", "out", quantize=form)
    assert {each.rpartition(".")[2] for each in quantized_names()} == set(LEAVES[name].split())
    assert not any("vision" in each or "cls." in each for each in quantized_names())
    assert_loads(getattr(transformers, name), classes.CLASSES[name][1])


def saved_multimodal(model_type):
    text, vision, _ = multimodal.MODELS[model_type]
    config = transformers.AutoConfig.for_model(model_type, text_config=dict(text), vision_config=dict(vision))
    model = multimodal.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained("hf")
    return model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "llama4", "gemma3", "qwen3_vl_moe"])
def test_a_multimodal_model_keeps_its_tower_and_loads_whole_or_as_text(model_type, form):
    saved_multimodal(model_type)
    streamconv.convert("hf", "out", quantize=form)
    assert all("language_model" in name for name in quantized_names())
    assert streamconv.diff("hf", "out", quantize=form).same
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained("hf"))
    with_scales = given_scales(model, document("out/config.json")["quantization_config"])
    dense = [
        {name.partition("layers.")[2] for name in names if ".experts" not in name}
        for names in (with_scales, quantized_names())
    ]
    assert dense[0] == dense[1] and all("language_model" in name for name in with_scales)
    for loader in filter(None, ("AutoModelForImageTextToText", multimodal.MODELS[model_type][2])):
        assert_loads(getattr(transformers, loader), TEXT)


def test_llama_4s_experts_are_taken_apart_by_channel():
    model = saved_multimodal("llama4")
    streamconv.convert("hf", "out", quantize="fp8")
    for name, parameter in model.language_model.named_parameters():
        if ".experts." in name:
            parameter.data = rounded(parameter.data.mT, "fp8").mT
        elif name.endswith("_proj.weight"):
            parameter.data = rounded(parameter.data, "fp8")
    found = first_output(transformers.AutoModelForImageTextToText, "out", TEXT)
    torch.testing.assert_close(found, model(**TEXT)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "form"), [("FalconForCausalLM", "fp8-block"), ("Dinov2Model", "fp8")])
def test_a_class_that_transformers_cannot_load_so_is_refused(name, form):
    classes.tiny(name).save_pretrained("hf")
    with pytest.raises(ReadOptionError):
        streamconv.convert("hf", "out", quantize=form)


def test_a_class_with_its_own_code_goes_by_its_names():
    edit_model(random_llama(), model_type="mine", architectures=["MineForCausalLM"])
    streamconv.convert("hf", "out", quantize="fp8")
    assert len(quantized_names()) == 14
    with_own_head = torch.nn.ModuleDict({"output": torch.nn.Linear(1, 1)})
    assert not given_scales(with_own_head, document("out/config.json")["quantization_config"])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_fifth_of_the_language_models_expect_scales_for_just_the_quantized_modules(form):
    """Each class is built at its default sizes on the meta device, and planned from a file without data."""
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    checked, wrong = 0, {}
    for name in sorted({name for mapping in mappings for name in mapping.values()})[FORMS.index(form) :: 5]:
        model_class = getattr(transformers, name)
        try:
            config = model_class.config_class(architectures=[name])
            for key in vars(config.get_text_config()).keys() & {"num_experts", "num_local_experts", "n_routed_experts"}:
                setattr(config.get_text_config(), key, 2)
            with torch.device("meta"):
                model = model_class(config)
        except Exception:  # its defaults build nothing
            continue
        model.config.save_pretrained(name)
        hollow_safetensors(f"{name}/model.safetensors", {key: each.shape for key, each in model.state_dict().items()})
        try:
            plan = streamconv.plan(name, quantize=form, tokenizer="none")
        except StreamconvError:
            continue
        finally:
            Path(name, "model.safetensors").unlink()
        written = json.loads(next(file.source for file in plan.side_files if file.name == "config.json"))
        codes = [tensor.name for tensor in plan.tensors if tensor.dtype.code == "F8_E4M3"]
        binding = catalogue.bind(name, written, dict.fromkeys(codes, (1, 1)))
        ours = {binding.name_of(key).removesuffix(".weight") for key in codes if ".experts." not in key}
        theirs = {key for key in given_scales(model, written["quantization_config"]) if not key.endswith(".experts")}
        if differing := ours ^ theirs:
            wrong[name] = min(differing)
        checked += 1
    assert not wrong and checked > 30
