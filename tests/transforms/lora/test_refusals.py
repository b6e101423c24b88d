"""What cannot be merged rightly is refused by name."""

import os
import shlex

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.adapters import adapt, rewrite_tensors, set_in_config, write_adapter
from tests.support.classes import VOCAB, tiny
from tests.support.plain import command, refused, write

Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(autouse=True)
def base_and_adapter():
    model = tiny("MistralForCausalLM")
    model.save_pretrained("base")
    adapt(model, target_modules=["q_proj"])


def assert_refused(pattern, source="base", lora="adapter"):
    with refused(pattern):
        streamconv.convert(source, "out", lora=lora)


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4 changed the base.*path_initial_model"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA changed the base"),
        ({"init_lora_weights": "loftq"}, "loftq changed the base"),
        ({"init_lora_weights": "novel"}, "novel is unknown"),
        ({"peft_type": "ADALORA"}, "peft_type is ADALORA"),
        ({"peft_type": None}, "no peft_type"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication .* adds layers"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens .* depend on the input"),
        ({"use_qalora": True}, "use_qalora"),
        ({"novel_scale": 0}, "novel_scale = 0 is unknown.*--ignore-key novel_scale"),
        ({"r": 4}, r"lora_A.weight: is \[3, 32\], and should be \[4, 32\] for a rank of 4"),
        ({"r": 0}, r"is damaged.*\$\.r"),
        ({"lora_alpha": "much"}, "is damaged.*lora_alpha"),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"lora_parameters": {"rank": 8, "scale": 20}}, "MLX"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"alpha_pattern": {r"(.|\w|.\w)*\d{9}": 2}}, "too long to match"),
        ({"alpha_pattern": {f"(q|k){{9000}}{n}": 2 for n in range(500)}}, "too long to match"),
        ({"rank_pattern": {"(?R)": 2}}, "no regular expression"),
        ({"use_dora": True}, "missing: .*lora_magnitude_vector"),
    ],
)
def test_a_config(values, pattern):
    set_in_config(**values)
    assert_refused(pattern)


def test_one_error_has_every_unknown_key_and_the_command_that_passes():
    set_in_config(label="mine", run=7)
    ran = command("plan", "base", "--lora", "adapter")
    assert command(*shlex.split(ran.stderr.splitlines()[-1])[1:]).returncode == 0


def test_a_key_that_changes_the_model_is_never_ignored():
    set_in_config(label="mine", use_mora=True, init_lora_weights="pissa", lora_alpha=0)
    with refused("pissa.*use_mora.*lora_alpha.*label", streamconv.ConfigError) as caught:
        streamconv.plan("base", lora="adapter", ignore_key="use_mora")
    assert "--ignore-key" not in str(caught.value)
    assert not caught.value.arguments


def test_an_unknown_key_passes_if_it_is_unset_or_ignored():
    set_in_config(unset=None, off=False, empty={}, label="mine", lora_alpha="5")
    assert "merged into 2 tensors" in streamconv.plan("base", lora="adapter", ignore_key="label").result[1]


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({f"{Q}.lora_B.weight": None}, r"missing: .*layers\.1\.self_attn\.q_proj\.lora_B"),
        ({f"{Q}.lora_A.weight": torch.ones(0)}, "placeholders.*ZeRO-3"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 48)}, r"is \[3, 48\], and should be \[3, 32\].*trained on"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 32, dtype=torch.int8)}, "no floating-point"),
        ({f"{Q}.lora_E": torch.ones(3, 1)}, "lora_E: the base has no such tensor"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, "its config does not call for it"),
        ({f"{Q}.base_layer.bias": torch.ones(32)}, "bias: the base has no such tensor"),
        ({"base_model.model.model.norm.weight": torch.ones(VOCAB)}, r"is \[96\], and the base's is \[32\]"),
        ({"base_model.model.model.norm.weight": torch.ones(32).int()}, "is int32, and the base's is float32"),
        ({"base_model.model.lm_head.weight": torch.ones(VOCAB + 1, 32)}, "not all that depends on the vocabulary"),
    ],
)
def test_a_tensor(changes, pattern):
    rewrite_tensors(lambda tensors: {key: t for key, t in (tensors | changes).items() if t is not None})
    assert_refused(pattern)


@pytest.mark.parametrize(("old", "new"), [("layers.1", "layers.2"), ("base_model.model.", "base_model.model." * 2)])
def test_names_of_another_base(old, new):
    rewrite_tensors(lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()})
    assert_refused(f"{new}.*the base has no such tensor")


