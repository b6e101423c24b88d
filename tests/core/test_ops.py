"""An op is one class. This is the one in docs/architecture.md."""

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

import streamconv
from streamconv.core.dtypes import F32
from streamconv.core.tensors import Computed, Need, Op
from streamconv.publishing.journal import fingerprint
from streamconv.transforms import pipeline


class Scaled(Op, frozen=True):
    tensor: object
    factor: float

    verb = "scale"

    def needs(self, box, dtype):
        return [Need(self.tensor, box, F32)]

    def fill(self, out, box, inputs, floats):
        floats.round_into(out, inputs[0].view("f4") * self.factor)


def scale_every_tensor(monkeypatch, factor):
    def scaled(source, context):
        return replace(source, tensors={n: Computed(t.shape, Scaled(t, factor)) for n, t in source.tensors.items()})

    monkeypatch.setattr(pipeline, "BEFORE_RESOLVE", [scaled])


@pytest.mark.parametrize("shape", [(), (0, 3), (700,), (30, 41), (3, 20, 17)])
def test_it_is_converted_verified_and_fingerprinted(shape, monkeypatch, tiny_tiles):
    values = np.array(np.random.default_rng(0).normal(size=shape), np.float32)
    save_file({"w": values}, "w.safetensors")
    scale_every_tensor(monkeypatch, 3.0)
    plan = streamconv.convert("w.safetensors", "out", dtype="fp16").plan
    np.testing.assert_array_equal(load_file("out/model.safetensors")["w"], (values * 3).astype(np.float16))
    streamconv.verify("w.safetensors", "out", dtype="fp16")
    scale_every_tensor(monkeypatch, 2.0)
    assert fingerprint(streamconv.plan("w.safetensors", dtype="fp16")) != fingerprint(plan)
