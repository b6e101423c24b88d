"""--push-to-hub, through the real client, against a hub on loopback."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.plain import command, write
from tests.support.servers import HubServer
from tests.support.sources import fused


def environment(server, token=HubServer.TOKEN):
    return {"HF_ENDPOINT": server.url, "HF_TOKEN": token, "HF_HOME": os.path.abspath("home"), "HF_HUB_DISABLE_XET": "1"}


def push(server, *options, token=HubServer.TOKEN):
    env = environment(server, token)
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


def test_one_file_is_uploaded_with_what_goes_beside_it():
    write("out/secrets.txt", "mine")
    arguments = ["convert", fused(), "out/model.pt", "--to", "llama-fused", "--push-to-hub", "tester/model"]
    with HubServer() as server:
        done = command(*arguments, env=environment(server))
    assert (done.returncode, done.stderr) == (0, "")
    assert server.files == {name: Path("out", name).read_bytes() for name in ("model.pt", "config.yaml")}


@pytest.mark.parametrize(("token", "cause"), [("", "not logged in"), ("hf_wrong", "did not accept the login")])
def test_the_login_is_checked_before_converting(token, cause):
    with HubServer() as server:
        done = push(server, token=token)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert "hf_wrong" not in done.stderr
    assert not os.path.exists("out")


class ReadOnlyHub(HubServer):
    def describe(self, route, asked):
        return {"name": "tester", "auth": {"accessToken": {"role": "read"}}}


@pytest.mark.parametrize(
    ("repository", "cause"), [("tester/model", "may only read"), ("a/b/c", "is no repository's name")]
)
def test_the_name_and_the_right_to_write_are_checked_before_converting(repository, cause):
    with ReadOnlyHub() as server:
        done = push(server, "--push-to-hub", repository)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert not os.path.exists("out")


def test_a_failed_upload_keeps_the_local_result():
    write("out/pytorch_model.bin", "old")
    with HubServer(failing=True) as server:
        done = push(server, "--overwrite")
    assert (done.returncode, "complete in out" in done.stderr) == (1, True)
    assert "Removed with the old model: pytorch_model.bin" in done.stderr
    assert command("verify", "checkpoint", "out").returncode == 0


UPLOAD_A_PLAN = """
import sys
from streamconv.publishing.upload import Upload
from tests.support import publishing

result = publishing.run(getattr(publishing, sys.argv[1])(), upload=Upload("model", public=False))
print(result.url, *result.plan.notes, sep="\\n")
"""


def upload(server, plan):
    """In a process of its own, since the client reads the hub's address when it is imported."""
    env = os.environ | environment(server) | {"PYTHONPATH": str(Path(__file__).parents[2])}
    script = [sys.executable, "-c", UPLOAD_A_PLAN, plan]
    return subprocess.run(script, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def test_subfolders_are_uploaded_and_cleared_of_the_old_model():
    stale = ["adapter_config.json", "unet/diffusion_pytorch_model.bin", "text/encoder/model.safetensors"]
    others = ["README.md", "unet/notes.txt", "checkpoint-5/model.safetensors", "extras/deep/config.json"]
    with HubServer(files=[*stale, *others, "unet/config.json"]) as server:
        url, note = upload(server, "pipeline")
    local = {path.relative_to("out").as_posix(): path.read_bytes() for path in Path("out").rglob("*.*")}
    assert len(local) == 6
    assert server.files == local | dict.fromkeys(others, b"")
    assert url == f"{server.url}/tester/model"
    assert note == f"Removed from the repository, whose history keeps them: {', '.join(stale)}"


def test_a_lone_file_is_uploaded_beside_the_repositorys_model():
    with HubServer(files=["config.json", "model.safetensors"]) as server:
        assert len(upload(server, "lone_file")) == 1
    assert server.files == {"config.json": b"", "model.safetensors": b"", "out": Path("out").read_bytes()}
