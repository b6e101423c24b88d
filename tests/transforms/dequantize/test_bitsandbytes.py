"""bitsandbytes' NF4, FP4 and int8, against the library itself."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.engine.ledger import ChecksumError
from streamconv.errors import DataError, MismatchError, ReadOptionError, SourceError
from tests.support import classes
from tests.support.bitsandbytes import eight_bits, four_bits, quantized_model
from tests.support.outputs import assert_same_bits, load, tensors
from tests.support.plain import document, flip, refusal, write
from tests.support.quantizers import save_quantized
from tests.support.servers import FileServer

SETTINGS = {"quant_method": "bitsandbytes"}
LLAMA, STATE = "LlamaForCausalLM", "x.weight.quant_state.bitsandbytes__nf4"


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def nested(shape=(24, 40), name="x.weight", **settings):
    return four_bits(name, random(*shape), compress_statistics=True, **settings)


def as_bytes(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def assert_computes_as(model, folder="out"):
    actual = classes.logits(classes.reloaded(type(model).__name__, folder))
    torch.testing.assert_close(actual, classes.logits(model), atol=1e-4, rtol=1e-4)


WEIGHTS = {
    "whole blocks": lambda: four_bits("x.weight", random(16, 128)),
    "odd": lambda: four_bits("x.weight", random(37, 51)),
    "fp4": lambda: four_bits("x.weight", random(37, 50), "fp4"),
    "nested": lambda: nested((130, 262)),
    "blocks of 32": lambda: nested((130, 70), blocksize=32),
    "blocks of 4096": lambda: nested((70, 130), blocksize=4096),
    "labelled bfloat16": lambda: nested(quant_storage=torch.bfloat16),
    "labelled float32": lambda: nested(quant_storage=torch.float32),
    "stack": lambda: nested((3, 22, 50), "x.gate_up_proj"),
    "int8": lambda: eight_bits("x", random(37, 51)),
    "int8 by tables": lambda: eight_bits("x", random(3, 2100)),
}


@pytest.mark.parametrize("form", WEIGHTS)
def test_every_form_has_the_librarys_values_however_it_is_cut(form, tiny_tiles):
    saved, values = WEIGHTS[form]()
    save_quantized(saved, SETTINGS)
    for tile, window in ((1 << 20, 1 << 19), (3000, 1000), (60, 400)):
        tiny_tiles(tile, window)
        dtype = "fp32" if values.dtype == torch.float32 else "bf16"
        streamconv.convert("in", f"out{tile}", dtype=dtype)
        [(name, actual)] = tensors(f"out{tile}").items()
        assert name in saved
        assert torch.equal(actual, values)  # not their bits, as the library's kernel gives FP4 a negative zero
    assert "quantization_config" not in document("out60/config.json")


@pytest.mark.parametrize("shape", [(75, 35), (40, 128)])
def test_a_conv1d_is_transposed_back_however_it_is_cut(shape, tiny_tiles):
    saved, values = nested(shape, "h.0.c_fc.weight")
    save_quantized(saved, SETTINGS, model_type="gpt2")
    streamconv.convert("in", "out", dtype="bf16", from_="none")
    assert_same_bits(tensors(), {"h.0.c_fc.weight": values.T.contiguous()})


@pytest.mark.parametrize("layer", ["Conv1D", "nn.Linear"])
def test_a_models_own_code_shows_whether_it_has_conv1d(layer):
    quantized = {name: nested(name=name) for name in ("h.0.c_attn.weight", "h.0.c_fc.weight")}
    saved = {key: tensor for each, _ in quantized.values() for key, tensor in each.items()}
    save_quantized(saved, SETTINGS, model_type="own", auto_map={"AutoModelForCausalLM": "modeling.Own"})
    with refusal(SourceError, "auto_map"):
        streamconv.convert("in", "out", dtype="bf16")
    Path("in/modeling.py").write_text(f"self.c_attn = {layer}(24, 40)\nself.c_fc = {layer}(24, 40)\n")
    streamconv.convert("in", "out", dtype="bf16")
    expected = {name: values.T.contiguous() if layer == "Conv1D" else values for name, (_, values) in quantized.items()}
    assert_same_bits(tensors(), expected)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((LLAMA, form) for form in ("nf4", "nested", "fp4", "labelled")),
        *((name, "nested") for name in ("GPT2LMHeadModel", "GPTBigCodeForCausalLM", "Qwen3MoeForCausalLM")),
        *((name, "nested") for name in ("LlavaForConditionalGeneration", "T5ForConditionalGeneration")),
    ],
)
def test_a_folder_computes_what_the_quantized_model_does(name, form):
    model = quantized_model(name, form, shard="4KB")
    streamconv.convert("in", "out", dtype="fp32")
    streamconv.verify("in", "out", dtype="fp32")
    assert_computes_as(model)
    streamconv.convert("in", "resharded")
    assert_same_bits(tensors("resharded"), tensors("in"))
    assert document("resharded/config.json")["quantization_config"] == document("in/config.json")["quantization_config"]


def test_int8_in_a_conv1d_is_near_its_original():
    """The library rounds activations too, so the quantized model's logits are no oracle."""
    quantized_model("GPT2LMHeadModel", "int8")
    streamconv.convert("in", "out", dtype="fp32")
    torch.testing.assert_close(tensors(), tensors("plain"), atol=0.006, rtol=0)


