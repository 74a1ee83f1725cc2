"""A hub on the loopback interface that serves one model, and the storage host behind it."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

MODEL = "some-org/tiny.model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        code, headers, body = self.server.answer(self)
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
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def downloads(self):
        return [unquote(path.split("/")[-1]) for method, path, _ in self.requests if method == "GET"]

    def answer(self, request):
        content = self.files[unquote(request.path.split("/")[-1])]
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

    def answer(self, request):
        if self.failure:
            return self.failure, {}, b"no"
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
            return 302, headers | {"Location": f"{self.storage.url}/{quote(name)}"} | self.overrides, b"found"
        code, ranges, body = super().answer(request)
        return code, headers | ranges | {"ETag": "W/" + etag} | self.overrides, body
