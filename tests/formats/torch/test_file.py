"""The PyTorch readers, against what torch saved."""

import argparse
import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import streamconv
from streamconv.errors import MismatchError, SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.discovery.trainer_state import NoWeightsError
from streamconv.formats.torch.one_rank import OneRankError
from streamconv.formats.torch.state_dicts import SeveralWeightsError
from streamconv.options import Options
from tests.support.distributed import save_dcp
from tests.support.models import fused_logits, fused_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import refusal, write
from tests.support.sources import FUSED_CONFIG, hf_model
from tests.support.torch_pickles import torch_bytes

DTYPES = (
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 uint16 uint32 uint64 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)


def converted(saved, **options):
    torch.save(saved, "w.pt")
    streamconv.convert("w.pt", "out", overwrite=True, **options)
    return tensors()


def rezip(compression=zipfile.ZIP_STORED, **replacements):
    with zipfile.ZipFile("w.pt") as old:
        members = {name: replacements.get(name.partition("/")[2], old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile("w.pt", "w", compression) as new:
        for name in reversed(members):
            with new.open(name, "w", force_zip64=True) as member:
                member.write(members[name])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_views_of_a_shared_storage(protocol, zipped, tiny_tiles):
    base = torch.randn(40, 60)
    tagged = torch.nn.Parameter(torch.randn(3))
    tagged.tag = "x"
    state = {"rows": base[7:], "t": base.T, "step": base[1::3, 2::5], "wide": base[0].expand(9, 60), "one": base[3, 4]}
    state |= {"cube": base.view(4, 10, 60).permute(2, 0, 1), "empty": base[:0], "p": tagged, "column": base[:, 5:6]}
    torch.save(state, "w.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    streamconv.convert("w.pt", "out")
    assert_same_bits(
        tensors(), {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in state.items()}
    )


def test_every_dtype():
    state = {
        name: torch.randint(2, (3, 16), dtype=torch.uint8).view(getattr(torch, name))[1:]
        for name in DTYPES.split()
        if hasattr(torch, name)
    }
    assert_same_bits(converted(state), state)


def test_a_rezipped_file_with_zip64_members():
    state = {"w": torch.randn(5, 3), "b": torch.ones(1, dtype=torch.uint8)}
    torch.save(state, "w.pt")
    rezip()
    streamconv.convert("w.pt", "out")
    assert_same_bits(tensors(), state)


class CreatesAFile:
    def __reduce__(self):
        return open, ("created", "w")


def test_nothing_that_the_pickle_names_is_run():
    state = {"w": torch.randn(2, 2)}
    assert_same_bits(converted({"model": state, "hook": CreatesAFile()}), state)
    assert not Path("created").exists()
    torch.load("w.pt", weights_only=False)["hook"].close()
    assert Path("created").exists()


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict", "anything"])
def test_weights_are_found_among_training_state(key):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    wrapped = {
        f"_orig_mod.module.{name.replace('.', '._checkpoint_wrapped_module.')}": t
        for name, t in model.state_dict().items()
    }
    extras = {
        "loss": torch.tensor(1.5),
        "rng_state": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "seen": {1, 2},
    }
    extras |= {"args": argparse.Namespace(out=Path("x"), device=torch.device("cpu")), "blob": io.BytesIO(bytes(99_999))}
    assert_same_bits(converted({key: wrapped, "optimizer": optimizer.state_dict(), **extras}), model.state_dict())
    assert "optimizer" in streamconv.plan("w.pt").report.dropped
    assert len(streamconv.plan("w.pt").source.checksums) <= len(wrapped) + 2


def test_a_pickled_module_gives_its_state_dict():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(4)))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert_same_bits(converted(model), model.state_dict())


def test_an_ema_copy_needs_a_key():
    saved = {"model": {"w": torch.randn(3)}, "ema": {"shadow": {"w": torch.randn(3)}}}
    torch.save(saved, "w.pt")
    with refusal(SeveralWeightsError, "model", "ema.shadow", "--key"):
        streamconv.convert("w.pt", "out")
    assert_same_bits(converted(saved, key="ema.shadow"), saved["ema"]["shadow"])
    assert converted(saved, key=".").keys() == {"model.w", "ema.shadow.w"}


def test_sharded_pytorch_model_bin_stores_its_tied_head_once():
    model = hf_model("gpt2")
    model.save_pretrained("hf")
    state = model.state_dict() | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    homes = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(state)}
    write("in/pytorch_model.bin.index.json", {"weight_map": homes})
    write("in/config.json", Path("hf/config.json").read_text())
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, f"in/{file}")
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("hf"))
    assert_logits(logits("hf"))


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: torch._neg_view(torch.ones(3)), ["unreadable", "resolve_neg"]),
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), ["unreadable", "resolve_conj"]),
        (lambda: torch.eye(3).to_sparse(), ["sparse"]),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), ["quantized"]),
        (lambda: torch.ones(3, device="meta"), ["unreadable", "meta"]),
        (lambda: torch.ones(3, dtype=torch.complex128), ["ComplexDouble"]),
        (lambda: torch.ones(3).as_subclass(Subclass), ["unreadable", "Subclass"]),
        (CreatesAFile, ["unreadable", "io.open"]),
    ],
)
def test_an_unreadable_weight_matters_only_if_it_is_needed(make, names):
    state = {"a.weight": torch.ones(2), "b.weight": make()}
    torch.save(state, "w.pt")
    with refusal(MismatchError, "b.weight", *names):
        streamconv.convert("w.pt", "out")
    assert converted(state, drop="b.*").keys() == {"a.weight"}


