"""What NFS and Windows do differently, acted out here."""

import ctypes
import ntpath
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import streamconv
from streamconv.publishing import staging
from streamconv.storage import local, remote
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


@pytest.mark.parametrize(
    ("path", "parent", "name"),
    [
        ("run/step-5/", "run", "step-5"),
        ("C:\\run/step-5\\/", "C:\\run", "step-5"),
        ("C:/run\\", "C:/", "run"),
        ("C:\\", "C:\\", ""),
        ("//host/share/run//", "//host/share/", "run"),
    ],
)
def test_on_windows_either_slash_may_end_a_folder(monkeypatch, path, parent, name):
    windows = SimpleNamespace(path=ntpath, sep="\\", altsep="/", curdir=".", pardir="..")
    monkeypatch.setattr(local, "os", windows)
    place = local.LocalPlace(path)
    assert (str(place.parent), place.name) == (parent, name)


@pytest.mark.parametrize("path", ["run/step-5//", "run\\step-5\\"])
def test_on_windows_a_url_may_have_been_joined_as_a_path(monkeypatch, path):
    monkeypatch.setattr(remote, "os", SimpleNamespace(sep="\\"))
    place = remote.open_url(f"http://127.0.0.1/{path}")
    assert (str(place.parent), place.name) == ("http://127.0.0.1/run/", "step-5")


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
