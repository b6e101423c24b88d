"""Downloads, from a small imitation of the hub."""

import hashlib
import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from streamconv.memory import costs, guard, process
from streamconv.tokenizers import hub_cache
from tests.support.plain import mentions, write

pytestmark = pytest.mark.lengthy

NAMED = """
from streamconv import StreamconvError
from streamconv.tokenizers import search
try:
    print(*sorted(search.named("owner/name", online=True).files))
except StreamconvError as error:
    print(error)
"""


@pytest.fixture
def repository(monkeypatch):
    """The files that are served, by name. A number stands for a status."""
    files = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{ }"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            content = files.get(name, 404)
            self.send_response(content if isinstance(content, int) else 200)
            if name not in files:
                self.send_header("X-Error-Code", "EntryNotFound")
            if content == 401:
                self.send_header("X-Error-Message", "Accept the licence first")
            body = b"" if isinstance(content, int) else content
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(monkeypatch, server.server_port)
        yield files
        server.shutdown()


def point_at(monkeypatch, port):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", os.path.abspath("home"))


def named():
    """In a process of its own, since the client reads its settings once. As for the command, cwd is not on the path."""
    script = write("script/named.py", NAMED)
    return subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("setting", ["HF_HOME", "HF_HUB_CACHE"])
def test_a_relative_cache_is_in_the_working_folder(repository, monkeypatch, setting):
    monkeypatch.setenv(setting, "relative")
    write("huggingface_hub.py", "raise SystemExit('the working folder was imported from')")
    assert named() == "tokenizer.json tokenizer_config.json"
    assert [path.read_bytes() for path in Path("relative").glob("**/snapshots/*/tokenizer.json")] == [b"{}"]


def test_half_a_download_is_refused(repository):
    repository["tokenizer_config.json"] = 403
    assert mentions(named(), "owner/name", 403)


def test_the_hubs_reason_is_given(repository):
    repository["tokenizer.json"] = 401
    assert "Accept the licence first" in named()


def test_an_import_error_is_not_called_a_network_error(repository, monkeypatch):
    write("site/sitecustomize.py", "import sys; sys.modules['filelock'] = None")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    assert "ModuleNotFoundError" in hub_cache.download("owner/name", ("tokenizer.json",), 60)


def test_a_mirrors_bare_404_does_not_end_the_download(repository):
    repository["vocab.json"] = 404
    assert named() == "tokenizer.json tokenizer_config.json"


def test_offline_a_whole_cached_tokenizer_serves(repository, monkeypatch):
    del repository["tokenizer_config.json"]
    assert named() == "tokenizer.json"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert named() == "tokenizer.json"


def test_a_refused_connection_is_not_retried(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        assert mentions(hub_cache.download("owner/name", ("tokenizer.json",), 15), "reach")


def test_a_hub_that_never_answers_does_not_hang(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(monkeypatch, silent.getsockname()[1])
        assert mentions(hub_cache.download("owner/name", ("tokenizer.json",), 2), "2 s")


def test_the_peak_counts_the_child_beside_this_process(repository, monkeypatch):
    monkeypatch.setattr(process, "_peaks_with_children", [0])
    monkeypatch.setattr(process, "_own_peak_rss", lambda: 0)
    monkeypatch.setattr(process, "current_rss", lambda: 1 << 30)
    assert hub_cache.download("owner/name", ("tokenizer.json",), 60) == ""
    assert 20 << 20 < process.peak_rss() - (1 << 30) <= costs.HUB_DOWNLOAD_PROCESS


def test_no_child_is_started_that_would_pass_the_budget(repository):
    with guard.limit_to(process.current_rss() + (10 << 20)):
        assert "--max-memory" in hub_cache.download("owner/name", ("tokenizer.json",), 60)
    assert not os.path.exists("home")
