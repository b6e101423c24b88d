"""A GGUF header is untrusted: a named test for each way in which it can be wrong."""

import struct

import gguf
import numpy as np
import pytest

import streamconv
from streamconv.errors import SourceError
from streamconv.formats.gguf.header import KeyArray, ValueType, make_header, read_header
from streamconv.storage.local import LocalFile
from tests.support.plain import refusal, write


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"w", sizes=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def handmade(keys=(), tensors=(), version=3, counts=None, data=bytes(128)):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors]) + data


def array(kind, count, items=b""):
    return key(b"a", 9, struct.pack("<IQ", kind, count) + items)


FLAG = key(b"k", 7, b"\1")
WRONG = {
    ("version 1",): handmade(version=1),
    ("big-endian",): handmade(version=3 << 24),
    ("truncated", "9"): b"GGUF\3\0\0\0\1",
    ("1,099,511,627,776", "limit"): handmade(counts=(1 << 40, 0)),
    ("10,001", "limit"): handmade(counts=(0, 10_001)),
    ("4,611,686,018,427,387,904", "limit"): handmade([struct.pack("<Q", 1 << 62)]),
    ("1,073,741,825", "limit"): handmade([key(b"k", 8, struct.pack("<Q", 1 << 30))]),
    ("k", "twice"): handmade([FLAG, FLAG]),
    ("k", "13"): handmade([key(b"k", 13, b"")]),
    ("4,000,001", "limit"): handmade([array(0, 4_000_001)]),
    ("arrays",): handmade([array(9, 1)]),
    ("truncated", "194"): handmade([array(8, 3, text(b"a") + struct.pack("<Q", 1 << 63))]),
    ("general.alignment",): handmade([key(b"general.alignment", 4, struct.pack("<I", 0))]),
    ("w", "5", "limit"): handmade(tensors=[tensor(sizes=(1,) * 5)]),
    ("w", "18,446,744,073,709,551,616"): handmade(tensors=[tensor(sizes=(1 << 32, 1 << 32))]),
    ("w", "99"): handmade(tensors=[tensor(kind=99)]),
    ("w", "q8_0"): handmade(tensors=[tensor(kind=8)]),
    ("w", "twice"): handmade(tensors=[tensor(), tensor(offset=32)]),
    ("v", "overlap"): handmade(tensors=[tensor(sizes=(16,)), tensor(b"v", offset=32)]),
    ("w", "aligned"): handmade(tensors=[tensor(offset=4)]),
    ("truncated", "4,064"): handmade(tensors=[tensor(sizes=(1000,))]),
}


@pytest.mark.parametrize("names", WRONG, ids=" ".join)
def test_a_wrong_header_is_refused(names):
    write("model.gguf", WRONG[names])
    with refusal(SourceError, "model.gguf", *names):
        streamconv.inspect("model.gguf")


WORDS = ["", "naïve", "日本語" * 30_000, *(f"token {n}" for n in range(60_000))]  # which cross several buffers


def test_reads_what_the_gguf_package_writes():
    writer = gguf.GGUFWriter("model.gguf", "llama")
    numbers = {"uint8": 200, "int8": -3, "uint16": 60_000, "int16": -9, "uint32": 1 << 31, "int32": -5, "bool": True}
    numbers |= {"uint64": 1 << 63, "int64": -(1 << 40), "float32": 0.5, "float64": 0.1}
    for kind, value in numbers.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("words", WORDS)
    writer.add_array("scores", [0.25, -2.0])
    writer.add_tensor("w", np.arange(6, dtype="f4").reshape(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file = LocalFile("model.gguf")
    header = read_header(file)
    assert (list(header.keys.pop("words")), list(header.keys.pop("scores"))) == (WORDS, [0.25, -2.0])
    assert header.keys == {"general.architecture": "llama"} | numbers
    stored = header.tensors["w"]
    assert (stored.shape, np.frombuffer(file.read(stored.offset, 24), "f4").tolist()) == ((2, 3), [0, 1, 2, 3, 4, 5])


def test_the_gguf_package_reads_what_we_write():
    arrays = {"words": KeyArray.of_strings(WORDS[:5000]), "types": KeyArray.of_numbers(ValueType.I32, [1, -6])}
    header = make_header({"flag": False, "count": 7, "real": 0.5, "name": "é", "split.no": 2} | arrays, [])
    write("model.gguf", b"".join(header.pieces()) + bytes(32))
    fields = gguf.GGUFReader("model.gguf").fields
    assert {name: (field.types[-1].name, field.contents()) for name, field in fields.items() if "GGUF" not in name} == {
        "flag": ("BOOL", False),
        "count": ("UINT32", 7),
        "real": ("FLOAT32", 0.5),
        "name": ("STRING", "é"),
        "split.no": ("UINT16", 2),
        "words": ("STRING", WORDS[:5000]),
        "types": ("INT32", [1, -6]),
    }
