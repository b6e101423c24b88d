"""The order of writes, flushes and renames, checked against a disk that keeps only what was flushed."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from msgspec.structs import replace

import streamconv
from streamconv.engine import file_writer
from streamconv.publishing.model_files import publishing_order
from tests.support.plain import contents
from tests.support.publishing import INDEX, SHARDS, failing_at, fill, interrupt, lone_file, pipeline, run, sharded

ENTRY_POINTS = {"config.json", "model_index.json", "modules.json", "adapter_config.json", INDEX}
OLD = {
    "model_index.json": {"unet": ["d", "U"], "vae": ["d", "V"]},
    "unet/config.json": "old",
    "unet/diffusion_pytorch_model.bin": "old",
    "vae/config.json": "old",
    INDEX: {"weight_map": {"a": "part.safetensors"}},
    "part.safetensors": "old",
    "config.json": "old",
    "vocab.json": "old",
}


class Disk:
    """Follows the calls, and fails at one whose order a power cut could turn into a wrong model or a false record."""

    def __init__(self, patch):
        self.out = Path("out").resolve()
        self.flushed = {}  # each file's content when it was last flushed, by inode
        self.unflushed = []  # the names that were made or removed, in folders not flushed since
        self.removed_entry_points = []
        for name in ("fsync", "replace", "rename", "unlink", "mkdir"):
            patch.setattr(os, name, self.following(getattr(os, name), getattr(self, name)))

    def following(self, real, follow):
        def call(*args, **kwargs):
            real(*args, **kwargs)
            if not kwargs:  # only the removal of the staging folder uses any
                follow(*args)

        return call

    def fsync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        path = next(path.resolve() for path in [Path(), *Path().rglob("*")] if path.stat().st_ino == inode)
        if path.is_file():
            self.flushed[inode] = path.read_bytes()
            self.unflushed.append(path)
        self.unflushed = [name for name in self.unflushed if name.parent != path]

    def require_flushed(self, *files):
        for file in files:
            assert self.flushed.get(file.stat().st_ino) == file.read_bytes(), f"{file} is not on the disk"

    def pending(self, folder):
        return [name for name in self.unflushed if name.is_relative_to(folder)]

    def replace(self, source, target):
        self.require_flushed(target)
        if target.suffix == ".progress":
            self.require_flushed(*(path for path in (target.parent / "files").rglob("*") if path.is_file()))
        if target.is_relative_to(self.out):
            assert not [name for name in self.unflushed if name.name == "changes"]
            assert not [name for name in self.pending(self.out) if not name.exists()], "it could join an old file"
            if target.name in ENTRY_POINTS:
                assert not self.pending(self.out), f"{target} could overtake these"
        self.unflushed.append(target)

    def rename(self, source, target):
        assert not self.pending(source)
        self.require_flushed(*(path for path in target.rglob("*") if path.is_file()))
        self.unflushed.append(target)

    def unlink(self, path):
        if path.is_relative_to(self.out):
            assert not [name for name in self.unflushed if name.name in {"changes", *ENTRY_POINTS}]
            self.unflushed.append(path)

    def mkdir(self, path, *_):
        self.unflushed.append(Path(path))


@pytest.mark.parametrize(
    ("new", "old"), [*itertools.product([sharded, pipeline], [None, {"notes.txt": ""}, OLD]), (lone_file, None)]
)
def test_every_step_is_on_the_disk_before_the_one_that_relies_on_it(new, old, monkeypatch):
    plan = new()
    fill("out", old or {})
    disk = Disk(monkeypatch)
    run(plan, overwrite=True)
    assert not disk.pending(disk.out)


def test_new_parents_are_on_the_disk(monkeypatch):
    plan = sharded()
    disk = Disk(monkeypatch)
    run(plan, "a/b/out")
    assert not [path for path in disk.unflushed if path.exists()]


class WaitingExecutor(ThreadPoolExecutor):
    def submit(self, *arguments):
        wait([future := super().submit(*arguments)])
        return future


def test_progress_is_recorded_only_once_it_is_on_the_disk(monkeypatch):
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 20_000)
    monkeypatch.setattr(file_writer, "ThreadPoolExecutor", WaitingExecutor)  # so that nothing is written during a flush
    plan = sharded()
    disk = Disk(monkeypatch)
    interrupt(plan, 0.8)
    assert not [path for path in disk.unflushed if "files" not in path.parts]


def test_a_loader_starts_from_the_files_that_come_last():
    order = [
        "2_Dense/model.safetensors",
        "adapter_model.safetensors",
        SHARDS[0],
        "README.md",
        "a/b/config.json",
        "1_Pooling/config.json",
        INDEX,
        "modules.json",
        "adapter_config.json",
        "config.json",
        "model_index.json",
    ]
    assert publishing_order(sorted(order)) == publishing_order(sorted(order, reverse=True)) == order


@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize(
    "start", ["old", *(pytest.param(start, marks=pytest.mark.slow) for start in ("empty", "no model"))]
)
@pytest.mark.lengthy
def test_a_failure_at_every_step_of_publishing_a_pipeline(start, for_good):
    plan = pipeline(tile=50_000)
    plan = replace(plan, side_files=plan.side_files[:3], budget=replace(plan.budget, workers=1))
    os.mkdir("old")
    fill("old", {"empty": {}, "old": OLD, "no model": ["model_index.json", "config.json", "vocab.json"]}[start])
    shutil.copytree("old", "new")
    notes = run(plan, "new", overwrite=True).plan.notes
    old, new = contents("old"), contents("new")
    assert start != "no model" or set(old.values()) < set(new.values())
    for number in itertools.count():
        shutil.copytree("old", "run/out")
        result = None
        with failing_at(number, for_good) as failed:
            try:
                result = run(plan, "run/out", overwrite=start != "empty")
            except streamconv.DestinationError:
                assert failed
        if os.path.exists("run/out/model_index.json"):
            assert contents("run/out") in (old, new)
        if result is None:
            result = run(plan, "run/out", overwrite=start != "empty")
            assert os.listdir("run") == ["out"]
        assert (contents("run/out"), result.plan.notes) == (new, notes)
        shutil.rmtree("run")
        if not failed:
            break
    assert number > 40
