"""Distributed checkpoints, read by torch's own loader."""

import os
from math import prod
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import streamconv
from streamconv.errors import DestinationError, UsageError
from streamconv.formats.distributed.dcp import fast_path
from tests.support.frontier import tiny
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import command, noted, refusal, write
from tests.support.sources import hf_folder, hf_model, tiny_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def entries(folder):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    kept = metadata.state_dict_metadata.items()
    return {name: entry for name, entry in kept if isinstance(entry, TensorStorageMetadata)}, metadata.storage_data


def loaded(folder="out"):
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries(folder)[0].items()}
    dcp.load(state, checkpoint_id=folder)
    return state


def odd_tensors():
    dtypes = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint16, torch.bool)
    state = {str(dtype): (torch.rand(37, 301) * 100).to(dtype) for dtype in dtypes}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "vector": torch.randn(50_001)}
    return state | {"é" * 200: torch.randn(3), "conv": torch.randn(1, 7, 11, 13, 17), "optimizer.a": torch.randn(2)}


@pytest.mark.parametrize("limit", [None, 30_000, 6000])
def test_torch_loads_any_tensor_from_files_of_the_size_that_was_asked_for(limit, tiny_tiles):
    save_file(state := odd_tensors(), "w.safetensors")
    plan = streamconv.convert("w.safetensors", "out", format="dcp", max_shard_size=limit).plan
    assert_same_bits(loaded(), state)
    sizes = {path.name: path.stat().st_size for path in Path("out").iterdir()}
    assert sizes == plan.sizes
    assert max(size for name, size in sizes.items() if name.endswith(".distcp")) <= (limit or 10**6)
    streamconv.verify("w.safetensors", "out", format="dcp")
    dcp_to_torch_save("out", "whole.pt")
    assert_same_bits(torch.load("whole.pt"), state)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "olmo2"])
def test_a_model_of_transformers_loads_it_and_it_reads_back_with_no_options(architecture):
    original = hf_model(architecture, tie_word_embeddings=True)
    original.save_pretrained("hf")
    streamconv.convert("hf", "out", format="dcp", tokenizer="none")
    state = {name: torch.zeros_like(tensor) for name, tensor in original.state_dict().items()}
    dcp.load(state, checkpoint_id="out")
    assert_same_bits(state, original.state_dict())
    streamconv.convert("out", "back", tokenizer="none")
    assert_same_bits(tensors("back"), tensors("hf"))
    assert streamconv.diff("hf", "out").same


def _load_as_a_rank(rank, world, expected):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", rank=rank, world_size=world, store=torch.distributed.FileStore("store")
    )
    mesh = init_device_mesh("cpu", (world,))
    state = {name: distribute_tensor(torch.zeros_like(t), mesh, [Shard(t.ndim - 1)]) for name, t in expected.items()}
    dcp.load(state, checkpoint_id="out")
    assert_same_bits({name: tensor.full_tensor() for name, tensor in state.items()}, expected)
    # A gloo thread that frees a tensor while Python shuts down aborts the process, even after destroy_process_group.
    os._exit(0)


@pytest.mark.slow
def test_three_ranks_load_it_in_shares_of_their_own():
    save_file(state := {"matrix": torch.randn(301, 200), "vector": torch.randn(50_001)}, "w.safetensors")
    streamconv.convert("w.safetensors", "out", format="dcp", max_shard_size="100kB")
    torch.multiprocessing.spawn(_load_as_a_rank, (3, state), nprocs=3)


@pytest.mark.parametrize("to", ["meta", "llama-fused", "megatron", "torchtitan"])
def test_chunks_hold_what_the_layouts_safetensors_do(to, tiny_tiles):
    """That also tries chunks of padding, of interleaved heads and of fused matrices."""
    tiny_tiles(20_000, 8000)
    hf_folder("llama", hidden_size=192, intermediate_size=250, vocab_size=333, num_hidden_layers=1)
    streamconv.convert("hf", "whole", to=to, dtype="bf16")
    plan = streamconv.convert("hf", "out", to=to, format="dcp", dtype="bf16", max_shard_size="30kB").plan
    found = loaded(f"out/{plan.subfolder}")
    if to == "megatron":  # which stacks the layers
        stacks = [name for name in found if name.startswith("decoder.layers.")]
        found |= {name.replace("layers.", "layers.0."): found.pop(name)[0] for name in stacks}
    assert_same_bits(found, tensors("whole"))


def bytes_read(folder, shares_of):
    """What torch reads for one rank's boxes of each tensor, over what those hold."""
    (stored, places), read, own = entries(folder), 0, 0
    for name, entry in stored.items():
        boxes = [ChunkStorageMetadata(*map(torch.Size, box)) for box in shares_of(name, list(entry.size))]
        own += sum(prod(box.sizes) for box in boxes) * entry.properties.dtype.itemsize
        read += sum(places[item.storage_index].length for item in create_read_items_for_chunk_list(name, entry, boxes))
    return read / own


