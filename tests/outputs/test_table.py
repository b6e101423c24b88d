"""A writer and a transform that the package does not ship, each added by one row of its table."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import streamconv
from streamconv.core.notes import Note
from streamconv.core.plans import WeightsFile
from streamconv.core.tensors import Computed, copy_of
from streamconv.errors import DestinationError, VerificationError
from streamconv.outputs.table import WRITERS
from streamconv.outputs.writer import LaidOut, Writer, suffix
from tests.support.numpy_models import arrays, random_llama
from tests.support.plain import flip, refusal
from tests.support.trial_ops import Q8_0, ToQ8, q8_bytes, with_transform

ALIGNMENT = 256


def lay_out(job):
    """The length of a JSON list, that list of each tensor's name, dtype and size, and then the aligned tensors."""
    tensors = tuple(job.target.tensors.values())
    listing = json.dumps([[tensor.name, tensor.dtype.name, tensor.nbytes] for tensor in tensors]).encode()
    header = struct.pack("<I", len(listing)) + listing
    return LaidOut(files=[WeightsFile(job.file_name, header, tensors, alignment=ALIGNMENT, pad_end=True)])


def read(path):
    """Each tensor's dtype and bytes. Whatever is between them must be zeros."""
    data = Path(path).read_bytes()
    end, found = 4 + int.from_bytes(data[:4], "little"), {}
    for name, dtype, size in json.loads(data[4:end]):
        start = end + -end % ALIGNMENT
        assert not any(data[end:start])
        found[name], end = (dtype, data[start : start + size]), start + size
    assert data[end:] == bytes(-end % ALIGNMENT)
    return found


def quantize(model, context):
    """Every matrix of the layers becomes Q8_0."""
    blocks = {
        name: copy_of(name, Computed(Q8_0.stored_shape(recipe.shape), ToQ8(recipe)))
        for name, recipe in model.tensors.items()
        if name.endswith("_proj.weight")
    }
    model = model.with_notes([Note("dtype", f"{len(blocks)} matrices are in Q8_0.")])
    return replace(model, tensors=model.tensors | blocks, changes=[*model.changes, "quantized to Q8_0"])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr("streamconv.outputs.table.WRITERS", [*WRITERS, Writer("trial file", suffix(".trial"), lay_out)])


@pytest.fixture
def weights():
    return arrays(random_llama(width=96))


def test_the_plan_is_what_the_writer_writes(weights):
    plan = streamconv.plan("hf", "model.trial")
    assert (plan.result, os.listdir()) == (["one trial file"], ["hf"])
    streamconv.convert("hf", "model.trial")
    assert read("model.trial") == {name: ("float32", array.tobytes()) for name, array in weights.items()}
    assert os.path.getsize("model.trial") == plan.size
    streamconv.verify("hf", "model.trial")


@pytest.mark.parametrize("before_the_cast", [True, False])
def test_a_cast_leaves_a_quantizers_blocks_alone(weights, before_the_cast, monkeypatch, tiny_tiles):
    tiny_tiles(20_000, 9000)
    with_transform(monkeypatch, quantize, before_the_cast=before_the_cast)
    plan = streamconv.convert("hf", "model.trial", dtype="fp16").plan
    expected = {name: ("float16", array.astype(np.float16).tobytes()) for name, array in weights.items()}
    for name, array in weights.items():
        if name.endswith("_proj.weight"):
            expected[name] = ("q8_0", q8_bytes(array))  # in either order, values are rounded only once
    assert read("model.trial") == expected
    assert "quantized to Q8_0" in plan.result
    assert "14 matrices are in Q8_0." in plan.notes
    streamconv.verify("hf", "model.trial", dtype="fp16")


@pytest.mark.parametrize(
    ("place", "names"),
    [("header", ["header", "10"]), ("padding", ["padding"]), ("block", ["down_proj.weight", "[0, 0]"])],
)
def test_verify_finds_a_flipped_bit_anywhere_in_the_file(weights, place, names, monkeypatch):
    with_transform(monkeypatch, quantize)
    (file,) = streamconv.convert("hf", "model.trial").plan.files
    first_block = next(offset for tensor, offset in file.placed() if tensor.dtype == Q8_0)
    flip("model.trial", {"header": 10, "padding": next(file.padding())[0], "block": first_block + 5}[place])
    with refusal(VerificationError, *names):
        streamconv.verify("hf", "model.trial")


@pytest.mark.parametrize("destination", ["out", "model.safetensors", "model.pt"])
def test_a_format_without_the_block_dtype_refuses_it(weights, destination, monkeypatch):
    with_transform(monkeypatch, quantize)
    with refusal(DestinationError, "q8_0"):
        streamconv.convert("hf", destination)


def test_llmcs_file_refuses_it_too(monkeypatch):
    random_llama(width=96)
    with_transform(monkeypatch, quantize)
    with refusal(DestinationError, "qkvw.0", "q8_0"):
        streamconv.convert("hf", "model.bin", to="llmc", dtype="bf16", set={"rms_norm_eps": 1e-5})