def test_skipped_modules_stay_and_a_head_may_be_quantized():
    model = quantized_model(LLAMA, llm_int8_skip_modules=["model.layers.1.mlp"])
    assert "lm_head.weight.absmax" in tensors("in")
    streamconv.convert("in", "out", dtype="fp32")
    assert_computes_as(model)

    write("in/config.json", document("in/config.json") | {"tie_word_embeddings": True})
    with refusal(DataError, "tie_word_embeddings=false"):
        streamconv.convert("in", "tied", dtype="fp32")
    streamconv.convert("in", "untied", dtype="fp32", set={"tie_word_embeddings": False})
    assert_same_bits(tensors("untied"), tensors())


@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"load_in_8bit": False}, None])
def test_the_tensors_decide_whatever_the_config_says(settings):
    model = quantized_model(LLAMA, "labelled")
    write("in/config.json", document("in/config.json") | {"quantization_config": settings})
    streamconv.convert("in", "out", dtype="fp32")
    assert_computes_as(model)


def test_labelled_codes_are_not_copied_under_a_config_that_calls_them_plain():
    torch.save(quantized_model(LLAMA, "labelled").state_dict(), "model.pt")
    with refusal(MismatchError, "quantization_config"):
        streamconv.convert("model.pt", "out", config="plain/config.json")


def test_a_state_dict_goes_to_another_layout_and_is_compared():
    model = quantized_model("Qwen3ForCausalLM")
    torch.save(model.state_dict(), "model.pt")
    streamconv.convert("model.pt", "out", dtype="fp32", config="plain/config.json")
    assert_computes_as(model)
    assert streamconv.diff("in", "out").same
    with refusal(ReadOptionError, "--dtype") as caught:
        streamconv.convert("in", "lit", to="litgpt")
    assert caught.value.arguments == ["--dtype", "bf16"]
    streamconv.convert("in", "lit", to="litgpt", dtype="fp32")
    assert streamconv.diff("in", "lit").same


def test_a_quant_state_is_under_its_zips_checksum():
    torch.save(nested()[0], "model.pt")
    flip("model.pt", Path("model.pt").read_bytes().index(b'"nested_offset": ') + 20)
    with refusal(ChecksumError, "model.pt"):
        streamconv.convert("model.pt", "out", dtype="bf16")


def test_a_state_dict_of_older_releases_names_its_order():
    saved, values = eight_bits("x", random(8, 32))
    torch.save(saved | {"x.weight_format": "row"}, "model.pt")
    streamconv.convert("model.pt", "out", dtype="fp32")
    assert_same_bits(tensors(), {"x.weight": values})
    torch.save(saved | {"x.weight_format": "col_turing"}, "model.pt")
    with refusal(MismatchError, "x.weight_format"):
        streamconv.convert("model.pt", "tiled", dtype="fp32")


@pytest.mark.parametrize("form", ["nested", "labelled"])
def test_it_loads_into_a_plain_module(form):
    model = quantized_model(LLAMA, form)
    streamconv.load_into(module := load("plain"), "in")
    torch.testing.assert_close(classes.logits(module), classes.logits(model), atol=1e-4, rtol=1e-4)


def changed_state(saved, **changes):
    return {STATE: as_bytes(json.loads(bytes(saved[STATE])) | changes)}


