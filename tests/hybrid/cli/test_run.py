"""`hybrid run`, and the server that it starts."""

import json
import os
import pty
import select
import socket
import subprocess
import sys

import pytest

from tests.support.conversations import QWEN
from tests.support.serving import HYBRID, cache_without_models, eventually, hybrid, serve

ALARM = "Hm\x1b]0;title\x07."


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return [
        QWEN.write(folder / "one.gguf", {"": "I am one.", "PIPED": "I have read it.", "ALARM": ALARM}),
        QWEN.write(folder / 'the "other".gguf', {"": "I am the other."}),
    ]


@pytest.fixture
def env(runtime, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    env = {"HYBRID_URL": url, "HYBRID_CACHE": cache_without_models(tmp_path), "HYBRID_API_KEY": "sesame"}
    yield env
    subprocess.run([*HYBRID, "stop"], env=os.environ | env, capture_output=True)


def test_one_server_is_started_and_takes_further_models(files, env, tmp_path):
    assert "No server answers" in hybrid("ps", env=env, ok=False)
    assert hybrid("run", files[0], "Who", "are you?", env=env) == "I am one.\n"
    assert hybrid("run", "ONE", "Sum up", piped="\ufeffPIPED\r\n", env=env) == "I have read it.\n"
    assert hybrid("run", files[1], piped="Who?", env=env) == "I am the other.\n"
    assert "nothing to answer" in hybrid("run", "one", env=env, ok=False)
    assert "does not exist" in hybrid("run", tmp_path / "typo.gguf", "Hi", env=env, ok=False)
    assert "refused the key" in hybrid("run", "one", "Hi", "--api-key", "wrong", env=env, ok=False)
    rows = hybrid("ps", env=env).splitlines()
    assert len(rows) == 3 and rows[1].split()[:2] == ["one", "loaded"]

    (agent := tmp_path / "opencode").write_text('#!/bin/sh\nprintf %s "$OPENCODE_CONFIG_CONTENT"')
    agent.chmod(0o755)
    config = json.loads(hybrid("launch", "opencode", env=env | {"PATH": f"{tmp_path}:{os.defpath}"}))
    assert list(config["provider"]["hybrid"]["models"]) == ["one", 'the "other"']
    assert "has ended" in hybrid("stop", env=env) and "no server" in hybrid("stop", env=env, ok=False)


def test_launch_starts_a_server_and_warns_of_a_model_without_tools(shaped, env, tmp_path):
    (agent := tmp_path / "codex").write_text("#!/bin/sh\nexit 3")
    agent.chmod(0o755)
    said = hybrid(
        "launch",
        "codex",
        "--model",
        shaped("tiny"),
        env=env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        ok=False,
    )
    assert "Serving tiny-Q4_K_M" in said and "has no tools" in said


def test_a_server_ends_when_idle_and_not_while_it_is_held(files, env):
    with serve(files[0], "--ctx", 512, "--exit-when-idle", "3s", env=env) as server:
        hold = f"from hybrid.cli import background; background.hold({server.url.rpartition(':')[2]}); input()"
        with subprocess.Popen(
            [sys.executable, "-c", hold], env=os.environ | env, stdin=subprocess.PIPE
        ) as holder:
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(5)
            holder.communicate(b"\n")
        assert server.process.wait(30) == 0


def test_a_chat_in_a_terminal(files):
    ours, theirs = pty.openpty()
    seen = bytearray()

    def after(typed, words):
        seen.clear()
        os.write(ours, typed.encode())

        def has_come():
            seen.extend(os.read(ours, 65536) if select.select([ours], [], [], 0)[0] else b"")
            return words.encode() in seen and b">>>" in seen.partition(words.encode())[2]

        eventually(has_come)

    with serve(files[0], "--ctx", 512) as server:
        assert "does not have" in hybrid("run", files[1], "Hi", "--url", server.url, ok=False)
        command = [*HYBRID, "run", files[0], "--url", server.url]
        with subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "dumb"}
        ) as chat:
            try:
                after("", "This is one.")
                after("ALARM\r", "Hm]0;title.")
                after("Again\r", "Hm]0;title.")  # so the cue was sent again
                after("/clear\r", "/clear")
                after("Who?\r", "I am one.")
                os.write(ours, b"/bye\r")
                assert chat.wait(30) == 0
            finally:
                chat.kill()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("pull a/b", "hybrid models pull a/b"),
        ("list", "hybrid models list"),
        ("serve -m x.gguf", "hybrid serve x.gguf"),
    ],
)
def test_others_commands_point_to_ours(typed, meant):
    assert f"Run `{meant}`" in hybrid(*typed.split(), ok=False)
