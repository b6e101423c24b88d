"""Uploads to a repository that takes only Xet: the real hf_xet, with its store in a local folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.hollow import hollow_safetensors
from tests.support.plain import command, contents, mentions
from tests.support.servers import HubServer, hub_environment, with_the_older_client
from tests.support.shards import save_shards

pytestmark = pytest.mark.lengthy

DOWNLOAD = """
import sys, hf_xet
store, xet_hash, size = sys.argv[1:]
with hf_xet.XetSession().new_file_download_group(endpoint=store) as group:
    group.start_download_file(hf_xet.XetFileInfo(xet_hash, int(size)), "downloaded")
"""


@pytest.fixture
def hub():
    with HubServer(files=["README.md"], xet_store=f"local://{os.path.abspath('store')}") as server:
        yield server


def run(hub, verb, source, *options, env=None):
    arguments = [verb, source, "out", "--push-to-hub", "tester/model", "--json", *options]
    done = command(*arguments, env=hub_environment(hub) | (env or {}))
    return json.loads(done.stdout)


def test_the_plan_has_the_memory_and_the_upload_keeps_to_it(hub):
    save_file({"weight": np.random.default_rng(0).integers(1 << 62, size=20_000_000)}, "in.safetensors")
    plan = run(hub, "plan", "in.safetensors")
    assert hub.created is None
    assert any(mentions(note, "Xet", "MiB") for note in plan["notes"])
    summary = run(hub, "convert", "in.safetensors", env={"HF_XET_HIGH_PERFORMANCE": "1"})
    assert 128 << 20 < summary["peak_rss"] <= summary["projected_peak_rss"] <= summary["max_memory"]
    assert plan["max_memory"] == pytest.approx(summary["max_memory"], rel=0.05)  # only convert measures numpy

    weights = Path("out/model.safetensors")
    arguments = [hub.xet_store, hub.files[weights.name], str(weights.stat().st_size)]
    subprocess.run([sys.executable, "-c", DOWNLOAD, *arguments], env=os.environ | hub_environment(hub), check=True)
    assert contents("downloaded") == contents(weights)


@pytest.mark.parametrize("is_new", [False, True])
def test_too_small_a_budget_is_refused_before_converting_and_the_one_advised_works(hub, is_new):
    if is_new:
        hub.files.clear()
    source = save_shards(1, 2)
    error = run(hub, "convert", source, "--max-memory", "128MiB")["error"]
    assert (error["kind"], os.path.exists("out")) == ("ResourceError", False)
    advised = error["advice"].split()[2]
    assert run(hub, "convert", source, "--max-memory", advised)["url"]
    assert "model.safetensors" in hub.files


def test_a_plan_creates_no_repository_and_says_what_xet_would_take(hub):
    hub.files.clear()
    plan = run(hub, "plan", save_shards(1, 2))
    assert (plan["max_memory"], hub.created) == (128 << 20, None)
    assert any(mentions(note, "Xet", "budget", "MiB") for note in plan["notes"])


@pytest.mark.parametrize("client", ["turned off", "too old"])
def test_a_client_that_cannot_do_it_is_refused_before_converting(hub, client):
    env = {"HF_HUB_DISABLE_XET": "1"} if client == "turned off" else with_the_older_client()
    source = save_shards(1, 2)
    assert any(mentions(note, "refuse", "Xet") for note in run(hub, "plan", source, env=env)["notes"])
    assert run(hub, "convert", source, env=env)["error"]["kind"] == "ResourceError"
    assert (os.path.exists("out"), hub.history) == (False, [])


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_hubs_reason_for_refusing_xet_is_given(hub, when):
    def refuse(request):
        is_refused = "/xet-write-token/" in request.route and (when == "before" or os.path.exists("out"))
        return (403, {"X-Error-Message": "Storage limit reached"}) if is_refused else None

    hub.intercept = refuse
    assert "Storage limit reached" in run(hub, "convert", save_shards(1, 2))["error"]["cause"]
    assert os.path.exists("out") == (when == "after")


def test_a_file_too_large_for_lfs_is_refused_without_xet():
    hollow_safetensors("in.safetensors", {"weight": [30_000, 1_000_000]})
    with HubServer() as hub:
        plan = run(hub, "plan", "in.safetensors", env={"HF_HUB_DISABLE_XET": "1"})
    assert any("HF_HUB_DISABLE_XET" in note for note in plan["notes"])
