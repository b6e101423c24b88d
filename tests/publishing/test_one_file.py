"""One file with its trainer's config beside it: whole or absent, resumable, and with nothing of the user's lost."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

import streamconv
from streamconv.engine import file_writer
from streamconv.errors import DestinationError
from tests.support import publishing
from tests.support.models import meta_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import contents, noted, refusal, write
from tests.support.publishing import failing_at, stop_at
from tests.support.sources import llmc_gpt2, meta

WEIGHTS, PARAMS = "consolidated.00.pth", "params.json"


@pytest.fixture
def to_meta():
    source = meta(meta_state())
    return lambda folder, **options: streamconv.convert(source, f"{folder}/{WEIGHTS}", to="meta", **options)


def test_after_any_failure_weights_share_a_folder_only_with_their_own_config(to_meta, monkeypatch):
    monkeypatch.setattr(publishing, "CALLS", ("rename", "replace", "unlink"))
    to_meta("old", set={"rms_norm_eps": 0.5}, dtype="bf16")
    to_meta("new")
    old, new = contents("old"), contents("new")
    for number in itertools.count():
        out = f"run{number}"
        shutil.copytree("old", out)
        with failing_at(number, for_good=True) as failed:
            try:
                to_meta(out, overwrite=True, workers=1)
            except DestinationError:
                assert failed
        found = contents(out)
        pair = {name: found.get(name) for name in (WEIGHTS, PARAMS)}
        assert WEIGHTS not in found or pair in (old, new)
        to_meta(out, overwrite=True)
        assert contents(out) == new | {"params.json.replaced": old[PARAMS]}
        if not failed:
            break
    assert number > 6


def test_another_config_beside_it_is_kept_and_an_equal_one_is_no_obstacle(to_meta):
    write(f"out/{PARAMS}", "mine")
    with refusal(DestinationError, "params.json.replaced", "--overwrite"):
        to_meta("out")
    assert noted(to_meta("out", overwrite=True).plan.notes, "output", "params.json.replaced")
    assert Path("out/params.json.replaced").read_text() == "mine"
    os.remove(f"out/{WEIGHTS}")
    before = os.stat(f"out/{PARAMS}")
    to_meta("out")
    assert os.stat(f"out/{PARAMS}").st_ino == before.st_ino
    assert sorted(os.listdir("out")) == [WEIGHTS, PARAMS, "params.json.replaced"]


@pytest.mark.parametrize("name", ["consolidated.01.pth", "tokenizer.model"])
def test_what_a_loader_would_take_for_a_part_of_it_is_refused(to_meta, name):
    bare_tokenizer("checkpoint/tokenizer.json")
    write(f"out/{name}", "old")
    with refusal(DestinationError, "loader", name):
        to_meta("out", overwrite=True)
    assert os.listdir("out") == [name]


def test_the_sources_folder_takes_a_file_but_no_config():
    before = contents(meta(meta_state()))
    with refusal(DestinationError, "config.yaml", "source"):
        streamconv.convert("checkpoint", "checkpoint/x.pt", to="llama-fused", set={"rms_norm_eps": 1e-6})
    with refusal(DestinationError, "source", "checkpoint/consolidated.00.pth"):
        streamconv.convert("checkpoint", f"checkpoint/{WEIGHTS}", overwrite=True)
    streamconv.convert("checkpoint", "checkpoint/x.safetensors")
    assert contents("checkpoint").items() > before.items()


def test_a_librarys_name_goes_only_beside_the_weights_that_it_is_made_from():
    streamconv.convert(llmc_gpt2(), "hf", max_shard_size="100KB")
    for source, options in (("model.bin", {}), ("hf", {"to": "gpt2-linear"})):
        with refusal(DestinationError, "loader", "index.json"):
            streamconv.convert(source, "hf/model.safetensors", overwrite=True, **options)
    streamconv.convert("hf", "hf/model.safetensors")
    assert streamconv.diff("model.bin", "hf/model.safetensors").same


def test_links_at_the_file_and_beside_it_are_replaced_and_their_targets_stay(to_meta):
    to_meta("expected")
    os.mkdir("out")
    for name in (WEIGHTS, PARAMS):
        os.symlink(write(f"blobs/{name}", "old").resolve(), f"out/{name}")
    before = contents("blobs")
    to_meta("out", overwrite=True)
    assert contents("blobs") == before
    assert contents() == contents("expected") | {f"{PARAMS}.replaced": before[PARAMS]}


@pytest.mark.parametrize(("share", "stop"), [(0.03, KeyboardInterrupt), (0.61, KeyboardInterrupt), (0.9, SystemExit)])
def test_a_zip_is_resumed_anywhere_with_other_tiles(tiny_tiles, monkeypatch, share, stop):
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 50_000)
    tiny_tiles(4000, 3000)
    streamconv.convert(llmc_gpt2(), "expected.pt")
    with pytest.raises(stop):
        streamconv.convert("model.bin", "out.pt", progress=stop_at(share, stop))
    assert not os.path.exists("out.pt")
    tiny_tiles(7000, 5000)
    result = streamconv.convert("model.bin", "out.pt")
    assert result.bytes_resumed > share * result.plan.size * 0.7
    assert contents("out.pt") == contents("expected.pt")
