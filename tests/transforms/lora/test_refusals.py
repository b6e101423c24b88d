"""What cannot be merged rightly is refused by name."""

import os
import shlex

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, DataError, MismatchError, ReadOptionError, SourceError, UsageError
from tests.support.adapters import adapt, rewrite_tensors, set_in_config, write_adapter
from tests.support.classes import VOCAB, tiny
from tests.support.plain import command, mentions, refusal, write

Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(autouse=True)
def base_and_adapter():
    model = tiny("MistralForCausalLM")
    model.save_pretrained("base")
    adapt(model, target_modules=["q_proj"])


def assert_refused(kind, *names, source="base", lora="adapter"):
    with refusal(kind, *names):
        streamconv.convert(source, "out", lora=lora)


@pytest.mark.parametrize(
    ("values", "kind", "names"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, ConfigError, ["pissa_niter_4", "path_initial_model"]),
        ({"init_lora_weights": "OLoRA"}, ConfigError, ["init_lora_weights", "OLoRA"]),
        ({"init_lora_weights": "loftq"}, ConfigError, ["init_lora_weights", "loftq"]),
        ({"init_lora_weights": "novel"}, ConfigError, ["init_lora_weights", "novel"]),
        ({"peft_type": "ADALORA"}, ConfigError, ["peft_type", "ADALORA"]),
        ({"peft_type": None}, ConfigError, ["peft_type"]),
        ({"layer_replication": [[0, 2], [1, 2]]}, ConfigError, ["layer_replication"]),
        ({"alora_invocation_tokens": [1]}, ConfigError, ["alora_invocation_tokens"]),
        ({"use_qalora": True}, ConfigError, ["use_qalora"]),
        ({"novel_scale": 0}, ConfigError, ["--ignore-key novel_scale"]),
        ({"r": 4}, MismatchError, ["lora_A.weight", "[3, 32]", "[4, 32]"]),
        ({"r": 0}, ConfigError, ["$.r"]),
        ({"lora_alpha": "much"}, ConfigError, ["$.lora_alpha"]),
        ({"lora_alpha": 0}, ConfigError, ["lora_alpha", "0"]),
        ({"lora_parameters": {"rank": 8, "scale": 20}}, ConfigError, ["MLX"]),
        ({"rank_pattern": {"(": 2}}, ConfigError, ["rank_pattern", "regular expression"]),
        ({"alpha_pattern": {r"(.|\w|.\w)*\d{9}": 2}}, ConfigError, ["alpha_pattern", "long"]),
        ({"alpha_pattern": {f"(q|k){{9000}}{n}": 2 for n in range(500)}}, ConfigError, ["alpha_pattern", "long"]),
        ({"rank_pattern": {"(?R)": 2}}, ConfigError, ["rank_pattern", "regular expression"]),
        ({"use_dora": True}, MismatchError, ["missing", "lora_magnitude_vector"]),
    ],
)
def test_a_config(values, kind, names):
    set_in_config(**values)
    assert_refused(kind, *names)


def test_one_error_has_every_unknown_key_and_the_command_that_passes():
    set_in_config(label="mine", run=7)
    ran = command("plan", "base", "--lora", "adapter")
    assert command(*shlex.split(ran.stderr.splitlines()[-1])[1:]).returncode == 0


def test_a_key_that_changes_the_model_is_never_ignored():
    set_in_config(label="mine", use_mora=True, init_lora_weights="pissa", lora_alpha=0)
    with refusal(ConfigError, "pissa", "use_mora", "lora_alpha", "label") as caught:
        streamconv.plan("base", lora="adapter", ignore_key="use_mora")
    assert "--ignore-key" not in str(caught.value)
    assert not caught.value.arguments


def test_an_unknown_key_passes_if_it_is_unset_or_ignored():
    set_in_config(unset=None, off=False, empty={}, label="mine", lora_alpha="5")
    assert mentions(streamconv.plan("base", lora="adapter", ignore_key="label").result[1], "2 tensors")


@pytest.mark.parametrize(
    ("changes", "kind", "names"),
    [
        ({f"{Q}.lora_B.weight": None}, MismatchError, ["missing", "layers.1.self_attn.q_proj.lora_B"]),
        ({f"{Q}.lora_A.weight": torch.ones(0)}, MismatchError, ["placeholders", "ZeRO-3"]),
        ({f"{Q}.lora_A.weight": torch.ones(3, 48)}, MismatchError, ["wrong shape", "[3, 48]", "[3, 32]"]),
        ({f"{Q}.lora_A.weight": torch.ones(3, 32, dtype=torch.int8)}, MismatchError, ["unreadable", "int8"]),
        ({f"{Q}.lora_E": torch.ones(3, 1)}, MismatchError, ["unexpected", "lora_E"]),
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, MismatchError, ["unexpected", "lora_magnitude_vector"]),
        ({f"{Q}.base_layer.bias": torch.ones(32)}, MismatchError, ["unexpected", "base_layer.bias"]),
        ({"base_model.model.model.norm.weight": torch.ones(VOCAB)}, MismatchError, ["wrong shape", "[96]", "[32]"]),
        ({"base_model.model.model.norm.weight": torch.ones(32).int()}, MismatchError, ["int32", "float32"]),
        (
            {"base_model.model.lm_head.weight": torch.ones(VOCAB + 1, 32)},
            MismatchError,
            ["lm_head.weight", "97", "embed_tokens.weight"],
        ),
    ],
)
def test_a_tensor(changes, kind, names):
    rewrite_tensors(lambda tensors: {key: t for key, t in (tensors | changes).items() if t is not None})
    assert_refused(kind, *names)


