"""Servers on loopback: files with ranges and faults, and as much of the hub as downloads and uploads need."""

import base64
import copy
import json
import os
import re
import threading
import time
from contextlib import suppress
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

_TOKEN = "hf_test_token"


def s3_environment(url):
    keys = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    return keys | {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}


def hub_environment(server, token=_TOKEN):
    """For a command that uploads to a `HubServer`, and sends nothing anywhere else."""
    quiet = {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": server.url,
    }
    home = {"HF_HOME": str(Path("home").resolve()), "HF_HUB_DISABLE_XET": "", "HF_HUB_OFFLINE": ""}
    return {"HF_ENDPOINT": server.url, "HF_TOKEN": token} | home | quiet


def with_the_older_client():
    """The environment in which a child process imports huggingface_hub 0.x, which uses requests."""
    older = os.environ.get("TRANSFORMERS_4")
    if not older and not os.environ.get("CI"):
        pytest.skip("TRANSFORMERS_4 does not name a folder with huggingface_hub 0.x")
    return {"PYTHONPATH": os.pathsep.join([older, os.environ.get("PYTHONPATH", "")])}


class Server(ThreadingHTTPServer):
    """Each answer takes `latency` seconds. A status, headers and any text that `intercept` returns replace it."""

    request_queue_size = 128
    latency = 0
    at_once = most_at_once = 0

    def intercept(self, request):
        return None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.lock = f"http://127.0.0.1:{self.server_port}", [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        self.route = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.number, self.time = len(self.server.requests) + 1, time.monotonic()
            self.server.requests.append(copy.copy(self))  # a connection's next request has the same handler
            self.server.at_once += 1
            self.server.most_at_once = max(self.server.most_at_once, self.server.at_once)
        time.sleep(self.server.latency)
        instead = self.server.intercept(self)
        with self.server.lock:
            self.server.at_once -= 1
        if instead:
            status, headers, text = (*instead, "")[:3]
            self.start(status, len(text), **headers)
            self.wfile.write(b"" if self.command == "HEAD" else text.encode())
        else:
            self.server.answer(self)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, status, document=None, **headers):
        body = b"" if document is None or self.command == "HEAD" else json.dumps(document).encode()
        self.start(status, len(body), Content_Type="application/json", **headers)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class FileServer(Server):
    """`fault` maps a request's number to None, "drop", "busy", "shift", "whole" or "untagged". It serves S3 too."""

    def __init__(self, folder, fault=lambda number: None):
        super().__init__()
        self.folder, self.fault, self.bytes_sent = Path(folder).resolve(), fault, 0
        self.headers = {}  # that every answer has

    def answer(self, request):
        path = self.folder / request.route.lstrip("/")
        if not path.is_file():
            return request.reply(403 if "list-type" in request.path else 404)
        size, etag, fault = path.stat().st_size, f'"{path.stat().st_mtime_ns}"', self.fault(request.number)
        if fault == "busy":
            return request.reply(503)
        if request.headers.get("If-Match", etag) != etag:
            return request.reply(412)
        first, last = map(int, re.findall(r"\d+", request.headers.get("Range", f"0-{size}")))
        last = min(last, size - 1)
        if fault == "whole":
            first, last = 0, size - 1
        if fault == "shift":
            first += 1
        length = last + 1 - first
        headers = {"Content_Range": f"bytes {first}-{last}/{size}"} | ({} if fault == "untagged" else {"ETag": etag})
        request.start(200 if fault == "whole" else 206, length, **headers, **self.headers)
        request.close_connection = fault == "drop"
        count = length // 2 if fault == "drop" else length
        if request.command == "HEAD":
            count = 0
        with self.lock:
            self.bytes_sent += count
        with open(path, "rb") as file, suppress(ConnectionError, ValueError):
            request.connection.sendfile(file, first, count)
        return None


