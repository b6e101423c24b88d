"""--push-to-hub, through the real client, against a hub on loopback."""

import getpass
import os
from pathlib import Path

import pytest

from tests.support.plain import command, write
from tests.support.servers import HubServer
from tests.support.sources import fused


def push(server, *options, token=HubServer.TOKEN):
    env = {"HF_ENDPOINT": server.url, "HF_TOKEN": token, "HF_HOME": os.path.abspath("home"), "HF_HUB_DISABLE_XET": "1"}
    return command("convert", fused().resolve(), "out", "--push-to-hub", "tester/model", *options, env=env)


@pytest.mark.parametrize("public", [False, True])
def test_only_the_models_files_are_uploaded(public):
    write("out/secrets.txt", "mine")
    with HubServer(files=["README.md", "model.safetensors"]) as server:
        done = push(server, "--overwrite", "--max-shard-size", "100KB", *["--public"] * public)
    assert (done.returncode, done.stderr) == (0, "")
    assert (server.created.get("private") is True or server.created.get("visibility") == "private") != public
    local = {path.name: path.read_bytes() for path in Path("out").iterdir() if path.name != "secrets.txt"}
    assert server.files == local | {"README.md": b""}
    for private in (os.getcwd(), f"/{getpass.getuser()}"):
        assert not any(private.encode() in content for content in local.values())


@pytest.mark.parametrize(("token", "cause"), [("", "not logged in"), ("hf_wrong", "did not accept the login")])
def test_the_login_is_checked_before_converting(token, cause):
    with HubServer() as server:
        done = push(server, token=token)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert "hf_wrong" not in done.stderr
    assert not os.path.exists("out")


def test_a_failed_upload_keeps_the_local_result():
    with HubServer(failing=True) as server:
        done = push(server)
    assert (done.returncode, "complete in out" in done.stderr) == (1, True)
    assert command("verify", "checkpoint", "out").returncode == 0
