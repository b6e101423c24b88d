"""Each way in which a safetensors file or its index can be wrong."""

import pytest

import streamconv
from tests.support.plain import handmade_safetensors, header_entry, refused, write
from tests.support.publishing import INDEX
from tests.support.shards import save_shards


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"w": header_entry()}, 7, "truncated"),
        ({"w": header_entry()}, 9, "oversized"),
        ({"w": header_entry([3])}, 8, "does not fill"),
        ({"w": header_entry([-1, -2])}, 8, "impossible shape"),
        ({"w": header_entry(dtype="F128")}, 8, "unknown dtype"),
        ({"w": header_entry(), "v": header_entry(offsets=(4, 12))}, 12, "overlaps"),
        ({"w": header_entry(offsets=(4, 12))}, 12, "gap"),
        ({"w": {"dtype": "F32"}}, 0, "damaged"),
        ({"w": header_entry([1] * 17, (0, 4))}, 4, "axes"),
        ({"w": header_entry([0, 1 << 62], (0, 0))}, 0, "dimensions"),
        ({}, 0, "no tensors"),
    ],
)
def test_each_way_a_header_can_be_wrong(header, size, cause):
    handmade_safetensors(header, bytes(size))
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
        handmade_safetensors({"w": header_entry()}, bytes(8), path)
    write(f"in/{INDEX}", {"weight_map": homes})
    with refused(cause, streamconv.SourceError):
        streamconv.convert("in", "out")


def test_a_folder_with_two_models_is_ambiguous():
    save_shards(2, 1, folder="in")
    handmade_safetensors({"w": header_entry()}, bytes(8), "in/model.safetensors")
    with refused("two models"):
        streamconv.convert("in", "out")
