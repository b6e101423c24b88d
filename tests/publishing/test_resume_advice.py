"""After Ctrl-C at any moment, the command that the message names finishes the job."""

import itertools
import os

import pytest

import streamconv
from tests.support import publishing
from tests.support.plain import contents, mentions, raised
from tests.support.publishing import failing_at, lone_file, run, sharded, stop_at, weights
from tests.support.servers import FileServer


@pytest.mark.parametrize(("make_plan", "exists"), [(sharded, False), (sharded, True), (lone_file, False)])
@pytest.mark.lengthy
def test_the_message_is_true_at_every_step(monkeypatch, make_plan, exists):
    monkeypatch.setattr(publishing, "CALLS", ("mkdir", "rename", "replace", "unlink", "rmdir"))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    plan, seen = make_plan(tile=100_000) if make_plan is sharded else make_plan(), set()
    run(plan, "expected")
    for number in itertools.count():
        out, said = f"run{number}/out", None
        os.makedirs(out if exists else f"run{number}")
        with failing_at(number, for_good=False, error=KeyboardInterrupt()):
            try:
                run(plan, out)
            except KeyboardInterrupt as interruption:
                said = str(interruption)
        if said is None:
            break
        claims = {claim for claim in ("complete", "resume", "--overwrite") if mentions(said, claim)}
        if "complete" in claims:
            assert contents(out) == contents("expected")
        run(plan, out, overwrite="--overwrite" in claims)
        assert (contents(out), os.listdir(f"run{number}")) == (contents("expected"), ["out"])
        seen |= claims
    assert len(seen) == 3


def test_a_source_without_a_version_is_not_said_to_resume():
    with FileServer(".", lambda _: "untagged") as server, raised(KeyboardInterrupt, "ETag"):
        streamconv.convert(f"{server.url}/{weights()}", "out", progress=stop_at(0.5))
