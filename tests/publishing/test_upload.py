"""--push-to-hub, through the real client, against a hub on loopback."""

import getpass
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import streamconv
from streamconv.errors import ResourceError
from streamconv.publishing.upload import plan_commits, why_not_writable
from tests.support.hollow import hollow_safetensors
from tests.support.numpy_models import random_llama
from tests.support.plain import command, mentions, noted, refusal, write
from tests.support.servers import HubServer, hub_environment
from tests.support.shards import interrupt_when_stalled, save_shards

pytestmark = pytest.mark.lengthy


def push(server, *options, token=HubServer.TOKEN):
    env = hub_environment(server, token)
    return command("convert", random_llama().resolve(), "out", "--push-to-hub", "tester/model", *options, env=env)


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
    arguments = ["convert", random_llama(), "out/model.pt", "--to", "llama-fused", "--push-to-hub", "tester/model"]
    with HubServer() as server:
        done = command(*arguments, env=hub_environment(server))
    assert (done.returncode, done.stderr) == (0, "")
    assert server.files == {name: Path("out", name).read_bytes() for name in ("model.pt", "config.yaml")}


@pytest.mark.parametrize(("token", "cause"), [("", "logged in"), ("hf_wrong", "HTTP 401")])
def test_the_login_is_checked_before_converting(token, cause):
    with HubServer() as server:
        done = push(server, token=token)
    assert (done.returncode, mentions(done.stderr, cause, "HF_TOKEN")) == (1, True)
    assert "hf_wrong" not in done.stderr
    assert not os.path.exists("out")


def user(role, *scopes, **more):
    """What `whoami` says. A scope is an entity's type, its name and one permission."""
    scoped = [{"entity": {"type": kind, "name": name}, "permissions": [right]} for kind, name, right in scopes]
    token = {"role": role} | ({"fineGrained": {"global": ["post.write"], "scoped": scoped}} if scopes else {})
    return {"name": "tester", "auth": {"accessToken": token}} | more


@pytest.mark.parametrize(
    ("login", "may"),
    [
        (user("write", orgs=[{"name": "Team"}]), True),
        (user("write", orgs=[{"name": "others"}]), False),
        (user("read"), False),
        (user("fineGrained", ("org", "team", "repo.write")), True),
        (user("fineGrained", ("model", "team/model", "repo.write")), True),
        (user("fineGrained", ("resource-group", "a group", "repo.write")), True),
        (user("fineGrained", ("org", "team", "repo.content.read"), ("user", "tester", "repo.write")), False),
        (user("fineGrained", ("model", "team/other", "repo.write"), ("dataset", "team/model", "repo.write")), False),
        (user("fineGrained", ("org", "team", "discussion.write")), False),
    ],
)
def test_who_may_write(login, may):
    assert (why_not_writable(login, "team/model") is None) == may


@pytest.mark.parametrize(
    ("repository", "cause"),
    [
        ("team/model", "fine-grained"),
        ("tester/locked", "HTTP 403"),
        ("a/b/c", "OWNER/NAME"),
    ],
)
def test_the_name_and_the_right_to_write_are_checked_before_converting(repository, cause):
    with HubServer() as server:
        server.user = user("fineGrained", ("user", "tester", "repo.write"))
        server.intercept = lambda request: (403, {}) if request.route.endswith("/locked/auth-check/write") else None
        done = push(server, "--push-to-hub", repository)
    assert (done.returncode, mentions(done.stderr, cause)) == (1, True)
    assert not os.path.exists("out")


SIGNED = "<Error><Message>Request has expired</Message><SignatureProvided>hunter2</SignatureProvided></Error>"


