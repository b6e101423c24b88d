"""What `convert` says of a merge, and of a keyword that it does not know."""

import pytest

import streamconv
from tests.support.adapters import adapt
from tests.support.bitsandbytes import quantized_model
from tests.support.numpy_models import bare_tokenizer, random_adapter, random_llama
from tests.support.plain import refusal, write

# As early releases of PEFT write it.
CARD = "The following `bitsandbytes` quantization config was used during training:\n- load_in_8bit: False\n"


def test_only_a_merge_into_an_unquantized_base_warns_of_qlora():
    adapt(quantized_model("LlamaForCausalLM"), target_modules="all-linear")
    for base, count in (("plain", 1), ("in", 0)):
        assert sum("BitsAndBytesConfig" in note for note in streamconv.plan(base, lora="adapter").notes) == count


def test_a_model_card_can_show_a_quantized_base():
    random_adapter(["model.layers.0.self_attn.q_proj"])
    write("adapter/README.md", f"{CARD}- load_in_4bit: False\n")
    streamconv.convert(random_llama(), "merged", lora="adapter")
    write("adapter/README.md", f"{CARD}- load_in_4bit: True\n")
    with refusal(streamconv.ConfigError, "bitsandbytes", "--ignore-key quantization_config"):
        streamconv.convert("hf", "out", lora="adapter")


@pytest.mark.parametrize("options", [{}, {"tokenizer": "own"}])
def test_a_note_says_when_the_adapters_tokenizer_replaces_the_bases(options):
    random_adapter(["model.layers.0.self_attn.q_proj"])
    for folder in (random_llama(), "adapter", "own"):
        bare_tokenizer(f"{folder}/tokenizer.json")
    notes = streamconv.plan("hf", lora="adapter", **options).notes
    assert any("adapter's tokenizer" in note and "tokenizer.json" in note for note in notes) == (not options)


@pytest.mark.parametrize(("keyword", "is_a_typo"), [("dtyp", True), ("adapter", False)])
def test_only_a_near_keyword_is_suggested(keyword, is_a_typo):
    with refusal(streamconv.UsageError, keyword) as caught:
        streamconv.convert("hf", "out", **{keyword: "x"})
    assert ("dtype" in caught.value.advice) == is_a_typo