def test_a_lora_bias_where_the_base_has_none():
    adapt(tiny("MistralForCausalLM"), target_modules=["q_proj"], lora_bias=True)
    assert_refused("lora_B.bias: the base's layer has no bias")


def test_a_head_of_other_rows_under_another_librarys_config():
    write("timm/config.json", {"architecture": "resnet18", "num_classes": 10})
    save_file({"blocks.0.up.weight": torch.ones(4, 6), "fc.weight": torch.ones(10, 4)}, "timm/model.safetensors")
    factors = {"blocks.0.up.lora_A.weight": torch.ones(8, 6), "blocks.0.up.lora_B.weight": torch.ones(4, 8)}
    write_adapter(factors | {"fc.weight": torch.ones(3, 4)}, modules_to_save=["fc"])
    assert_refused(r"fc.weight: is \[3, 4\], and the base's is \[10, 4\]", "timm")


def test_a_value_head_can_be_dropped():
    rewrite_tensors(lambda tensors: tensors | {"base_model.model.v_head.summary.weight": torch.ones(1, 32)})
    assert_refused(r"--drop 'v_head.summary\*'")
    plan = streamconv.plan("base", lora="adapter", drop="v_head.summary*")
    assert list(plan.report.dropped) == ["base_model.model.v_head.summary.weight"]


def test_two_adapters_and_an_adapters_step():
    ran = command("convert", "base", "out", "--lora", "adapter", "--lora", "adapter")
    assert (ran.returncode, "one run merges one adapter" in ran.stderr) == (2, True)
    os.renames("adapter", "run/checkpoint-2")
    with refused("--lora run/checkpoint-2"):
        streamconv.plan("base", lora="run", step=2)


def test_new_rows_that_were_not_saved():
    saving = {"save_embedding_layers": False}
    settings = {"target_modules": ["q_proj"], "trainable_token_indices": [VOCAB + 1]}
    adapt(tiny("MistralForCausalLM"), rows=VOCAB + 2, saving=saving, **settings)
    assert_refused("sets row 97, but the base has 96 rows")


def test_a_tie_that_the_class_never_gives_up():
    model = tiny("T5EncoderModel")
    model.save_pretrained("t5")
    adapt(model, target_modules=["embed_tokens"])
    assert_refused("T5EncoderModel always ties the two", "t5")


@pytest.mark.parametrize("settings", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [3]}])
def test_a_scaled_embedding_from_a_peft_that_did_not_allow_for_it(settings):
    model = tiny("Gemma3ForCausalLM")
    model.save_pretrained("gemma")
    adapt(model, **{"target_modules": ["q_proj"]} | settings)
    set_in_config(peft_version=None)
    assert_refused("this embedding is scaled", "gemma")


def test_what_is_no_adapter_or_no_base():
    assert_refused("has no adapter_config.json", lora="base")
    assert_refused("nowhere", lora="nowhere")
    assert_refused("write hf://someone/tuned", lora="someone/tuned")
    assert_refused("is itself an adapter", source="adapter")
    assert_refused("--lora.*is empty", lora="")
    os.remove("adapter/adapter_model.safetensors")
    assert_refused("holds no adapter")
    write("pipeline/model_index.json", {"text_encoder": ["transformers", "MistralForCausalLM"]})
    os.rename("base", "pipeline/text_encoder")
    assert_refused("--lora applies to one model", source="pipeline")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("factor", "value"), [("lora_A", "nan"), ("lora_B", "-inf")])
def test_an_adapter_whose_training_diverged(factor, value, dtype):
    def spoiled(tensors):
        tensors[f"{Q}.{factor}.weight"][2, 1] = float(value)
        return {key: tensor.to(dtype) for key, tensor in tensors.items()}

    rewrite_tensors(spoiled)
    assert_refused(rf"{factor}.weight at \[2, 1\] is NaN or infinite.*earlier step")


def test_an_adapter_that_has_lost_a_layer():
    rewrite_tensors(lambda tensors: {key: tensor for key, tensor in tensors.items() if "layers.0." not in key})
    assert_refused("is incomplete.*model.layers.0.self_attn.q_proj.*--ignore-key target_modules")
    assert "merged into 1 tensor" in streamconv.plan("base", lora="adapter", ignore_key="target_modules").result[1]


@pytest.mark.parametrize("settings", [{"modules_to_save": ["norm"]}, {"trainable_token_indices": [3, 5]}])
def test_nan_in_what_an_adapter_replaces(settings):
    adapt(tiny("MistralForCausalLM"), target_modules=["q_proj"], **settings)
    rewrite_tensors(lambda tensors: {key: t if "lora_" in key else t * torch.nan for key, t in tensors.items()})
    assert_refused("is NaN or infinite")
