"""What NFS, Windows and macOS do differently, acted out here."""

import ctypes
import errno
import math
import ntpath
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

import streamconv
from streamconv.publishing import disk, refusals, staging
from streamconv.storage import local, remote
from streamconv.support import text
from tests.support.plain import refusal, write
from tests.support.shards import save_shards


@pytest.mark.parametrize(
    ("system", "drop", "setting"),
    [
        ("linux", "--drop 'h.*' --drop 'my head'", """--set 'a=["B"]'"""),
        ("win32", '--drop h.* --drop "my head"', r"--set a=[\"B\"]"),
    ],
)
def test_advice_is_quoted_for_the_systems_shell(system, drop, setting, monkeypatch):
    """cmd.exe would pass single quotes on as part of the argument."""
    monkeypatch.setattr(text, "sys", SimpleNamespace(platform=system))
    assert text.drop_flags(["h.*", "my head", "h.*"]) == drop
    assert text.set_flags({"a": ["B"]}) == setting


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


@pytest.fixture
def windows(monkeypatch):
    """A file in the returned dict is open in another program, and Windows refuses that many renames of it."""
    refusals_left = {}

    def unless_open(rename):
        def call(source, target):
            if refusals_left.get(Path(source).name, 0) > 0:
                refusals_left[Path(source).name] -= 1
                raise PermissionError(errno.EACCES, "Sharing violation", str(source))
            rename(source, target)

        return call

    monkeypatch.setattr(refusals, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(disk, "_PAUSES", (0, 0))
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))
    return refusals_left


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("obstacle", ["open", "read-only"])
def test_a_model_that_windows_will_not_replace_stays_whole(windows, obstacle):
    source, weights = save_shards(1, 2), Path("out/model.safetensors")
    streamconv.convert(source, "out")
    before = files_in("out")
    if obstacle == "open":
        windows[weights.name] = math.inf
    else:
        weights.chmod(0o444)
    with refusal(streamconv.DestinationError, weights.name):
        streamconv.convert(source, "out", dtype="fp16", overwrite=True)
    assert files_in("out") == before

    windows.clear()
    weights.chmod(0o644)
    streamconv.convert(source, "out", dtype="fp16", overwrite=True)
    assert files_in("out") != before


@pytest.mark.parametrize(("destination", "scanned"), [("out", "files"), ("out.safetensors", "out.safetensors")])
def test_a_virus_scanner_only_delays_publishing(windows, destination, scanned):
    windows[scanned] = 2
    streamconv.convert(save_shards(1, 1), destination)
    assert windows == {scanned: 0}
    streamconv.verify("shards", destination)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_layout_is_read_as_windows_saves_it(encoding):
    text = '# Modèle\r\n[tensors]\r\n"layers.0.part0.weight" = "poids"\r\n'
    Path("mine.toml").write_bytes(text.encode(encoding))
    streamconv.convert(save_shards(1, 1), "out", from_="mine.toml")
    assert list(load_file("out/model.safetensors")) == ["poids"]


def add_attribute_files(folder):
    """On exFAT and on some network drives, macOS keeps each file's extended attributes in a `._` file."""
    for path in list(Path(folder).rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X        \xff\xfe")


def test_the_attribute_files_of_macos_are_no_part_of_a_model():
    add_attribute_files(save_shards(2, 1))
    write("out/.DS_Store", "Bud1")
    add_attribute_files("out")
    streamconv.convert("shards", "out")  # a folder that Finder has only shown is empty
    add_attribute_files("out")
    streamconv.verify("shards", "out")
    report = streamconv.convert("shards", "out", overwrite=True)
    assert "._" not in str(report.plan.notes)


def test_staging_is_removed_where_attribute_files_come_and_go_with_their_files(monkeypatch):
    unlink, acquire, publish = os.unlink, staging.acquire, staging.Staging.publish

    def acquire_with_attributes(path):
        path.with_name(f"._{path.name}").touch()
        return acquire(path)

    def publish_with_attributes(self):
        changes = publish(self)
        add_attribute_files(self.journal.folder)
        return changes

    def unlink_both(path, **where):
        """Whichever of a pair is listed first, the other is gone when its turn comes."""
        folder, name = os.path.split(path)
        unlink(path, **where)
        other = name.removeprefix("._") if name.endswith(".progress") else name
        with suppress(FileNotFoundError):
            unlink(os.path.join(folder, f"._{name}" if other == name else other), **where)

    monkeypatch.setattr(staging, "acquire", acquire_with_attributes)
    monkeypatch.setattr(staging.Staging, "publish", publish_with_attributes)
    monkeypatch.setattr(os, "unlink", unlink_both)
    source = save_shards(1, 1)
    write("taken/notes.txt", "mine")
    with refusal(streamconv.DestinationError, "taken"):
        streamconv.convert(source, "taken")
    streamconv.convert(source, "out")
    assert sorted(os.listdir()) == ["out", "shards", "taken"]
