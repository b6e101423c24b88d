"""hf://, against a hub and its CDN on loopback. These need no torch, so they can run with any huggingface_hub."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from email.utils import formatdate
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

import streamconv
from streamconv.errors import ResourceError, SourceChangedError, SourceError
from streamconv.formats.detect import locate
from streamconv.storage.remote.ranges import NoSuchFileError
from streamconv.storage.remote.retries import asked_wait
from tests.support.plain import command, contents, refusal, write
from tests.support.servers import DownloadHub, FileServer, Server, with_the_older_client
from tests.support.shards import interrupt_when_stalled, save_shards

TOKEN = "hf_the_secret"
REPOSITORY = "hf://owner/name"


@pytest.fixture
def hub(monkeypatch):
    """It has three shards, and `expected` is their conversion."""
    streamconv.convert(save_shards(3, 4, elements=300), "expected")
    with DownloadHub("shards", revisions=("main", "v1", "v1/fix", "feature/a/b", "refs/pr/7")) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": "home", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server


def logins(server):
    return {request.headers["Authorization"] for request in server.requests}


def proxy_for(hub):
    """A proxy that answers in place of the hub and its CDN, so that neither records a request."""
    proxy = Server()
    proxy.answer = lambda request: (hub if urlsplit(request.path).port == hub.server_port else hub.cdn).answer(request)
    return proxy


def test_each_file_is_resolved_once(hub):
    streamconv.convert(REPOSITORY, "out")
    assert contents() == contents("expected")
    assert sorted(hub.resolved()) == sorted(os.listdir("shards"))
    assert not any("Range" in request.headers for request in hub.requests)  # or the URL may be signed for that one
    assert len(hub.cdn.requests) > len(hub.resolved())


def test_a_url_that_has_expired_is_resolved_again_by_one_of_its_readers(hub):
    name = "model-00001-of-00003.safetensors"
    file, found = (locate(REPOSITORY) / name).open(), {}
    hub.expire()
    hub.latency = 0.05
    readers = [threading.Thread(target=lambda n=n: found.update({n: file.read(600 + n, 9)})) for n in range(8)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert found == {n: Path("shards", name).read_bytes()[600 + n :][:9] for n in range(8)}
    assert hub.resolved() == [name, name]


def test_a_redirect_that_is_signed_for_one_range_is_followed_for_each(hub):
    hub.cdn.intercept = lambda request: None if request.path.endswith(request.headers["Range"]) else (403, {})
    with Server() as front:
        front.intercept = lambda request: (302, {"Location": f"{hub.cdn.url}{request.path}?{request.headers['Range']}"})
        streamconv.convert(f"{front.url}/", "out")
    assert contents() == contents("expected")


def test_side_files_are_opened_at_once(hub):
    for name in ("config.json", "README.md", "LICENSE", "generation_config.json"):
        write(f"shards/{name}", {})
    hub.latency = 0.05
    (locate(REPOSITORY) / "config.json").open()
    assert (len(hub.resolved()), hub.most_at_once > 1) == (5, True)


def test_a_cdn_that_refuses_a_fresh_url_is_an_error(hub):
    def close(*_):
        hub.cdn.intercept = lambda _: (403, {})

    with refusal(SourceError, "HTTP 403") as caught:
        streamconv.convert(REPOSITORY, "out", progress=close)
    assert "signature" not in str(caught.value)


def test_a_file_travels_to_a_cluster_without_the_token(hub):
    file = (locate(REPOSITORY) / "model-00001-of-00003.safetensors").open()
    sent = pickle.dumps(file)
    assert TOKEN.encode() not in sent
    assert pickle.loads(sent).read(600, 9) == file.read(600, 9)
    assert len(hub.resolved()) == 1


@pytest.mark.parametrize("route", ["/api/", "/resolve/"])
@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, route, headers, monkeypatch):
    monkeypatch.setattr("streamconv.storage.remote.retries.asked_wait", lambda *answer: asked_wait(*answer) / 5)
    limited = []

    def limit(request):
        if route in request.route and (not limited or request.time < limited[0] + 0.2):
            limited.append(request.time)
            return 429, headers
        return None

    hub.intercept = limit
    streamconv.convert(REPOSITORY, "out")
    assert contents() == contents("expected")
    assert len(limited) == 1


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"retry-after": formatdate(1030, usegmt=True), "date": formatdate(1000, usegmt=True)}, 30),
        (429, {"retry-after": "soon"}, 0),
        (429, {"retry-after": "3", "ratelimit": '"api";r=5;t=90, "resolvers";r=0;t=55'}, 55),
        (302, {"ratelimit": '"resolvers";r=0;t=55'}, 55),
        (302, {"ratelimit": '"resolvers";r=10;t=55'}, 0),
        (429, {"ratelimit-remaining": "0", "ratelimit-reset": "7"}, 7),
        (429, {"ratelimit": "limit=9, remaining=0, reset=8"}, 8),
    ],
)
def test_how_long_a_server_asks_us_to_wait(status, headers, seconds):
    assert asked_wait(status, headers) == seconds


def test_a_wait_of_hours_is_an_error(hub):
    hub.intercept = lambda _: (429, {"Retry-After": "7200"})
    with refusal(SourceError, "7,200", "HTTP 429"):
        streamconv.plan(REPOSITORY)
    assert len(hub.requests) == 1


def test_the_token_outranks_netrc_and_reaches_the_hub_alone(hub, monkeypatch):
    monkeypatch.setenv("NETRC", str(write("netrc", "machine 127.0.0.1 login ann password hunter2").resolve()))
    result = streamconv.convert(REPOSITORY, "out")
    assert (logins(hub), logins(hub.cdn)) == ({f"Bearer {TOKEN}"}, {None})
    assert TOKEN not in repr(result)
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("out").iterdir())


@pytest.mark.lengthy
def test_with_the_requests_library_of_an_older_client(hub):
    netrc = write("netrc", "machine 127.0.0.1 login ann password hunter2")
    settings = {"NETRC": str(netrc)} | with_the_older_client()
    hub.cdn.fault = lambda number: {1: "drop", 3: "busy"}.get(number % 5)
    done = command("convert", REPOSITORY, "out", env=settings)
    assert (done.returncode, done.stderr) == (0, "")
    assert contents() == contents("expected")
    assert (logins(hub), logins(hub.cdn)) == ({f"Bearer {TOKEN}"}, {None})
    assert "python-requests" in hub.requests[0].headers["User-Agent"]


_WITH_ITS_OWN_CLIENT = """
import sys, huggingface_hub as hub, streamconv

