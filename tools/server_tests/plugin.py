"""A pytest plugin that gives those tests small public models, and hybrid in place of llama-server."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import pytest

from hybrid.models import resolve
from tools.soak.machine import started

STOCK = "LLAMA_SERVER_BIN_PATH"  # if it is set, that program is tested
# By a word in the name of the tests' own model.
MODELS = {
    "bge": "sentence-transformers/all-MiniLM-L6-v2:F16",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "infill": "ibm-granite/granite-4.0-350m",
    "": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
OPTIONS = {
    "model_alias": "--alias",
    "n_slots": "--parallel",
    "seed": "--seed",
    "temperature": "--temperature",
    "api_key": "--api-key",
    "chat_template": "--chat-template",
    "chat_template_file": "--chat-template",
}


def _model(server: Any) -> str:
    return str(resolve(next(name for word, name in MODELS.items() if word in (server.model_hf_repo or ""))))


def _arguments(server: Any) -> list[str]:
    given = [(flag, getattr(server, name)) for name, flag in OPTIONS.items()]
    given.append(("--ctx", (server.n_ctx or 512) // (1 if server.kv_unified else server.n_slots or 1)))
    words = [str(word) for pair in given if pair[1] is not None for word in pair]
    words += {"on": ["--thinking"], "off": ["--no-thinking"]}.get(server.reasoning, [])
    return ["serve", _model(server), "--port", "0", "--disk-cache", "0", "--speculate", "off", *words]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish() -> None:
    import_module("utils").ServerPreset.load_all = staticmethod(lambda: None)


@pytest.fixture(scope="session", autouse=True)
def servers() -> Iterator[None]:
    """A server of ours lasts until a test needs other options."""
    kind, running = import_module("utils").ServerProcess, dict[tuple[str, ...], int]()
    start_stock, request_stock = kind.start, kind.make_request

    def make_request(server: Any, method: str, path: str, data: Any = None, *more: Any, **named: Any) -> Any:
        """What llama-server's --verbose adds to every answer, a request to hybrid asks for."""
        is_verbose = server.debug and isinstance(data, dict)
        return request_stock(
            server, method, path, data | {"verbose": True} if is_verbose else data, *more, **named
        )

    def start(server: Any, timeout_seconds: int = 60) -> None:
        if STOCK in os.environ:
            server.model_file, server.model_hf_repo, server.model_hf_file = _model(server), None, None
            with socket.create_server(("127.0.0.1", 0)) as free:
                server.server_port = free.getsockname()[1]
            start_stock(server, timeout_seconds)
            return
        if (arguments := tuple(_arguments(server))) not in running:
            stack.close()
            running.clear()
            try:
                url = stack.enter_context(started(arguments, "Serving"))[1]
            except SystemExit as refusal:
                raise RuntimeError(str(refusal)) from None
            running[arguments] = int(url.removesuffix("/v1").rpartition(":")[2])
        server.server_port = running[arguments]

    with ExitStack() as stack:
        kind.start, kind.make_request = start, make_request
        yield
