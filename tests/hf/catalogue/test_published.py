"""Folders that transformers loads and runs exactly, though they lack tensors or have more than the class."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import MismatchError
from streamconv.hf import catalogue
from streamconv.hf.quirks import COMPUTED_TABLES, UNUSED_MODULES
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, refusal
from tests.support.published import CLASSES, output, tiny
from tests.support.transformers_4 import in_transformers_4

ESM, LEVIT = "EsmForMaskedLM", "LevitForImageClassificationWithTeacher"
PEGASUS, DPT = "PegasusForConditionalGeneration", "DPTForDepthEstimation"


def saved_without(name, part):
    model = tiny(name)
    model.save_pretrained("in")
    state = load_file("in/model.safetensors")
    save_file({key: tensor for key, tensor in state.items() if part not in key}, "in/model.safetensors")
    return model


def output_of_folder(name):
    return output(getattr(transformers, name).from_pretrained("out"))


@pytest.mark.parametrize("name", [name for name, (*_, part) in CLASSES.items() if part])
def test_what_the_class_computes_or_never_runs_may_be_absent(name):
    model = saved_without(name, CLASSES[name][2])
    assert "unchecked" not in streamconv.convert("in", "out").plan.result[0]
    assert_same_bits(tensors(), tensors("in"))
    assert output(model).std() > 0
    torch.testing.assert_close(output_of_folder(name), output(model))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        (DPT, "fusion_stage.layers.1.residual_layer1."),
        (DPT, "fusion_stage.layers.0.residual_layer2."),
        ("MvpForConditionalGeneration", "embed_positions.weight"),
        ("WhisperModel", "decoder.embed_positions.weight"),
        (LEVIT, "stages.1.layers.0.module.projection.linear"),
    ],
)
def test_a_trained_weight_of_a_like_name_may_not(name, part):
    saved_without(name, part)
    with refusal(MismatchError, "missing"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize("name", [ESM, LEVIT, PEGASUS, DPT, "UdopForConditionalGeneration"])
def test_what_transformers_4_saved(name):
    in_transformers_4("tests.support.published", name, "in")
    for form in ("safetensors", "bin", "state"):
        assert "unchecked" not in streamconv.convert(f"in/{form}", "out", overwrite=True).plan.result[0]
        torch.testing.assert_close(output_of_folder(name), torch.load("in/output.pt"))
        assert {key for key in tensors("in/safetensors") if key.endswith("inv_freq")} <= tensors().keys()


def test_a_weight_under_two_names_is_still_refused():
    tiny(ESM).save_pretrained("in")
    state, norm = tensors("in"), "esm.encoder.layer.0.LayerNorm"
    save_file(state | {f"{norm}.weight": torch.ones(16), f"{norm}.gamma": torch.zeros(16)}, "in/model.safetensors")
    with refusal(MismatchError, "unexpected", "LayerNorm.weight", "LayerNorm.gamma"):
        streamconv.convert("in", "out")


def test_the_binding_tells_what_is_computed_and_what_is_ignored():
    def binding(name, **more):
        tiny(name).save_pretrained(name)
        shapes = {key: tuple(tensor.shape) for key, tensor in tensors(name).items()}
        return catalogue.bind(name, document(f"{name}/config.json"), shapes | more)

    extras = {"value_head.weight": (1, 16), "model.encoder.layers.2.fc1.weight": (24, 16)}
    pegasus = binding(PEGASUS, **extras)
    assert sorted(pegasus.buffers) == [f"model.{side}.embed_positions.weight" for side in ("decoder", "encoder")]
    assert pegasus.ignored == list(extras)
    assert {name.rsplit(".", 2)[0] for name in binding(DPT).ignored} == {"neck.fusion_stage.layers.0.residual_layer1"}


def test_the_tables_name_model_types_that_exist():
    names = " ".join([*COMPUTED_TABLES.values(), *UNUSED_MODULES.values()]).split()
    assert [name for name in names if not catalogue.has_model_type(name)] == []
