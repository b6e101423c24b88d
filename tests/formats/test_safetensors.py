"""Resharding and casting under the same names."""

import json
import os
import struct
from pathlib import Path
from random import Random

import pytest
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file

import streamconv
from tests.support.outputs import assert_logits, assert_same_bits, load, logits, tensors
from tests.support.plain import document, refused, write
from tests.support.sources import hf_folder, hf_model

INDEX = "model.safetensors.index.json"


def handmade(header, data=b"", path="w.safetensors"):
    text = json.dumps(header).encode()
    return write(path, struct.pack("<Q", len(text)) + text + data)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_shards_are_split_as_the_hub_splits_them():
    rng = Random(0)
    state = {f"t{n:02d}": torch.randn(rng.choice([1, 50, 200, 700])) for n in range(30)}
    save_file(state, "weights.anything")
    streamconv.convert("weights.anything", "out", max_shard_size="2kb")
    split = split_torch_state_dict_into_shards(state, max_shard_size=2000)
    assert document(f"out/{INDEX}") == {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    assert_same_bits(tensors(), state)


def test_a_cast_touches_floats_alone_and_keeps_every_tensor_aligned():
    state = {
        "bytes": torch.ones(3, dtype=torch.uint8),
        "x": torch.randn(5),
        "step": torch.tensor(7),
        "empty": torch.ones(0, 4),
    }
    save_file(state | {"z": torch.ones(2, dtype=torch.complex64)}, "w.safetensors", {"note": "kept", "token": "k3y4nn"})
    plan = streamconv.convert("w.safetensors", "out", dtype="FP16").plan
    state |= {"x": state["x"].half(), "empty": state["empty"].half(), "z": torch.ones(2, dtype=torch.complex64)}
    assert_same_bits(tensors(), state)
    assert all(offset % tensor.dtype.size == 0 for tensor, offset in plan.files[0].placed())
    assert safe_open("out/model.safetensors", "pt").metadata() == {"format": "pt", "note": "kept"}


def test_unaligned_data_casts_rightly():
    values = torch.randn(1000)
    handmade({"b": entry([1], [0, 1], "U8"), "w": entry([1000], [1, 4001])}, b"\1" + values.numpy().tobytes())
    streamconv.convert("w.safetensors", "out", dtype="bf16")
    assert torch.equal(tensors()["w"], values.bfloat16())


@pytest.mark.parametrize("source", ["links", f"links/{INDEX}"])
def test_a_folder_of_symlinks_keeps_its_side_files(source):
    hf_model("qwen2").save_pretrained("blobs", max_shard_size="20KB")
    side_files = {
        "chat_template.jinja": "{{ messages }}",
        "vocab.json": "{}",
        "merges.txt": "",
        "tokenizer_config.json": "{ }",
    }
    for name, text in side_files.items():
        write(f"blobs/{name}", text)
    os.mkdir("links")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"links/{name}")
    streamconv.convert(source, "out", dtype="bfloat16")
    assert_same_bits(tensors(), {name: tensor.bfloat16() for name, tensor in tensors("blobs").items()})
    assert {name: Path("out", name).read_text() for name in side_files} == side_files
    assert (
        document("out/config.json").items()
        >= (document("blobs/config.json") | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}).items()
    )


def test_rope_parameters_are_also_written_where_older_loaders_look():
    hf_folder("llama", rope_parameters={"rope_type": "default", "rope_theta": 123.0})
    streamconv.convert("hf", "out")
    assert document("out/config.json")["rope_theta"] == 123.0
    streamconv.convert("hf", "changed", set={"rope_theta": 9.0})
    assert_logits(logits("hf"))
    assert load("changed").config.rope_parameters["rope_theta"] == document("changed/config.json")["rope_theta"] == 9


def test_custom_code_travels_with_the_config_that_names_it():
    handmade({"w": entry()}, bytes(8), "in/model.safetensors")
    write(
        "in/config.json",
        {"model_type": "x", "auto_map": {"AutoModel": "modeling_x.Model"}, "_name_or_path": "/home/ann/x"},
    )
    write("in/modeling_x.py", "from .layers import Layer\n")
    write("in/layers.py", "")
    write("in/train.py", "")
    streamconv.convert("in/model.safetensors", "out")
    assert sorted(path.name for path in Path("out").glob("*.py")) == ["layers.py", "modeling_x.py"]
    assert "ann" not in Path("out/config.json").read_text()


def test_a_complete_model_is_held_to_its_config():
    hf_folder("llama")
    state = tensors("hf")
    save_file(state | {"v_head.weight": torch.ones(2)}, "hf/model.safetensors")
    streamconv.convert("hf", "out")
    assert "v_head.weight" in tensors()
    del state["model.layers.1.mlp.up_proj.weight"]
    save_file(state, "hf/model.safetensors")
    with refused("missing: model.layers.1.mlp.up_proj.weight"):
        streamconv.convert("hf", "other")


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"w": entry()}, 7, "truncated"),
        ({"w": entry()}, 9, "oversized"),
        ({"w": entry([3])}, 8, "does not fill"),
        ({"w": entry([-1, -2])}, 8, "impossible shape"),
        ({"w": entry(dtype="F128")}, 8, "unknown dtype"),
        ({"w": entry(), "v": entry(offsets=(4, 12))}, 12, "overlaps"),
        ({"w": entry(offsets=(4, 12))}, 12, "gap"),
        ({"w": {"dtype": "F32"}}, 0, "damaged"),
        ({"w": entry([1] * 17, (0, 4))}, 4, "axes"),
        ({"w": entry([0, 1 << 62], (0, 0))}, 0, "dimensions"),
        ({}, 0, "no tensors"),
    ],
)
def test_each_way_a_header_can_be_wrong(header, size, cause):
    handmade(header, bytes(size))
    with refused(cause, streamconv.SourceError):
        streamconv.convert("w.safetensors", "out")


@pytest.mark.parametrize(
    ("homes", "cause"),
    [
        ({"w": "gone.safetensors"}, "missing.*gone.safetensors"),
        ({"w": "a.safetensors", "v": "a.safetensors"}, "lacks tensors.*v"),
        ({"w": "../w.safetensors"}, "outside"),
        ({"w": "/w.safetensors"}, "outside"),
        ({"w": INDEX}, "no known format"),
    ],
)
def test_each_way_an_index_can_be_wrong(homes, cause):
    for path in ("in/a.safetensors", "w.safetensors"):
        handmade({"w": entry()}, bytes(8), path)
    write(f"in/{INDEX}", {"weight_map": homes})
    with refused(cause, streamconv.SourceError):
        streamconv.convert("in", "out")


def test_a_folder_with_two_models_is_ambiguous():
    hf_model("gpt2").save_pretrained("in", max_shard_size="20KB")
    handmade({"w": entry()}, bytes(8), "in/model.safetensors")
    with refused("two models"):
        streamconv.convert("in", "out")


def test_a_routers_selection_bias_stays_float32_whatever_the_class():
    state = {f"moe.{name}": torch.randn(4) for name in ("gate.e_score_correction_bias", "expert_bias", "gate.bias")}
    rounded = {"moe.gate.weight": torch.randn(4, 2).half(), "moe.up.bias": torch.randn(4)}
    save_file(state | rounded, write("in/model.safetensors", b""))
    write("in/config.json", {"model_type": "mine", "auto_map": {"AutoModel": "other/repo--mine.Mine"}})
    streamconv.convert("in", "out", dtype="bf16")
    assert_same_bits(tensors(), state | {name: tensor.bfloat16() for name, tensor in rounded.items()})