if hasattr(hub, "configure_http_backend"):
    session = hub.get_session()
    session.trust_env, session.proxies = False, {"http": sys.argv[1]}
    hub.configure_http_backend(lambda: session)
else:
    client = type(hub.get_session())(proxy=sys.argv[1], trust_env=False)
    hub.set_client_factory(lambda: client)
streamconv.convert(sys.argv[2], "out")
"""


@pytest.mark.parametrize("version", ["installed", "0.x"])
@pytest.mark.lengthy
def test_a_client_that_was_given_to_huggingface_hub_carries_every_request(hub, version):
    """That client is of whichever HTTP library huggingface_hub uses, which is why we cannot declare a single one."""
    settings = os.environ | (with_the_older_client() if version == "0.x" else {})
    with proxy_for(hub) as proxy:
        subprocess.run([sys.executable, "-c", _WITH_ITS_OWN_CLIENT, proxy.url, REPOSITORY], env=settings, check=True)
    assert contents() == contents("expected")
    assert not hub.requests + hub.cdn.requests


def test_a_malformed_token_stays_out_of_the_error(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\N{EM DASH}")
    with refusal(SourceError, "token", "character") as caught:
        streamconv.plan(REPOSITORY)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_a_plain_url_gets_netrc_and_never_the_token_and_ignores_the_hubs_offline_mode(hub, monkeypatch):
    monkeypatch.setenv("NETRC", str(write("netrc", "default login ann password hunter2").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with FileServer("shards") as files, Server() as front:
        front.intercept = lambda request: (307, {"Location": files.url + request.path})
        streamconv.convert(f"{front.url}/", "out")
    assert (logins(front), logins(files)) == ({"Basic YW5uOmh1bnRlcjI="}, {None})
    assert len({request.route for request in front.requests}) == len(front.requests)
    assert contents() == contents("expected")


def test_offline_mode_is_an_error_at_once_which_names_the_cached_copy(hub, monkeypatch):
    write("cache/models--owner--name/refs/main", hub.COMMIT)
    snapshot = write(f"cache/models--owner--name/snapshots/{hub.COMMIT}/config.json", {}).parent
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refusal(SourceError, "HF_HUB_OFFLINE", snapshot):
        streamconv.plan(REPOSITORY)
    assert not hub.requests


@pytest.mark.lengthy
def test_all_proxy_carries_every_request(hub):
    with proxy_for(hub) as proxy:
        settings = {name: "" for name in os.environ if name.lower().endswith("_proxy")} | {"ALL_PROXY": proxy.url}
        done = command("convert", REPOSITORY, "out", env=settings)
    assert (done.returncode, done.stderr) == (0, "")
    assert contents() == contents("expected")
    assert not hub.requests + hub.cdn.requests


def test_an_unusable_proxy_is_an_error_with_advice(hub):
    done = command("plan", REPOSITORY, env={"ALL_PROXY": f"gopher://ann:hunter2@127.0.0.1:{hub.server_port}"})
    assert (done.returncode, "ALL_PROXY" in done.stderr, "hunter2" in done.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("text", "revision", "name"),
    [
        ("feature/a/b", "feature/a/b", ""),
        ("feature%2Fa%2Fb/", "feature%2Fa%2Fb", ""),
        ("feature/a/b/model.safetensors.index.json", "feature/a/b", "model.safetensors.index.json"),
        ("refs/pr/7/model.safetensors.index.json", "refs/pr/7", "model.safetensors.index.json"),
        ("v1/model.safetensors.index.json", "v1", "model.safetensors.index.json"),
        ("v1/fix", "v1/fix", ""),
        ("v1/absent", "v1", "absent"),
    ],
)
def test_a_revision_may_have_slashes(hub, text, revision, name):
    place = locate(f"{REPOSITORY}@{text}")
    assert (str(place.parent), place.name) == (f"{REPOSITORY}@{revision}", name)


def test_a_mirrors_refusal_of_a_longer_revision_does_not_hide_a_missing_file(hub):
    hub.intercept = lambda request: (403, {}) if request.route.endswith("absent.bin") else None
    with refusal(SourceError, "absent.bin", "file"):
        streamconv.plan(f"{REPOSITORY}@main/absent.bin")


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("route", ["/api/", "/resolve/"])
def test_a_private_or_gated_repository_is_reported_by_its_status(hub, route, status):
    hub.intercept = lambda request: (status, {}) if route in request.route else None
    with refusal(SourceError, f"HTTP {status}", "hf auth login"):
        streamconv.plan(f"{REPOSITORY}@main")


@pytest.mark.parametrize("route", ["/api/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "said"),
    [
        (403, ({}, f'{{"error": "Gated for {TOKEN}"}}')),
        (404, ({"X-Error-Message": f"Gated for {TOKEN}"},)),
        (500, ({"X-Error-Message": "Gated for now"},)),
    ],
)
def test_the_hubs_reason_is_given_without_the_token(hub, route, status, said):
    hub.intercept = lambda request: (status, *said) if route in request.route else None
    with refusal(SourceError, f"HTTP {status}", "Gated for") as caught:
        streamconv.plan(f"{REPOSITORY}@main")
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("error", [ImportError("no module h11"), TypeError("an unexpected argument")])
def test_a_fault_of_the_client_library_is_reported_as_that_and_not_retried(hub, monkeypatch, error):
    send = Mock(side_effect=error)
    monkeypatch.setattr("streamconv.storage.remote.client._send", send)
    with refusal(ResourceError, type(error).__name__, error):
        streamconv.plan(REPOSITORY)
    assert send.call_count == 1


def test_a_client_library_that_cannot_be_imported_is_reported_as_that(monkeypatch):
    monkeypatch.setitem(sys.modules, "streamconv.storage.remote.hub", None)
    with refusal(ResourceError, "ModuleNotFoundError"):
        streamconv.plan(REPOSITORY)


@pytest.mark.lengthy
def test_with_the_names_that_urllib3_1_has(hub):
    write("site/sitecustomize.py", "import urllib3.util\nvars(urllib3.util).pop('create_urllib3_context', None)")
    paths = ["site", with_the_older_client()["PYTHONPATH"]]
    done = command("convert", REPOSITORY, "out", env={"PYTHONPATH": os.pathsep.join(paths)})
    assert (done.stderr, contents()) == ("", contents("expected"))


@pytest.mark.parametrize("path", ["", "/run/step", "/run//step/", "/run/step/model.safetensors.index.json"])
def test_a_bucket(hub, path):
    if path:
        os.rename("shards", "step")
        write("shards/run/step-2/model.safetensors", "another step, which the prefix matches")
        os.rename("step", "shards/run/step")
    streamconv.convert(f"hf://buckets/owner/name{path}", "out")
    assert contents() == contents("expected")
    assert (logins(hub), logins(hub.cdn)) == ({f"Bearer {TOKEN}"}, {None})


def test_a_file_that_is_replaced_in_a_bucket_is_an_error(hub):
    file = (locate("hf://buckets/owner/name") / "model-00001-of-00003.safetensors").open()
    os.utime("shards/model-00001-of-00003.safetensors", (1, 1))
    hub.expire()
    with pytest.raises(SourceChangedError):
        file.read(600, 9)


@pytest.mark.parametrize(
    ("address", "kind", "names"),
    [
        ("owner", SourceError, ["hf://buckets/owner", "repository"]),
        ("owner/name@main", SourceError, ["hf://buckets/owner", "repository"]),
        ("owner/other", NoSuchFileError, ["HTTP 404"]),
        ("owner/name/absent.bin", SourceError, ["absent.bin"]),
        ("owner/name/link.safetensors", SourceError, ["symbolic link"]),
    ],
)
def test_what_is_refused_in_a_bucket(hub, address, kind, names):
    os.symlink("model-00001-of-00003.safetensors", "shards/link.safetensors")
    with refusal(kind, *names):
        streamconv.plan(f"hf://buckets/{address}")


def test_an_unknown_revision_is_named(hub):
    with refusal(SourceError, "@feature/c", "revision"):
        streamconv.plan(f"{REPOSITORY}@feature/c")


def test_a_bare_name_suggests_the_scheme():
    with refusal(SourceError, "hf://owner/name-1.5B"):
        streamconv.plan("owner/name-1.5B")
    with refusal(SourceError, "run/model.bin") as caught:
        streamconv.plan("run/model.bin")
    assert "hf://" not in str(caught.value)


@pytest.mark.parametrize("stage", ["planning", "writing"])
@pytest.mark.lengthy
def test_ctrl_c_ends_a_stalled_run(hub, stage):
    def stalls(request):
        return "00002" in request.route if stage == "planning" else any("streamconv" in name for name in os.listdir())

    said = interrupt_when_stalled(hub.cdn, stalls, ["convert", REPOSITORY, "out"], {})
    assert said.strip().startswith("Interrupted.")
    assert "Traceback" not in said


def test_a_run_in_the_same_process_resumes_after_ctrl_c(hub):
    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamconv.convert(REPOSITORY, "out", max_shard_size=3000, progress=interrupt)
    streamconv.convert(REPOSITORY, "out", max_shard_size=3000)
    streamconv.verify("shards", "out")


def test_a_compressed_answer_is_refused(hub):
    hub.cdn.headers = {"Content-Encoding": "gzip,aws-chunked"}
    with refusal(SourceError, "gzip"):
        streamconv.plan(REPOSITORY)


def test_a_server_that_takes_few_requests_at_once_is_asked_less():
    streamconv.convert(save_shards(30, 1), "expected")
    with FileServer("shards") as server:
        server.latency = 0.01
        server.intercept = lambda _: (503, {}) if server.at_once > 3 else None
        streamconv.convert(f"{server.url}/", "out")
    assert contents() == contents("expected")


@pytest.mark.lengthy
def test_many_requests_at_once_keep_within_limits_on_address_space_and_open_files():
    streamconv.convert(save_shards(80, 1, elements=300), "expected")
    limited = ["sh", "-c", 'ulimit -v 700000 && ulimit -n 64 && exec "$@"', "sh", sys.executable, "-m", "streamconv"]
    with FileServer("shards") as server:
        server.latency = 0.03
        subprocess.run([*limited, "convert", f"{server.url}/", "out"], check=True, capture_output=True)
    assert contents() == contents("expected")


@pytest.mark.lengthy
def test_the_command_ends_without_tearing_the_interpreter_down_under_a_request(hub):
    write("site/sitecustomize.py", "import atexit, sys; atexit.register(print, 'torn down', file=sys.stderr)")
    settings = {"PYTHONPATH": os.pathsep.join(["site", os.environ.get("PYTHONPATH", "")])}
    assert "torn down" in command("--help", env=settings).stderr
    assert "torn down" not in interrupt_when_stalled(hub, lambda _: True, ["plan", REPOSITORY], settings)
