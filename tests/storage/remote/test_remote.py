"""Sources behind HTTP and S3 servers on loopback."""

import os
import traceback

import pytest
import torch

import streamconv
from streamconv.errors import SourceChangedError, SourceError
from streamconv.storage.remote.ranges import NoSuchFileError
from tests.support.distributed import save_dcp
from tests.support.models import LinearGpt2, fused_state, meta_state, nanogpt_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import command, contents, mentions, refusal, write
from tests.support.servers import FileServer, s3_environment
from tests.support.sources import FUSED_CONFIG, fused, hf_model, llmc_gpt2, meta


def distributed():
    save_dcp("checkpoint", {"model": fused_state(tied=False)}, 2)
    write("checkpoint/config.yaml", FUSED_CONFIG)


FOLDERS = {
    "safetensors": lambda: hf_model("llama").save_pretrained("checkpoint", max_shard_size="50KB"),
    "torch": fused,
    "ranks": lambda: meta(meta_state(), 2),
    "dcp": distributed,
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_over_a_bad_connection_gives_the_local_result(kind):
    FOLDERS[kind]()
    bare_tokenizer("checkpoint/tokenizer.json")
    streamconv.convert("checkpoint", "expected")
    with FileServer(".", lambda number: {1: "drop", 3: "busy", 5: "shift"}.get(number % 9)) as server:
        streamconv.convert(f"{server.url}/checkpoint", "out")
        streamconv.verify(f"{server.url}/checkpoint/", "out")
    assert contents() == contents("expected")


def test_a_plan_fetches_headers_and_a_conversion_fetches_once(tiny_tiles):
    tiny_tiles(30_000, 30_000)
    size = llmc_gpt2(state=nanogpt_state(LinearGpt2(width=150))).stat().st_size
    streamconv.convert("model.bin", "expected")
    with FileServer(".") as server:
        streamconv.plan(f"{server.url}/model.bin")
        assert server.bytes_sent < 2000
        streamconv.convert(f"{server.url}/model.bin", "out")
        assert server.bytes_sent <= size
    assert contents() == contents("expected")


@pytest.mark.parametrize(
    ("fault", "name", "kind", "names"),
    [
        ("whole", "model.bin", SourceError, ["range requests"]),
        ("busy", "model.bin", SourceError, ["7", "HTTP 503"]),
        (None, "gone.bin", NoSuchFileError, ["404"]),
    ],
)
def test_errors_keep_credentials_to_themselves(fault, name, kind, names):
    llmc_gpt2()
    with FileServer(".", lambda _: fault) as server, refusal(kind, *names) as caught:
        streamconv.convert(server.url.replace("//", "//ann:hunter2@") + f"/{name}?signature=hunter2", "out")
    assert "hunter2" not in "".join(traceback.format_exception(type(caught.value), caught.value, None))
    assert server.requests[0].headers["Authorization"].startswith("Basic")


def test_results_keep_credentials_to_themselves(tmp_path):
    fused()
    with FileServer(".") as server:
        done = command(
            "convert", server.url.replace("//", "//ann:hunter2@") + "/checkpoint/?key=hunter2", "out", "--json"
        )
    assert (done.returncode, done.stderr) == (0, "")
    assert "hunter2" not in done.stdout
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_file_replaced_on_the_server_is_an_error():
    llmc_gpt2()
    with FileServer(".") as server, refusal(SourceChangedError, "model.bin"):
        streamconv.convert(f"{server.url}/model.bin", "out", progress=lambda *_: os.utime("model.bin", (1, 1)))


@pytest.fixture
def s3(monkeypatch):
    """moto, with a model in s3://models/run. This is the list of the headers of each request that it then gets."""
    import boto3
    from moto.server import ThreadedMotoServer

    FOLDERS["safetensors"]()
    streamconv.convert("checkpoint", "expected", dtype=torch.bfloat16)
    server, requests = ThreadedMotoServer("127.0.0.1", 0, verbose=False), []
    server.start()
    try:
        for name, value in s3_environment("http://{}:{}".format(*server.get_host_and_port())).items():
            monkeypatch.setenv(name, value)
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="models")
        for name in os.listdir("checkpoint"):
            client.upload_file(f"checkpoint/{name}", "models", f"run/{name}")
        application = server._server.app
        server._server.app = lambda request, respond: requests.append(request) or application(request, respond)
        yield requests
    finally:
        server.stop()


def test_s3(s3):
    done = command("convert", "s3://models/run", "out", "--dtype", "bf16")
    missing = command("plan", "s3://models/run/gone.bin")
    assert (done.returncode, done.stderr) == (0, "")
    assert contents() == contents("expected")
    assert (missing.returncode, mentions(missing.stderr, "HTTP 404")) == (1, True)
    assert any("HTTP_IF_MATCH" in request for request in s3)
    assert not any("HTTP_X_AMZ_REQUEST_PAYER" in request for request in s3)


def test_s3fs_settings_apply_to_every_request(s3):
    more = {"ExpectedBucketOwner": "123456789012", "ACL": "private"}  # reading takes no ACL
    write("fsspec/s3.json", {"s3": {"s3_additional_kwargs": more, "local_expiry_check": True}})
    settings = {"FSSPEC_CONFIG_DIR": "fsspec", "FSSPEC_S3_REQUESTER_PAYS": "true"}
    done = command("convert", "s3://models/run", "out", "--dtype", "bf16", env=settings)
    assert (done.stderr, contents()) == ("", contents("expected"))
    assert {request.get("HTTP_X_AMZ_REQUEST_PAYER") for request in s3} == {"requester"}
    reads = [request for request in s3 if "HTTP_RANGE" in request]
    assert {request.get("HTTP_X_AMZ_EXPECTED_BUCKET_OWNER") for request in reads} == {"123456789012"}
    assert not any("HTTP_IF_MATCH" in request for request in reads)


def test_s3_over_a_bad_connection_without_listing_and_with_a_harmless_encoding():
    streamconv.convert(llmc_gpt2("bucket/model.bin"), "expected")
    with FileServer(".", lambda number: "drop" if number % 3 == 0 else None) as server:
        server.headers = {"Content-Encoding": "aws-chunked"}
        done = command("convert", "s3://bucket/model.bin", "out", env=s3_environment(server.url))
    assert (done.returncode, done.stderr) == (0, "")
    assert contents() == contents("expected")


def test_without_a_validator_a_replaced_file_is_still_noticed():
    llmc_gpt2()
    with FileServer(".", lambda _: "untagged") as server, refusal(SourceChangedError, "model.bin"):
        streamconv.convert(f"{server.url}/model.bin", "out", progress=lambda *_: llmc_gpt2("new").replace("model.bin"))


def test_a_signed_url_is_sent_as_it_is_spelled():
    llmc_gpt2()
    with FileServer(".") as server:
        streamconv.inspect(f"{server.url}/model.bin?signature=a%2Fb%3Ac")
    assert {request.path.partition("?")[2] for request in server.requests} == {"signature=a%2Fb%3Ac"}
