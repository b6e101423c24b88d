"""Nothing is written or deleted through a link."""

import os
from pathlib import Path

import pytest

from streamconv.errors import DestinationError
from streamconv.options import Options
from streamconv.verbs.plan import plan as plan_at
from tests.support.plain import contents, noted, refusal, write
from tests.support.publishing import SHARDS, fill, interrupt, journal_folder, lone_file, run, sharded, staged

STAGING = ".out.streamconv-partial"


@pytest.fixture
def mine():
    """What lies in a folder of the user's own."""
    fill("mine", ["thesis.txt", "data/table.csv"])
    return contents("mine")


@pytest.mark.parametrize("target", ["mine", "mine/thesis.txt", "mine/absent"])
@pytest.mark.parametrize("make_plan", [sharded, lone_file])
def test_a_link_at_the_staging_folders_name_is_refused(mine, make_plan, target):
    plan = make_plan()
    os.symlink(target, STAGING)
    with refusal(DestinationError, STAGING, "link"):
        run(plan)
    assert noted(plan_at(plan, "out", Options()).notes, "output", STAGING, "link")
    assert contents("mine") == mine


@pytest.mark.parametrize("target", ["mine", "mine/thesis.txt", "mine/absent"])
@pytest.mark.parametrize("name", ["lock", "journal", "files", "record", "spool"])
@pytest.mark.lengthy
def test_a_link_inside_the_staging_folder_is_removed(mine, name, target):
    plan = sharded()
    run(plan, "expected")
    interrupt(plan, 0.8)
    journal = journal_folder()
    record = min(journal.glob("*.progress"))
    path = {"lock": Path(STAGING, "lock"), "journal": journal, "record": record}.get(name, journal / name)
    if path.exists():
        path.rename("aside")
    path.symlink_to(Path(target).resolve())
    run(plan)
    assert (contents("mine"), contents()) == (mine, contents("expected"))


def test_links_that_appear_during_a_run_are_not_written_through(mine):
    plan = sharded()

    def make_links(done, _):
        if done and not os.path.lexists(staged(SHARDS[1])):
            drafts = [path.with_suffix(".draft") for path in journal_folder().glob("*.progress")]
            for path in (staged(SHARDS[1]), journal_folder() / "changes.draft", *drafts):
                path.symlink_to(Path("mine/thesis.txt").resolve())

    run(plan, "expected")
    run(plan, progress=make_links)
    assert (contents("mine"), contents()) == (mine, contents("expected"))


def test_a_hard_linked_backup_of_the_staged_files_keeps_its_bytes_and_modes():
    plan = sharded()
    run(plan, "expected")
    write(f"out/{SHARDS[0]}", "old").chmod(0o600)
    interrupt(plan, 0.8, overwrite=True)
    os.mkdir("backup")
    for name in SHARDS:
        os.link(staged(name), f"backup/{name}")
    before = contents("backup"), os.stat(f"backup/{SHARDS[0]}").st_mode
    run(plan, overwrite=True)
    assert (contents("backup"), os.stat(f"backup/{SHARDS[0]}").st_mode) == before
    assert contents() == contents("expected")


@pytest.mark.parametrize("target", ["mine/thesis.txt", "mine/absent"])
def test_one_file_replaces_the_link_and_not_its_target(mine, target):
    plan = lone_file()
    run(plan, "expected")
    os.symlink(target, "out")
    with refusal(DestinationError, "--overwrite"):
        run(plan)
    run(plan, overwrite=True)
    assert (contents("mine"), contents(), os.path.islink("out")) == (mine, contents("expected"), False)


@pytest.mark.parametrize(("make_plan", "name"), [(sharded, ""), (lone_file, "/model.bin")])
def test_the_folder_that_receives_the_files_may_be_a_link(make_plan, name):
    plan = make_plan()
    run(plan, f"expected{name}")
    os.makedirs("disk/models")
    os.symlink("disk/models", "out")
    run(plan, f"out{name}")
    assert (contents("disk/models"), os.path.islink("out")) == (contents("expected"), True)
