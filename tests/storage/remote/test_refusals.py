"""HTTP 401 and 403 are reported as such, though some servers answer so for a missing file too."""

import os

import pytest

import streamconv
from streamconv.errors import SourceError
from streamconv.storage.remote.ranges import AccessDeniedError
from tests.support.plain import command, contents, mentions, raised, refusal, write
from tests.support.publishing import weights
from tests.support.servers import FileServer, s3_environment
from tests.support.shards import save_shards

pytestmark = pytest.mark.lengthy


def refusing(server, status, *names):
    """Refuse these files, and each that does not exist."""

    def intercept(request):
        is_given = (server.folder / request.route.lstrip("/")).is_file() and not request.route.endswith(names)
        return None if is_given else (status, {})

    server.intercept = intercept


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("path", ["run/", "run", "run/model.safetensors"])
def test_a_source_that_is_refused_is_not_called_empty(path, status):
    with FileServer(".") as server:
        refusing(server, status)
        with refusal(
            AccessDeniedError if path.endswith(".safetensors") else SourceError, f"/{path}:", f"HTTP {status}", "netrc"
        ):
            streamconv.convert(f"{server.url}/{path}", "out")


@pytest.mark.parametrize(
    "verb",
    [
        streamconv.inspect,
        streamconv.sample,
        lambda url: streamconv.diff(weights(), url),
        lambda url: streamconv.plan(weights(), lora=url),
    ],
)
def test_every_verb_reports_a_refused_folder(verb):
    with FileServer(".") as server:
        refusing(server, 403)
        with raised(SourceError, "HTTP 403"):
            verb(f"{server.url}/run/")


def test_a_refused_shard_is_not_only_called_missing():
    folder = save_shards(2, 2)
    with FileServer(".") as server:
        refusing(server, 403, "00002-of-00002.safetensors")
        with refusal(SourceError, "missing", "model-00002-of-00002.safetensors", "HTTP 403"):
            streamconv.plan(f"{server.url}/{folder}/")


def test_a_server_that_refuses_only_what_it_lacks_is_read():
    streamconv.convert(weights("run/model.safetensors"), "expected")
    with FileServer(".") as server:
        refusing(server, 403)
        streamconv.convert(f"{server.url}/run/", "out")
        done = command("convert", "s3://run/model.safetensors", "from-s3", env=s3_environment(server.url))
    assert (done.stderr, contents(), contents("from-s3")) == ("", contents("expected"), contents("expected"))


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_listing_on_s3_is_not_a_missing_file(status):
    with FileServer(".") as server:
        server.intercept = lambda request: (status, {}) if "list-type" in request.path else None
        done = command("plan", "s3://bucket/run/", env=s3_environment(server.url))
    assert (done.returncode, mentions(done.stderr, "list", f"HTTP {status}")) == (1, True)


def test_s3s_reason_is_given():
    with FileServer(".") as server:
        server.intercept = lambda _: (400, {}, "<Error><Code>ExpiredToken</Code><Message>Too old</Message></Error>")
        done = command("plan", "s3://bucket/run/", env=s3_environment(server.url))
    assert (done.returncode, mentions(done.stderr, "ExpiredToken", "Too old")) == (1, True)


@pytest.mark.parametrize(
    ("address", "settings", "cause"),
    [("model.bin?versionId=3", {}, "versionId"), ("model.bin", {"FSSPEC_S3_NO_SUCH_SETTING": "1"}, "no_such_setting")],
)
def test_what_s3_cannot_be_asked_is_refused_by_name(address, settings, cause):
    with FileServer(".") as server:
        done = command("plan", f"s3://bucket/{address}", env=s3_environment(server.url) | settings)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr, server.requests) == (1, True, False, [])


def test_a_config_that_s3_has_and_refuses_is_not_left_out():
    weights("bucket/model.safetensors")
    write("bucket/config.json", {"architectures": ["Custom"]})
    with FileServer(".") as server:
        server.intercept = lambda request: (403, {}) if request.route.endswith("/config.json") else None
        done = command("convert", "s3://bucket/model.safetensors", "out", env=s3_environment(server.url))
    assert (mentions(done.stderr, "config.json", "HTTP 403"), os.path.exists("out")) == (True, False)
