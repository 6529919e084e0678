"""Models that join and leave a running server."""

import json
import shutil
import urllib.request

import ollama
import psutil
import pytest

from planner.common.units import KIB
from tests.support.conversations import QWEN
from tests.support.hub import NEW, OLD, hub_with
from tests.support.serving import ENDLESS, cache_without_models, eventually, hybrid, serve

SMALL = ("--ctx", 512, "--speculate", "off")


@pytest.fixture(scope="module")
def saying(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    return {name: QWEN.write(folder / f"{name}.gguf", {"": f"I am {name}."}) for name in ("one", "two")}


@pytest.fixture
def hub(saying, runtime, tmp_path):
    with hub_with({"pulled-F16.gguf": saying["two"].read_bytes()}) as server:
        (tmp_path / "cache").mkdir()
        server.env = {"HF_ENDPOINT": server.url, "HYBRID_CACHE": cache_without_models(tmp_path / "cache")}
        yield server


def names(server):
    return [each["id"] for each in server.call("/v1/models")[1]["data"]]


def who(server, model):
    status, answer = server.call(
        "/v1/chat/completions", {"model": model, "messages": [{"role": "user", "content": "Who?"}]}
    )
    return answer["choices"][0]["message"]["content"] if status == 200 else status


def test_ollamas_client_pulls_and_deletes_beside_a_lone_model(hub, saying, tmp_path):
    with serve(saying["one"], *SMALL, env=hub.env) as server:
        client, first = ollama.Client(server.url), server.children
        with pytest.raises(ollama.ResponseError, match="404"):
            client.show("hf.co/acme/tiny")
        events = list(client.pull("hf.co/acme/tiny:latest", stream=True))
        assert (events[0].status, events[-1].status) == ("pulling manifest", "success")
        assert events[-2].completed == events[-2].total == saying["two"].stat().st_size
        assert [who(server, x) for x in ("hf.co/acme/tiny", "pulled-F16", "one", "other")] == [
            "I am two."
        ] * 2 + ["I am one."] * 2
        assert server.call("/status")[1]["model"] == server.call("/plan")[1]["model"]["name"] == "one"
        listed = json.loads(hybrid("ps", "--url", server.url, "--json"))["models"]
        assert [(x["model"], x["state"]) for x in listed] == [("one", "loaded"), ("pulled-F16", "loaded")]

        hub.commits[NEW] = {"pulled-F16.gguf": saying["one"].read_bytes()}
        hybrid("models", "pull", "acme/tiny", "--url", server.url, env=hub.env)
        assert who(server, "pulled-F16") == "I am one."

        assert client.delete("pulled-F16").status == "success"
        assert who(server, "pulled-F16") == 404 and not list((tmp_path / "cache").glob("models/**/*.gguf"))
        eventually(lambda: server.children == first)
        eventually(
            lambda: not any("pulled" in x.path for x in psutil.Process(server.process.pid).open_files())
        )

        with urllib.request.urlopen(f"{server.url}/models/sse", timeout=30) as stream:
            states = (json.loads(line[5:])["data"]["status"] for line in stream if line.strip())
            assert next(states) == "loaded"
            client.delete("one")
            assert next(states) == "unloaded"
        assert saying["one"].exists() and not names(server) and server.call("/health")[0] == 200


def test_an_empty_server_serves_what_is_downloaded_and_names_what_goes_wrong(hub):
    with serve(*SMALL, env=hub.env) as server:
        assert "no model yet" in server.log and who(server, "any") == 404
        for name, status, words in (
            ("llama3", 400, "not a model on Hugging Face"),
            ("acme/typo", 500, "neither"),
        ):
            answer = server.call("/api/pull", {"model": name, "stream": False})
            assert answer[0] == status and words in answer[1]["error"]
        assert server.call("/api/delete", {"model": "none"}, method="DELETE")[0] == 404

        hub.stall_at = 20 * KIB
        body = json.dumps({"name": "acme/tiny"}).encode()
        with urllib.request.urlopen(f"{server.url}/api/pull", body) as stream:
            assert any(json.loads(line).get("completed") for line in stream)
        hub.stall_at = None

        hub.commits[OLD]["other-Q8_0.gguf"] = hub.commits[OLD]["pulled-F16.gguf"]
        hybrid("models", "pull", "acme/tiny:Q8_0", env=hub.env)
        eventually(lambda: names(server) == ["other-Q8_0"])
        assert who(server, "") == "I am two."
        hybrid("models", "rm", "acme/tiny:Q8_0", env=hub.env)
        eventually(lambda: not names(server) and not server.children)


def test_who_may_add_and_delete(hub, tmp_path):
    def status(server, key, **headers):
        headers |= {"Authorization": f"Bearer {key}"}
        found = {
            server.call(path, {"model": "no such name"}, headers, method)[0]
            for path, method in (("/api/pull", "POST"), ("/compare", "POST"), ("/api/delete", "DELETE"))
        }
        return "allowed" if found == {400, 404} else found

    (keys := tmp_path / "keys").write_text("ann\nbob\n")
    with serve("--api-key", "ann", env=hub.env) as server:
        assert status(server, "ann") == "allowed" and status(server, "wrong") == {401}
        assert status(server, "ann", Host="box.example") == status(server, "ann", Forwarded="for=x") == {403}
    with serve("--allow-origin", origin := "http://chat.example", env=hub.env) as server:
        assert status(server, "none") == "allowed" and status(server, "none", Origin=origin) == {403}
    with serve("--api-key-file", keys, env=hub.env) as server:
        assert status(server, "ann") == {403}
    with serve("--api-key", "ann", "--admin-key", "boss", env=hub.env) as server:
        assert status(server, "boss", Host="box.example") == "allowed" and status(server, "ann") == {403}
        assert "boss" not in " ".join(psutil.Process(server.process.pid).cmdline())
    assert not hub.fetched


def test_files_come_and_go_in_a_folder_while_a_stream_runs(saying, tmp_path):
    shutil.copy(saying["one"], tmp_path)
    whole = saying["two"].read_bytes()
    with serve("--models-dir", tmp_path, "--ctx", 4096) as server:
        asked = {"model": "one", "prompt": "a", "logprobs": 60, "extra_body": ENDLESS}
        with server.openai().completions.with_streaming_response.create(stream=True, **asked) as unread:
            (tmp_path / "two.gguf").write_bytes(whole[: len(whole) // 2])
            eventually(lambda: "two cannot be served" in server.log)
            (tmp_path / "two.gguf").write_bytes(whole)
            (tmp_path / "one.gguf").unlink()
            eventually(lambda: names(server) == ["two"])
            assert (who(server, "two"), who(server, "one")) == ("I am two.", 404)
            assert unread.read().endswith(b"data: [DONE]\n\n")
        eventually(lambda: len(server.children) == 1)
        assert server.call("/health") == (200, {"status": "ok"})


def test_a_changed_configuration(saying, tmp_path):
    def write(top="", **tables):
        text = "".join(f'[models.{name}]\nmodel = "{file}"\n' for name, file in tables.items())
        config.write_text(f'ctx = 512\nmemory = "cpu:0=400MiB"\n{top}\n{text}')

    config = tmp_path / "hybrid.toml"
    write(a=saying["one"], b=saying["one"])
    with serve("--config", config) as server:
        kept = next(each for each in server.children if "a" in each.cmdline())
        config.write_text("ctx = ")
        eventually(lambda: "The models stay as they are" in server.log)
        write('api-key = "late"', a=saying["one"], b=tmp_path / "missing.gguf")
        eventually(lambda: "b stays as it was" in server.log and "when it is restarted" in server.log)
        assert who(server, "b") == "I am one." and kept.is_running()
        write('default-model = "c"', a=saying["one"], b=saying["two"], c=saying["two"])
        eventually(lambda: "b has joined" in server.log and "c has joined" in server.log)
        assert [who(server, x) for x in ("a", "b", "other")] == ["I am one.", "I am two.", "I am two."]
        eventually(lambda: len(server.children) == 2)  # the memory holds no more
