"""Resuming trusts only bytes that it has checked, whatever has happened to the staging folder."""

import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from streamconv.core.compact import blocks_of
from streamconv.core.plans import SideFile
from streamconv.engine import file_writer, spans
from streamconv.errors import DestinationError
from streamconv.publishing.journal import Journal, fingerprint
from streamconv.storage.local import LocalFile
from tests.support.plain import contents, raised, refusal, write
from tests.support.publishing import (
    ENCODER,
    SHARDS,
    UNET,
    interrupt,
    journal_folder,
    pipeline,
    plan_of,
    run,
    sharded,
    staged,
    stop_at,
    stop_before_moving,
    weights,
)

LARGE = "extras/deep/large.onnx"


def flip(at):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[min(at, len(content) - 1)] ^= 1
        path.write_bytes(content)

    return damage


def become_folder(path):
    path.unlink()
    write(path / "inside", "stray")


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "shortened": lambda path: os.truncate(path, path.stat().st_size - 1),
    "lengthened": lambda path: os.truncate(path, path.stat().st_size + 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "first byte": flip(0),
    "early byte": flip(5000),
    "last byte": flip(1 << 30),
    "a folder": become_folder,
}


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(spans, "JOIN_UP_TO", 4000)
    plan = pipeline()
    run(plan, "expected")
    return plan


def finish(plan, **options):
    result = run(plan, **options)
    assert contents() == contents("expected")
    assert sorted(os.listdir()) == ["expected", "out", "source"]
    return result


def test_nested_names_are_written(plan):
    written = load_file(f"expected/{UNET}") | load_file(f"expected/{ENCODER}")
    assert {name: t.tobytes() for name, t in written.items()} == {
        name: t.tobytes() for name, t in load_file(weights()).items()
    }
    assert Path("expected", LARGE).read_bytes() == Path("source/large.onnx").read_bytes()
    assert contents("expected").keys() == set(plan.names)


@pytest.mark.parametrize("name", [UNET, ENCODER, LARGE, "unet/config.json"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.lengthy
def test_a_damaged_file_is_written_again(plan, name, damage):
    interrupt(plan, 0.8)  # the first shard is finished, and the second is not
    DAMAGE[damage](staged(name))
    finish(plan)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_record_does_not_outlive_its_file(plan, stop):
    interrupt(plan, 0.4)
    staged(UNET).unlink()
    with pytest.raises(stop):
        run(plan, progress=stop_at(0.05, stop))
    assert finish(plan).bytes_resumed < 12_000


def test_a_record_is_cut_back_before_its_file_is_written_again(plan):
    interrupt(plan, 0.8)
    staged(UNET).unlink()
    with pytest.raises(SystemExit):
        run(plan, progress=stop_at(0.45, SystemExit))
    assert Journal(journal_folder()).record(UNET).spans == []


def test_only_what_follows_the_damage_is_written_again(plan):
    interrupt(plan, 0.8)
    flip(20_000)(staged(ENCODER))
    reports = []
    result = finish(plan, progress=lambda done, total: reports.append((done, total)))
    first, second = (file.size for file in plan.files)
    assert first + 14_000 < result.bytes_resumed < first + 20_000
    assert result.bytes_resumed + result.bytes_written == first + second
    assert reports == sorted(reports)
    assert reports[-1] == (first + second, first + second)


def test_what_is_intact_is_not_fetched_again(plan, monkeypatch):
    plan = replace(plan, budget=replace(plan.budget, mmap=False))
    interrupt(plan, 0.8)
    fetched, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: fetched.append(len(args[2])) or read_into(*args))
    result = finish(plan)
    assert sum(fetched) <= result.bytes_written < 20_000


def test_runs_with_other_tiles_build_on_each_other(plan):
    for tile, share in [(1000, 0.1), (7000, 0.3), (2200, 0.4)]:
        interrupt(replace(plan, budget=replace(plan.budget, tile=tile)), share)
    assert finish(plan).bytes_resumed > 0.4 * 96_000


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_costs_only_work(plan, damage):
    interrupt(plan, 0.8)
    for record in list(journal_folder().glob("*.progress")):
        DAMAGE[damage](record)
    assert finish(plan).bytes_resumed == 0


def test_a_record_is_good_only_for_its_own_file(plan):
    stop_before_moving_the_folder(plan)
    journal = Journal(journal_folder())
    shutil.copy(journal.record_path(UNET), journal.record_path(ENCODER))
    shutil.copy(staged(UNET), staged(ENCODER))
    finish(plan)


def test_a_record_is_good_only_for_its_own_plan(plan):
    other = replace(plan, files=[replace(plan.files[1], name=UNET), replace(plan.files[0], name=ENCODER)])
    interrupt(other, 0.8)
    journal_folder().rename(journal_folder().with_name(fingerprint(plan)))
    assert finish(plan).bytes_resumed == 0


def test_a_record_stays_short_however_small_the_tiles(monkeypatch):
    monkeypatch.setattr(spans, "JOIN_UP_TO", 20_000)
    interrupt(sharded(tile=200), 0.8)
    assert len(Journal(journal_folder()).record(SHARDS[0]).spans) == 4


def test_a_kill_loses_only_what_followed_the_last_flush(plan, monkeypatch):
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 10_000)
    with pytest.raises(SystemExit):
        run(plan, progress=stop_at(0.4, SystemExit))
    assert finish(plan).bytes_resumed == 31_200  # three flushes, each at the end of a tile


def stop_before_moving_the_folder(plan):
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", stop)
        run(plan)


