"""Multimodal folders that store no head: refused unless it is tied, or they are base models."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import MismatchError
from tests.support.classes import TOKENS
from tests.support.multimodal import MROPE, QWEN_VISION, TEXT, VISION, randomized
from tests.support.plain import document, refusal, write

TIED = "tie_word_embeddings"
LLAVA = (TEXT | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"})
PARTS = {
    "gemma3": (TEXT, VISION),
    "llava": LLAVA,
    "llava_next": LLAVA,
    "idefics3": (LLAVA[0], VISION),
    "qwen2_5_vl": (TEXT | MROPE, QWEN_VISION),
}


def without_a_head(model_type, whole, text, auto=transformers.AutoModelForImageTextToText):
    """A folder whose config has these ties, for the whole and for its text part. None leaves the key out."""
    own, vision = PARTS[model_type]
    config = transformers.AutoConfig.for_model(model_type, text_config=dict(own), vision_config=dict(vision))
    randomized(auto.from_config(config)).save_pretrained("hf")
    state = {name: tensor for name, tensor in load_file("hf/model.safetensors").items() if "lm_head" not in name}
    save_file(state, "hf/model.safetensors", {"format": "pt"})
    saved = document("hf/config.json")
    for part, value in ((saved, whole), (saved["text_config"], text)):
        part.pop(TIED, None)
        part.update({} if value is None else {TIED: value})
    write("hf/config.json", saved)


def loaded(folder):
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    return model, list(info["missing_keys"])


@pytest.mark.parametrize(
    ("model_type", "whole", "text"),
    [*((each, False, False) for each in PARTS), ("gemma3", False, True), ("llava", None, None)],
)
def test_an_untied_head_is_required(model_type, whole, text):
    without_a_head(model_type, whole, text)
    assert loaded("hf")[1] == ["lm_head.weight"]
    with refusal(MismatchError, "lm_head.weight", "--unchecked"):
        streamconv.convert("hf", "out")
    assert "unchecked" in streamconv.plan("hf", unchecked=True).result[0]


def test_the_class_may_be_named_in_the_text_part():
    without_a_head("qwen2_5_vl", False, False)
    config = document("hf/config.json")
    config["text_config"]["architectures"] = config.pop("architectures")
    write("hf/config.json", config)
    with refusal(MismatchError, "lm_head.weight"):
        streamconv.plan("hf")


@pytest.mark.parametrize(
    ("model_type", "whole", "text"),
    [*((each, None, True) for each in PARTS), ("gemma3", None, None), ("llava", False, True)],
)
def test_a_tie_by_default_or_in_the_text_part_is_enough(model_type, whole, text):
    without_a_head(model_type, whole, text)
    assert "ForConditionalGeneration" in streamconv.convert("hf", "out").plan.result[0]
    model, missing = loaded("out")
    assert not missing
    assert torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("model_type", PARTS)
def test_a_base_model_needs_no_head(model_type):
    without_a_head(model_type, False, False, transformers.AutoModel)
    assert document("hf/config.json")["architectures"][0] in streamconv.plan("hf").result[0]
