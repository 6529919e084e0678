"""Answers and calls fit their schemas, in every family's syntax. Random weights try everything."""

import json
from typing import Any, Literal

import jsonschema
import pydantic
import pytest

from hybrid.evaluate.client import CHAT, Client
from tests.support.families import FAMILIES, THOUGHT
from tests.support.serving import serve
from tools.shaped import scripted


class Leaf(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^\d{5}$")
    share: float = pydantic.Field(ge=0, le=1)


class Order(pydantic.BaseModel):
    state: Literal["on", "off"]
    pair: tuple[bool, Literal["a", "b"]]
    note: str | None = pydantic.Field(None, min_length=2, max_length=4)
    count: int = pydantic.Field(ge=10, le=12)
    leaf: Leaf | None = None


ORDER = Order.model_json_schema()
LAMP = {
    "type": "object",
    "properties": {"room": {"type": "string"}, "state": {"type": "string", "enum": ["on", "off"]}},
    "required": ["state"],
}
SKY = {"type": "object", "properties": {"sky": {"enum": ["clear", "rain"]}}, "required": ["sky"]}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def form(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}}


def ask(server, text="Go.", **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 400, "temperature": 0}
    return Client(server.url).call(CHAT, body | fields)


def calls(reply):
    assert reply.status == 200, reply.body
    return [json.loads(each["function"]["arguments"]) for each in reply.message.get("tool_calls") or ()]


@pytest.fixture(scope="module")
def erratic(recurrent):
    with serve(recurrent, "--ctx", 2048, "--parallel", 2) as server:
        yield server


@pytest.mark.parametrize(
    "schema",
    [
        ORDER,
        {
            "type": "array",
            "items": [{"type": "boolean"}, {"const": 1}],
            "additionalItems": False,
            "minItems": 2,
        },
        {"type": "string", "format": "date"},
        {"enum": [f"value {n}" for n in range(40_000)]},
        {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(300)}},
        pydantic.create_model("Loose", value=(list[Any], pydantic.Field(max_length=0))).model_json_schema(),
    ],
    ids=["pydantic", "a tuple of draft 7", "a format", "a long enum", "300 optional", "any"],
)
def test_an_answer_fits(erratic, schema):
    replies = [
        ask(erratic, temperature=1, seed=seed, stream=bool(seed % 2), **form(schema)) for seed in range(4)
    ]
    finished = [json.loads(reply.text) for reply in replies if reply.finish_reason == "stop"]
    assert finished and all(reply.finish_reason for reply in replies), replies[0].body[-300:]
    validator = jsonschema.Draft7Validator if "additionalItems" in schema else jsonschema.Draft202012Validator
    for answer in finished:
        validator(schema).validate(answer)


def test_what_is_not_enforced_is_an_error_and_what_cannot_be_met_is_refused(erratic):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    whole, streamed = (ask(erratic, stream=stream, **form(twins)) for stream in (False, True))
    assert whole.status == 500 and whole.json["error"]["code"] == "answer_breaks_schema"
    assert b"answer_breaks_schema" in streamed.body and not streamed.finish_reason
    for route in ("/v1/completions", "/completion"):
        assert erratic.call(route, {"prompt": "Go", "json_schema": twins})[0] == 500
    for schema in (
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "http://localhost/other"},
        {"type": 5},
    ):
        assert (
            reply := ask(erratic, **form(schema))
        ).status == 400 and b"schema cannot be used" in reply.body
    assert erratic.call("/status")[1]["restarts"] == 0


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def willful(family, tmp_path_factory):
    own = FAMILIES[family]
    twice = own.call("lamp", {"state": "off"})
    scripts = {
        "": own.answer('{"sky": "rain"}'),
        "@enum@": own.call("lamp", {"state": "dim"}),
        "@order@": own.call("lamp", {"room": "hall", "state": "on"}),
        "@reverse@": own.call("lamp", {"state": "on", "room": "den"}),
        "@lacking@": own.call("lamp", {"room": "attic"}),
        "@twice@": twice
        + "\n"
        + twice.split(THOUGHT)[-1].removeprefix("\n</think>\n\n").replace("off", "on"),
        "@stop@": own.answer("Seven. see more").replace(THOUGHT, "I see it all, at long last."),
        "@free@": own.call("patch", {"input": "ab\n12"}),
    }
    file = scripted.write(
        tmp_path_factory.mktemp("willful") / "model.gguf", own.template, scripts, own.control, own.tags
    )
    with serve(file, "--ctx", 8192) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_arguments_in_any_order_and_none_outside_the_schema(willful, stream):
    def called(cue):
        return calls(ask(willful, cue, tools=[tool("lamp", LAMP)], stream=stream, max_tokens=60))

    assert called("@order@") == [{"room": "hall", "state": "on"}]
    assert called("@reverse@") == [{"room": "den", "state": "on"}]
    assert all(each["state"] in ("on", "off") for cue in ("@enum@", "@lacking@") for each in called(cue))
    assert "answer_breaks_schema" not in willful.log


