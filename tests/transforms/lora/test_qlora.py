"""Adapters over bitsandbytes' weights. The oracle is PEFT's unmerged model on the quantized base."""

import pytest
import torch

import streamconv
from streamconv.errors import MismatchError
from tests.support import classes
from tests.support.adapters import adapt, rewrite_tensors, write_adapter
from tests.support.bitsandbytes import four_bits, quantized_model
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import document, refusal
from tests.support.quantizers import save_quantized

LLAMA = "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (LLAMA, {}),
        (LLAMA, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("GPT2LMHeadModel", {}),
        ("LlavaForConditionalGeneration", {}),
    ],
)
def test_the_merge_computes_what_was_trained(name, settings, tiny_tiles):
    trained = adapt(quantized_model(name), target_modules="all-linear", **settings)
    streamconv.convert("in", "out", lora="adapter")
    merged = classes.reloaded(name, "out")
    torch.testing.assert_close(classes.logits(merged), classes.logits(trained), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["labelled", "int8"])
def test_the_dtype_is_by_default_that_of_the_unquantized_weights(form):
    quantized_model(LLAMA, form, torch.bfloat16)
    adapt(classes.tiny(LLAMA), target_modules="all-linear")
    streamconv.convert("in", "out", lora="adapter")
    streamconv.verify("in", "out", lora="adapter")
    streamconv.convert("in", "stated", lora="adapter", dtype="bf16")
    assert_same_bits(tensors(), tensors("stated"))
    assert document("out/config.json") == document("stated/config.json")


@pytest.mark.parametrize(("shape", "blocksize"), [((70, 2240), 64), ((67, 2101), 64), ((40, 300), 4096)])
def test_the_sum_is_rounded_once_however_it_is_cut(shape, blocksize, tiny_tiles):
    """Rows of over 2,048 values are merged in several strips. Small integers make the product exact."""
    saved, values = four_bits("x.weight", torch.randn(shape), blocksize=blocksize)
    a, b = (torch.randint(-4, 5, size) / 8 for size in ((2, shape[1]), (shape[0], 2)))
    save_quantized(saved, {"quant_method": "bitsandbytes"})
    write_adapter({"x.lora_A.weight": a, "x.lora_B.weight": b}, r=2, lora_alpha=4, target_modules=["x"])
    for tile, window in ((1 << 20, 1 << 19), (3000, 1000)):
        tiny_tiles(tile, window)
        streamconv.convert("in", f"out{tile}", lora="adapter", dtype="bf16")
        assert_same_bits(tensors(f"out{tile}"), {"x.weight": (values + 2 * b @ a).bfloat16()})


def test_unsloths_gpt_oss_has_a_module_and_a_lora_for_each_expert(tiny_tiles):
    model, stored, factors = classes.tiny("GptOssForCausalLM"), {}, {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj"):
            for number, matrix in enumerate(tensor):
                saved, values = four_bits(f"{name}s.{number}.weight", matrix.T.contiguous(), compress_statistics=True)
                a, b = torch.randn(2, len(matrix)) / 9, torch.randn(len(values), 2)
                stored |= saved
                factors |= {f"{name}s.{number}.lora_A.weight": a, f"{name}s.{number}.lora_B.weight": b}
                matrix.copy_((values + 1.5 * b @ a).T)
        elif name.endswith("_proj_bias"):
            stored |= {f"{name.removesuffix('_bias')}s.{n}.bias": bias.clone() for n, bias in enumerate(tensor)}
        else:
            stored[name.replace(".router.", ".router.linear.")] = tensor
    config = model.config.to_dict() | {"architectures": ["GptOssForCausalLM"]}
    save_quantized(stored, {"quant_method": "bitsandbytes"}, **config)
    write_adapter(factors, r=2, lora_alpha=3, target_modules=r".*_projs\.\d+")
    streamconv.convert("in", "out", lora="adapter")
    merged = classes.reloaded("GptOssForCausalLM", "out")
    torch.testing.assert_close(classes.logits(merged), classes.logits(model), atol=1e-4, rtol=1e-4)

    rewrite_tensors(lambda state: {name: tensor for name, tensor in state.items() if "down_projs.2" not in name})
    with refusal(MismatchError, "down_projs.2"):
        streamconv.convert("in", "incomplete", lora="adapter")
