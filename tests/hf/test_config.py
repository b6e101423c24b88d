"""`HfConfig`: what a config.json says of its class, and the edits that are made to it."""

import copy

import pytest
from msgspec import UNSET

from streamconv.architectures.llama import LLAMA
from streamconv.core.dtypes import BF16
from streamconv.errors import ConfigError
from streamconv.hf.config import HfConfig, normalized
from streamconv.hf.quirks import Quirk
from tests.support.plain import refusal
from tests.support.trial_ops import normal, stored

OF_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 48, "num_attention_heads": 6}
MULTIMODAL = {
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "dtype": "float32"},
    "vision_config": {"model_type": "siglip_vision_model"},
}


def test_an_edit_gives_a_copy_and_keeps_the_order_of_keys():
    config = HfConfig(a=1, b=2, c=3)
    edited = (config | {"d": 4, "a": 0}).without("b", "absent")
    assert (type(edited), list(edited.items())) == (HfConfig, [("a", 0), ("c", 3), ("d", 4)])
    assert config == {"a": 1, "b": 2, "c": 3}


def test_its_class_and_its_model_type_are_read_separately():
    config = HfConfig(model_type="mistral", architectures=["LlamaForCausalLM"])
    assert (config.model_type, config.model_class, config.type_of_its_class) == ("mistral", "LlamaForCausalLM", "llama")
    assert HfConfig(architectures=["Mine"]).type_of_its_class is None
    assert (config.has_custom_code, (config | {"auto_map": {}}).has_custom_code) == (False, True)


@pytest.mark.parametrize("value", [None, 3, [], [3]])
def test_a_value_of_the_wrong_type_names_nothing(value):
    config = HfConfig(model_type=value, architectures=value, text_config=value)
    assert (config.model_type, config.model_class, config.text, config.model_types) == (None, None, None, set())


def test_nested_configs_are_found_at_any_depth():
    config = HfConfig(model_type="mine", thinker_config=MULTIMODAL)
    paths = ["", "thinker_config.", "thinker_config.text_config.", "thinker_config.vision_config."]
    assert [path for path, _ in config.walk()] == paths
    assert config.model_types == {"mine", "gemma3", "gemma3_text", "siglip_vision_model"}
    assert config.quirks == {Quirk.SCALES_EMBEDDING}
    assert config.submodels()["thinker_config"].text.model_type == "gemma3_text"


def test_an_omitted_key_has_its_classs_default():
    config = HfConfig(OF_LLAMA)
    assert (config.default("rms_norm_eps"), config.default("mine")) == (1e-6, UNSET)
    assert config.omitted["vocab_size"] == 32000
    assert "hidden_size" not in config.omitted


def test_a_cast_is_recorded_under_both_keys_and_only_in_submodels_that_have_a_dtype():
    config = HfConfig(copy.deepcopy(MULTIMODAL))
    both = {"torch_dtype": "bfloat16", "dtype": "bfloat16"}
    assert config.with_dtype(BF16) == MULTIMODAL | both | {"text_config": MULTIMODAL["text_config"] | both}
    assert config == MULTIMODAL


@pytest.mark.parametrize("architecture", [None, LLAMA])
def test_set_changes_a_stated_or_an_omitted_key_and_refuses_any_other(architecture):
    config, changes = HfConfig(OF_LLAMA), {"hidden_size": 96, "rms_norm_eps": 0.5}
    assert config.with_overrides(changes, architecture).items() >= (OF_LLAMA | changes).items()
    assert config == OF_LLAMA
    with refusal(ConfigError, "hiden_size", "hidden_size"):
        config.with_overrides({"hiden_size": 96}, architecture)


def test_set_reaches_a_nested_key_and_both_spellings_of_rope():
    changed = HfConfig(MULTIMODAL).with_overrides({"vision_config.patch_size": 7}, None)
    assert changed["vision_config"] == MULTIMODAL["vision_config"] | {"patch_size": 7}
    config = HfConfig(OF_LLAMA, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    changed = config.with_overrides({"rope_theta": 5.0}, None)
    assert changed["rope_theta"] == changed["rope_parameters"]["rope_theta"] == 5


def test_only_a_missing_model_type_is_taken_from_the_class():
    assert HfConfig(OF_LLAMA).without("model_type").with_model_type() == OF_LLAMA
    assert HfConfig(OF_LLAMA, model_type="mine").with_model_type().model_type == "mine"
    assert HfConfig(architectures=["Mine"]).with_model_type().model_type is None


def test_a_number_gets_the_type_that_its_key_implies():
    typed = {"hidden_size": "48", "n_layer": 2.0, "rms_norm_eps": "1e-5", "name": "7", "inner": {"head_dim": 8.0}}
    plain = {"hidden_size": 48, "n_layer": 2, "rms_norm_eps": 1e-5, "name": "7", "inner": {"head_dim": 8}}
    assert repr(HfConfig(typed).with_plain_numbers()) == repr(plain)


@pytest.mark.parametrize(
    ("quantized", "overridden", "dtype"),
    [(False, [], "float32"), (True, [], "bfloat16"), (False, ["dtype"], "bfloat16")],
)
def test_a_config_joined_with_tensors_gets_their_dtype_and_loses_fsdps_class(quantized, overridden, dtype):
    config = HfConfig(architectures=["FSDPLlamaForCausalLM"], dtype="bfloat16")
    fixed = normalized(config, {"w": stored("w", normal(3))}, quantized=quantized, overridden=overridden)
    assert fixed == {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": dtype}