@pytest.mark.parametrize(
    ("route", "answer", "reason"),
    [
        ("/whoami", (401, {}, json.dumps({"error": f"{HubServer.TOKEN} has expired"})), "has expired"),
        ("/auth-check", (403, {"X-Error-Message": "Approve this token"}), "Approve this token"),
        ("/repos/create", (400, {}, '{"error": ["Name is reserved"]}'), "Name is reserved"),
        ("/objects/batch", (403, {}, '{"message": "Storage limit reached"}'), "Storage limit reached"),
        (
            "/objects/batch",
            (200, {}, '{"objects": [{"oid": "0", "size": 1, "error": {"code": 422, "message": "Too big"}}]}'),
            "Too big",
        ),
        ("/lfs/", (403, {}, SIGNED), "Request has expired"),
        (
            "/commit/",
            (400, {"Content-Type": "text/plain"}, "See https://u:hunter2@hub/a?x=hunter2 now"),
            "https://hub/a now",
        ),
    ],
)
def test_a_failure_has_the_hubs_reason_and_no_credential(route, answer, reason):
    with HubServer() as server:
        server.intercept = lambda request: answer if route in request.route else None
        done = push(server)
    assert (done.returncode, mentions(done.stderr, reason)) == (1, True)
    assert "hunter2" not in done.stderr
    assert HubServer.TOKEN not in done.stderr


def test_a_token_that_no_header_can_carry_stays_out_of_the_error():
    with HubServer() as server:
        done = push(server, token="hunter2\x0bhunter3")
    assert (done.returncode, "hunter" in done.stderr, "Traceback" in done.stderr) == (1, False, False)


def test_a_destination_that_is_refused_leaves_no_repository():
    write("out/model.safetensors", "old")
    with HubServer() as server:
        assert (push(server).returncode, server.created) == (1, None)


def test_a_failed_upload_keeps_the_local_result():
    write("out/pytorch_model.bin", "old")
    with HubServer(failing=True) as server:
        done = push(server, "--overwrite")
    assert (done.returncode, mentions(done.stderr, "complete", "out", "pytorch_model.bin")) == (1, True)
    assert command("verify", "hf", "out").returncode == 0


def test_the_repositorys_gitignore_is_found_before_converting():
    with HubServer(files=["pytorch_model.bin", "config.json"]) as server:
        server.files[".gitignore"] = b"*.safetensors"
        done = push(server)
    assert (done.returncode, server.history, os.path.exists("out")) == (1, [], False)
    assert mentions(done.stderr, "repository's .gitignore", "model.safetensors")


def test_a_gitignore_that_appears_while_converting_deletes_nothing():
    with HubServer(files=["pytorch_model.bin"]) as server:
        server.intercept = lambda _: server.files.update(
            {".gitignore": b"config.json"} if os.path.exists("out") else {}
        )
        done = push(server)
    assert (done.returncode, server.history, server.blobs) == (1, [], {})
    assert mentions(done.stderr, ".gitignore", "config.json")


def test_old_weights_stay_until_the_hub_has_the_new_ones():
    old = [f"pytorch_model-{n:05d}-of-00100.bin" for n in range(1, 101)]
    with HubServer(files=old) as server:
        server.dropped = ["model-00001-of-00100.safetensors"]
        arguments = ["convert", save_shards(1, 100), "out", "--max-shard-size", "300", "--push-to-hub", "tester/model"]
        done = command(*arguments, env=hub_environment(server))
    assert (done.returncode, mentions(done.stderr, ".gitignore", server.dropped[0])) == (1, True)
    assert server.files.keys() >= set(old)


def test_a_card_that_the_hub_rejects_is_found_before_converting():
    source = save_shards(1, 2)
    write(f"{source}/config.json", {"architectures": ["Custom"]})
    write(f"{source}/README.md", "---\nbase_model: ./base\n---\n")
    with HubServer() as server:
        done = command("convert", source, "out", "--push-to-hub", "tester/model", env=hub_environment(server))
    assert (done.returncode, server.created, os.path.exists("out")) == (1, None, False)
    assert mentions(done.stderr, "base_model is no model id")


def test_many_shards_go_in_several_commits_and_no_loader_finds_half_a_model():
    index, old = "model.safetensors.index.json", [f"model-{n:05d}-of-00100.safetensors" for n in range(1, 101)]
    arguments = ["convert", save_shards(1, 100), "out", "--max-shard-size", "300", "--push-to-hub", "tester/model"]
    with HubServer(files=[index, *old]) as server:
        limited = iter([(429, {"Retry-After": "0.1"})])
        server.intercept = lambda request: next(limited, None) if "/commit/" in request.route else None
        done = command(*arguments, env=hub_environment(server))
    assert done.returncode == 0
    assert server.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert all(changes < 100 for changes, _ in server.history)
    assert [index in files for _, files in server.history] == [False, True]


