"""The PyTorch files that we write, judged by torch and by Python's zipfile."""

import os
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.core.dtypes import BY_NAME
from streamconv.core.tensors import Recipe
from streamconv.errors import DestinationError, VerificationError
from streamconv.formats.torch import save
from streamconv.formats.torch.save import torch_zip
from tests.support.outputs import assert_same_bits
from tests.support.plain import refusal, write

DTYPES = [getattr(torch, name) for name in BY_NAME if hasattr(torch, name)]


def opened(path="out.pt"):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def of_every_dtype():
    state = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "größe": torch.randn(700, 3)}
    for dtype in DTYPES:
        bits = torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8)
        state[f"{dtype}.weight"] = bits.view(dtype)
    return state


@pytest.mark.parametrize("zip64_from", [save.ZIP64_FROM, 5000])
def test_every_dtype_is_mapped_with_its_bits(tiny_tiles, monkeypatch, zip64_from):
    monkeypatch.setattr(save, "ZIP64_FROM", zip64_from)
    state = of_every_dtype()
    assert len(state) >= 22  # torch 2.7 lacks the last, of 4 bits
    save_file(state, "in.safetensors")
    plan = streamconv.convert("in.safetensors", "out.pt").plan
    loaded = opened()
    assert_same_bits(loaded, state)
    assert_same_bits(torch.load("out.pt", weights_only=True), state)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert plan.size == os.path.getsize("out.pt")
    streamconv.verify("in.safetensors", "out.pt")
    assert streamconv.diff("in.safetensors", "out.pt").same


def test_each_members_descriptor_has_its_crc_and_size(tiny_tiles):
    """Readers that stream, and unzip, go by these. zipfile never looks at them."""
    save_file({"a": torch.randn(30, 40), "b": torch.randn(7)}, "in.safetensors")
    (file,) = streamconv.convert("in.safetensors", "out.pt").plan.files
    data = Path("out.pt").read_bytes()
    for tensor, offset in file.placed():
        end = offset + tensor.nbytes
        expected = (b"PK\x07\x08", zlib.crc32(data[offset:end]), tensor.nbytes, tensor.nbytes)
        assert struct.unpack_from("<4s3I", data, end) == expected


def test_a_directory_past_4_gb_and_65535_entries():
    """Only the records are written, so the file is nearly all a hole."""
    sizes = [(1 << 32) + 5, *[0] * 66_000, 3]
    tensors = tuple(Recipe(str(n), BY_NAME["uint8"], (size,), ()) for n, size in enumerate(sizes))
    file = torch_zip("out.pt", b"", {}, tensors, {})
    with open("out.pt", "wb") as out:
        out.write(file.header)
        for frame in file.frames():
            out.write(frame.before)
            out.seek(frame.size, os.SEEK_CUR)
            out.write(frame.after(0))
        out.writelines(file.ending([zlib.crc32(bytes(3))] * len(sizes)))
    with zipfile.ZipFile("out.pt") as archive:
        assert [member.file_size for member in archive.infolist()[3:]] == sizes
        assert archive.read("archive/data/66001") == bytes(3)
    assert torch._C.PyTorchFileReader("out.pt").get_record("data/66001") == bytes(3)
    os.remove("out.pt")


def test_only_what_was_one_tensor_shares_a_storage():
    matrix = torch.randn(6, 6)
    state = {"a": matrix, "turned": matrix.T, "equal": matrix.clone(), "half": matrix[:3], "tied": matrix}
    torch.save(state, "in.pt")
    streamconv.convert("in.pt", "out.pt", dtype="bf16")
    loaded = opened()
    assert list(loaded) == list(state)
    assert_same_bits(loaded, {name: tensor.bfloat16() for name, tensor in state.items()})
    assert [name for name in loaded if loaded[name].data_ptr() == loaded["a"].data_ptr()] == ["a", "tied"]
    streamconv.verify("in.pt", "out.pt", dtype="bf16")


def test_names_that_a_reader_would_tidy_are_verified_as_they_stand():
    state = {name: torch.randn(3) for name in ("module.a", "module.b._extra_state")}
    save_file(state, "in.safetensors")
    streamconv.convert("in.safetensors", "out.pt", from_="none")
    assert_same_bits(opened(), state)
    streamconv.verify("in.safetensors", "out.pt", from_="none")


def test_a_dtype_that_torch_lacks_is_refused():
    header = b'{"w":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}}'
    write("in.safetensors", struct.pack("<Q", len(header)) + header + bytes(3))
    with refusal(DestinationError, "w", "float6_e2m3"):
        streamconv.convert("in.safetensors", "out.pt")


@pytest.mark.parametrize(("where", "names"), [("data", ["w", "[0]"]), ("directory", ["data/0", "CRC"])])
def test_verify_finds_damage(where, names):
    save_file({"w": torch.randn(100)}, "in.safetensors")
    ((_, offset),) = streamconv.convert("in.safetensors", "out.pt").plan.files[0].placed()
    data = bytearray(Path("out.pt").read_bytes())
    data[offset if where == "data" else data.rindex(b"PK\x01\x02") + 16] ^= 1
    write("out.pt", bytes(data))
    with refusal(VerificationError, *names):
        streamconv.verify("in.safetensors", "out.pt")