def test_a_random_models_calls_fit(family, recurrent):
    """Where a template lets it write any text before a call, the call is begun for it."""
    own = FAMILIES[family]
    start = (
        own.call("order", {})
        .partition("order")[0]
        .removeprefix(f"{THOUGHT}\n</think>\n\n")
        .removeprefix(f"{THOUGHT}</think>")
    )
    with serve(recurrent, "--ctx", 4096, "--chat-template", scripted.template_file(own.template)) as server:
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": start}]
        fields = {"tools": [tool("order", ORDER)], "tool_choice": "required", "temperature": 1}
        fields |= {"reasoning_effort": "none"} | (
            {} if family in ("gpt-oss", "gemma-4") else {"messages": messages, "echo": True}
        )
        found = [
            each
            for seed in range(6)
            for each in calls(ask(server, seed=seed, parallel_tool_calls=False, **fields))
        ]
    assert found or family in ("gpt-oss", "gemma-4")
    for each in found:
        jsonschema.validate(each, ORDER)


def test_tools_beside_a_schema(willful):
    both = {"tools": [tool("lamp", LAMP)], **form(SKY)}
    assert (
        calls(ask(willful, "@order@", **both))
        == calls(ask(willful, "@order@", tool_choice="required", **both))
        != []
    )
    assert json.loads(ask(willful, **both).text) == {"sky": "rain"}
    prose = ask(willful, "@stop@", **both)
    assert "Seven" not in prose.text and prose.status == 200


def test_one_call_at_a_time(willful):
    assert calls(ask(willful, "@twice@", tools=[tool("lamp", LAMP)], parallel_tool_calls=False)) == [
        {"state": "off"}
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(willful, stream):
    assert ask(willful, "@stop@", stop=["see"], stream=stream, reasoning_effort="high").text == "Seven. "


def test_a_free_form_tools_grammar(willful):
    def said(definition):
        grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
        reply = ask(
            willful,
            "@free@",
            tools=[{"type": "custom", "custom": {"name": "patch", "format": grammar}}],
            max_tokens=80,
        )
        return (
            [each["custom"]["input"] for each in reply.message.get("tool_calls", ())]
            if reply.status == 200
            else reply.status
        )

    assert said('start: /[a-z]+/ "\\n" /[0-9]+/') == ["ab\n12"]
    assert set(said('start: "xy"')) <= {"xy"} and said("start: missing") == 400


def test_a_call_within_the_reasoning(tmp_path):
    glm = FAMILIES["glm"]
    script = [
        THOUGHT,
        "<tool_call>",
        "lamp<arg_key>state</arg_key>",
        "<arg_value>on</arg_value>",
        "</tool_call>",
    ]
    with serve(
        scripted.write(tmp_path / "model.gguf", glm.template, {"": script}, glm.control), "--ctx", 4096
    ) as server:
        for stream in (False, True):
            assert calls(ask(server, tools=[tool("lamp", LAMP)], stream=stream)) == [{"state": "on"}]


def test_a_stray_byte_after_what_could_begin_a_tag(tmp_path):
    qwen = FAMILIES["qwen3.5"]
    script = ["Well", ord("<"), 0x80, " then", "</think>", "Seven."]
    file = scripted.write(tmp_path / "model.gguf", qwen.template, {"": script}, qwen.control)
    with serve(file, "--ctx", 2048) as server:
        for stream in (False, True):
            reply = ask(server, stream=stream)
            thought = "".join(each.get("reasoning_content", "") for each in reply.deltas or [reply.message])
            assert (thought, reply.text) == ("Well<\ufffd then", "Seven.")


def test_a_template_that_asks_for_calls_and_cannot_show_one(tmp_path):
    said = '<tool_call>\n{"name": "lamp", "arguments": {"state": "on"}}\n</tool_call>'
    (template := tmp_path / "chat.jinja").write_text(
        "{{ (tools or []) | tojson }} Call with name and arguments in <tool_call> tags."
        "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    file = scripted.write(tmp_path / "model.gguf", "Qwen3.5-4B", {"": said}, FAMILIES["qwen3.5"].control)
    with serve(file, "--ctx", 2048, "--chat-template", template) as server:
        reply = ask(server, tools=[tool("lamp", LAMP)])
        assert calls(reply) == [{"state": "on"}]
        history = [{"role": "user", "content": "Go."}, reply.message, {"role": "tool", "content": "Lit."}]
        assert said in server.call("/apply-template", {"messages": history})[1]["prompt"]