@pytest.mark.parametrize("name", [UNET, LARGE])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.lengthy
def test_damage_after_everything_was_staged(plan, name, damage):
    stop_before_moving_the_folder(plan)
    DAMAGE[damage](staged(name))
    finish(plan)


@pytest.mark.parametrize("name", [UNET, "model_index.json"])
def test_damage_to_what_was_not_yet_published(plan, name):
    os.mkdir("out")
    stop_before_moving(UNET, plan)
    assert os.path.exists(f"out/{ENCODER}")
    flip(30)(staged(name))
    assert finish(plan).bytes_resumed >= plan.files[1].size


@pytest.mark.parametrize("damage", ["lengthened", "early byte", "last byte"])
def test_a_published_file_that_has_changed_is_the_users(plan, damage):
    os.mkdir("out")
    stop_before_moving("model_index.json", plan)
    DAMAGE[damage](Path("out", UNET))
    changed = contents()[UNET]
    with refusal(DestinationError, f"{UNET}.replaced", "--overwrite") as caught:
        run(plan)
    assert len(caught.value.details) == 1
    run(plan, overwrite=True)
    assert contents() == contents("expected") | {f"{UNET}.replaced": changed}


def test_a_refusal_does_not_list_what_was_already_published(plan):
    write("out/model_index.json", "old")
    write(f"out/{UNET}", "old")
    stop_before_moving("model_index.json", plan, overwrite=True)
    with refusal(DestinationError, "--overwrite"):
        run(plan)


def test_a_link_to_a_published_file_is_not_that_file(plan):
    os.mkdir("out")
    stop_before_moving("model_index.json", plan)
    os.unlink(f"out/{UNET}")
    os.symlink(os.path.abspath(f"expected/{UNET}"), f"out/{UNET}")
    run(plan, overwrite=True)
    assert not os.path.islink(f"out/{UNET}")


def test_a_published_file_that_was_deleted_is_written_again(plan):
    os.mkdir("out")
    stop_before_moving("model_index.json", plan)
    os.unlink(f"out/{UNET}")
    assert finish(plan).bytes_written == plan.files[0].size


def test_what_is_published_needs_no_more_disk(plan, monkeypatch):
    os.mkdir("out")
    stop_before_moving("model_index.json", plan)
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    finish(plan)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_list_of_changes_is_not_followed(plan, damage):
    os.mkdir("out")
    stop_before_moving("model_index.json", plan)
    DAMAGE[damage](journal_folder() / "changes")
    finish(plan)


def scatter_strays():
    staging = Path(".out.streamconv-partial")
    for folder in [staging, *(path for path in staging.rglob("*") if path.is_dir())]:
        write(folder / ".DS_Store", "stray")
        write(folder / "@eaDir/model.safetensors", "stray")
        os.symlink(Path("source").resolve(), folder / "link")


def test_stray_files_neither_block_a_run_nor_are_published(plan):
    interrupt(plan, 0.8)
    scatter_strays()
    assert finish(plan).bytes_resumed > 0.8 * 96_000
    assert sorted(os.listdir("source")) == ["large.onnx", "w.safetensors"]


def test_stray_files_that_appear_during_a_run(plan):
    finish(plan, progress=lambda done, total: done == total and scatter_strays())


@pytest.mark.parametrize("name", [ENCODER, "text"])
def test_nothing_is_written_through_a_link_in_staging(plan, name):
    interrupt(plan, 0.8)
    link = staged(name)
    link.rename("source/mine")
    link.symlink_to(Path("source/mine").resolve())
    before = contents("source")
    finish(plan)
    assert contents("source") == before


@pytest.mark.parametrize("damage", ["deleted", "shortened"])
def test_a_file_that_is_lost_during_the_run_is_not_published(plan, damage):
    with raised(DestinationError, "changed"):
        run(plan, progress=lambda done, total: done == total and DAMAGE[damage](staged(LARGE)))
    assert not os.path.exists("out")
    finish(plan)


@pytest.mark.parametrize("published", [False, True])
def test_a_side_file_that_is_made_is_made_again(published):
    plan = plan_of(SHARDS, {"config.json": {}})

    def making(content):
        return replace(plan, side_files=[*plan.side_files, SideFile("made", plan.sources.files[0], lambda _: content)])

    os.mkdir("out")
    for _ in range(2):
        stop_before_moving("config.json" if published else "made", making(b"earlier"))
        stop_before_moving("made", making(b"earlier"))
    run(making(b"later"))
    assert Path("out/made").read_bytes() == b"later"


def test_the_fingerprint_covers_all_that_decides_the_bytes(plan):
    first, second = plan.files
    swapped = replace(first, tensors=(second.tensors[0], *first.tensors[1:]))
    *others, large = plan.side_files
    variants = [
        plan,
        replace(plan, is_folder=False),
        replace(plan, files=[swapped, second]),
        replace(plan, files=[replace(first, name="other"), second]),
        replace(plan, files=[replace(first, header=b"".join(blocks_of(first.header)).replace(b"w0", b"v0")), second]),
        replace(plan, side_files=[*others, replace(large, name="other")]),
        replace(plan, side_files=[*others, replace(large, source=plan.sources.files[0])]),
        replace(plan, side_files=[*others, replace(large, source=b"a")]),
        replace(plan, side_files=[*others, replace(large, source=b"b")]),
    ]
    assert len(set(map(fingerprint, variants))) == len(variants)
    assert fingerprint(pipeline(tile=5000)) == fingerprint(plan)
    os.utime(weights(), ns=(0, 0))
    assert fingerprint(pipeline()) != fingerprint(plan)
