"""Dequantizing: every form against torch's arithmetic, what is dropped, and what is refused."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.cli import as_data
from streamconv.core.ops import dequantize_kernels
from streamconv.errors import DataError, MismatchError, ReadOptionError
from streamconv.publishing.journal import fingerprint
from tests.support.outputs import assert_logits, assert_same_bits, load, tensors
from tests.support.plain import document, mentions, refusal, write
from tests.support.publishing import interrupt
from tests.support.quantizers import compressed, fp8, integers, mxfp4, named, nvfp4, save_quantized
from tests.support.servers import FileServer
from tests.support.sources import hf_folder
from tests.support.titan import Model, save_consolidated

TENSOR, ROW, COLUMN = (None, None), (1, None), (None, 1)
ODD, EVEN, STACK = (37, 251), (37, 192), (3, 64, 64)


def by_fp8(block):
    return {"quant_method": "fp8", "weight_block_size": block}


def by_modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


FORMS = {
    "fp8 tensor": lambda: fp8(ODD, TENSOR, by_fp8(None), "weight_scale_inv", torch.bfloat16, ()),
    "fp8 exponents": lambda: fp8(ODD, (16, 32), by_fp8([16, 32]), "scale", torch.float8_e8m0fnu),
    "fp8 stack": lambda: fp8((3, 50, 70), (16, 32), by_fp8([16, 32]), "weight_scale_inv"),
    "fp8 stack by expert": lambda: fp8(STACK, TENSOR, by_fp8(None), "weight_scale_inv"),
    "fp8 stack by column": lambda: fp8(STACK, COLUMN, {"quant_method": "fbgemm_fp8"}),
    "mxfp8": lambda: fp8(EVEN, (1, 32), {"quant_method": "mxfp8"}, "weight_scale_inv", torch.uint8),
    "fbgemm": lambda: fp8(ODD, ROW, {"quant_method": "fbgemm_fp8"}),
    "modelopt rows": lambda: fp8(ODD, ROW, by_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), scales_shape=(37,)),
    "modelopt columns": lambda: fp8((3, 9, 20), COLUMN, by_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), scales_shape=(3, 20)),
    "modelopt blocks": lambda: fp8((130, 260), (128, 128), by_modelopt("FP8_PB_WO"), scales_shape=(2, 1, 3, 1)),
    "compressed fp8": lambda: fp8(ODD, (8, 16), compressed("float", (8, 16), num_bits=8, type="float")),
    "int8": lambda: integers(ODD, 8, ROW, pack=False),
    "int8 zero points": lambda: integers(EVEN, 8, pack=False, zero_points=True),
    "int4": lambda: integers(EVEN),
    "int4 odd groups": lambda: integers((37, 250), block=(1, 25)),
    "int4 stack": lambda: integers((3, 21, 64), zero_points=True),
    "int4 g_idx": lambda: integers(EVEN, zero_points=True, shuffled=True),
    **{f"int{bits} rows": lambda bits=bits: integers(ODD, bits, ROW, zero_points=True) for bits in range(1, 9)},
    "mxfp4": lambda: mxfp4(EVEN),
    "mxfp4 gpt-oss": lambda: mxfp4(STACK, "gpt-oss"),
    "mxfp4 deepseek": lambda: mxfp4(EVEN, "deepseek"),
    "nvfp4": lambda: nvfp4(EVEN),
    "nvfp4 modelopt": lambda: nvfp4(EVEN, "modelopt"),
    "nvfp4 modelopt stack": lambda: nvfp4(STACK, "modelopt", transposed=True),
}


def save_one(quantized, also=(), without=(), **config):
    state = named("x", quantized) | {"norm": torch.ones(3)} | dict(also)
    save_quantized({name: state[name] for name in state if name not in without}, quantized.settings, **config)


def assert_one(quantized, dtype=torch.bfloat16, folder="out"):
    assert_same_bits(tensors(folder), {"x.weight": quantized.values.to(dtype), "norm": torch.ones(3, dtype=dtype)})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_its_values_however_it_is_cut(form, tiny_tiles):
    save_one(quantized := FORMS[form]())
    for dtype, tile, window in (
        (torch.bfloat16, 1 << 20, 1 << 19),
        (torch.float32, 3000, 1000),
        (torch.float16, 330, 300),
    ):
        tiny_tiles(tile, window)
        streamconv.convert("in", f"out{tile}", dtype=dtype)
        assert_one(quantized, dtype, f"out{tile}")
    assert "quantization_config" not in document("out330/config.json")


WIDE = (2, 300_000)  # a piece is part of a row
LARGE = {
    "bfloat16 scales": lambda: integers((300, 2048)),
    "wide": lambda: integers(WIDE),
    "odd rows": lambda: integers((5, 200_001), block=(2, 1000)),
    "two levels": lambda: nvfp4((100, 2048)),
    "transposed": lambda: mxfp4((2, 300, 1024), "gpt-oss"),
}


@pytest.mark.parametrize("form", LARGE)
def test_tables_give_the_same_bits(form, monkeypatch):
    look_up, calls = dequantize_kernels._look_up, []
    monkeypatch.setattr(dequantize_kernels, "_look_up", lambda *arguments: calls.append(look_up(*arguments)))
    save_one(quantized := LARGE[form]())
    streamconv.convert("in", "out", dtype="bf16")
    assert_one(quantized)
    assert calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [64, 77, 333])
def test_a_transpose_is_looked_up_from_any_row(rows, dtype, tiny_tiles, monkeypatch):
    """A tile that starts at an odd row takes only the second code of its first bytes."""
    look_up, calls = dequantize_kernels._look_up_rows, []
    monkeypatch.setattr(dequantize_kernels, "_look_up_rows", lambda *a, **k: calls.append(look_up(*a, **k)))
    save_one(quantized := mxfp4((2, 3000, 992), "gpt-oss"))
    tiny_tiles(rows * 3000 * dtype.itemsize, 1 << 20)
    streamconv.convert("in", "out", dtype=dtype)
    assert_one(quantized, dtype)
    assert calls


def test_the_ends_of_the_exponents_range():
    quantized = mxfp4((2, 32))
    quantized.stored["weight_packed"][:] = 0x22  # ones
    quantized.stored["weight_scale"][:] = torch.tensor([[0], [254]])
    save_one(quantized)
    streamconv.convert("in", "out", dtype="fp32")
    smallest, largest = tensors()["x.weight"]
    assert smallest.double().eq(2.0**-127).all()
    assert largest.double().eq(2.0**127).all()


def test_gate_and_up_may_have_a_scale_each():
    stored, values, settings = fp8((3, 20, 30), (10, None), by_fp8(None))
    save_quantized({"e.gate_up_proj": stored["weight"], "e.gate_up_proj_scale_inv": stored["weight_scale"]}, settings)
    streamconv.convert("in", "out", dtype="fp32")
    assert_same_bits(tensors(), {"e.gate_up_proj": values})


def test_one_file_mixes_schemes():
    """The first two have codes and scales of the same shapes."""
    weights = [integers((8, 128), 4, (1, 64)), integers((8, 64), 8, zero_points=True), nvfp4(EVEN), mxfp4(EVEN)]
    groups = {f"group_{n}": each.settings["config_groups"]["group_0"] for n, each in enumerate(weights)}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    others = {"routing.table": torch.ones(4, 2, dtype=torch.int32), "attn.q_scale": torch.rand(8)}
    save_quantized({k: v for n, each in enumerate(weights) for k, v in named(n, each).items()} | others, settings)
    streamconv.convert("in", "out", dtype="fp32")
    assert_same_bits(tensors(), {f"{n}.weight": each.values for n, each in enumerate(weights)} | others)


def test_groups_of_minus_one_are_in_plain_order_and_others_must_exist():
    quantized = integers(EVEN)
    save_one(quantized, {"x.weight_g_idx": torch.full((192,), -1, dtype=torch.int32)})
    streamconv.convert("in", "out", dtype="bf16")
    assert_one(quantized)
    save_one(quantized, {"x.weight_g_idx": torch.full((192,), 6, dtype=torch.int32)})
    with refusal(DataError, "weight_g_idx", "6"):
        streamconv.convert("in", "other", dtype="bf16")


def test_what_served_the_quantizer_is_dropped():
    leaves = ["x.input_scale", "x.input_global_scale", "x.activation_scale", "x.input_zero_point", "attn.k_scale"]
    quantized = mxfp4(EVEN, "deepseek")
    text = {"model_type": "inner", "dtype": "float32", "quantization_config": quantized.settings}
    config = {"quantization_config": None, "expert_dtype": "fp4", "text_config": text}
    save_one(quantized, dict.fromkeys(leaves, torch.ones(1)), **config)
    streamconv.convert("in", "out", dtype="bf16")
    assert_one(quantized)
    dtypes = {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert (
        document("out/config.json") == {"model_type": "mine", "text_config": {"model_type": "inner"} | dtypes} | dtypes
    )


def test_a_recipe_is_copied_only_with_the_codes():
    save_one(integers(EVEN))
    write("in/recipe.yaml", "default_stage: {default_modifiers: {QuantizationModifier: {scheme: W4A16}}}")
    assert "recipe.yaml" in streamconv.plan("in").names
    assert "recipe.yaml" not in streamconv.plan("in", dtype="bf16").names


def test_modelopts_own_file_is_read_and_copied_only_with_the_codes():
    save_one(quantized := nvfp4(EVEN, "modelopt"), quantization_config=None)
    layers = {"x": {"quant_algo": "NVFP4", "group_size": 16}, "y": {"quant_algo": "FP8"}}
    write("in/hf_quant_config.json", {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}})
    streamconv.convert("in", "out", dtype="bf16")
    assert_one(quantized)
    assert not Path("out/hf_quant_config.json").exists()
    assert any(mentions(line, "dequantized", "modelopt") for line in streamconv.plan("in", dtype="bf16").result)
    assert "dequantized" not in str(streamconv.convert("in", "copy").plan.result)
    assert_same_bits(tensors("copy"), tensors("in"))
    assert document("copy/hf_quant_config.json") == document("in/hf_quant_config.json")


@pytest.mark.parametrize(
    ("form", "lost"),
    [
        ("int4", "x.weight_scale"),
        ("int4 rows", "x.weight_shape"),
        ("int4 rows", "x.weight_zero_point"),
        ("nvfp4", "x.weight_global_scale"),
        ("nvfp4 modelopt", "x.weight_scale_2"),
        ("mxfp4 gpt-oss", "x.weight_scales"),
    ],
)
def test_a_missing_companion_is_named(form, lost):
    save_one(FORMS[form](), without=[lost])
    with refusal(MismatchError) as caught:
        streamconv.convert("in", "out", dtype="bf16")
    assert lost in caught.value.report.missing


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("y.weight_scale", torch.ones(1)),
        ("y.weight_packed", torch.ones(2, 2, dtype=torch.bfloat16)),
        ("x.pre_quant_scale", torch.ones(192)),
        ("x.smoothing", torch.ones(192)),
        ("x.weight_global_scale", torch.ones(1)),
        ("x.weight_scale", torch.ones(37, 4)),
        ("x.weight_scale", torch.ones(6, 37)),
        ("x.weight_scale", torch.ones(37, 6, dtype=torch.uint8)),
        ("x.weight_zero_point", torch.ones(37, 1, dtype=torch.int32)),
        ("x.weight_g_idx", torch.zeros(6, dtype=torch.int32)),
        ("x.weight_packed", torch.ones(37, 96, dtype=torch.uint8)),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor):
    save_one(integers(EVEN), {name: tensor})
    with refusal(MismatchError) as caught:
        streamconv.convert("in", "out", dtype="bf16")
    assert name in caught.value.report.unexpected | caught.value.report.wrong_shape


def test_shapes_that_two_forms_fit_are_refused():
    save_one(fp8((3, 8, 8), ROW, by_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), scales_shape=(3, 8)))
    with refusal(MismatchError, "wrong shape", "x.weight_scale", "[3, 8, 8]"):
        streamconv.convert("in", "out", dtype="bf16")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_codes_under_an_unknown_name_do_not_pass_for_a_table(dtype):
    save_one(integers(EVEN), {"y.w13": torch.ones(4, 4, dtype=dtype), "y.w13_scales": torch.ones(4)})
    with refusal(MismatchError, "missing", "y.w13_scale"):
        streamconv.convert("in", "out", dtype="bf16")


def test_the_second_scales_name_decides_between_two_writers_settings():
    save_one(quantized := nvfp4(EVEN, "modelopt"), quantization_config=nvfp4(EVEN).settings)
    write("in/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    streamconv.convert("in", "out", dtype="bf16")
    assert_one(quantized)


def test_scales_that_may_be_swizzled_are_refused():
    quantized = nvfp4((128, 64), "modelopt")
    write("in/config.json", {"_class_name": "X", "quantization_config": quantized.settings})
    save_file(named("x", quantized), "in/diffusion_pytorch_model.safetensors", {"quantization_config": "{}"})
    with refusal(ReadOptionError, "swizzled"):
        streamconv.convert("in", "out", dtype="bf16")


def test_three_bits_that_may_be_packed_ten_to_a_word_are_refused():
    save_one(integers((4, 20), 3, ROW))
    with refusal(MismatchError, "wrong shape", "x.weight_scale"):
        streamconv.convert("in", "out", dtype="bf16")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        *(({"quant_method": method}, method) for method in ("gptq", "awq", "hqq", "quark")),
        ({"quant_method": None, "bits": 4, "group_size": 64}, "mlx"),
        (by_modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"format": "marlin-24"}, "marlin-24"),
        (compressed("pack", (1, 32), num_bits=6, type="float"), "6"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": "four"}}}}, "num_bits"),
        (by_fp8([0, 128]), "weight_block_size"),
    ],
)
def test_other_schemes_are_refused_by_name_and_still_copied(changes, named):
    quantized = integers(EVEN)
    save_one(quantized._replace(settings=quantized.settings | changes))
    with refusal(ReadOptionError, "dequantize", named):
        streamconv.convert("in", "out", dtype="bf16")
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("in"))


def quantize_folder(architecture, quantize, **config):
    """`in` has every projection quantized, and `hf` the same values in float32."""
    state, stored = tensors(hf_folder(architecture, **config)), {}
    for name, tensor in state.items():
        if name.endswith(("_proj.weight", "lm_head.weight", "embed_tokens.weight")):
            quantized = quantize(tuple(tensor.shape))
            stored |= named(name.removesuffix(".weight"), quantized)
            state[name] = quantized.values
        else:
            stored[name] = tensor
    save_quantized(stored, quantized.settings, **document("hf/config.json"))
    save_file(state, "hf/model.safetensors")


def test_a_dequantized_model_goes_to_a_layout_and_into_a_module():
    quantize_folder("llama", lambda shape: integers(shape, block=(1, 16), zero_points=True), rms_norm_eps=1e-5)
    for to in ("hf", "meta"):
        streamconv.convert("in", to + "-ours", dtype="bf16", to=to)
        streamconv.convert("hf", to + "-theirs", dtype="bf16", to=to)
        assert_same_bits(tensors(to + "-ours"), tensors(to + "-theirs"))
    with refusal(ReadOptionError, "compressed-tensors", "--dtype"):
        streamconv.convert("in", "out", to="meta")
    module = load("hf-ours").double()
    streamconv.load_into(module, "in")
    assert_same_bits(module.state_dict(), load("hf").double().state_dict())


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4_text"])
def test_experts_that_were_taken_apart_are_stacked_again(architecture, tiny_tiles):
    tiny_tiles(3000, 1000)  # an expert takes 15 KB
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 1, "head_dim": 8, "intermediate_size_mlp": 16}
    state, stored = tensors(hf_folder(architecture, pad_token_id=0, **sizes)), {}
    for name, stack in state.items():
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts"):
            stored[name] = stack
            continue
        roles = {"down": stack}
        if leaf.startswith("gate_up"):
            sides = (stack[..., ::2], stack[..., 1::2]) if architecture == "gpt_oss" else stack.chunk(2, -1)
            roles = dict(zip(("gate", "up"), sides, strict=True))
        for module, part in ((f"{experts}.{e}.{role}_proj", side[e]) for role, side in roles.items() for e in range(3)):
            if leaf.endswith("bias"):
                stored[f"{module}.bias"] = part.contiguous()
            else:
                quantized = integers(part.T.shape, block=(1, 16))
                stored |= named(module, quantized)
                part.copy_(quantized.values.T)
    save_quantized(stored, quantized.settings, **document("hf/config.json"))
    streamconv.convert("in", "out", dtype="fp32")
    assert_same_bits(tensors(), state)
    assert "assemble" in str([*as_data.of_plan(streamconv.plan("in", dtype="fp32"))["tensors"]])
    with refusal(MismatchError, "missing", "gate_up_proj"):
        streamconv.convert("in", "other", dtype="fp32", drop="*.experts.1.up_proj.*")


@pytest.mark.parametrize("block", [TENSOR, (8, 16)])
def test_mistrals_own_layout(block):
    model, stored = Model("mistral", "mistral"), {}
    for name, tensor in model.state.items():
        if ".attention.w" in name:
            module = name.removesuffix(".weight")
            quantized = fp8(tensor.shape, block, {}, "qscale_weight", torch.bfloat16)
            tensor.copy_(quantized.values)
            stored |= named(module, quantized) | {f"{module}.qscale_act": torch.ones(())}
        else:
            stored[name] = tensor
    stored["layers.0.attention.k_fake_quantizer.qscale_act"] = torch.ones(())
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    if block != TENSOR:
        settings |= {"qscheme_weight": "BLOCK", "qdynamic_act": True, "block_size_out": 8, "block_size_in": 16}
    save_consolidated(stored, model.params() | {"quantization": settings})
    streamconv.convert("run", "out", dtype="fp32")
    assert_logits(model.forward())


def test_a_remote_transposed_weight_is_fetched_once(tiny_tiles):
    tiny_tiles(20_000, 20_000)
    save_one(quantized := mxfp4((2, 500, 256), "gpt-oss"))
    with FileServer(".") as server:
        streamconv.convert(f"{server.url}/in", "out", dtype="bf16")
        assert server.bytes_sent < 1.05 * sum(file.stat().st_size for file in Path("in").iterdir())
        streamconv.verify(f"{server.url}/in", "out", dtype="bf16")
    assert_one(quantized)


def test_a_run_is_resumed_with_other_tiles_but_not_with_other_companions(tiny_tiles):
    save_one(quantized := FORMS["int4 g_idx"]())
    plan = streamconv.plan("in", dtype="bf16")
    assert fingerprint(streamconv.plan("in", dtype="bf16", drop="*g_idx")) != fingerprint(plan)
    interrupt(plan, 0.5)
    tiny_tiles(3000, 500)
    assert streamconv.convert("in", "out", dtype="bf16").bytes_resumed
    assert_one(quantized)


@pytest.mark.parametrize(
    ("make", "scale", "value"),
    [
        (FORMS["fbgemm"], "weight_scale", torch.nan),
        (lambda: integers(EVEN), "weight_scale", torch.inf),
        (lambda: mxfp4(EVEN), "weight_scale", 255),  # which is NaN as an exponent
        (lambda: nvfp4(EVEN), "weight_global_scale", torch.nan),
    ],
)
def test_a_scale_that_is_not_finite_is_refused(make, scale, value):
    quantized = make()
    quantized.stored[scale].view(-1)[-1] = value
    save_one(quantized)
    with refusal(DataError, "x.weight_", "scale", "NaN"):
        streamconv.convert("in", "out", dtype="bf16")