@pytest.mark.parametrize("label", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize(
    "pattern", ["x.weight", "*.absmax", "*.quant_map", "*.nested_absmax", "*.nested_quant_map", "*__nf4", "x.weight.*"]
)
def test_a_missing_tensor_is_refused_by_name(pattern, label):
    saved = nested(quant_storage=label)[0] | {"norm": torch.ones(3)}
    gone = [name for name in saved if Path(name).match(pattern)]
    save_quantized({name: saved[name] for name in saved if name not in gone}, SETTINGS)
    with refusal(MismatchError, "missing", "x.weight") as caught:
        streamconv.convert("in", "out", dtype="bf16")
    assert list(caught.value.report.missing) in (gone, ["x.weight.quant_state.bitsandbytes__*"])


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (lambda saved: {STATE: saved[STATE][:-3]}, STATE),
        (lambda saved: {STATE: saved[STATE].float()}, STATE),
        (lambda saved: changed_state(saved, blocksize=0), STATE),
        (lambda saved: changed_state(saved, shape=None), STATE),
        (lambda saved: changed_state(saved, nested_offset=None), STATE),
        (lambda saved: changed_state(saved, shape=[24, 41]), "x.weight"),
        (lambda saved: changed_state(saved, blocksize=128), "x.weight.absmax"),
        (lambda saved: {"x.weight": saved["x.weight"].bfloat16()}, "x.weight"),
        (lambda saved: {"x.weight.absmax": saved["x.weight.absmax"].float()}, "x.weight.absmax"),
        (lambda saved: {"x.weight.quant_map": torch.ones(15)}, "x.weight.quant_map"),
        (lambda saved: {"x.SCB": torch.ones(24)}, "x.SCB"),
        (lambda saved: eight_bits("y", random(4, 8))[0] | {"y.SCB": torch.ones(8)}, "y.SCB"),
        (lambda saved: {"y.weight": torch.ones(4, 8, dtype=torch.int8)}, "y.SCB"),
        (lambda saved: eight_bits("y", random(4, 8))[0] | {"y.weight_format": saved[STATE][0]}, "y.weight_format"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(damage, name):
    saved = nested()[0]
    save_quantized(saved | {key: tensor.clone() for key, tensor in damage(saved).items()}, SETTINGS)
    with refusal(MismatchError, name) as caught:
        streamconv.plan("in", dtype="bf16")
    report = caught.value.report
    assert [*report.missing, *report.unreadable, *report.wrong_shape, *report.unexpected] == [name]


def test_a_scale_that_is_nan_stops_the_run():
    save_quantized(nested()[0] | {"x.weight.nested_absmax": torch.tensor([torch.nan])}, SETTINGS)
    with refusal(DataError, "x.weight"):
        streamconv.convert("in", "out", dtype="bf16")


def test_dropping_a_weight_drops_its_companions():
    (kept, values), (dropped, _) = nested(), nested(name="y.weight")
    save_quantized(kept | dropped | eight_bits("z", random(4, 8))[0], SETTINGS)
    streamconv.convert("in", "out", dtype="bf16", drop=["y.weight", "z.weight"])
    assert_same_bits(tensors(), {"x.weight": values})


def test_a_weight_is_not_copied_without_its_companions():
    save_quantized(nested()[0], SETTINGS)
    with refusal(MismatchError, "x.weight.absmax"):
        streamconv.convert("in", "out", drop="*.absmax")


def save_layers(shapes):
    weights = {f"layers.{i}.fc.weight": random(*shape) for i, shape in enumerate(shapes)}
    quantized = {name: four_bits(name, weight, compress_statistics=True) for name, weight in weights.items()}
    save_file({key: tensor for saved, _ in quantized.values() for key, tensor in saved.items()}, "model.safetensors")
    return {name: values for name, (_, values) in quantized.items()}


def test_a_remote_plan_does_not_make_a_request_for_each_weight():
    expected = save_layers([(256, 512)] * 40)
    with FileServer(".") as server:
        streamconv.plan(f"{server.url}/model.safetensors")
        for_headers = len(server.requests)
        streamconv.plan(f"{server.url}/model.safetensors", dtype="bf16")
        assert len(server.requests) <= 2 * for_headers + 5
        streamconv.convert(f"{server.url}/model.safetensors", "out", dtype="bf16")
    assert_same_bits(tensors(), expected)


def test_remote_layers_that_differ_are_read_or_refused():
    with FileServer(".") as server:
        expected = save_layers([(8, 16), (16, 8)] * 3)
        streamconv.convert(f"{server.url}/model.safetensors", "out", dtype="bf16")
        assert_same_bits(tensors(), expected)

        expected = save_layers([(8, 16)] * 3 + [(16, 8), (8, 16)])
        with refusal(DataError, "layers.3.fc.weight"):
            streamconv.convert(f"{server.url}/model.safetensors", "odd", dtype="bf16")
    streamconv.convert("model.safetensors", "odd", dtype="bf16")
    assert_same_bits(tensors("odd"), expected)
