import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, refused, write
from tests.support.sources import hf_folder

TARGETS = [torch.bfloat16, torch.float16, torch.float32]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


def hard_values(dtype):
    """Every value of a narrow type; of a wide one, each 16-bit value's ties and their neighbours, and random bits."""
    if dtype.itemsize == 1:
        return torch.arange(256).to(torch.uint8).view(dtype)
    if dtype.itemsize == 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = torch.cat([((torch.arange(1 << 16) << 16)[:, None] + low).flatten(), torch.randint(1 << 32, [100_000])])
    values = bits.to(torch.int32).view(torch.float32)
    return values if dtype == torch.float32 else torch.cat([values.double(), values.double() * (1 + 2**-30)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", [*TARGETS, torch.float64, *FLOAT8])
def test_casts_equal_torchs(source, target):
    values = hard_values(source)
    fits = ~(values.double().isfinite() & values.to(target).isinf())
    values = values.view(torch.uint8).view(-1, source.itemsize)[fits].view(source).flatten()  # torch 2.7 indexes no FP8
    save_file({"w": values}, "w.safetensors")
    streamconv.convert("w.safetensors", "out", dtype=target)
    actual, expected = tensors()["w"], values.to(target)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits({"w": actual[~actual.isnan()]}, {"w": expected[~expected.isnan()]})


@pytest.mark.parametrize("transposed", [False, True])
def test_float32_without_large_values_takes_a_shorter_way_to_the_same_float16(transposed):
    hard = hard_values(torch.float32)
    hard = hard[hard.abs() < 65520]
    values = torch.cat([hard, torch.tensor([65519.996]).expand(400 - len(hard) % 400)]).view(400, -1)
    values = values.T if transposed else values
    torch.save({"w": values}, "w.pt")
    streamconv.convert("w.pt", "out", dtype="fp16")
    assert_same_bits(tensors(), {"w": values.half()})


@pytest.mark.parametrize(
    ("source", "value", "target"),
    [
        (torch.float32, 65520.0, "fp16"),
        (torch.bfloat16, -65536.0, "fp16"),
        (torch.float32, 3.4e38, "bf16"),
        (torch.float64, 1e39, "fp32"),
    ],
)
def test_a_finite_value_may_not_become_infinite(source, value, target):
    save_file({"big.one": torch.tensor([torch.nan, torch.inf, 1, value], dtype=source)}, "w.safetensors")
    with refused(r"big\.one.*infinite", streamconv.DataError):
        streamconv.convert("w.safetensors", "out", dtype=target)


def fp8_folder(shape=(130, 300), block=(128, 64), **changes):
    weight = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand([-(-size // side) for size, side in zip(shape, block, strict=True)])
    shards = {
        "a.safetensors": {"x.weight": weight, "norm": torch.ones(3)},
        "b.safetensors": {"x.weight_scale_inv": scales},
    }
    settings = {"quant_method": "fp8", "weight_block_size": block} | changes
    write("in/config.json", {"model_type": "deepseek_v3", "quantization_config": settings})
    write("in/model.safetensors.index.json", {"weight_map": {n: file for file in shards for n in shards[file]}})
    for file, shard in shards.items():
        save_file(shard, f"in/{file}")
    return weight.float() * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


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
    with refused("quantized"):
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
    with refused("quantized"):
        streamconv.convert("in", "out", **change)


def test_fp8_needs_every_scale_in_the_configs_block_size():
    fp8_folder(weight_block_size=[128, 128])
    with refused("wrong shape: x.weight_scale_inv"):
        streamconv.convert("in", "out", dtype="bf16")
    with refused("missing: x.weight_scale_inv"):
        streamconv.convert("in", "out", dtype="bf16", drop="*_scale_inv")


def test_scales_that_are_out_of_sight_still_forbid_a_cast(tmp_path):
    fp8_folder()
    (tmp_path / "in/config.json").unlink()
    with refused("quantized"):
        streamconv.convert("in", "out", dtype="bf16", drop="*_scale_inv")
    (tmp_path / "in/a.safetensors").rename("model-00001-of-00002.safetensors")
    with refused("quantized"):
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
    with refused("they differ"):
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
    with refused("x.weight holds .* infinite in float16", streamconv.DataError):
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
