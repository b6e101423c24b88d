"""Each way in which a safetensors file or its index can be wrong."""

import pytest

import streamconv
from streamconv.errors import SourceError
from tests.support.plain import handmade_safetensors, header_entry, refusal, write
from tests.support.publishing import INDEX
from tests.support.shards import save_shards


@pytest.mark.parametrize(
    ("header", "size", "names"),
    [
        ({"w": header_entry()}, 7, ["truncated"]),
        ({"w": header_entry()}, 9, ["77", "78"]),
        ({"w": header_entry([3])}, 8, ["w", "[3]", "8"]),
        ({"w": header_entry([-1, -2])}, 8, ["w", "[-1, -2]"]),
        ({"w": header_entry(dtype="F128")}, 8, ["w", "F128"]),
        ({"w": header_entry(), "v": header_entry(offsets=(4, 12))}, 12, ["v", "overlap"]),
        ({"w": header_entry(offsets=(4, 12))}, 12, ["w", "gap"]),
        ({"w": {"dtype": "F32"}}, 0, ["header", "`shape`"]),
        ({"w": header_entry([1] * 17, (0, 4))}, 4, ["w", "17", "limit"]),
        ({"w": header_entry([0, 1 << 62], (0, 0))}, 0, ["w", "4,611,686,018,427,387,904"]),
        ({}, 0, ["no tensors"]),
    ],
)
def test_each_way_a_header_can_be_wrong(header, size, names):
    handmade_safetensors(header, bytes(size))
    with refusal(SourceError, *names):
        streamconv.convert("w.safetensors", "out")


@pytest.mark.parametrize(
    ("homes", "names"),
    [
        ({"w": "gone.safetensors"}, ["missing", "gone.safetensors"]),
        ({"w": "a.safetensors", "v": "a.safetensors"}, ["a.safetensors", "index.json", "v"]),
        ({"w": "../w.safetensors"}, ["/w.safetensors", "outside"]),
        ({"w": "/w.safetensors"}, ["/w.safetensors", "outside"]),
        ({"w": INDEX}, ["index.json", "7b 22"]),
    ],
)
def test_each_way_an_index_can_be_wrong(homes, names):
    for path in ("in/a.safetensors", "w.safetensors"):
        handmade_safetensors({"w": header_entry()}, bytes(8), path)
    write(f"in/{INDEX}", {"weight_map": homes})
    with refusal(SourceError, *names):
        streamconv.convert("in", "out")


def test_a_folder_with_two_models_is_ambiguous():
    save_shards(2, 1, folder="in")
    handmade_safetensors({"w": header_entry()}, bytes(8), "in/model.safetensors")
    with refusal(SourceError, "model.safetensors", "model.safetensors.index.json"):
        streamconv.convert("in", "out")
