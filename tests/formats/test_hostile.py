"""Damaged and hostile files: a result or our own error, never a traceback, a hang or a large allocation."""

import os
import pickle
import re
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path
from random import Random

import pytest
import torch

import streamconv
from streamconv.errors import ConfigError, LayoutError
from tests.support import hostile
from tests.support.plain import document, mentions, refusal, write
from tests.support.sources import fused

WORDS = [
    b"null",
    b"true",
    b"-1",
    b"0",
    b"1e999",
    b"[]",
    b"{}",
    b'"x"',
    b"99999999999999999999",
    b"[[1]]",
    b"2.5",
    b"NaN",
]


def mutate(rng, data, header):
    data, at = bytearray(data), rng.randrange(header or len(data))
    values = list(re.finditer(rb'-?\d[\d.e-]*|"[^"\n]*"|true|false|null', data[:header]))
    kind = rng.choice(["bit", "byte", "number", "cut", "delete", "value", "value"])
    if kind == "bit":
        data[at] ^= 1 << rng.randrange(8)
    elif kind == "number":
        data[at - at % 4 : at - at % 4 + 4] = struct.pack("<i", rng.choice([0, -1, 1, 3, 2**31 - 1, -(2**31), 65536]))
    elif kind in ("cut", "delete"):
        del data[at : at + rng.randint(1, 9) if kind == "delete" else None]
    elif kind == "value" and values:
        value = rng.choice(values)
        data[value.start() : value.end()] = rng.choice(WORDS).ljust(len(value[0]))
    else:
        data[at] = rng.randrange(256)
    return bytes(data)


@pytest.mark.slow
def test_mutated_files_of_every_format():
    rounds = int(os.environ.get("MUTATIONS", 40))
    for name, (source, file, options, header) in hostile.seeds().items():
        original, rng, outcomes = Path(file).read_bytes(), Random(name), []
        assert hostile.survive(source, options), name
        tracemalloc.start()
        for _ in range(rounds):
            write(file, mutate(rng, original, header))
            outcomes.append(hostile.survive(source, options))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        write(file, original)
        assert not all(outcomes), name
        assert peak < 64 << 20, name


def torch_zip(data):
    with zipfile.ZipFile("source", "w") as archive:
        archive.writestr("archive/data.pkl", data)


def safetensors(header):
    write("source", struct.pack("<Q", len(header)) + header)


def huge_header():
    write("source", struct.pack("<Q", 1 << 30) + b"{")
    os.truncate("source", 2 << 30)


def huge_metadata():
    os.truncate(write("source/.metadata", b"\x80\x04"), 5 << 30)


def shared_references():
    value = {"w": [[]]}
    for _ in range(60):
        value = {"a": value, "b": value}
    torch_zip(pickle.dumps(value, 2))


def many_tensors():
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    safetensors(b"{" + b",".join(entry % n for n in range(200_001)) + b"}")


BEYOND_THE_LIMITS = {  # by the names that the error must have
    ("header", "67,108,864"): huge_header,
    ("200,001", "200,000"): many_tensors,
    ("tensor", "200,000"): lambda: torch_zip(b"\x80\x02" + b")QK\0" * 210_000 + b"."),
    ("18,000,047", "4,096"): lambda: safetensors(
        b'{"w":{"dtype":"U8","data_offsets":[0,0],"shape":[' + b"0," * 9_000_000 + b"0]}}"
    ),
    (".metadata", "4,294,967,296"): huge_metadata,
    ("nesting", "101"): lambda: torch_zip(b"\x80\x02" + b"(" * 1_000_000),
    ("nesting", "100"): lambda: torch_zip(b"\x80\x02)" + b"\x85" * 200_000 + b"."),
    ("pickle", "memory"): lambda: torch_zip(b"\x80\x02" + b"]" * 50_000_000),
    ("objects", "1,000,000"): shared_references,
    ("4,398,046,511,104", "limit"): lambda: torch.save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, "source"),
    ("pickle", "damaged"): lambda: torch_zip(b"\x80\x04Nr\xff\xff\xff\x7f\x8e" + b"\xff" * 7 + b"\x7f."),
}
REPORT_THE_PEAK = """
import atexit
from streamconv.cli import main
from streamconv.memory.process import peak_rss
atexit.register(lambda: print(peak_rss()))
main()
"""


@pytest.mark.parametrize("names", BEYOND_THE_LIMITS, ids=" ".join)
def test_beyond_a_limit_the_refusal_is_within_the_budget(names):
    BEYOND_THE_LIMITS[names]()
    done = subprocess.run(
        [sys.executable, "-c", REPORT_THE_PEAK, "convert", "source", "out"], capture_output=True, text=True
    )
    assert (done.returncode, os.listdir()) == (1, ["source"])
    assert mentions(done.stderr, *names), done.stderr
    assert int(done.stdout) < 128 << 20


def test_yaml_aliases_are_not_expanded():
    levels = "".join(f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(30))
    fused(config=f"l0: &l0 [1]\n{levels}n_heads: *l30")
    with refusal(ConfigError, "config.yaml", "400,000"):
        streamconv.convert("checkpoint", "out")


@pytest.mark.parametrize("change", [{"config": "\ud800"}, {"layout": {"tensors": "\ud800"}}])
def test_half_a_character_in_a_manifest(change):
    streamconv.convert(fused(), "in", to="meta")
    write("in/streamconv.json", document("in/streamconv.json") | change)
    with refusal((ConfigError, LayoutError), "streamconv.json"):
        streamconv.convert("in", "out")
