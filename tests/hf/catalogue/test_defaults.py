"""The catalogue's defaults, with transformers' own config classes as the oracle."""

import dataclasses

import pytest
import torch
import transformers

from streamconv.architectures import ARCHITECTURES
from streamconv.hf import catalogue
from streamconv.hf.catalogue.reader import config_defaults, entry_of

# Their configs declare a key as None and fill it in: with a constant, or from another key.
FILLED_IN = ["blt", "falcon_h1", "mllama_text_model", "nemotron_h", "qwen3_moe", "textnet", "udop", "zamba2"]
DERIVED = [
    ("T5ForConditionalGeneration", "num_decoder_layers", "num_layers"),
    ("MT5Model", "num_decoder_layers", "num_layers"),
    ("HrmTextForCausalLM", "num_layers_per_stack", "num_hidden_layers"),
    ("xLSTMForCausalLM", "num_blocks", "num_hidden_layers"),
    ("LlamaForCausalLM", "num_key_value_heads", "num_attention_heads"),
]


@pytest.mark.parametrize("model_type", [*FILLED_IN, "dory", "llama", "t5"])
def test_stating_a_default_is_the_same_as_omitting_it(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    values = config_defaults(model_type).values
    if model_type in FILLED_IN:
        assert any(
            field.default is None and values[field.name] is not None for field in dataclasses.fields(config_class)
        )
    stated = {key: value for key, value in values.items() if value is not None}
    assert config_class(**stated).to_json_string(use_diff=False) == config_class().to_json_string(use_diff=False)


@pytest.mark.parametrize(("model_class", "key", "leader"), DERIVED)
def test_a_derived_default_is_not_recorded_as_a_constant(model_class, key, leader):
    model_type = catalogue.type_of_class(model_class)
    config = {"model_type": model_type, "architectures": [model_class], leader: 4}
    assert catalogue.default_of(config, key) == getattr(transformers.CONFIG_MAPPING[model_type](**{leader: 4}), key)
    assert key not in entry_of(model_class).defaults
    assert config_defaults(model_type).values[key] is None


def test_a_t5_config_may_omit_its_decoder_layers_as_t5_base_does():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_heads": 2, "num_layers": 3}
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    config = sizes | {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    found = catalogue.fit(config, shapes, library=True, quantized=False)
    assert [*found.missing, *found.unexpected, *found.wrong_shape, *found.conflicts] == []


@pytest.mark.parametrize("name", [name for name, each in ARCHITECTURES.items() if "rope_theta" in each.fields])
def test_an_architectures_rope_defaults_are_those_of_transformers(name):
    fields, table = ARCHITECTURES[name].fields, transformers.CONFIG_MAPPING[name]().rope_parameters
    if "sliding_attention" in table:
        table = table["full_attention"] | {"rope_local_base_freq": table["sliding_attention"]["rope_theta"]}
    keys = [key for key in ("rope_theta", "rope_local_base_freq", "partial_rotary_factor") if key in fields]
    assert {key: fields[key].transformers for key in keys} == {key: table[key] for key in keys}


def test_a_size_that_the_catalogue_could_not_vary_is_not_required():
    assert "head_dim" in entry_of("Qwen4ForCausalLM").unvaried
    config = transformers.Qwen4ForCausalLM.config_class(head_dim=128, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.Qwen4ForCausalLM(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    values = config.to_dict() | {"architectures": ["Qwen4ForCausalLM"]}
    assert not catalogue.fit(values, shapes, library=True, quantized=False).fault_count
    assert catalogue.fit(values | {"vocab_size": 7}, shapes, library=True, quantized=False).fault_count
