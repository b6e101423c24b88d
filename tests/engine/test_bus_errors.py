"""The SIGBUS handler belongs to the process, and is ours only while a window is mapped."""

import faulthandler
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import streamconv
from streamconv.engine import bus_errors, transfer
from tests.support.publishing import run, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="asks /proc which signals are caught")


def is_caught():
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("SigCgt"))
    return bool(int(line.split()[1], 16) >> (signal.SIGBUS - 1) & 1)


@pytest.fixture(autouse=True)
def no_other_handler():
    """pytest has one of its own."""
    faulthandler.disable()
    yield
    faulthandler.enable(sys.__stderr__)


@pytest.mark.parametrize("mapping", [False, True])
def test_the_handler_is_installed_only_while_mapping(mapping, monkeypatch):
    plan = streamconv.plan(weights(), dtype="fp16", max_shard_size=24_000)
    plan = replace(plan, budget=replace(plan.budget, mmap=mapping, workers=1, window=256))
    during_copies, between_shards, copy = set(), set(), transfer.cast
    monkeypatch.setattr(transfer, "cast", lambda *args: during_copies.add(is_caught()) or copy(*args))
    monkeypatch.setattr("streamconv.engine.pool.TILES_OF_A_WRITER", 1)  # so that no copy runs during a report
    run(plan, progress=lambda *_: between_shards.add(is_caught()))
    assert (any(during_copies), between_shards, is_caught()) == (mapping, {False}, False)


def test_the_handler_stays_until_the_last_window_is_gone():
    def watch_another():
        with bus_errors.watching(np.zeros(1, np.uint8)):
            pass

    with bus_errors.watching(np.zeros(1, np.uint8)), ThreadPoolExecutor(1) as pool:
        pool.submit(watch_another).result()
        assert is_caught()
    assert not is_caught()


FAULT_ELSEWHERE = """
import mmap, threading
import numpy as np
from streamconv.engine import bus_errors

with open("file", "w+b") as file:
    file.truncate(4096)
    pages = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
with bus_errors.watching(np.zeros(1, np.uint8)):
    other = threading.Thread(target=lambda: pages[0])
    other.start()
    other.join()
"""


def test_another_threads_fault_goes_to_the_handler_that_was_there():
    script = [sys.executable, "-X", "faulthandler", "-c", FAULT_ELSEWHERE]
    done = subprocess.run(script, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Fatal Python error: Bus error" in done.stderr) == (-signal.SIGBUS, True)
