"""What clients of llama.cpp, Ollama, OpenAI and Anthropic rely on beyond a plain chat."""

import ollama
import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from hybrid.front.apis import specified
from hybrid.front.conversation import rules, truncation
from hybrid.front.conversation.record import Message, ToolCall
from tests.support.families import FAMILIES, THOUGHT
from tests.support.serving import eventually, serve

HELLO = [{"role": "user", "content": "Hello"}]
KEY, OTHER = {"x-api-key": "one"}, {"x-api-key": "two"}
# Those that are acted on, or refused where their API is read.
READ = """messages model frequency_penalty functions logit_bias logprobs max_completion_tokens max_tokens
n parallel_tool_calls presence_penalty reasoning_effort response_format seed stop store stream_options
temperature tool_choice tools top_logprobs top_p verbosity web_search_options prompt echo suffix
background conversation include input instructions max_output_tokens previous_response_id reasoning text
truncation output_config stop_sequences system thinking"""


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("one\ntwo\n")
    with serve(smollm, "--ctx", 256, "--api-key-file", keys) as running:
        yield running


def post(server, route, body, key=KEY):
    status, answer = server.call(route, body, key)
    assert status == 200, answer
    return answer


def test_no_field_of_a_specification_is_ignored_in_silence(server):
    kinds = (ChatParams, CompletionCreateParamsBase, ResponseCreateParamsBase, MessageCreateParamsBase)
    known = {*READ.split(), *specified.WITHOUT_EFFECT, *specified.REFUSED}
    assert not {name for kind in kinds for name in kind.__annotations__} - known
    status, answer = server.call(
        "/v1/chat/completions", {"messages": HELLO, "modalities": ["text", "audio"]}, KEY
    )
    assert status == 400 and "'modalities'" in answer["error"]["message"]
    eventually(lambda: "reason=invalid:modalities" in server.log)
    assert (
        "briefly"
        in post(server, "/apply-template", {"messages": HELLO, "verbosity": "low", "next_week": 1})["prompt"]
    )


