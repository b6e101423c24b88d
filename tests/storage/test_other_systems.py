"""What NFS and Windows do differently, acted out here."""

import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import streamconv
from streamconv.publishing import staging
from streamconv.storage import local
from tests.support.plain import write
from tests.support.shards import save_shards


def test_nfs_leaves_no_staging_folder(monkeypatch):
    """NFS renames a file that is removed while it is open, and removes it when it is closed."""
    acquire, unlink, locks = staging.acquire, Path.unlink, {}

    def acquire_on_nfs(path):
        file = acquire(path)

        def close():
            file.close()
            unlink(path.with_name(".nfs0001"), missing_ok=True)

        locks[path] = file
        return SimpleNamespace(close=close)

    def unlink_on_nfs(path, missing_ok=False):
        if path in locks and not locks[path].closed:
            path.rename(path.with_name(".nfs0001"))
        else:
            unlink(path, missing_ok)

    monkeypatch.setattr(staging, "acquire", acquire_on_nfs)
    monkeypatch.setattr(Path, "unlink", unlink_on_nfs)
    streamconv.convert(save_shards(1, 1), "out")
    assert locks
    assert sorted(os.listdir()) == ["out", "shards"]


def test_windows_notices_a_rewrite_that_keeps_the_size_and_the_times_that_stat_shows(monkeypatch):
    times = {"created": 1, "accessed": 2, "written": 3, "changed": 4}  # FILE_BASIC_INFO's order

    def basic_information(handle, kind, information, size):
        assert (kind, size) == (0, 40)
        information[:4] = list(times.values())
        return 1

    kernel32 = SimpleNamespace(GetFileInformationByHandleEx=basic_information)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(get_osfhandle=int))
    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="win32"))
    file = local.LocalFile(str(write("weights", "old")))
    times["accessed"] += 1
    file.check_unchanged()
    times["changed"] += 1
    with pytest.raises(streamconv.SourceChangedError):
        file.check_unchanged()