@pytest.mark.parametrize(("old", "new"), [("layers.1", "layers.2"), ("base_model.model.", "base_model.model." * 2)])
def test_names_of_another_base(old, new):
    rewrite_tensors(lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()})
    assert_refused(MismatchError, "unexpected", new)


def test_a_lora_bias_where_the_base_has_none():
    adapt(tiny("MistralForCausalLM"), target_modules=["q_proj"], lora_bias=True)
    assert_refused(MismatchError, "unreadable", "lora_B.bias")


def test_a_head_of_other_rows_under_another_librarys_config():
    write("timm/config.json", {"architecture": "resnet18", "num_classes": 10})
    save_file({"blocks.0.up.weight": torch.ones(4, 6), "fc.weight": torch.ones(10, 4)}, "timm/model.safetensors")
    factors = {"blocks.0.up.lora_A.weight": torch.ones(8, 6), "blocks.0.up.lora_B.weight": torch.ones(4, 8)}
    write_adapter(factors | {"fc.weight": torch.ones(3, 4)}, modules_to_save=["fc"])
    assert_refused(MismatchError, "fc.weight", "[3, 4]", "[10, 4]", source="timm")


def test_a_value_head_can_be_dropped():
    rewrite_tensors(lambda tensors: tensors | {"base_model.model.v_head.summary.weight": torch.ones(1, 32)})
    assert_refused(MismatchError, "--drop 'v_head.summary*'")
    plan = streamconv.plan("base", lora="adapter", drop="v_head.summary*")
    assert list(plan.report.dropped) == ["base_model.model.v_head.summary.weight"]


def test_two_adapters_and_an_adapters_step():
    ran = command("convert", "base", "out", "--lora", "adapter", "--lora", "adapter")
    assert (ran.returncode, mentions(ran.stderr, "--lora", "adapter")) == (2, True)
    os.renames("adapter", "run/checkpoint-2")
    with refusal(UsageError, "--step", "--lora run/checkpoint-2"):
        streamconv.plan("base", lora="run", step=2)


def test_new_rows_that_were_not_saved():
    saving = {"save_embedding_layers": False}
    settings = {"target_modules": ["q_proj"], "trainable_token_indices": [VOCAB + 1]}
    adapt(tiny("MistralForCausalLM"), rows=VOCAB + 2, saving=saving, **settings)
    assert_refused(MismatchError, "trainable_tokens_delta", "97", "96")


def test_a_tie_that_the_class_never_gives_up():
    model = tiny("T5EncoderModel")
    model.save_pretrained("t5")
    adapt(model, target_modules=["embed_tokens"])
    assert_refused(ConfigError, "T5EncoderModel", "shared.weight", source="t5")


@pytest.mark.parametrize("settings", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [3]}])
def test_a_scaled_embedding_from_a_peft_that_did_not_allow_for_it(settings):
    model = tiny("Gemma3ForCausalLM")
    model.save_pretrained("gemma")
    adapt(model, **{"target_modules": ["q_proj"]} | settings)
    set_in_config(peft_version=None)
    assert_refused(MismatchError, "unreadable", "embed_tokens", "PEFT", source="gemma")


def test_what_is_no_adapter_or_no_base():
    assert_refused(ReadOptionError, "base/model.safetensors", "adapter_config.json", lora="base")
    assert_refused(SourceError, "nowhere", lora="nowhere")
    assert_refused(SourceError, "hf://someone/tuned", lora="someone/tuned")
    assert_refused(ReadOptionError, "adapter/adapter_model.safetensors", "--lora", source="adapter")
    assert_refused(UsageError, "--lora", "empty", lora="")
    os.remove("adapter/adapter_model.safetensors")
    assert_refused(ReadOptionError, "adapter:", "--lora")
    write("pipeline/model_index.json", {"text_encoder": ["transformers", "MistralForCausalLM"]})
    os.rename("base", "pipeline/text_encoder")
    assert_refused(SourceError, "pipeline", "--lora", source="pipeline")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("factor", "value"), [("lora_A", "nan"), ("lora_B", "-inf")])
def test_an_adapter_whose_training_diverged(factor, value, dtype):
    def spoiled(tensors):
        tensors[f"{Q}.{factor}.weight"][2, 1] = float(value)
        return {key: tensor.to(dtype) for key, tensor in tensors.items()}

    rewrite_tensors(spoiled)
    assert_refused(DataError, f"{factor}.weight", "[2, 1]", "NaN")


def test_an_adapter_that_has_lost_a_layer():
    rewrite_tensors(lambda tensors: {key: tensor for key, tensor in tensors.items() if "layers.0." not in key})
    assert_refused(MismatchError, "model.layers.0.self_attn.q_proj", "--ignore-key target_modules")
    assert mentions(streamconv.plan("base", lora="adapter", ignore_key="target_modules").result[1], "1 tensor")


@pytest.mark.parametrize("settings", [{"modules_to_save": ["norm"]}, {"trainable_token_indices": [3, 5]}])
def test_nan_in_what_an_adapter_replaces(settings):
    adapt(tiny("MistralForCausalLM"), target_modules=["q_proj"], **settings)
    rewrite_tensors(lambda tensors: {key: t if "lora_" in key else t * torch.nan for key, t in tensors.items()})
    assert_refused(DataError, "NaN")
