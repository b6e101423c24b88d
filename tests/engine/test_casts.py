import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal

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
def test_float32_without_large_values_needs_no_second_pass_to_give_the_same_float16(transposed):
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
    with refusal(DataError, "big.one", f"{value:g}", "--dtype"):
        streamconv.convert("w.safetensors", "out", dtype=target)
