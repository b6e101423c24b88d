"""Budgets that are too small for a source's tables. bench/budgets.py measures the peaks."""

import json
import struct
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.errors import ResourceError
from streamconv.formats.distributed import shards
from streamconv.memory import costs
from streamconv.support.text import MiB
from tests.support import fsdp, megatron, zero
from tests.support.heavy_python import HEAVY_PYTHON, at_the_minimum
from tests.support.megatron_files import save_legacy
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import raised
from tests.support.sources import hf_model


def safetensors_file(path, names):
    table = {name: {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    header = json.dumps(table).encode()
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + bytes(len(table)))


def a_header():
    safetensors_file("in.safetensors", (f"layers.{n}.weight" for n in range(70_000)))
    return "in.safetensors"


def an_index():
    homes = {f"layers.{n}.weight": "model-1.safetensors" for n in range(80_000)}
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return "model.safetensors.index.json"


def a_zip_directory():
    torch.save({"weight": torch.ones(2)}, "in.pt")
    with zipfile.ZipFile("in.pt", "a") as archive:
        for n in range(1, 38_000):
            archive.writestr(f"in/data/{n}", b"")
    return "in.pt"


@pytest.mark.parametrize("write", [a_header, an_index, a_zip_directory])
def test_a_table_that_would_pass_the_budget_is_refused_before_it_is_built(write):
    source = write()
    tracemalloc.start()
    try:
        with raised(ResourceError, "--max-memory", "56 MiB", source):
            streamconv.plan(source, max_memory="56MiB")
        assert tracemalloc.get_traced_memory()[1] < 10 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", [1, -1])
def test_diff_refuses_before_it_builds_either_table(order):
    safetensors_file("small.safetensors", ["weight"])
    with raised(ResourceError, "--max-memory", "56 MiB", "in.safetensors") as caught:
        streamconv.diff(*[a_header(), "small.safetensors"][::order], max_memory="56MiB")
    assert "--b-" not in caught.value.advice


def test_diff_counts_both_sides_together():
    for side in "ab":
        safetensors_file(f"{side}.safetensors", (f"layers.{n}.weight" for n in range(10_000)))
    with raised(ResourceError, "--max-memory", "b.safetensors"):
        streamconv.diff("a.safetensors", "b.safetensors", max_memory="56MiB")


def test_sample_refuses_before_it_parses_a_tokenizer_that_would_pass_the_budget():
    hf_model("llama").save_pretrained("hf")
    bare_tokenizer(Path("hf/tokenizer.json"))
    with Path("hf/tokenizer.json").open("ab") as file:
        file.write(b" " * 10 * MiB)
    with raised(ResourceError, "--max-memory", "tokenizer.json"):
        streamconv.sample("hf", max_memory="56MiB")


def zero_ranks():
    zero.save_zero(torch.nn.Sequential(*(torch.nn.Linear(5, 7) for _ in range(4))), stage=3)
    return zero.TAG


def fsdp_ranks():
    fsdp.save_dtensors({f"{n}.weight": torch.ones(6, 2) for n in range(8)})
    return fsdp.ACTOR


def megatron_ranks():
    args = megatron.arguments(tensor_model_parallel_size=2)
    return save_legacy(args, megatron.random_state(args))


@pytest.mark.parametrize("write", [zero_ranks, fsdp_ranks, megatron_ranks])
def test_many_ranks_are_refused_before_they_are_joined(write, monkeypatch):
    source = write()
    monkeypatch.setattr(costs, "CHUNK", MiB)  # as if there were thousands of ranks
    with monkeypatch.context() as patch:
        patch.setattr(shards, "Chunk", None)
        patch.setattr(shards, "_require_cover", None)
        with raised(ResourceError, "--max-memory", "56 MiB", "run") as caught:
            streamconv.plan(source, max_memory="56MiB")
    streamconv.plan(source, max_memory=caught.value.arguments[1])


@pytest.mark.slow
def test_the_budget_that_an_early_refusal_advises_is_accepted():
    safetensors_file("in.safetensors", (f"{'x' * 900}.{n}" for n in range(20_000)))
    with raised(ResourceError, "--max-memory", "in.safetensors") as caught:
        streamconv.plan("in.safetensors", max_memory="56MiB")
    assert len(streamconv.plan("in.safetensors", max_memory=caught.value.arguments[1]).tensors) == 20_000


def test_long_names_are_counted():
    def minimum(length):
        safetensors_file("in.safetensors", (f"{'x' * length}.{n}" for n in range(5000)))
        with raised(ResourceError, "--max-memory", "minimum") as caught:
            streamconv.plan("in.safetensors", max_memory="16MiB")
        return int(caught.value.arguments[1].removesuffix("MiB")) * MiB

    assert minimum(1000) - minimum(10) >= 5000 * 990


def test_a_plan_keeps_under_600_bytes_for_each_tensor():
    torch.save({f"model.layers.{n}.mlp.down_proj.weight": torch.ones(2, 2) for n in range(3000)}, "in.pt")
    streamconv.plan("in.pt")  # for its imports and caches
    tracemalloc.start()
    try:
        plan = streamconv.plan("in.pt")
        assert tracemalloc.get_traced_memory()[0] < 600 * len(plan.tensors)
    finally:
        tracemalloc.stop()


def test_sample_works_at_the_minimum_that_it_names_for_a_heavy_interpreter():
    hf_model("llama").save_pretrained("hf")
    bare_tokenizer(Path("hf/tokenizer.json"))
    assert at_the_minimum(HEAVY_PYTHON, "sample", "hf", "--tokens", "2") > 90


def test_a_large_config_leaves_less_for_the_workers():
    hf_model("llama").save_pretrained("hf")
    usual = streamconv.plan("hf", max_memory="80MiB").budget
    config = json.loads(Path("hf/config.json").read_text())
    Path("hf/config.json").write_text(json.dumps(config | {"id2label": {n: f"label {n}" for n in range(20_000)}}))
    budget = streamconv.plan("hf", max_memory="80MiB").budget
    assert budget.workers * budget.tile < usual.workers * usual.tile - 2 * MiB