def test_llama_cpps_routes(server):
    assert post(server, "/completion", {"prompt": "def add(a, b):", "n_predict": 4})["tokens_predicted"] == 4
    assert post(server, "/chat/completions", {"messages": HELLO, "max_tokens": 1})["choices"]
    properties = post(server, "/props", None)
    assert properties["default_generation_settings"]["n_ctx"] == 256 and "/" not in properties["model_path"]
    assert [each["is_processing"] for each in post(server, "/slots", None)] == [False] * properties[
        "total_slots"
    ]
    assert post(server, "/models", None)["data"][0]["meta"]["n_ctx_train"] == 8192
    error = server.call("/completion", {"prompt": "word " * 400}, KEY)[1]["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 256)
    eventually(lambda: f"prompt={error['n_prompt_tokens']} reason=context_length_exceeded" in server.log)
    assert server.call("/slots")[0] == 401 and server.call("/slots/0?action=erase", {}, KEY)[0] == 404


def test_a_prompts_logprobs_are_those_of_generating_it(server):
    client, start = server.openai("one"), "Paris is in"
    made = client.completions.create(
        model="m", prompt=start, logprobs=1, max_tokens=40, temperature=0
    ).choices[0]
    tokens = post(server, "/tokenize", {"content": start + made.text})["tokens"]
    answer = client.completions.create(
        model="m", prompt=[tokens, tokens[:2]], echo=True, logprobs=1, max_tokens=0
    )
    whole, short = (choice.logprobs for choice in answer.choices)
    assert (
        answer.choices[0].text == "".join(whole.tokens) == start + made.text
        and answer.usage.completion_tokens == 0
    )
    assert (
        whole.token_logprobs[0] is None
        and len(short.tokens) == 2
        and whole.text_offset[1] == len(whole.tokens[0])
    )
    assert whole.token_logprobs[3:] == pytest.approx(made.logprobs.token_logprobs, abs=0.35)


def test_a_streamed_echo_begins_with_the_prompt(server):
    streamed = server.openai("one").completions.create(
        model="m", prompt="1, 2, 3, 4,", echo=True, max_tokens=2, temperature=0, stream=True
    )
    assert "".join(each.choices[0].text for each in streamed) == "1, 2, 3, 4, 5"


@pytest.mark.parametrize("top", [None, 0, 2])
def test_alternatives_are_as_many_as_were_asked_for(server, top):
    body = {
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": top,
        "max_tokens": 3,
        "options": {"num_predict": 3},
    }
    chat = post(server, "/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
    own = post(server, "/api/chat", body | {"stream": False})["logprobs"]
    fields = {
        "input": "Hello",
        "include": ["message.output_text.logprobs"],
        "top_logprobs": top,
        "max_output_tokens": 3,
    }
    response = post(server, "/v1/responses", fields)["output"][0]["content"][0]["logprobs"]
    assert {len(each["top_logprobs"]) for tokens in (chat, own, response) for each in tokens} == {top or 0}
    assert chat and own and response


def long_history(turns):
    said = ({"role": "user", "content": f"Note {n}. " + "Water the beans. " * 8} for n in range(turns))
    return [
        {"role": "system", "content": "Be brief."},
        *(x for each in said for x in (each, {"role": "assistant", "content": "Noted."})),
        *HELLO,
    ]


def test_a_history_beyond_the_context_loses_its_oldest_turns(server):
    client = ollama.Client(server.url, headers=KEY)
    assert 20 < client.chat("m", long_history(9), options={"num_predict": 4}).prompt_eval_count <= 224
    eventually(lambda: "dropped_messages=" in server.log)
    body = {"input": long_history(9), "max_output_tokens": 2}
    assert server.call("/v1/responses", body, KEY)[0] == 400
    assert post(server, "/v1/responses", body | {"truncation": "auto"})["usage"]["input_tokens"] <= 224


def test_the_cut_moves_in_large_steps():
    messages = [
        Message("system", ("Rules",)),
        *(Message(("user", "assistant")[n % 2], (f"{n:099}",)) for n in range(81)),
    ]
    rests = [truncation.shortened(messages, 1000, excess) for excess in range(1, 4000, 100)]
    assert len({len(rest) for rest in rests}) == 3
    assert all((rest[0], rest[1].role, rest[-1]) == (messages[0], "user", messages[-1]) for rest in rests)
    assert truncation.shortened(messages[:2], 1, 1) is None


def test_results_without_ids_go_by_their_tools_name():
    calls, results = (
        [ToolCall("", name, "{}") for name in "ab"],
        [Message("tool", (x,), name=x) for x in "ba"],
    )
    assert [each.text for each in rules._take_results(calls, results)] == ["a", "b"]


def test_a_response_is_continued_only_by_its_key(server):
    first = post(
        server, "/v1/responses", {"input": "Hello", "instructions": "Be kind. " * 9, "max_output_tokens": 4}
    )
    body = {"input": "More.", "previous_response_id": first["id"], "max_output_tokens": 1}
    resent = post(
        server,
        "/v1/responses",
        {"input": [*HELLO, *first["output"], {"role": "user", "content": "More."}], "max_output_tokens": 1},
    )
    assert post(server, "/v1/responses", body)["usage"]["input_tokens"] == resent["usage"]["input_tokens"]
    unstored = post(server, "/v1/responses", {"input": "Hello", "store": False, "max_output_tokens": 1})["id"]
    for key, own in ((OTHER, body), (KEY, body | {"previous_response_id": unstored})):
        assert server.call("/v1/responses", own, key)[1]["error"]["code"] == "previous_response_not_found"


def test_limits_are_stated(server):
    assert server.call("/tokenize", {"content": "a" * 3_000_000}, KEY)[0] == 413
    assert "8,192" in server.call("/v1/completions", {"prompt": ["a"] * 9000}, KEY)[1]["error"]["message"]


def test_keep_alive_and_show(server):
    client = ollama.Client(server.url, headers=KEY)
    assert "num_ctx" in client.show("m").parameters
    assert server.call("/api/chat", {"messages": HELLO, "keep_alive": "soon"}, KEY)[0] == 400
    client.chat("m", HELLO, keep_alive="0.2s", options={"num_predict": 1})
    eventually(lambda: not client.ps().models)
    client.chat("m", HELLO, keep_alive=-1, options={"num_predict": 1})
    assert client.ps().models[0].expires_at.year > 2100


def test_reasoning_that_is_not_displayed_comes_back_in_its_signature(tmp_path):
    with serve(FAMILIES["qwen3.5"].write(tmp_path / "model.gguf", {"": "Fine."}), "--ctx", 1024) as own:
        client, thinking = own.anthropic(), {"type": "adaptive", "display": "omitted"}
        answer = client.messages.create(model="m", max_tokens=32, messages=HELLO, thinking=thinking)
        with client.messages.stream(model="m", max_tokens=32, messages=HELLO, thinking=thinking) as stream:
            streamed = stream.get_final_message().content[0]
        block = answer.content[0]
        assert answer._request_id and (block.thinking, streamed.thinking, streamed.signature) == (
            "",
            "",
            block.signature,
        )

        def tokens(**fields):
            begun = {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "", **fields}, {"type": "text", "text": "F"}],
            }
            return client.messages.count_tokens(model="m", messages=[*HELLO, begun]).input_tokens

        assert (
            tokens(signature=block.signature)
            == tokens(thinking=THOUGHT, signature="")
            > tokens(signature="x")
        )


def test_a_default_seed_and_a_prompts_progress(shaped):
    with serve(shaped("tiny"), "--ctx", 512, "--seed", 7) as server:
        asked = {"model": "any", "input": "Hi", "max_output_tokens": 8, "temperature": 1}
        whole = server.openai().responses.create(**asked).output_text
        more = {"return_progress": True, "timings_per_token": True}
        events = [
            x.model_dump() for x in server.openai().responses.create(**asked, stream=True, extra_body=more)
        ]
        deltas = [each for each in events if each["type"] == "response.output_text.delta"]
        assert "".join(each["delta"] for each in deltas) == whole and all(each["timings"] for each in deltas)
        assert any(each.get("prompt_progress") for each in events)