def share(shape, *divisions):
    """The origin and the shape of the second of so many shares of each of these axes."""
    origin, shape = [0] * len(shape), list(shape)
    for axis, ranks in divisions:
        origin[axis] = shape[axis] = shape[axis] // ranks
    return origin, shape


def experts_folder():
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 512}
    hf_folder(
        "qwen3_moe", **sizes, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True
    )


def test_a_rank_of_megatron_reads_about_its_own_share():
    """Of two stages, two ranks for the experts, and four for each matrix. Megatron asks for gate and up apart."""

    def shares_of(name, shape):
        leading = [(0, 2)] * name.startswith("decoder.layers.") + [(1, 2)] * ("experts.linear" in name)
        if name.endswith(("fc2.weight", "proj.weight")):
            return [share(shape, *leading, (-1, 4))]
        if name.endswith("fc1.weight"):
            origin, size = share(shape, *leading, (-2, 8))
            return [(origin, size), ([*origin[:-2], origin[-2] + shape[-2] // 2, 0], size)]
        return [share(shape, *leading, *[(-2, 4)] * name.endswith(("qkv.weight", "ings.weight", "layer.weight")))]

    experts_folder()
    streamconv.convert("hf", "out", to="megatron", format="dcp")
    assert bytes_read("out/release", shares_of) < 1.1


@pytest.mark.parametrize("to", ["hf", "torchtitan"])
def test_a_rank_of_fsdp_reads_about_its_own_share(to):
    experts_folder()
    streamconv.convert("hf", "out", to=to, format="dcp")
    assert bytes_read("out", lambda name, shape: [share(shape, (0, 4))]) < 1.1


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_note_says_if_the_class_has_other_names_in_memory(architecture):
    (model := hf_model(architecture)).save_pretrained("hf")
    notes = streamconv.convert("hf", "out", format="dcp").plan.notes
    assert any(note.kind == "names" for note in notes) == (model.state_dict().keys() != entries("out")[0].keys())


def test_diff_finds_the_same_model_though_the_release_has_its_own_code():
    tiny("deepseek_v3", auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}).save_pretrained(
        "hf"
    )
    write("hf/modeling_deepseek.py", "class DeepseekV3ForCausalLM: pass")
    streamconv.convert("hf", "out", to="megatron", format="dcp")
    assert streamconv.diff("hf", "out").same


def test_string_metadata_that_it_has_no_place_for_is_named():
    save_file({"w": torch.randn(3)}, "w.safetensors", {"format": "pt", "trained_on": "poems"})
    assert noted(streamconv.plan("w.safetensors", format="dcp").notes, "output", "trained_on")


def test_the_metadata_is_read_by_the_fast_path(monkeypatch):
    save_file({"w": torch.randn(1000, 1000)}, "w.safetensors")
    streamconv.convert("w.safetensors", "out", format="dcp")
    taken, usual = [], fast_path._take
    monkeypatch.setattr(
        fast_path, "_take", lambda u, p, use, n: usual(u, p, lambda *a: taken.append(use(*a)) or taken[-1], n)
    )
    chunks = streamconv.inspect("out").source.tensors["w"].chunks
    assert sum(map(bool, taken)) > 1.5 * len(chunks) > 100  # each has two records


@pytest.mark.parametrize(
    ("destination", "options"),
    [
        ("m.gguf", {}),
        ("m.pt", {}),
        ("out", {"quantize": "fp8"}),
        ("m.gguf", {"quantize": "q8_0"}),
        ("m.bin", {"to": "llmc"}),
    ],
)
def test_options_that_ask_for_another_format_are_refused(destination, options):
    hf_folder("gpt2")
    with refusal(UsageError, "--format"):
        streamconv.convert("hf", destination, format="dcp", **options)


def test_a_shard_size_that_needs_too_many_files_is_refused(monkeypatch):
    monkeypatch.setattr("streamconv.support.limits.DCP_FILES", 3)
    save_file({"w": torch.randn(100, 100)}, "w.safetensors")
    with refusal(UsageError, "--max-shard-size"):
        streamconv.convert("w.safetensors", "out", format="dcp", max_shard_size="10kB")


def test_an_unknown_format_and_a_pipeline_are_refused():
    tiny_pipeline().save_pretrained("pipeline")
    with refusal(UsageError, "--format"):
        streamconv.convert("pipeline", "out", format="zarr")
    with refusal(DestinationError, "unet"):
        streamconv.convert("pipeline", "out", format="dcp")


@pytest.mark.parametrize("to", ["megatron", "torchtitan"])
def test_the_command_writes_it_without_torch(to):
    hf_folder("llama")
    ran = command("convert", "hf", "out", "--to", to, "--format", "dcp", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}
    assert ran.returncode == 0 and "numpy" in imported and "torch" not in imported
