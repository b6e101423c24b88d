"""The same bytes by every path, and an error for a source that changes."""

import errno
import itertools
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import streamconv
from streamconv.core import plans
from streamconv.engine import sink, spool
from streamconv.engine.worker import Worker
from streamconv.errors import SourceChangedError
from tests.support.numpy_models import arrays, assert_same_arrays, llmc_as_hf, random_llmc
from tests.support.plain import contents, raised, refusal


@pytest.fixture
def expected():
    """Wide enough for several blocks of the fast transpose, with ragged ones at the edges."""
    streamconv.convert(random_llmc(layers=1, width=150), "expected")
    assert_same_arrays(arrays("expected"), llmc_as_hf())
    return contents("expected")


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(("tile", "window"), [(500, 400_000), (200_000, 500), (70_000, 30_000)])
@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 7, "no_mmap": True}])
def test_tiles_windows_and_workers_do_not_change_the_bytes(expected, tiny_tiles, tile, window, options):
    tiny_tiles(tile, window)
    streamconv.convert("model.bin", "out", **options)
    assert contents() == expected


@pytest.mark.parametrize("tile", [7000, 50_000])
def test_spooling_does_not_change_the_bytes(expected, tiny_tiles, monkeypatch, tile):
    tiny_tiles(tile, 20_000)
    monkeypatch.setattr(plans, "CACHEABLE", 0)
    spooled, from_spool = [], spool.from_spool
    monkeypatch.setattr(spool, "from_spool", lambda recipe, *rest: spooled.append(recipe) or from_spool(recipe, *rest))
    plan = streamconv.convert("model.bin", "out").plan
    assert contents() == expected
    assert len(spooled) == 4
    assert plan.disk_needed == plan.size + max(recipe.nbytes for recipe in spooled)


def refuse_direct_open(patch):
    real = os.open
    patch.setattr(
        os,
        "open",
        lambda path, flags, *a, **k: failing(errno.EINVAL)() if flags & os.O_DIRECT else real(path, flags, *a, **k),
    )


def write_a_little(patch):
    real = os.pwrite
    patch.setattr(os, "pwrite", lambda descriptor, data, offset: real(descriptor, data[:5000], offset))


LACKS = {
    "mmap": lambda patch: patch.setattr(mmap, "mmap", failing(errno.ENODEV)),
    "fallocate": lambda patch: patch.setattr(sink, "_fallocate", lambda *_: errno.EOPNOTSUPP),
    "ftruncate": lambda patch: [LACKS["fallocate"](patch), patch.setattr(os, "ftruncate", failing(errno.ENOSYS))],
    "ftruncate alone": lambda patch: patch.setattr(os, "ftruncate", failing(errno.EPERM)),
    "O_DIRECT": lambda patch: patch.delattr(os, "O_DIRECT"),
    "pwrite": lambda patch: [patch.delattr(os, name) for name in ("pwrite", "O_DIRECT", "posix_fadvise")],
    "direct I/O": refuse_direct_open,
    "whole writes": write_a_little,
}


@pytest.mark.skipif(sys.platform != "linux", reason="takes Linux's calls away")
@pytest.mark.parametrize("lack", LACKS)
def test_platforms_and_file_systems_that_lack_a_call(expected, monkeypatch, lack):
    LACKS[lack](monkeypatch)
    streamconv.convert("model.bin", "out")
    assert contents() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="takes Linux's calls away")
def test_windows_writes_each_byte_once(expected, tiny_tiles, monkeypatch):
    """There ftruncate writes zeros up to the new size, and so does a write that starts past the end."""
    zeros, write, truncate, fill = [], os.write, os.ftruncate, Worker.fill

    def zero_up_to(descriptor, offset):
        zeros.append(max(0, offset - os.fstat(descriptor).st_size))

    tiny_tiles(50_000, 20_000)
    LACKS["pwrite"](monkeypatch)
    LACKS["fallocate"](monkeypatch)
    monkeypatch.setattr(sink, "_EXTENDS_BY_WRITING", True)
    monkeypatch.setattr(os, "ftruncate", lambda fd, size: zero_up_to(fd, size) or truncate(fd, size))
    monkeypatch.setattr(os, "write", lambda fd, data: zero_up_to(fd, os.lseek(fd, 0, os.SEEK_CUR)) or write(fd, data))
    delays = itertools.cycle([0.02, 0.005, 0.005])  # so that tiles are ready out of order
    monkeypatch.setattr(Worker, "fill", lambda *args: time.sleep(next(delays)) or fill(*args))
    plan = streamconv.convert("model.bin", "out", workers=4).plan
    assert contents() == expected
    assert sum(zeros) == len(plan.files[0].header)  # which is written last


def test_without_ftruncate_a_lengthened_staged_file_is_given_up(monkeypatch):
    Path("staged").write_bytes(bytes(11))
    monkeypatch.setattr(os, "ftruncate", failing(errno.ENOSYS))
    with raised(OSError, os.strerror(errno.ENOSYS)):
        sink.Sink(Path("staged"), 10)
    assert not Path("staged").exists()


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_a_destination_in_memory(expected, tiny_tiles):
    tiny_tiles(70_000, 30_000)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        streamconv.convert("model.bin", f"{folder}/out")
        assert contents(f"{folder}/out") == expected


def rewrite_in_place():
    status = os.stat("model.bin")
    with open("model.bin", "r+b") as file:
        file.seek(2000)
        file.write(b"new")
    os.utime("model.bin", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        rewrite_in_place,
        lambda: os.truncate("model.bin", 5000),
        lambda: random_llmc(seed=1, path="new").replace("model.bin"),
    ],
)
@pytest.mark.parametrize("moment", [0.1, 1.0])
def test_a_source_that_changes_gives_an_error(tiny_tiles, change, moment):
    random_llmc()
    pending = [change]

    def progress(done, total):
        if done >= moment * total and pending:
            pending.pop()()

    with refusal(SourceChangedError, "model.bin"):
        streamconv.convert("model.bin", "out", progress=progress)


SHRINK_UNDER_A_MAP = """
import os
from streamconv.cli import main
from streamconv.engine import transfer

copy = transfer.cast
transfer.cast = lambda *args: os.truncate("model.bin", 0) or copy(*args)
main()
"""


def test_a_source_that_shrinks_under_its_map_gives_no_bus_error():
    random_llmc()
    arguments = [sys.executable, "-c", SHRINK_UNDER_A_MAP, "convert", "model.bin", "out", "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, os.listdir()) == (1, ["model.bin"])
    assert json.loads(done.stdout)["error"]["kind"] == "SourceChangedError"
