"""The engine on recipes made by hand, against numpy: strided sources, the spool, and stopping."""

import errno
import os
import threading
import time
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from threadpoolctl import threadpool_info, threadpool_limits

from streamconv.core import plans
from streamconv.core.dtypes import F16, F32
from streamconv.core.plans import Budget, WeightsFile
from streamconv.core.tensors import Chunk, Stored, copy_of
from streamconv.engine import bus_errors, file_writer, pool, sink
from streamconv.engine.blas import blas_on_one_thread
from streamconv.engine.pool import Engine
from streamconv.engine.sink import Sink
from streamconv.errors import SourceError
from streamconv.memory.projection import Needs
from streamconv.storage.local import LocalFile
from tests.support.plain import raised, write

VALUES = np.arange(6000, dtype=np.float32)
BUDGET = Budget(limit=0, peak=0, workers=3, tile=2000, window=700, mmap=True)
HEADER = b"a header"


def strided(shape, strides):
    """A weights file of one view of the values, and the bytes that it should have."""
    chunk = Chunk(LocalFile(str(write("source", VALUES.tobytes()))), 0, shape, strides, origin=(0,) * len(shape))
    view = np.ndarray(shape, np.float32, VALUES, strides=[4 * stride for stride in strides])
    return WeightsFile("out", HEADER, (copy_of("w", Stored(F32, shape, (chunk,))),)), HEADER + view.tobytes()


def write_file(file, budget=BUDGET, advance=lambda _: None):
    with Engine(budget, Path("spool")) as engine:
        file_writer.write_weights(engine, file, Path("out"), [], record=lambda _: None, advance=advance)
    return Path("out").read_bytes()


@pytest.mark.parametrize("mapping", [False, True])
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((60, 100), (100, 1)),
        ((60, 70), (100, 1)),
        ((100, 60), (1, 100)),
        ((50, 40), (0, 2)),
        ((7, 1, 800), (850, 5, 1)),
        ((0, 9), (9, 1)),
    ],
)
def test_any_view_of_a_file(shape, strides, mapping):
    file, expected = strided(shape, strides)
    assert write_file(file, replace(BUDGET, mmap=mapping)) == expected


@pytest.mark.parametrize("mapping", [False, True])
def test_consecutive_elements_are_still_cast(mapping):
    file, _ = strided((60, 100), (100, 1))
    file = replace(file, tensors=(replace(file.tensors[0], dtype=F16),))
    assert write_file(file, replace(BUDGET, mmap=mapping)) == HEADER + VALUES.astype(np.float16).tobytes()


def test_the_spool_holds_the_matrix_once_and_is_removed(monkeypatch):
    monkeypatch.setattr(plans, "CACHEABLE", 0)
    file, expected = strided((100, 60), (1, 100))
    sizes = set()
    assert write_file(file, advance=lambda _: sizes.add(os.path.getsize("spool"))) == expected
    assert (sizes, os.path.exists("spool")) == ({VALUES.nbytes}, False)


@pytest.mark.parametrize("spooling", [False, True])
def test_no_worker_is_left_writing_when_a_file_is_closed(spooling, monkeypatch):
    """Its descriptor could by then be another file's."""
    monkeypatch.setattr(plans, "CACHEABLE", 0 if spooling else 1 << 30)
    file, _ = strided((100, 60), (1, 100))
    writing, waited_for, at_close = set(), threading.Event(), []
    started, wait, close = threading.Event(), pool.wait, Sink.close

    def fail_first_and_hold_the_rest(_, offset, data):
        if offset <= len(HEADER):
            started.wait(10)
            raise OSError("the disk failed")
        writing.add(offset)
        started.set()
        waited_for.wait(10)
        writing.remove(offset)

    monkeypatch.setattr(Sink, "write", fail_first_and_hold_the_rest)
    monkeypatch.setattr(pool, "wait", lambda futures: waited_for.set() or wait(futures))
    monkeypatch.setattr(Sink, "close", lambda self: at_close.append(len(writing)) or close(self))
    with raised(OSError, "the disk failed"):
        write_file(file)
    assert set(at_close) == {0}


