"""The merged bits: one rounding, and the same whatever cuts the work."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError, VerificationError
from tests.support.adapters import set_in_config, write_adapter
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import command, contents, refusal
from tests.support.publishing import stop_at


def matrix_and_adapter(rows, columns, rank, dtype=torch.float32, draw=torch.randn, **config):
    weight, a, b = draw((rows, columns)).to(dtype), draw((rank, columns)), draw((rows, rank))
    save_file({"layers.0.up.weight": weight}, "base.safetensors")
    factors = {"layers.0.up.lora_A.weight": a, "layers.0.up.lora_B.weight": b}
    magnitudes = torch.rand(rows) + 1
    if config.get("use_dora"):
        factors["layers.0.up.lora_magnitude_vector"] = magnitudes
    write_adapter(factors, **{"r": rank, "lora_alpha": 3} | config)
    return weight, a, b, magnitudes


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", [None, torch.float32, torch.bfloat16])
def test_the_sum_is_rounded_once(stored, cast):
    """With these values float32 adds exactly, in any order."""
    weight, a, b, _ = matrix_and_adapter(70, 300, 4, stored, lambda shape: torch.randint(-200, 200, shape) / 64)
    streamconv.convert("base.safetensors", "out", lora="adapter", dtype=cast)
    exact = weight.double() + 0.75 * b.double() @ a.double()
    assert_same_bits(tensors(), {"layers.0.up.weight": exact.to(cast or stored)})


@pytest.mark.parametrize(
    ("rank", "columns", "dora"), [(1, 300, False), (8, 2100, True), (100, 150, False), (600, 40, False)]
)
def test_the_bits_depend_on_no_tile(rank, columns, dora, tiny_tiles):
    weight, a, b, magnitudes = matrix_and_adapter(75, columns, rank, use_dora=dora)
    results = []
    for tile, window in ((1 << 22, 1 << 21), (200 * columns, 200_000), (50 * columns, 40_000)):
        tiny_tiles(tile, window)
        streamconv.convert("base.safetensors", "out", lora="adapter", overwrite=True, workers=1 + tile % 3)
        results.append(contents())
    assert results[0] == results[1] == results[2]
    exact = weight.double() + 3 / rank * b.double() @ a.double()
    if dora:
        exact *= (magnitudes / exact.norm(dim=1))[:, None]
    torch.testing.assert_close(tensors()["layers.0.up.weight"].double(), exact, atol=1e-5, rtol=1e-5)


def test_the_bits_depend_on_no_thread_of_blas():
    matrix_and_adapter(500, 700, 200)
    for threads in ("1", "4"):
        ran = command(
            "convert", "base.safetensors", threads, "--lora", "adapter", env={"OPENBLAS_NUM_THREADS": threads}
        )
        assert ran.returncode == 0, ran.stderr
    assert contents("1") == contents("4")


def test_a_sum_that_overflows_is_refused():
    matrix_and_adapter(8, 12, 2, torch.float16, lora_alpha=1e6)
    with refusal(DataError, "layers.0.up.weight", "LoRA", "float16"):
        streamconv.convert("base.safetensors", "out", lora="adapter")


@pytest.mark.parametrize("change", [None, "tensors", "config"])
def test_it_resumes_unless_the_adapter_changed(change, tiny_tiles):
    _, a, b, _ = matrix_and_adapter(200, 40, 2)
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert("base.safetensors", "out", lora="adapter", progress=stop_at(0.5))
    if change == "tensors":
        factors = {f"base_model.model.layers.0.up.lora_{side}.weight": t for side, t in (("A", -a), ("B", b))}
        save_file(factors, "adapter/adapter_model.safetensors")
    elif change == "config":
        set_in_config(lora_alpha=4)
    result = streamconv.convert("base.safetensors", "out", lora="adapter")
    assert bool(result.bytes_resumed) == (change is None)
    streamconv.convert("base.safetensors", "fresh", lora="adapter")
    assert contents() == contents("fresh")


def test_verify_needs_the_same_adapter():
    matrix_and_adapter(8, 12, 2, torch.bfloat16)
    streamconv.convert("base.safetensors", "out", lora="adapter")
    streamconv.verify("base.safetensors", "out", lora="adapter")
    set_in_config(lora_alpha=4)
    for options in ({}, {"lora": "adapter"}):
        with refusal(VerificationError, "layers.0.up.weight", "[0, 0]"):
            streamconv.verify("base.safetensors", "out", **options)
