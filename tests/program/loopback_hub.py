"""A hub on the loopback interface that serves one model, and the storage host behind it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

MODEL = "some-org/tiny.model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        code, headers, body = self.server.hiccup(self) or self.server.answer(self)
        if code is None:
            return
        self.send_response(code)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut_after] if code < 300 else body)

    def log_message(self, *arguments):
        pass


class Storage(ThreadingHTTPServer):
    """Serves files by name. Its attributes make it misbehave."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.cut_after = None  # bytes of each body
        self.honours_ranges = True
        # By method and file: replies to use up first. None is the right one, and a status of None hangs up.
        self.hiccups = {}
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def hiccup(self, request):
        replies = self.hiccups.get((request.command, request.path.partition("?")[0].split("/")[-1]))
        return replies.pop(0) if replies else None

    def downloads(self):
        return [
            unquote(path.split("/")[-1])
            for method, path, _ in self.requests
            if method == "GET" and "/api/" not in path
        ]

    def answer(self, request, name=None):
        content = self.files[name or unquote(request.path[1:].partition("?")[0])]
        if not request.headers["Range"] or not self.honours_ranges:
            return 200, {}, content
        start = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        return 206, {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}, content[start:]


class Hub(Storage):
    def __init__(self, files):
        super().__init__(files)
        self.commit = "1" * 40
        self.storage = None  # where files are redirected to
        self.failure = None  # the status of every reply
        self.overrides = {}  # headers; None removes one

    def listing(self, folder):
        entries = [{"type": "file", "path": name} for name in self.files if name.startswith(folder + "/")]
        if not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(entries).encode()

    def answer(self, request):
        if self.failure:
            return self.failure, {"Retry-After": 0}, b"no"
        if request.path.startswith(f"/api/models/{MODEL}/tree/{self.commit}/"):
            return self.listing(request.path.split("/")[-1])
        model, _, rest = request.path[1:].partition("/resolve/")
        revision, _, name = unquote(rest).partition("/")
        if model == "old/name":
            return 307, {"Location": f"/{MODEL}/resolve/{rest}", "ETag": '"of-the-redirect"'}, b"moved"
        if model != MODEL or revision not in ("main", self.commit):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        headers = {"X-Repo-Commit": self.commit}
        if name not in self.files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        etag = f'"{hashlib.sha256(self.files[name]).hexdigest()}"'
        if self.storage:
            headers |= {
                "X-Linked-Etag": etag,
                "X-Linked-Size": len(self.files[name]),
                "ETag": '"of-the-redirect"',
            }
            return (
                302,
                headers
                | {"Location": f"{self.storage.url}/{quote(name)}?signed={len(self.requests)}"}
                | self.overrides,
                b"found",
            )
        code, ranges, body = super().answer(request, name)
        return code, headers | ranges | {"ETag": "W/" + etag} | self.overrides, body