def test_the_peak_covers_the_upload_and_keeps_to_the_plan():
    """A file that travels inside the commit takes more than converting does."""
    hollow_safetensors("in/model.safetensors", {"weight": [500, 1000]})
    write("in/config.json", {"architectures": ["Custom"]})
    write("in/notes.txt", "x" * 9_000_000)
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)[2].ru_maxrss)"
    arguments = [sys.executable, "-m", "streamconv", "convert", "in", "out", "--json", "--push-to-hub", "tester/model"]
    with HubServer() as server:
        env = os.environ | hub_environment(server)
        output = subprocess.check_output([sys.executable, "-c", measure, *arguments], env=env, text=True)
    summary, _, kilobytes = output.rstrip().rpartition("\n")
    summary = json.loads(summary)
    assert len(server.files["notes.txt"]) == 9_000_000
    assert summary["peak_rss"] == pytest.approx(int(kilobytes) * 1024, rel=0.03)
    assert summary["peak_rss"] <= summary["projected_peak_rss"] <= summary["max_memory"] == 128 << 20


@pytest.mark.usefixtures("offline")
def test_a_file_too_large_for_lfs_needs_more_memory_and_the_plan_says_so():
    hollow_safetensors("in.safetensors", {"weight": [30_000, 1_000_000]})
    plan = streamconv.plan("in.safetensors", push_to_hub="tester/model")
    assert 1 << 30 < plan.budget.peak <= plan.budget.limit
    assert noted(plan.notes, "memory", "upload")
    with refusal(ResourceError, "512 MiB", "--push-to-hub"):
        streamconv.convert("in.safetensors", "out", push_to_hub="tester/model", max_memory="512MiB")


def test_ctrl_c_ends_a_stalled_upload_and_the_same_command_resumes_it():
    arguments = ["convert", save_shards(1, 4), "out", "--max-shard-size", "300", "--push-to-hub", "tester/model"]
    with HubServer() as server:
        said = interrupt_when_stalled(
            server, lambda request: request.command == "PUT", arguments, hub_environment(server)
        )
    assert mentions(said, "complete", "out", "resume")
    with HubServer() as server:
        done = command(*arguments, "--json", env=hub_environment(server))
    assert (done.returncode, json.loads(done.stdout)["bytes_written"]) == (0, 0)
    assert server.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert not os.path.exists(".out.streamconv-partial")


UPLOAD_A_PLAN = """
import sys
from streamconv.publishing.upload import Upload
from tests.support import publishing

result = publishing.run(getattr(publishing, sys.argv[1])(), upload=Upload("model", public=False))
print(result.url, *result.plan.notes, sep="\\n")
"""


def upload(server, plan):
    """In a process of its own, since the client reads the hub's address when it is imported."""
    env = os.environ | hub_environment(server) | {"PYTHONPATH": str(Path(__file__).parents[2])}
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
    assert note.partition(": ")[2] == ", ".join(stale)


def test_a_gitignore_among_the_files_outranks_the_repositorys():
    with HubServer() as server:
        server.files[".gitignore"] = b"*.safetensors"
        upload(server, "with_gitignore")
    assert server.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_a_new_gitignore_is_in_the_first_commit():
    names = [*(f"model-{n:05d}-of-00200.safetensors" for n in range(200)), ".gitignore"]
    assert plan_commits(names, stale=["config.json"], present=["config.json"])[0][0] == (".gitignore", True)


def test_a_lone_file_is_uploaded_beside_the_repositorys_model():
    with HubServer(files=["config.json", "model.safetensors"]) as server:
        assert len(upload(server, "lone_file")) == 1
    assert server.files == {"config.json": b"", "model.safetensors": b"", "out": Path("out").read_bytes()}
