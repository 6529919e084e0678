"""Ollama's API, through its own client, and the routes for rerankers and editors."""

import json
import math
import subprocess
import sys

import ollama
import pytest

from backends.engine import source
from hybrid.models import resolve
from tests.support.conversations import QWEN
from tests.support.families import THOUGHT
from tests.support.serving import eventually, hybrid, serve

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Die Straße [SEP] führt nach München {document}.",
    "The river is long and the cat sleeps. " * 200,
    "",
]
GAP = {"input_prefix": "def add(a, b):\n    return ", "input_suffix": "\n\nprint(add(1, 2))\n"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tool_caller):
    scripts = {"": "Hello there.", "WEATHER": ("weather", {"city": "Oslo"}), "SLEET": "Take a coat."}
    folder = tmp_path_factory.mktemp("ollama")
    models = {
        "chat": QWEN.write(folder / "chat.gguf", scripts),
        "code": tool_caller,
        "embed": "sentence-transformers/all-MiniLM-L6-v2:F16",
        "rank": RERANKER,
    }
    tables = (f"[models.{name}]\nmodel = {json.dumps(str(model))}\n" for name, model in models.items())
    text = "".join(each + "ctx = 4096\n" * ("MiniLM" not in each) for each in tables)
    (folder / "hybrid.toml").write_text(text)
    with serve("--config", folder / "hybrid.toml") as running:
        yield running


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def weather(city: str):
    """Looks outside."""


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_with_a_tool(client, stream):
    def turn(messages):
        answer = client.chat("chat:latest", messages, tools=[weather], stream=stream)
        parts = list(answer) if stream else [answer]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert parts[-1].done_reason == "stop" and parts[-1].model == "chat:latest"
        assert min(parts[-1].eval_count, parts[-1].prompt_eval_count, parts[-1].eval_duration) > 0
        said = {
            name: "".join(x.message[name] or "" for x in parts if name in x.message)
            for name in ("content", "thinking")
        }
        return said | {
            "role": "assistant",
            "tool_calls": [c for x in parts for c in x.message.tool_calls or ()],
        }

    messages = [{"role": "user", "content": "WEATHER"}]
    first = turn(messages)
    ((function,),) = [[call.function for call in first["tool_calls"]]]
    assert (function.name, function.arguments, first["thinking"].strip()) == (
        "weather",
        {"city": "Oslo"},
        THOUGHT,
    )
    assert (
        turn([*messages, first, {"role": "tool", "content": "SLEET", "tool_name": "weather"}])["content"]
        == "Take a coat."
    )


def test_generate(client):
    options = {"temperature": 0, "num_predict": 8}
    assert client.generate("chat", "Hi", system="Be kind.").response == "Hello there."
    for stream in (False, True):
        raw, gap = (
            client.generate("code", prompt, options=options, stream=stream, **more)
            for prompt, more in (
                ("1, 2, 3,", {"raw": True}),
                (GAP["input_prefix"], {"suffix": GAP["input_suffix"]}),
            )
        )
        raw, gap = (list(each) if stream else [each] for each in (raw, gap))
        assert "".join(x.response for x in raw).startswith(" 4, 5") and raw[-1].done_reason == "length"
        assert "".join(x.response for x in gap).replace(" ", "").startswith("a+b") and gap[-1].done
    schema = {
        "type": "object",
        "properties": {"n": {"const": 4}},
        "required": ["n"],
        "additionalProperties": False,
    }
    assert json.loads(client.generate("code", "Two and two?", format=schema).response) == {"n": 4}


def test_infill(server):
    asked = GAP | {"model": "code", "n_predict": 8, "temperature": 0}
    whole = server.call("/infill", asked)[1]["content"]
    text = server.openai().post(f"{server.url}/infill", body=asked | {"stream": True}, cast_to=str)
    events = [json.loads(line[6:]) for line in text.splitlines() if line]
    assert "".join(each["content"] for each in events) == whole and "a" in whole and events[-1]["stop"]
    status, refusal = server.call("/infill", asked | {"model": "chat"})
    assert status == 400 and "prefix token is missing" in refusal["error"]["message"]


