"""FP8 weights with a scale for each block, as DeepSeek stores them."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError, MismatchError, ReadOptionError
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, refusal, write
from tests.support.quantizers import fp8_folder, save_quantized
from tests.support.sources import hf_folder

TARGETS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "block"), [((130, 300), (128, 64)), ((3, 40_000), (1, 32))])
@pytest.mark.parametrize("small", [False, True])
def test_fp8_blocks_are_multiplied_by_their_scales(target, shape, block, small, request):
    if small:
        request.getfixturevalue("tiny_tiles")(5000, 3000)
    expected = fp8_folder(shape, block)
    streamconv.convert("in", "out", dtype=target)
    assert_same_bits(tensors(), {"x.weight": expected.to(target), "norm": torch.ones(3, dtype=target)})
    assert "quantization_config" not in document("out/config.json")
    assert streamconv.verify("in", "out", dtype=target).values.keys() <= {"x.weight"}


def test_fp8_can_be_transposed_as_it_is_dequantized():
    expected = fp8_folder()
    write("mine.toml", '[tensors]\n"x.weight" = { name = "y", transpose = true }')
    streamconv.convert("in", "out", dtype="bf16", from_="mine.toml")
    assert torch.equal(tensors()["y"], expected.T.bfloat16())
    with refusal(ReadOptionError, "quantized"):
        streamconv.convert("in", "other", from_="mine.toml")


def test_quantized_weights_pass_through_untouched():
    fp8_folder()
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("in"))
    assert document("out/config.json")["quantization_config"]["quant_method"] == "fp8"


@pytest.mark.parametrize("change", [{"dtype": "bf16"}, {"to": "llmc"}])
@pytest.mark.parametrize("config", ["gptq", "none"])
def test_other_schemes_refuse_a_cast_or_a_layout(change, config, tmp_path):
    fp8_folder(quant_method="gptq")
    if config == "none":
        (tmp_path / "in/config.json").unlink()
    with refusal(ReadOptionError, "quantized"):
        streamconv.convert("in", "out", **change)


def test_fp8_needs_every_scale_in_the_configs_block_size():
    fp8_folder(weight_block_size=[128, 128])
    with refusal(MismatchError, "wrong shape", "x.weight_scale_inv"):
        streamconv.convert("in", "out", dtype="bf16")
    with refusal(MismatchError, "missing", "x.weight_scale_inv"):
        streamconv.convert("in", "out", dtype="bf16", drop="*_scale_inv")


def test_scales_that_are_out_of_sight_still_forbid_a_cast(tmp_path):
    fp8_folder()
    (tmp_path / "in/config.json").unlink()
    with refusal(ReadOptionError, "quantized"):
        streamconv.convert("in", "out", dtype="bf16", drop="*_scale_inv")
    (tmp_path / "in/a.safetensors").rename("model-00001-of-00002.safetensors")
    with refusal(ReadOptionError, "quantized"):
        streamconv.convert("model-00001-of-00002.safetensors", "out", dtype="bf16")


def fp8_llama(head):
    """Its embedding and its head are FP8 with the same codes. `head` multiplies the head's scales."""
    state = tensors(hf_folder("llama", tie_word_embeddings=True))
    codes, scales = state["model.embed_tokens.weight"].to(torch.float8_e4m3fn), torch.rand(4, 2) + 0.5
    for name, factor in (("model.embed_tokens", 1), ("lm_head", head)):
        state |= {f"{name}.weight": codes.clone(), f"{name}.weight_scale_inv": scales * factor}
    save_file(state, "hf/model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    write("hf/config.json", document("hf/config.json") | {"quantization_config": settings})
    return codes.float() * scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:100, :48]


