"""The codes and scales of --quantize fp8 against torch's, from each kind of source and in each verb."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import DataError, ReadOptionError, UsageError, VerificationError
from tests.support.fp8 import first_output, quantized_names, rounded, torch_fp8
from tests.support.megatron_runs import train
from tests.support.models import TOKENS
from tests.support.numpy_models import bare_tokenizer, random_adapter, random_llama, random_llmc
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, raised, write
from tests.support.publishing import stop_at
from tests.support.sources import hf_folder, hf_model

FORMS = ["fp8", "fp8-block"]
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE |= {"num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj.weight"
AUTO = transformers.AutoModelForCausalLM


def expected(state, form, dtype, side=128):
    result = dict(state)
    for name, weight in state.items():
        if name.endswith("_proj.weight") and form == "fp8":
            result[name], result[f"{name}_scale"] = torch_fp8(weight, (1, weight.shape[1]), dtype)
        elif name.endswith("_proj.weight"):
            result[name], result[f"{name}_scale_inv"] = torch_fp8(weight, (side, side), torch.float32)
    return result


def with_rounded_weights(model, form):
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            parameter.data = rounded(parameter.data, form)
    return model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tile", [9000, 1 << 20])
def test_the_bits_are_torchs_however_the_tiles_cut_the_blocks(form, dtype, tile, tiny_tiles):
    model = hf_model("llama", **WIDE).to(dtype)
    model.get_parameter(UP).data[128:256, :128] = 0
    model.get_parameter(UP).data[3] = 0
    model.save_pretrained("hf")
    tiny_tiles(tile, tile)
    streamconv.convert("hf", "out", quantize=form)
    assert_same_bits(tensors(), expected(tensors("hf"), form, dtype))


def test_a_row_that_is_longer_than_a_tile(tiny_tiles):
    random_llama()
    tiny_tiles(40, 64)
    streamconv.convert("hf", "out", quantize="fp8")
    assert_same_bits(tensors(), expected(tensors("hf"), "fp8", torch.float32))


def test_no_scale_underflows_to_zero():
    hf_model("llama").half().save_pretrained("hf")
    state = tensors("hf")
    state[UP][0] = 6e-8
    save_file(state, "hf/model.safetensors", {"format": "pt"})
    streamconv.convert("hf", "out", quantize="fp8")
    assert torch.equal(tensors()[UP][0].half() * tensors()[f"{UP}_scale"][0], state[UP][0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused_by_name(form, value):
    model = hf_model("llama").bfloat16()
    model.get_parameter(UP).data[1, 2] = value
    model.save_pretrained("hf")
    with raised(DataError, UP):
        streamconv.convert("hf", "out", quantize=form)


def test_blocks_are_smaller_where_128_would_leave_partial_ones():
    """transformers on a CPU would take two scales over 192 rows to be for 96 each."""
    model = hf_model("llama", **WIDE | {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6})
    model.save_pretrained("hf")
    streamconv.convert("hf", "out", quantize="fp8-block")
    assert document("out/config.json")["quantization_config"]["weight_block_size"] == [64, 64]
    assert_same_bits(tensors(), expected(tensors("hf"), "fp8-block", torch.float32, side=64))
    hf_folder("llama", "odd", **WIDE | {"hidden_size": 200})
    with pytest.raises(ReadOptionError):
        streamconv.convert("odd", "other", quantize="fp8-block")


def test_a_matrix_with_a_partial_block_stays_with_those_that_vllm_joins_it_with():
    hf_folder("llama", **WIDE | {"head_dim": 96, "intermediate_size": 512})  # k and v have 192 rows, and q has 384
    streamconv.convert("hf", "out", quantize="fp8-block")
    assert {name.rpartition(".")[2] for name in quantized_names()} == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert "model.layers.0.self_attn.q_proj" in document("out/config.json")["quantization_config"]["ignored_layers"]


@pytest.mark.parametrize("form", FORMS)
def test_a_trainers_checkpoint_gets_the_settings_and_a_dtype_in_its_config(form):
    train()
    streamconv.convert("run", "plain", tokenizer="none")
    streamconv.convert("run", "out", quantize=form, tokenizer="none")
    config = document("out/config.json")
    assert config.pop("quantization_config") and config == document("plain/config.json")
    inputs = {"input_ids": TOKENS}
    wanted = with_rounded_weights(AUTO.from_pretrained("plain"), form)(**inputs)[0]
    torch.testing.assert_close(first_output(AUTO, "out", inputs), wanted, atol=1e-4, rtol=1e-4)


def test_it_comes_after_an_adapter_and_a_cast():
    random_llama()
    random_adapter([UP.removesuffix(".weight")])
    streamconv.convert("hf", "merged", lora="adapter", dtype="bf16")
    streamconv.convert("hf", "out", lora="adapter", dtype="bf16", quantize="fp8")
    assert_same_bits(tensors(), expected(tensors("merged"), "fp8", torch.bfloat16))


def test_a_quantized_source_is_dequantized_first():
    hf_model("llama", **WIDE).bfloat16().save_pretrained("hf")
    streamconv.convert("hf", "blocks", quantize="fp8-block")
    streamconv.convert("blocks", "wide", dtype="fp32")
    streamconv.convert("blocks", "out", quantize="fp8")
    values = tensors("hf") | {name: each for name, each in tensors("wide").items() if "_proj" in name}
    assert_same_bits(tensors(), expected(values, "fp8", torch.bfloat16))
    assert document("out/config.json")["quantization_config"]["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize("form", FORMS)
def test_the_other_verbs_compute_with_the_folders_values(form):
    model = hf_model("mixtral", num_local_experts=3, **WIDE)
    model.save_pretrained("hf")
    streamconv.convert("hf", "out", quantize=form)
    assert streamconv.diff("hf", "out", quantize=form).same
    assert not streamconv.diff("hf", "out").same
    bare_tokenizer("tokenizer.json", model.config.vocab_size)
    asked, stored = (
        streamconv.sample(
            folder, tokenizer="tokenizer.json", text=write("text.txt", b"1 2 3 4"), prompt="1", tokens=1, **options
        )
        for folder, options in (("hf", {"quantize": form}), ("out", {}))
    )
    assert asked.perplexity == stored.perplexity
    module = hf_model("mixtral", num_local_experts=3, **WIDE)
    streamconv.load_into(module, "hf", quantize=form)
    assert_same_bits(module.state_dict(), with_rounded_weights(model, form).state_dict())


@pytest.mark.parametrize("form", FORMS)
def test_verify_reports_each_matrixs_loss_and_finds_a_changed_scale(form):
    weight = load_file(hf_folder("llama", **WIDE) / "model.safetensors")[UP]
    streamconv.convert("hf", "out", quantize=form)
    losses = streamconv.verify("hf", "out", quantize=form).quantized
    assert len(losses) == 7
    assert losses[UP].relative == pytest.approx(float((rounded(weight, form) - weight).norm() / weight.norm()), 1e-3)
    state = tensors()
    next(tensor for name, tensor in state.items() if "_scale" in name)[0, 0] *= 2
    save_file(state, "out/model.safetensors", {"format": "pt"})
    with pytest.raises(VerificationError):
        streamconv.verify("hf", "out", quantize=form)


def test_an_interrupted_run_resumes(tiny_tiles):
    random_llama()
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert("hf", "out", quantize="fp8", progress=stop_at(0.8))
    assert streamconv.convert("hf", "out", quantize="fp8").bytes_resumed
    assert_same_bits(tensors(), expected(tensors("hf"), "fp8", torch.float32))


@pytest.mark.parametrize(
    ("destination", "options"),
    [("out.gguf", {}), ("out.safetensors", {}), ("out.pt", {}), ("out", {"to": "meta"}), ("out.bin", {"to": "llmc"})],
)
def test_only_a_hugging_face_folder_holds_it(destination, options):
    with pytest.raises(UsageError):
        streamconv.convert(random_llama(), destination, quantize="fp8", **options)


def test_a_gguf_type_is_refused_where_nothing_is_written():
    with pytest.raises(UsageError):
        streamconv.diff(random_llama(), "hf", quantize="q8_0")


def test_plain_tensors_and_conv1d_layers_are_refused():
    write("plain/notes.txt", b"")
    save_file({UP: torch.ones(4, 4)}, "plain/w.safetensors")
    random_llmc()
    for source in ("plain/w.safetensors", "model.bin", hf_folder("gpt2")):
        with pytest.raises(ReadOptionError):
            streamconv.convert(source, "out", quantize="fp8")