class DownloadHub(Server):
    """Serves a folder as the repository and the bucket `owner/name`, by a CDN whose URLs are good until `expire`."""

    COMMIT = "c" * 40

    def __init__(self, folder, revisions=("main",), latency=0):
        super().__init__()
        self.cdn, self.revisions, self.signature = FileServer(folder), revisions, 0
        self.latency = self.cdn.latency = latency
        self.cdn.intercept = lambda request: None if request.path.endswith(f"={self.signature}") else (403, {})

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def expire(self):
        self.signature += 1

    def resolved(self):
        return [request.route.rpartition("/")[2] for request in self.requests if "/resolve/" in request.route]

    def answer(self, request):
        if found := re.fullmatch("/api/buckets/owner/name/tree(?:/([^/]+))?", urlsplit(request.path).path):
            return self.list_the_bucket(request, unquote(found[1] or ""))
        if found := re.fullmatch(
            f"(?:/owner/name/resolve/{self.COMMIT}|/buckets/owner/name/resolve)/(.+)", request.route
        ):
            return request.start(302, 0, Location=f"{self.cdn.url}/{quote(found[1])}?signature={self.signature}")
        found = re.fullmatch("/api/models/owner/name(?:/revision/([^/]+))?", urlsplit(request.path).path)
        if not found or unquote(found[1] or "main") not in self.revisions:
            return request.reply(404)
        folder = self.cdn.folder
        files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*") if path.is_file()]
        return request.reply(200, {"sha": self.COMMIT, "siblings": files})

    def list_the_bucket(self, request, prefix):
        """Two entries on a page. The prefix also matches a longer name, as on the hub."""
        root = self.cdn.folder
        paths = sorted({*root.glob(f"{prefix}*"), *(root / prefix).glob("*")})
        entries = [{"path": path.relative_to(root).as_posix(), "mode": path.lstat().st_mode} for path in paths]
        start = int(parse_qs(urlsplit(request.path).query).get("cursor", [0])[0])
        following = f'<{self.url}{urlsplit(request.path).path}?recursive=false&cursor={start + 2}>; rel="next"'
        request.reply(200, entries[start : start + 2], **({"Link": following} if entries[start + 2 :] else {}))


class HubServer(Server):
    """Takes uploads. With a `xet_store`, which is hf_xet's endpoint, it takes only Xet and keeps the hashes."""

    TOKEN = _TOKEN

    def __init__(self, files=(), failing=False, xet_store=None):
        super().__init__()
        self.xet_store = xet_store
        self.files, self.failing, self.created, self.blobs = dict.fromkeys(files, b""), failing, None, {}
        self.user = {"name": "tester", "auth": {"accessToken": {"role": "write"}}}
        self.dropped = ()  # names that a commit leaves out without a word
        self.history = []  # each commit's number of changes, and the files after it

    def answer(self, request):
        route = request.route
        if request.command == "PUT":
            self.blobs[route.rpartition("/")[2]] = request.body
            return request.reply(200)
        if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return request.reply(401, {"error": "Invalid credentials"})
        if route.endswith("/validate-yaml"):
            errors = [{"message": "base_model is no model id"}] * (
                "base_model: ." in json.loads(request.body)["content"]
            )
            return request.reply(400 if errors else 200, {"errors": errors})
        if "/preupload/" in route and not self.files and self.created is None:
            return request.reply(404, {"error": "Repository not found"})
        if "/xet-write-token/" in route:
            access = {"casUrl": self.xet_store, "accessToken": "for-xet", "exp": 4_000_000_000}
            names = ("X_Xet_Cas_Url", "X_Xet_Access_Token", "X_Xet_Token_Expiration")
            return request.reply(200, access, **dict(zip(names, access.values(), strict=True)))
        if "/commit/" in route:
            return (
                request.reply(400, {"error": "no"}) if self.failing else request.reply(200, self.commit(request.body))
            )
        return request.reply(200, self.describe(route, json.loads(request.body or "{}")))

    def describe(self, route, asked):
        if route.endswith("/repos/create"):
            self.created = asked
            return {"url": f"{self.url}/{asked['organization']}/{asked['name']}"}
        if "/revision/" in route:
            return {"id": "tester/model", "sha": "1" * 40, "xetEnabled": True}
        if "/tree/" in route:
            return [{"type": "file", "path": name, "size": 0, "oid": "0" * 40} for name in self.files]
        if "/preupload/" in route:
            rules = asked.get("gitIgnore", self.files.get(".gitignore", b"").decode()).split()
            large = "xet" if self.xet_store else "lfs"
            return {
                "files": [
                    {
                        "path": path,
                        "uploadMode": large if path.endswith(".safetensors") else "regular",
                        "shouldIgnore": any(fnmatch(path, rule) for rule in rules),
                    }
                    for path in (file["path"] for file in asked["files"])
                ]
            }
        if route.endswith("/objects/batch"):
            return {
                "objects": [
                    o | {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in asked["objects"]
                ]
            }
        return self.user

    def commit(self, body):
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del self.files[value["path"]]
            elif value.get("algo") == "xet":
                self.files[value["path"]] = value["oid"]
            elif kind != "header" and value["path"] not in self.dropped:
                self.files[value["path"]] = (
                    self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        self.history.append((len(body.splitlines()) - 1, dict(self.files)))
        return {"commitUrl": f"{self.url}/tester/model/commit/{'1' * 40}", "commitOid": "1" * 40}