def test_one_ranks_dtensor_is_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        torch.save({"w": DTensor.from_local(torch.ones(2, 3), init_device_mesh("cpu", (2,)), [Shard(0)])}, "w.pt")
    finally:
        torch.distributed.destroy_process_group()
    for options in ({}, {"drop": "w"}):
        with refusal(OneRankError, "w.pt", "DTensor"):
            streamconv.convert("w.pt", "out", **options)


def save_without_data():
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(3)}, "w.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("spoil", "kind", "names"),
    [
        (lambda: rezip(zipfile.ZIP_DEFLATED), SourceError, ["compressed"]),
        (lambda: rezip(byteorder=b"big"), SourceError, ["big-endian"]),
        (lambda: rezip(**{"data/0": bytes(8)}), SourceError, ["w", "storage", "8"]),
        (lambda: os.truncate("w.pt", 600), SourceError, ["truncated"]),
        (lambda: torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("w.pt"), SourceError, ["TorchScript"]),
        (lambda: torch.save({"optimizer": {"m": torch.ones(2)}}, "w.pt"), NoWeightsError, ["training state"]),
        (save_without_data, SourceError, ["skip_data"]),
    ],
)
def test_files_that_cannot_be_read_rightly(spoil, kind, names):
    torch.save({"w": torch.ones(3)}, "w.pt")
    spoil()
    with refusal(kind, *names):
        streamconv.convert("w.pt", "out")


def test_converting_never_imports_torch():
    import subprocess

    torch.save({"w": torch.ones(3)}, "w.pt")
    script = "import sys, streamconv; streamconv.convert('w.pt', 'out', dtype='bf16'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize("ranks", [1, 3, 64])
def test_dcp_chunks_on_any_axis_go_through_a_layout(ranks, tiny_tiles):
    state = fused_state(bias=True, tied=False)
    saved = {"app": {"model": state, "optim": {"state": {"w": {"exp_avg": torch.ones(5000), "step": torch.tensor(1)}}}}}
    save_dcp("in", saved, ranks, axis=lambda name, tensor: len(name) % max(1, tensor.dim()))
    write("in/config.yaml", FUSED_CONFIG)
    streamconv.convert("in", "out")
    assert_logits(fused_logits(state))


def test_the_names_that_lost_a_wrapper_are_recorded():
    state = {"_orig_mod.a": torch.ones(2), "b": torch.ones(2)}
    torch.save({"model": state}, "w.pt")
    save_dcp("dcp", {"model": state}, 2)
    write("pytorch_model.bin.index.json", {"weight_map": dict.fromkeys(state, "w.pt")})
    for source in ("w.pt", "dcp", "pytorch_model.bin.index.json"):
        assert open_checkpoint(source, Options()).wrapped == {"a": "_orig_mod.a"}


def test_a_key_may_end_inside_the_names():
    saved = {"state_dict": {"model.w": torch.randn(3), "ema.w": torch.randn(3)}}
    assert_same_bits(converted(saved, key="state_dict.ema"), {"w": saved["state_dict"]["ema.w"]})


def test_torch_reads_the_files_that_other_tests_write_without_it():
    matrix = torch.randn(3, 5)
    saved = {"plain": matrix.numpy(), "transposed": matrix.numpy().T}
    loaded = torch.load(write("w.pt", torch_bytes(saved)), weights_only=True)
    assert_same_bits(loaded, {"plain": matrix, "transposed": matrix.T})
    assert loaded["transposed"].stride() == (1, 5)