def test_workers_run_only_so_far_ahead():
    taken = []
    with Engine(BUDGET, None) as engine:
        results = engine.map(lambda _, job: job, (taken.append(job) or job for job in range(100)))
        assert (next(results), len(taken)) == (0, pool.LOOKAHEAD)
        assert list(results) == list(range(1, 100))


def test_leaving_the_engine_drops_the_jobs_that_wait(monkeypatch):
    ran, leaving, wait = [], threading.Event(), pool.wait
    monkeypatch.setattr(pool, "wait", lambda futures: leaving.set() or wait(futures))

    def work(_, job):
        ran.append(job)
        if job == 1:
            leaving.wait(10)

    with Engine(replace(BUDGET, workers=1), None) as engine:
        next(engine.map(work, range(100)))
    assert ran in ([0], [0, 1])


def test_a_disk_that_fails_under_a_map_is_an_error(monkeypatch):
    monkeypatch.setattr(bus_errors, "watching", lambda _: nullcontext(bus_errors.Watch(0, 0, faulted=True)))
    with raised(SourceError, "disk", "byte 0"):
        write_file(strided((60, 70), (100, 1))[0])


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts open descriptors")
def test_no_descriptor_is_left_open(monkeypatch):
    before = set(os.listdir("/dev/fd"))
    with closing(Sink(Path("out"), 10)):
        pass
    monkeypatch.setattr(sink, "_fallocate", lambda *_: errno.ENOSPC)
    with raised(OSError, "No space"):
        Sink(Path("out"), 10)
    assert set(os.listdir("/dev/fd")) <= before


def test_a_slow_disk_never_sees_a_buffer_that_is_being_filled_again(monkeypatch):
    write = Sink.write
    monkeypatch.setattr(Sink, "write", lambda *args: time.sleep(0.002) or write(*args))
    file, expected = strided((60, 70), (1, 60))
    assert write_file(file, replace(BUDGET, needs=Needs(writing=True))) == expected


def test_a_failed_flush_stops_the_run_and_records_nothing(monkeypatch):
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 3000)
    failures, records = [OSError(errno.EIO, "the flush failed")], []

    def flush(_):
        if failures:  # as Linux does, which reports the lost pages once
            raise failures.pop()

    monkeypatch.setattr(Sink, "flush", flush)
    with Engine(BUDGET, None) as engine, raised(OSError, "the flush failed"):
        file = strided((60, 70), (70, 1))[0]
        file_writer.write_weights(engine, file, Path("out"), [], record=records.append, advance=lambda _: None)
    assert not records


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts open descriptors")
def test_sources_stay_open_within_a_share_of_the_limit_until_the_engine_halts(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 24)
    files = [LocalFile(str(write(f"rank{n}", VALUES[n : n + 1].tobytes()))) for n in range(40)]
    tensor = Stored(F32, (40,), tuple(Chunk(file, 0, (1,), (1,), (n,)) for n, file in enumerate(files)))
    before, counts = len(os.listdir("/dev/fd")), []
    file = WeightsFile("out", HEADER, (copy_of("w", tensor),))
    written = write_file(file, replace(BUDGET, workers=1), lambda _: counts.append(len(os.listdir("/dev/fd")) - before))
    assert written == HEADER + VALUES[:40].tobytes()
    assert 6 < max(counts) <= 8 and len(os.listdir("/dev/fd")) <= before  # the output has one or two


def test_blas_is_given_back_its_threads_when_the_last_call_ends():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    if not threads():
        pytest.skip("this BLAS has no setting for its threads")
    first, second = ExitStack(), ExitStack()
    with threadpool_limits(2, user_api="blas"):
        first.enter_context(blas_on_one_thread())
        second.enter_context(blas_on_one_thread())
        first.close()
        assert threads() == {1}
        second.close()
        assert threads() == {2}


@pytest.mark.parametrize("strides", [(70, 1), (1, 60)])
def test_without_the_calls_that_windows_lacks(strides, monkeypatch):
    for name in ("preadv", "pwrite", "sysconf", "O_DIRECT"):
        monkeypatch.delattr(os, name, raising=False)
    file, expected = strided((60, 70), strides)
    assert write_file(file) == expected
