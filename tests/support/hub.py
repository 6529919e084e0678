"""A Hugging Face hub on loopback."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

OLD, NEW = "a" * 40, "b" * 40


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def part_of(content, start, end):
    if not isinstance(content, Path):
        return content[start:end]
    with content.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


class Hub(BaseHTTPRequestHandler):
    """Its server has the files of acme/tiny's commits, as bytes or paths. The last is the main branch."""

    def log_message(self, *_):
        pass

    def file(self):
        commit, name = unquote(self.path).split("/", 5)[4:]
        return commit, name, self.server.commits[commit][name]

    def do_HEAD(self):
        if self.server.failing_heads:
            return self.answer(self.server.failing_heads.pop(), 0)
        commit, name, content = self.file()
        digest = self.server.digest or (
            "none" if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
        )
        headers = {"ETag": f'"{digest}"', "X-Repo-Commit": commit}
        if name in self.server.xet:
            route = f"http://127.0.0.1:{self.server.server_port}/xet-token"
            headers |= {"X-Xet-Hash": self.server.xet[name], "X-Xet-Refresh-Route": route}
        return self.answer(200, size_of(content), **headers)

    def do_GET(self):
        time.sleep(self.server.latency_s)
        if self.path == "/xet-token":
            return self.json({"accessToken": "made-up", "exp": 2**32, "casUrl": self.server.xet_store})
        if "/resolve/" not in self.path:
            return self.listing()
        _, name, content = self.file()
        if name == self.server.refused:
            return self.answer(403, 0)
        size, (first, last) = size_of(content), self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last) + 1, size)
        self.server.fetched.append((name, start))
        self.server.sent.append(end - start)
        self.answer(206, end - start, **{"Content-Range": f"bytes {start}-{end - 1}/{size}"})
        self.wfile.write(part_of(content, start, min(end, self.server.stall_at or end)))
        return self.server.stall_at and self.server.stall_at < end and self.rfile.read(1)

    def listing(self):
        asked = re.search(r"/revision/(\w+)", self.path)
        commit = asked[1] if asked else list(self.server.commits)[-1]
        if "acme/tiny" not in self.path or commit not in self.server.commits:
            code = "RevisionNotFound" if "acme/tiny" in self.path else "RepoNotFound"
            return self.answer(404, 0, **{"X-Error-Code": code})
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        return self.json({"id": "acme/tiny", "sha": commit, "siblings": siblings})

    def json(self, fields):
        self.answer(200, len(body := json.dumps(fields).encode()))
        self.wfile.write(body)

    def answer(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    digest = stall_at = refused = xet_store = None
    latency_s = 0


@contextmanager
def hub_with(files):
    with Server(("127.0.0.1", 0), Hub) as server:
        server.commits, server.xet, server.url = {OLD: files}, {}, f"http://127.0.0.1:{server.server_port}"
        server.fetched, server.sent, server.failing_heads = [], [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
