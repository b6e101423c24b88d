"""Servers on loopback: files with ranges and faults, and as much of the hub's API as an upload needs."""

import base64
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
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
            self.server.requests.append(self)
            self.number = len(self.server.requests)
        self.server.answer(self)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, status, document=None):
        body = b"" if document is None or self.command == "HEAD" else json.dumps(document).encode()
        self.start(status, len(body), Content_Type="application/json")
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class FileServer(Server):
    """`fault` maps a request's number to None, "drop", "busy", "shift", "whole" or "untagged". It serves S3 too."""

    def __init__(self, folder, fault=lambda number: None):
        super().__init__()
        self.folder, self.fault, self.bytes_sent = Path(folder).resolve(), fault, 0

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
        request.start(200 if fault == "whole" else 206, length, **headers)
        request.close_connection = fault == "drop"
        count = length // 2 if fault == "drop" else length
        if request.command == "HEAD":
            count = 0
        with self.lock:
            self.bytes_sent += count
        with open(path, "rb") as file, suppress(ConnectionError, ValueError):
            request.connection.sendfile(file, first, count)
        return None


class HubServer(Server):
    TOKEN = "hf_test_token"

    def __init__(self, files=(), failing=False):
        super().__init__()
        self.files, self.failing, self.created, self.blobs = dict.fromkeys(files, b""), failing, None, {}

    def answer(self, request):
        route = request.route
        if request.command == "PUT":
            self.blobs[route.rpartition("/")[2]] = request.body
            return request.reply(200)
        if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return request.reply(401, {"error": "Invalid credentials"})
        if "/commit/" in route:
            return (
                request.reply(400, {"error": "no"}) if self.failing else request.reply(200, self.commit(request.body))
            )
        return request.reply(200, self.describe(route, json.loads(request.body or "{}")))

    def describe(self, route, asked):
        if route.endswith("/repos/create"):
            self.created = asked
            return {"url": f"{self.url}/{asked['organization']}/{asked['name']}"}
        if "/tree/" in route:
            return [{"type": "file", "path": name, "size": 0, "oid": "0" * 40} for name in self.files]
        if "/preupload/" in route:
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular" for file in asked["files"]
            }
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if route.endswith("/objects/batch"):
            return {
                "objects": [
                    o | {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in asked["objects"]
                ]
            }
        return {"name": "tester", "auth": {"accessToken": {"role": "write"}}}

    def commit(self, body):
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del self.files[value["path"]]
            elif kind != "header":
                self.files[value["path"]] = (
                    self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        return {"commitUrl": f"{self.url}/tester/model/commit/{'1' * 40}", "commitOid": "1" * 40}
