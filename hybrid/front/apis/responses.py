"""OpenAI's Responses API."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hybrid.front.apis import logprobs, reading
from hybrid.front.apis.answer import Asked, Item, ItemWriter, free_form_input
from hybrid.front.apis.errors import CONTEXT_EXCEEDED, ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.stored import StoredResponses
from hybrid.front.apis.writer import Json
from hybrid.front.conversation.record import Conversation, Message, Tool, ToolCall, qualified

HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
)
SEND_ALL = "Put the whole history in 'input'."
LOGPROBS = "message.output_text.logprobs"  # what else `include` can ask for is always there, or never
# The rest go to the engine, whose own sampling options work on this route too.
OWN_FIELDS = (
    *("input", "instructions", "max_output_tokens", "reasoning", "text", "extra_params", "top_logprobs"),
    *("include", "store", "metadata", "client_metadata", "prompt", "n", "truncation", "previous_response_id"),
)
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "truncation": "disabled",
    "temperature": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def read(request: Fields, stored: StoredResponses) -> Conversation:
    """Its first message is the request's own instructions, which a later one does not inherit."""
    earlier = stored.history(previous) if (previous := request.text("previous_response_id")) else ()
    if earlier is None:
        message = f"'previous_response_id' names no response that this server still has. {SEND_ALL}"
        raise ApiError(400, message, "previous_response_not_found")
    if (truncation := request.get("truncation", str, "disabled")) not in ("auto", "disabled"):
        raise request.fault("truncation", "must be auto or disabled")
    for name in ("conversation", "prompt", "background"):
        if request[name]:
            raise ApiError(400, f"'{name}' cannot be used. {SEND_ALL}")
    text = request["input"]
    items = (
        [Fields({"role": "user", "content": text})] if isinstance(text, str) else list(request.each("input"))
    )
    holders = [
        request,
        *(item for item in items if item["type"] in ("additional_tools", "tool_search_output")),
    ]
    declared = [tool for holder in holders for tool in holder.each("tools")]
    return Conversation(
        messages=(
            Message("system", reading.parts_of(request, "instructions")),
            *earlier,
            *(message for item in items for message in _messages(item)),
        ),
        tools=tuple(tool for each in declared if not _is_hosted(each) for tool in _tools(each)),
        choice=reading.openai_choice(request, _name),
        hosted_tools=tuple(each.text("type") for each in declared if _is_hosted(each)),
        options=_options(request),
        alternatives=logprobs.alternatives(request, LOGPROBS in request.get("include", list, [])),
        truncates=truncation == "auto",
    )


def _name(entry: Fields) -> str:
    return qualified(entry.text("namespace"), entry.text("name"))


def _kind(item: Fields) -> str:
    """Clients leave out an item's type where its fields tell it."""
    signs = {
        "role": "message",
        "output": "function_call_output",
        "arguments": "function_call",
        "input": "custom_tool_call",
        "summary": "reasoning",
        "content": "reasoning" if item.text("id").startswith("rs_") else "message",
        "id": "item_reference",
    }
    return item.text("type") or next((kind for name, kind in signs.items() if item[name] is not None), "")


def _messages(item: Fields) -> Iterator[Message]:
    match kind := _kind(item):
        case "message":
            yield Message(reading.role_of(item), reading.parts_of(item))
        case "reasoning":
            texts = (Message("", reading.parts_of(item, name)).text for name in ("content", "summary"))
            yield Message("assistant", reasoning=next(filter(None, texts), ""))
        case "function_call" | "custom_tool_call":
            free_form = kind == "custom_tool_call"
            arguments = (
                reading.free_form_arguments(item) if free_form else reading.arguments_of(item, "arguments")
            )
            yield Message("assistant", calls=(ToolCall(item.text("call_id"), _name(item), arguments),))
        case "function_call_output" | "custom_tool_call_output":
            is_content = isinstance(item["output"], str | list)
            parts = (
                reading.parts_of(item, "output") if is_content else (reading.arguments_of(item, "output"),)
            )
            yield Message("tool", parts, call_id=item.text("call_id"))
        case "item_reference":
            raise ApiError(400, f"'{item.place}' refers to a stored item. {SEND_ALL}")
        case "additional_tools":
            pass
        case _:
            yield Message("assistant" if kind.endswith("_call") else "user", (reading.unknown_as_text(item),))


def _is_hosted(declared: Fields) -> bool:
    kind = declared.text("type")
    return kind.startswith(HOSTED) or (kind == "tool_search" and declared["execution"] != "client")


def _tools(declared: Fields, nested: bool = False) -> Iterator[Tool]:
    match declared.get("type", str, "function"):
        case "function":
            yield reading.function_tool(declared, "parameters")
        case "custom":
            yield reading.free_form_tool(declared)
        case "namespace" if not nested:
            namespace, about = declared.name(), declared.text("description")
            for tool in (tool for member in declared.each("tools") for tool in _tools(member, nested=True)):
                description = f"({namespace}: {about})\n{tool.description}" if about else tool.description
                yield replace(tool, namespace=namespace, description=description)
                about = ""  # once is enough
        case _:
            raise reading.unknown_tool(declared)


