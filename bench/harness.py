"""Measure child processes' time and memory. This process stays small, as a child can inherit its peak RSS."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

MiB = 1 << 20
STREAMCONV = [sys.executable, "-m", "streamconv"]


class Run(NamedTuple):
    seconds: float
    rss: int
    bytes_read: int  # from the disk
    output: str
    cpu_seconds: float
    user_seconds: float

    @property
    def json(self):
        return json.loads(self.output)


def run(*command, sync=False, status=0):
    started = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, ending, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(ending)
    if child.returncode != status:
        raise SystemExit(f"exit status {child.returncode} from {' '.join(map(str, command))}")
    if sync:
        os.sync()
    seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Run(seconds, usage.ru_maxrss * 1024, usage.ru_inblock * 512, output, cpu_seconds, usage.ru_utime)


def through_a_file(space, *arguments):
    """Run streamconv with --json, and keep only the result's top-level integers.

    The whole result may be tens of megabytes, which would raise this process's peak RSS and so its children's.
    """
    path = space.folder / "printed"
    result = run("sh", "-c", 'exec "$@" >"$0"', path, *STREAMCONV, *arguments, "--json")
    with open(path) as lines:
        members = (re.fullmatch(r'  "(\w+)": (\d+),?\s*', line) for line in lines)
        return result._replace(output=json.dumps({found[1]: int(found[2]) for found in members if found}))


def module(name, *arguments, sync=False):
    return run(sys.executable, "-m", f"bench.{name}", *arguments, sync=sync)


def files(path):
    return sorted(file for file in ([path] if path.is_file() else path.rglob("*")) if file.stat().st_size > MiB)


def size(path):
    return sum(file.stat().st_size for file in files(path))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def set_cached(path, cached):
    buffer = bytearray(MiB)
    for name in files(path):
        with open(name, "rb", buffering=0) as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                continue
            while file.readinto(buffer):
                with suppress(OSError):  # no data is left
                    file.seek(file.tell(), os.SEEK_DATA)  # pages of holes would crowd the data out


def medians(rows):
    return {key: median(row[key] for row in rows) for key in rows[0]}


class Workspace:
    """The working folder. It keeps one input at a time, so the disk needs room only for the largest job."""

    def __init__(self, folder, pairs, baseline=None):
        self.folder, self.pairs, self.baseline, self.current = Path(folder).resolve(), pairs, baseline, None
        self.out, self.reference = self.folder / "out", self.folder / "reference"
        # As pip does. Otherwise a checkout under PYTHONDONTWRITEBYTECODE compiles itself again in every run.
        for checkout in filter(None, (Path(__file__).parents[1], baseline)):
            run(sys.executable, "-m", "compileall", "-q", checkout / "streamconv")

    @property
    def in_baseline(self):
        """What to put before a command, so that it runs the other checkout's package."""
        return ["env", "-C", self.baseline]

    def input(self, name):
        path = self.folder / name
        if self.current != path:
            if self.current:
                remove(self.current)
            module("inputs", name, path, sync=True)
            self.current = path
        return path

    @contextmanager
    def writing(self, suffix):
        """Give the destination this suffix, which chooses its format."""
        usual, self.out = self.out, self.out.with_suffix(suffix)
        yield
        self.out = usual

    def convert(self, source, *options, cached=True, keep=False, prefix=()):
        set_cached(source, cached)
        result = run(*prefix, *STREAMCONV, "convert", source, self.out, "--json", *options)
        if not keep:
            remove(self.out)
        return result

    def paired(self, source, options, copied, cached, count):
        """Pair conversions with copies of `copied` and the baseline's runs. Return them, and a row of medians."""
        results, pairs = [], []
        for pair in range(count):
            copy = self.copy(copied, cached) if pair % 2 else None  # neither side always goes first
            results.append(result := self.convert(source, *options, cached=cached))
            copy = copy or self.copy(copied, cached)
            times = {"seconds": result.seconds, "cores busy": result.cpu_seconds / result.seconds}
            if self.baseline:
                theirs = self.convert(source, *options, cached=cached, prefix=self.in_baseline)
                times["baseline's ratio"] = theirs.seconds / copy
                times["user CPU to baseline's"] = result.user_seconds / theirs.user_seconds
            pairs.append(times | {"copy": copy, "ratio": result.seconds / copy})
        return results, medians(pairs) | {"ratios": sorted(round(pair["ratio"], 2) for pair in pairs)}

    def copy(self, source, cached=True):
        """Seconds for a durable copy. Going around the page cache is quicker than `cp` and `sync`, and steadier."""
        set_cached(source, cached)
        self.out.mkdir()
        durably = ["bs=8M", "oflag=direct", "conv=fsync", "status=none"]
        copies = [run("dd", f"if={file}", f"of={self.out / file.name}", *durably) for file in files(source)]
        remove(self.out)
        return sum(each.seconds for each in copies)
