"""What a trainer saves beside its weights may be far larger than their records, and is skipped."""

import collections

import numpy as np
import pytest
import torch

import streamconv
from streamconv.errors import SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.torch import pickles
from streamconv.options import Options
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal

COUNT = 60_000
BULK = {
    "list": lambda: list(range(COUNT)),
    "floats": lambda: [n / 7 for n in range(COUNT)],
    "tuple": lambda: tuple(range(COUNT)),
    "deque": lambda: collections.deque(range(COUNT)),
    "dict": lambda: {f"file {n}": n for n in range(COUNT)},
    "batches": lambda: [list(range(n, n + 4)) for n in range(COUNT // 2)],
    "numpy's scalars": lambda: list(np.arange(COUNT // 3)),
}


@pytest.fixture
def low_thresholds(monkeypatch):
    monkeypatch.setattr(pickles, "_HEAVIEST_PLAIN", 1 << 18)
    monkeypatch.setattr(pickles, "_LOOK_AHEAD_FROM", 0)
    monkeypatch.setattr(pickles, "_LONGEST_TUPLE", 5000)


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", BULK)
def test_bulk_is_not_kept_and_what_follows_it_is(kind, protocol):
    shared, state = ["a", "b"], {"w": torch.randn(3)}
    saved = {"sampler": {"order": BULK[kind](), "names": shared}, "model": state, "config": {"names": shared}}
    torch.save(saved, "in.pt", pickle_protocol=protocol)
    checkpoint = open_checkpoint("in.pt", Options())
    assert checkpoint.parsing_memory < 2 << 20
    assert checkpoint.configs[0].values == {"names": shared}
    streamconv.convert("in.pt", "out")
    assert_same_bits(tensors(), state)


@pytest.mark.usefixtures("low_thresholds")
def test_a_long_state_dict_is_never_abridged():
    torch.save(dict.fromkeys((f"w{n}" for n in range(9000)), torch.ones(2)), "in.pt")
    assert len(open_checkpoint("in.pt", Options()).tensors) == 9000


@pytest.mark.usefixtures("low_thresholds")
def test_a_setting_is_whole_or_said_to_be_missing():
    torch.save({"model": {"w": torch.ones(2)}, "config": {"ids": list(range(COUNT)), "width": 3}}, "in.pt")
    assert open_checkpoint("in.pt", Options()).configs[0].values == {"ids": "<too many values to keep>", "width": 3}


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.slow
def test_a_sampler_of_real_size(legacy):
    state = {"w": torch.randn(3)}
    saved = {
        "model": state,
        "sampler": {"indices": list(range(1_300_000)), "seen": np.tile(np.uint8([81, 75, 78]), 22 << 20)},
    }
    torch.save(saved, "in.pt", _use_new_zipfile_serialization=not legacy)
    streamconv.convert("in.pt", "out", max_memory="128MiB")
    assert_same_bits(tensors(), state)


def test_a_refusal_at_a_limit_says_so():
    torch.save({"w" * 2000: torch.ones(2)}, "in.pt")
    with refusal(SourceError, "2,000", "1,024"):
        streamconv.convert("in.pt", "out")


def test_inspect_describes_a_checkpoint_with_an_average():
    torch.save({"ema": {"w": torch.ones(4)}, "model": {"w": torch.ones(3)}}, "model_5.pt")
    for source in ("model_5.pt", "."):
        found = streamconv.inspect(source)
        assert (found.kind, found.source.tensors["w"].shape) == (None, (3,))
        assert "ema" in found.report.dropped
        assert "--key" in found.obstacle
