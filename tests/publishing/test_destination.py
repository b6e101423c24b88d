"""Whole or absent, and never the source."""

import os
import shutil
from pathlib import Path

import pytest

import streamconv
from streamconv.errors import DestinationError, ResourceError
from tests.support.numpy_models import random_llama, random_llmc
from tests.support.plain import contents, noted, refusal, write


@pytest.fixture
def expected():
    streamconv.convert(random_llmc(), "expected", max_shard_size="100KB")
    return contents("expected")


def convert(destination="out", **options):
    return streamconv.convert("model.bin", destination, max_shard_size="100KB", **options)


def test_overwriting_removes_the_old_model_and_nothing_else(expected):
    random_llama("out")
    for name in ("pytorch_model.bin", "vocab.json", "notes.txt", "model-best.safetensors", "logs/run.txt"):
        write(f"out/{name}", "old")
    before = contents()
    with refusal(DestinationError, "pytorch_model.bin", "--overwrite"):
        convert()
    assert contents() == before
    notes = convert(overwrite=True).plan.notes
    assert noted(notes, "output", "model.safetensors, pytorch_model.bin, vocab.json")
    assert contents() == expected | {
        name: before[name] for name in ("notes.txt", "model-best.safetensors", "logs/run.txt")
    }


@pytest.mark.parametrize("destination", ["hf", "hf/../hf/", "link", "blobs"])
def test_the_destination_is_never_the_sources_folder(destination):
    random_llama("blobs")
    os.mkdir("hf")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"hf/{name}")
    os.symlink("hf", "link")
    with refusal(DestinationError, "source"):
        streamconv.convert("hf", destination, overwrite=True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_destination_is_never_the_source_file(link):
    link(random_llmc(), "link.bin")
    with refusal(DestinationError, "link.bin", "source", "model.bin"):
        streamconv.convert("model.bin", "link.bin", to="llmc", overwrite=True)


def test_the_current_folder_stays_the_same_folder(expected, monkeypatch):
    os.mkdir("out")
    monkeypatch.chdir("out")
    streamconv.convert("../model.bin", ".", max_shard_size="100KB")
    assert contents(".") == expected


def test_a_mount_point_is_staged_inside(expected, monkeypatch):
    os.makedirs("out/lost+found")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "out")
    seen = set()
    convert(progress=lambda *_: seen.update(os.listdir(), map("out/{}".format, os.listdir("out"))))
    assert {name for name in seen if "partial" in name} == {"out/.streamconv-partial"}
    assert contents() == expected


def test_missing_parents_are_made_and_links_are_followed(expected):
    os.symlink("a/b/c", "out")
    convert()
    assert contents("a/b/c") == expected
    assert os.path.islink("out")


def test_too_little_disk_is_refused_before_writing(expected, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with refusal(ResourceError, "disk", "1.00 KB"):
        convert("new/out")


def test_a_file_and_a_folder_do_not_replace_each_other(expected):
    write("file", "text")
    with refusal(DestinationError, "file", "folder"):
        convert("file", overwrite=True)
    with refusal(DestinationError, "expected", "file"):
        convert("expected", to="llmc", overwrite=True)


def test_a_second_run_is_refused(expected):
    refusals = []

    def try_another(*_):
        with refusal(DestinationError, "another streamconv") as caught:
            convert()
        refusals.append(caught)

    convert(progress=try_another)
    assert refusals
    assert contents() == expected


def test_an_input_in_the_destination_is_never_lost(expected):
    with refusal(DestinationError, "source", "expected/config.json"):
        convert("expected", config="expected/config.json", overwrite=True)
