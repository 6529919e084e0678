"""A download from a server that breaks connections, refuses, redirects or ignores ranges."""

import random
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import HfHubHTTPError

from hybrid.models import transfer

CONTENT = random.Random(0).randbytes(100_000)


class Scripted(BaseHTTPRequestHandler):
    """Each request takes the next step of the server's script, and after the last it behaves."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        step = self.server.script.pop(0) if self.server.script else "ranged"
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.seen.append((start, self.headers.get("Authorization")))
        body = CONTENT if step == "whole" else CONTENT[start : last + 1] if step in ("ranged", "cut") else b""
        if isinstance(step, int):
            self.send_response(step)
            self.send_header("RateLimit", '"resolvers";r=0;t=280')
        elif step.startswith("http"):
            self.send_response(302)
            self.send_header("Location", step)
        else:
            self.send_response(200 if body == CONTENT else 206)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:10_000] if step == "cut" else body)


@pytest.fixture
def server_with(monkeypatch):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(pauses := []).append))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with ExitStack() as stack:

        def start(*script):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Scripted))
            server.script, server.seen, server.url = (
                list(script),
                [],
                f"http://127.0.0.1:{server.server_port}/f",
            )
            server.pauses = pauses
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def fetch(server, tmp_path):
    transfer.complete(transfer.Source(server.url, "f", len(CONTENT)), tmp_path / "f.part")
    return (tmp_path / "f.part").read_bytes()


@pytest.mark.parametrize(
    ("script", "starts"),
    [
        (["cut"] * 8, list(range(0, 90_000, 10_000))),
        (["cut", 429, 503], [0, 10_000, 10_000, 10_000]),
        (["cut", "whole"], [0, 10_000]),
    ],
    ids=["broken often", "busy", "range ignored"],
)
def test_it_carries_on_to_the_whole_file(server_with, tmp_path, script, starts):
    server = server_with(*script)
    assert fetch(server, tmp_path) == CONTENT
    assert [start for start, _ in server.seen] == starts


@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (503, transfer.MAX_ATTEMPTS)])
def test_it_gives_up(server_with, tmp_path, status, attempts):
    server = server_with(*[status] * 20)
    with pytest.raises(HfHubHTTPError, match=str(status)):
        fetch(server, tmp_path)
    assert len(server.seen) == attempts


def test_it_waits_out_the_hubs_window_and_only_for_a_limit(server_with, tmp_path):
    server = server_with(503, 429)
    assert fetch(server, tmp_path) == CONTENT and server.pauses == [1, 281]


def test_no_answer_has_to_hold_a_whole_large_file(server_with, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "RANGE_BYTES", 40_000)
    server = server_with()
    assert fetch(server, tmp_path) == CONTENT and [start for start, _ in server.seen] == [0, 40_000, 80_000]


def test_the_token_does_not_follow_a_redirect(server_with, tmp_path):
    store = server_with()
    hub = server_with(store.url)
    assert fetch(hub, tmp_path) == CONTENT
    assert (hub.seen, store.seen) == ([(0, "Bearer made-up")], [(0, None)])
