"""--text-only, against the multimodal model's own logits for a text."""

import peft
import pytest
import torch
import transformers

import streamconv
from streamconv.errors import ReadOptionError
from tests.support import classes, gguf_files
from tests.support.classes import TOKENS
from tests.support.multimodal import MODELS, TEXT, VISION, randomized
from tests.support.outputs import load, tensors
from tests.support.plain import document, refusal, write
from tests.support.sources import hf_folder

SIGLIP = VISION | {"model_type": "siglip_vision_model"}
CONFIGS = {name: MODELS[name][:2] for name in MODELS} | {
    "llava": (TEXT | {"model_type": "mixtral", "num_local_experts": 4}, SIGLIP),
    "idefics3": (TEXT | {"model_type": "llama"}, VISION),
    "paligemma": (TEXT | {"model_type": "gemma"}, SIGLIP),
}


def multimodal(model_type, **text):
    text, vision = CONFIGS[model_type][0] | text, dict(CONFIGS[model_type][1])
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return randomized(transformers.AutoModelForImageTextToText.from_config(config))


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


@pytest.mark.parametrize("is_a_folder", [True, False])
@pytest.mark.parametrize("model_type", sorted(CONFIGS.keys() - {"mllama", "qwen3_vl_moe"}))
def test_the_text_class_gives_the_same_logits(model_type, is_a_folder):
    model = multimodal(model_type)
    model.save_pretrained("hf")
    torch.save(model.state_dict(), "hf/model.pt")
    source = "hf" if is_a_folder else "hf/model.pt"
    report = streamconv.convert(source, "out", text_only=True).plan.report
    torch.testing.assert_close(logits(load()), logits(model), atol=1e-4, rtol=1e-4)
    assert document("out/config.json").keys().isdisjoint(("text_config", "vision_config"))
    assert not any("language_model" in name for name in tensors())
    assert any("vis" in name for name in report.dropped)
    streamconv.verify(source, "out", text_only=True)
    assert streamconv.diff(source, "out", text_only=True).same


def test_with_an_adapter_and_layers_to_gguf_into_a_module_and_sampled():
    gguf_files.saved_model("qwen3", "text", num_hidden_layers=3)
    config = transformers.LlavaConfig(text_config=load("text").config, vision_config=dict(SIGLIP))
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained("hf")
    gguf_files.save_tokenizer("hf")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained("adapter")
    del model.model.language_model.layers[2]
    options = {"text_only": True, "lora": "adapter", "layers": "0-1"}

    streamconv.convert("hf", "out", **options)
    torch.testing.assert_close(logits(load()), logits(tuned), atol=1e-4, rtol=1e-4)
    streamconv.convert("hf", "out.gguf", **options)
    gguf_files.assert_same_outputs("out.gguf", "out")
    assert streamconv.sample("hf", tokens=0, **options).perplexity == streamconv.sample("out", tokens=0).perplexity
    module = randomized(load())
    streamconv.load_into(module, "hf", **options)
    torch.testing.assert_close(logits(module), logits(load()))


@pytest.mark.parametrize("model_type", ["mllama", "qwen3_vl_moe"])
def test_a_language_model_that_no_auto_class_loads_is_refused(model_type):
    multimodal(model_type).save_pretrained("hf")
    with refusal(ReadOptionError, f"{model_type}_text", "--text-only"):
        streamconv.convert("hf", "out", text_only=True)


@pytest.mark.parametrize("name", ["CLIPModel", "ViTForImageClassification", "WhisperForConditionalGeneration"])
def test_a_model_without_a_language_model_is_refused(name):
    classes.tiny(name).save_pretrained("hf")
    with refusal(ReadOptionError, "--text-only"):
        streamconv.convert("hf", "out", text_only=True)


def test_a_text_model_stays_as_it_is():
    streamconv.convert(hf_folder("llama"), "out", text_only=True)
    assert streamconv.diff("hf", "out").same


def test_a_stored_head_stays_although_the_multimodal_class_ties_by_default():
    text, vision = TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = randomized(transformers.Mistral3ForConditionalGeneration(config))
    model.save_pretrained("hf")
    write("hf/config.json", {key: value for key, value in document("hf/config.json").items() if "tie" not in key})
    streamconv.convert("hf", "out", text_only=True)
    torch.testing.assert_close(logits(load()), logits(model), atol=1e-4, rtol=1e-4)