@pytest.mark.parametrize("no_mmap", [False, True])
def test_a_tied_fp8_head_is_compared_with_its_scales(no_mmap):
    expected = fp8_llama(head=1)
    streamconv.convert("hf", "out", dtype="fp32", no_mmap=no_mmap)
    assert torch.equal(tensors()["model.embed_tokens.weight"], expected)
    assert "lm_head.weight" not in tensors()
    fp8_llama(head=2)
    with refusal(DataError, "lm_head.weight", "tied"):
        streamconv.convert("hf", "other", dtype="fp32", no_mmap=no_mmap)


def test_a_computed_tensor_goes_through_a_layout(tiny_tiles):
    state = tensors(hf_folder("llama", rms_norm_eps=1e-5))
    name = "model.layers.0.self_attn.q_proj.weight"
    codes, scales = state[name].to(torch.float8_e4m3fn), torch.rand(6, 6)
    values = codes.float() * scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
    save_file(state | {name: values}, "hf/model.safetensors")
    streamconv.convert("hf", "expected", to="meta", dtype="bf16")
    save_file(state | {name: codes, f"{name}_scale_inv": scales}, "hf/model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
    write("hf/config.json", document("hf/config.json") | {"quantization_config": settings})
    streamconv.convert("hf", "out", to="meta", dtype="bf16")
    assert_same_bits(tensors(), tensors("expected"))


def test_a_product_may_not_become_infinite():
    fp8_folder()
    save_file({"x.weight_scale_inv": torch.full((2, 5), 1e5)}, "in/b.safetensors")
    with refusal(DataError, "x.weight", "-112500", "float16"):
        streamconv.convert("in", "out", dtype="fp16")


def test_another_librarys_config_loses_its_quantization_too():
    fp8_folder()
    save_file(tensors("in"), write("unet/diffusion_pytorch_model.safetensors", ""))
    write(
        "unet/config.json",
        {"_class_name": "X", "quantization_config": document("in/config.json")["quantization_config"]},
    )
    streamconv.convert("unet", "out", dtype="bf16")
    assert document("out/config.json") == {"_class_name": "X"}


def mimo(model_type="mimo_v2", **projections):
    """Each projection is given as its rows and its scales' rows, in blocks of 8 by 8. There are 4 KV heads."""
    state = {}
    for name, (rows, scales) in projections.items():
        state[f"layers.0.self_attn.{name}_proj.weight"] = torch.randn(rows, 8).to(torch.float8_e4m3fn)
        state[f"layers.0.self_attn.{name}_proj.weight_scale_inv"] = torch.rand(scales, 1)
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    save_quantized(state, settings, model_type=model_type, num_key_value_heads=4, auto_map={"AutoModel": "own.Model"})
    return state


@pytest.mark.parametrize(
    ("model_type", "projections"),
    [
        ("mimo_v2", {"qkv": (4 * 20, 4 * 3)}),
        ("mimo_v2", {"qkv": (4 * 23, 4 * 3)}),  # as many scales as the whole matrix would have
        ("mimo_v2_flash", {"k": (4 * 12, 4 * 2), "v": (4 * 8, 4)}),
        ("mimo_v2_flash", {"v": (4 * 8, 4)}),
    ],
)
def test_mimos_blocks_for_each_shard_are_copied_but_not_dequantized(model_type, projections):
    state = mimo(model_type, **projections)
    with refusal(ReadOptionError, "MiMo-V2"):
        streamconv.convert("in", "out", dtype="bf16")
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), state)
    assert document("out/config.json")["quantization_config"]["quant_method"] == "fp8"


@pytest.mark.parametrize(
    ("model_type", "projections"),
    [("mimo_v2", {"qkv": (4 * 16, 8)}), ("mimo_v2_flash", {"k": (48, 6), "v": (32, 4)}), ("mine", {"qkv": (92, 12)})],
)
def test_the_usual_blocks_are_not_taken_for_mimos(model_type, projections):
    state = mimo(model_type, **projections)
    streamconv.convert("in", "out", dtype="float32")
    for name, actual in tensors().items():
        scales = state[f"{name}_scale_inv"].repeat_interleave(8, 0)[: len(actual)]
        assert torch.equal(actual, state[name].float() * scales)
