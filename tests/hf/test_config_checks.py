"""The config that is written describes the tensors that are written, as the Auto classes read it."""

import pytest
import transformers

import streamconv
from streamconv.errors import MismatchError
from tests.support import classes
from tests.support.models import HEADS, KV_HEADS, LAYERS
from tests.support.outputs import assert_logits, load, logits
from tests.support.plain import document, refusal, write
from tests.support.sources import hf_folder


def edit_config(without=(), **changes):
    config = document("hf/config.json")
    write("hf/config.json", {key: value for key, value in config.items() if key not in without} | changes)


@pytest.mark.parametrize(
    ("architecture", "key"),
    [
        ("llama", "num_key_value_heads"),
        ("llama", "intermediate_size"),
        ("qwen2", "vocab_size"),
        ("gpt2", "n_positions"),
    ],
)
def test_a_size_that_is_omitted_and_that_the_tensors_show_is_written(architecture, key):
    expected = logits(hf_folder(architecture))
    edit_config(without=[key])
    streamconv.convert("hf", "out")
    assert_logits(expected)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("mistral", "num_hidden_layers", LAYERS),
        ("olmo2", "num_attention_heads", HEADS),
        ("starcoder2", "num_attention_heads", HEADS),
        ("gemma", "num_key_value_heads", KV_HEADS),
        ("olmo2", "intermediate_size", 80),
    ],
)
def test_an_omitted_size_whose_default_does_not_fit_is_refused_until_it_is_given(architecture, key, value):
    expected = logits(hf_folder(architecture))
    edit_config(without=[key])
    with refusal(MismatchError, f"--set {key}"):
        streamconv.convert("hf", "out")
    streamconv.convert("hf", "out", set={key: value})
    assert_logits(expected)


def test_an_omitted_key_whose_default_fits_stays_omitted():
    expected = logits(hf_folder("olmo2", num_key_value_heads=HEADS))
    edit_config(without=["num_key_value_heads", "hidden_act"])
    streamconv.convert("hf", "out")
    assert_logits(expected)
    assert "hidden_act" not in document("out/config.json")


@pytest.mark.parametrize(
    ("architecture", "model_type"), [("olmo2", "olmo"), ("gemma", "llama"), ("phi", "phi3"), ("gemma2", "gemma")]
)
def test_the_model_type_must_lead_to_the_class(architecture, model_type):
    expected = logits(hf_folder(architecture, pad_token_id=0))
    edit_config(model_type=model_type)
    with refusal(MismatchError, f"--set model_type={architecture}"):
        streamconv.convert("hf", "out")
    streamconv.convert("hf", "out", set={"model_type": architecture})
    assert_logits(expected)


@pytest.mark.parametrize("retype", [str, float])
def test_numbers_of_another_type_are_written_as_transformers_expects_them(retype):
    expected = logits(hf_folder("llama"))
    edit_config(
        **{
            key: retype(value)
            for key, value in document("hf/config.json").items()
            if key.endswith(("_size", "_range", "_token_id")) and value
        }
    )
    streamconv.convert("hf", "out")
    assert_logits(expected)


def test_a_missing_model_type_is_written():
    expected = logits(hf_folder("olmo2"))
    edit_config(without=["model_type"])
    streamconv.convert("hf", "out")
    assert_logits(expected)


def test_a_language_model_under_its_multimodal_config_is_refused():
    model = classes.tiny("Gemma3ForCausalLM")
    model.save_pretrained("hf")
    transformers.Gemma3Config(text_config=model.config, architectures=["Gemma3ForCausalLM"]).save_pretrained("hf")
    with refusal(MismatchError, "text_config"):
        streamconv.convert("hf", "out")


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text"])
def test_a_list_by_layer_must_have_an_entry_for_each(architecture):
    hf_folder(architecture)
    fewer = {"drop": [f"model.layers.{LAYERS - 1}.*"], "set": {"num_hidden_layers": LAYERS - 1}}
    with refusal(MismatchError, "layer_types", LAYERS, "num_hidden_layers"):
        streamconv.convert("hf", "out", **fewer)
    fewer["set"]["layer_types"] = document("hf/config.json")["layer_types"][:-1]
    streamconv.convert("hf", "out", **fewer)
    assert len(load().model.layers) == LAYERS - 1


def test_a_known_architectures_list_follows_its_count_of_layers():
    hf_folder("qwen3")
    streamconv.convert("hf", "out", drop=[f"model.layers.{LAYERS - 1}.*"], set={"num_hidden_layers": LAYERS - 1})
    assert len(load().model.layers) == LAYERS - 1