def test_embeddings(server, client):
    texts = ["A sentence.", "word " * 2000]
    vectors = client.embed("embed", texts).embeddings
    own = server.openai().embeddings.create(model="embed", input=texts[0]).data[0].embedding
    assert len(vectors) == 2 and vectors[0] == pytest.approx(own, abs=2e-3)
    assert client.embeddings("embed", texts[0]).embedding == pytest.approx(own, abs=2e-3)
    assert len(client.embed("embed", "Short.", dimensions=16).embeddings[0]) == 16
    with pytest.raises(ollama.ResponseError, match="at most 512"):
        client.embed("embed", texts, truncate=False)
    with pytest.raises(ollama.ResponseError, match="rank is a reranker"):
        client.embed("rank", "Text.")


def test_describing_loading_and_unloading(server, client):
    assert [each.model for each in client.list().models] == ["chat", "code", "embed", "rank"]
    shown = client.show("chat")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 4096 and client.show("embed").capabilities == [
        "embedding"
    ]
    assert client.generate("chat", keep_alive=0).done_reason == "unload"
    eventually(lambda: [each.model for each in client.ps().models] == ["code", "embed", "rank"])
    assert client.chat("chat").done_reason == "load" and len(client.ps().models) == 4
    assert server.call("/api/version")[1]["version"].count(".") == 2
    with pytest.raises(ollama.ResponseError, match="no model") as refusal:
        client.show("llama3")
    assert refusal.value.status_code == 404


def test_a_reranker_scores_as_its_authors_code_does(server):
    import transformers

    folder = resolve(RERANKER).parent.parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    pairs = tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS, padding=True, truncation=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = model(**pairs).logits[:, 0].tolist()
    results = server.call("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS})[1]["results"]
    assert [each["index"] for each in results] == sorted(range(len(expected)), key=lambda n: -expected[n])
    for each in results:
        assert math.isclose(each["relevance_score"], expected[each["index"]], abs_tol=0.15)
        assert each["document"] == {"text": DOCUMENTS[each["index"]]}
    asked = {"model": "rank", "query": QUERY, "documents": [{"text": x} for x in DOCUMENTS[:2]], "top_n": 1}
    (best,) = server.call("/v2/rerank", asked)[1]["results"]
    assert best["index"] == 1 and "document" not in best
    as_tei = {"model": "rank", "query": QUERY, "texts": DOCUMENTS[:2], "top_n": 1, "return_text": True}
    assert server.call("/rerank", as_tei)[1] == [
        {"index": 1, "score": best["relevance_score"], "text": DOCUMENTS[1]}
    ]


def test_a_bert_reranker_from_the_engines_own_converter_is_refused(tmp_path):
    """The file lacks the pooler's weights, so nothing could mend it."""
    converter, file = source.obtain() / "convert_hf_to_gguf.py", tmp_path / "ready-made.gguf"
    command = [sys.executable, converter, resolve(RERANKER).parent.parent, "--outfile", file]
    subprocess.run(command, check=True, capture_output=True)
    refusal = hybrid("plan", file, ok=False)
    assert "scores would be wrong" in refusal and "safetensors" in refusal


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"documents": []}, "'documents' must have from 1"),
        ({"documents": [{"image": "http://127.0.0.1:9/x"}]}, "'documents[0].text' is required"),
        ({"query": "word " * 600}, "The query has 600 tokens"),
        ({"model": "embed"}, "embed is an embedding model and cannot rerank"),
    ],
)
def test_a_bad_request_to_rerank(server, change, cause):
    status, answer = server.call("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS} | change)
    assert status == 400 and cause in answer["error"]["message"]
