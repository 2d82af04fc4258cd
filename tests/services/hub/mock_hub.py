"""A Hugging Face Hub on loopback with one repository, whose large files lie on a second server."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "acme/tiny"
# The most files in one reply, whether `siblings` or a page of the tree.
PAGE_SIZE = 1000


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    to_storage: bool


@dataclass
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    # The connection closes after this many bytes of the body.
    cut_after: int | None = None


def git_sha1(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".gguf"))


class MockHub:
    """Serves within a `with`. `tamper` may change any reply before it is sent."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.requests: list[Request] = []
        self.tamper: Callable[[Request, Reply], Reply] = lambda _, reply: reply
        self._servers = [self._listen(to_storage=False), self._listen(to_storage=True)]
        self.url, self.storage_url = (f"http://{host}:{s.server_port}" for s in self._servers)

    def __enter__(self) -> Self:
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, files: dict[str, bytes], revision: str = "main") -> str:
        commit = git_sha1(str(len(self.commits)).encode())
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def _listen(self, to_storage: bool) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                request = Request(self.command, self.path, dict(self.headers), to_storage)
                hub.requests.append(request)
                reply = hub.tamper(request, hub._answer(request))
                self.send_response(reply.status)
                for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(reply.body[: reply.cut_after])

            def do_HEAD(self) -> None:
                self.do_GET()

            def log_message(self, format: str, *args: object) -> None:
                pass

        return ThreadingHTTPServer((self._host, 0), Handler)

    def _answer(self, request: Request) -> Reply:
        path = urlsplit(request.path).path
        if f"/{REPO}/" not in path:
            return Reply(401, {"X-Error-Message": "Invalid username or password."})
        prefix, _, rest = path.partition(f"/{REPO}/")
        action, revision, *parts = (unquote(part) for part in rest.split("/"))
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if action == "revision":
            siblings = [{"rfilename": name} for name in files][:PAGE_SIZE]
            info = {"id": REPO, "sha": commit, "siblings": siblings}
            return Reply(body=json.dumps(info).encode())
        if action == "tree":
            return self._tree_page(request, files)

        name = "/".join(parts)
        if name not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        data = files[name]
        headers = {"X-Repo-Commit": commit}
        if prefix:
            etag = "opaque" if is_large(name) else git_sha1(data)
            return _contents(request, data, {**headers, "ETag": f'W/"{etag}"'})
        location = f"/stored/{REPO}/resolve/{commit}/{quote(name)}"
        if not is_large(name):
            return Reply(307, {**headers, "Location": location})
        linked = {"X-Linked-Etag": f'"{sha256(data)}"', "X-Linked-Size": str(len(data))}
        return Reply(302, {**headers, **linked, "Location": self.storage_url + location})

    def _tree_page(self, request: Request, files: dict[str, bytes]) -> Reply:
        url = urlsplit(request.path)
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        end = start + PAGE_SIZE
        page = [_tree_entry(*item) for item in list(files.items())[start:end]]
        # As through a mirror, the link names another server than the one that was asked.
        link = f'<{self.storage_url}{url.path}?recursive=true&cursor={end}>; rel="next"'
        return Reply(200, {"Link": link} if end < len(files) else {}, json.dumps(page).encode())


def _tree_entry(name: str, data: bytes) -> dict[str, object]:
    lfs = {"oid": sha256(data), "size": len(data), "pointerSize": 134} if is_large(name) else None
    return {"type": "file", "path": name, "size": len(data), "oid": git_sha1(data), "lfs": lfs}


def _contents(request: Request, data: bytes, headers: dict[str, str]) -> Reply:
    if "Range" not in request.headers:
        return Reply(200, headers, data)
    start = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
    content_range = f"bytes {start}-{len(data) - 1}/{len(data)}"
    return Reply(206, {**headers, "Content-Range": content_range}, data[start:])