def _options(request: Fields) -> Json:
    form = request.child("text").child("format")
    renamed = {
        "max_tokens": request["max_output_tokens"],
        "reasoning_effort": request.child("reasoning")["effort"],
        "response_format": {"type": "json_schema", "json_schema": form.without("type")}
        if form["type"] == "json_schema"
        else form.values or None,
    }
    return (
        request.without(*OWN_FIELDS)
        | Fields(renamed).without()
        | request.child("extra_params").without("n")
        | {"stream": request["stream"] is True, "stream_options": {"include_usage": True}}
    )


class ResponsesWriter(ItemWriter):
    def __init__(self, asked: Asked, history: tuple[Message, ...], stored: StoredResponses) -> None:
        super().__init__(asked)
        self._history, self._stored = history, stored
        self._created_at, self._sequence_number = int(time.time()), 0
        self._done: list[Json] = []

    def emit(self, kind: str, **fields: Any) -> None:
        super().emit(f"response.{kind}", sequence_number=self._sequence_number, **fields)
        self._sequence_number += 1

    def _response(self, status: str, **more: Any) -> Json:
        fields = self.asked.fields
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.asked.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._done,
            **{
                name: default if fields.get(name) is None else fields[name]
                for name, default in ECHOED.items()
            },
            **more,
        }

    def finished(self) -> Json:
        if self.asked.fields.get("store") is not False:
            said = (message for item in self._done for message in _messages(Fields(item)))
            self._stored.keep(f"resp_{self.id}", (*self._history, *said))
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},  # the engine does not count them apart
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        if self.finish_reason == "length":
            return self._response(
                "incomplete", incomplete_details={"reason": "max_output_tokens"}, usage=usage
            )
        return self._response("completed", completed_at=int(time.time()), usage=usage)

    def on_begin(self) -> None:
        self.emit("created", response=self._response("in_progress"))
        self.emit("in_progress", response=self._response("in_progress"))

    def on_progress(self, progress: Json) -> None:
        if self.asked.fields.get("return_progress") is True:
            self.begin()
            self.emit("in_progress", response=self._response("in_progress"), prompt_progress=progress)

    def alive(self) -> bytes:
        self.begin()
        if not (events := self.emitted()):
            self.emit("in_progress", response=self._response("in_progress"))
        return events or self.emitted()

    def on_open(self, item: Item) -> None:
        self.emit("output_item.added", output_index=item.index, item=_item(item, "in_progress"))
        if item.kind != "call":
            self.emit("content_part.added", **_place(item), part=_part(item))

    def on_text(self, item: Item, text: str) -> None:
        delta = free_form_input(text) if item.tool.free_form else text
        timed = {"timings": self.timings} if self.asked.fields.get("timings_per_token") is True else {}
        self.emit(
            f"{_stream_name(item)}.delta",
            **_place(item),
            **_logprobs(item, item.sent_logprobs),
            delta=delta,
            **timed,
        )

    def on_close(self, item: Item) -> None:
        done = _item(item, "incomplete" if self.finish_reason == "length" else "completed")
        name, place = _stream_name(item), _place(item)
        if item.tool.free_form:
            self.emit(f"{name}.done", **place, input=done["input"])
        elif item.kind == "call":
            self.emit(f"{name}.done", **place, name=item.tool.name, arguments=done["arguments"])
        else:
            self.emit(f"{name}.done", **place, **_logprobs(item), text=item.text)
            self.emit("content_part.done", **place, part=_part(item))
        self.emit("output_item.done", output_index=item.index, item=done)
        self._done.append(done)

    def on_end(self) -> None:
        response = self.finished()
        self.emit(response["status"], response=response, timings=self.timings)

    def failure(self, error: ApiError) -> bytes:
        self.begin()
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        self.emit("failed", response=self._response("failed", error={"code": code, "message": error.message}))
        return self.emitted()

    def belongs_in_stream(self, error: ApiError) -> bool:
        return error.code == CONTEXT_EXCEEDED


def _stream_name(item: Item) -> str:
    names = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
    return "custom_tool_call_input" if item.tool.free_form else names[item.kind]


def _item_id(item: Item) -> str:
    prefixes = {"reasoning": "rs", "text": "msg", "call": "fc"}
    return f"{'ctc' if item.tool.free_form else prefixes[item.kind]}_{item.id}"


def _place(item: Item) -> Json:
    place = {"item_id": _item_id(item), "output_index": item.index}
    return place if item.kind == "call" else place | {"content_index": 0}


def _logprobs(item: Item, first: int = 0) -> Json:
    return {"logprobs": item.logprobs[first:]} if item.kind == "text" else {}


def _part(item: Item) -> Json:
    part = {"type": _stream_name(item), "text": item.text, **_logprobs(item)}
    return part | {"annotations": []} if item.kind == "text" else part


def _item(item: Item, status: str) -> Json:
    common = {"id": _item_id(item), "status": status}
    if item.kind != "call":
        content = [] if status == "in_progress" else [_part(item)]
        if item.kind == "text":
            return common | {"type": "message", "role": "assistant", "content": content}
        return common | {"type": "reasoning", "summary": [], "content": content, "encrypted_content": ""}
    call = common | {"call_id": f"call_{item.call_id}", "name": item.tool.name}
    call |= {"namespace": item.tool.namespace} if item.tool.namespace else {}
    if item.tool.free_form:
        return call | {"type": "custom_tool_call", "input": free_form_input(item.text)}
    return call | {"type": "function_call", "arguments": item.text}
