"""A conversation as a request to the engine's chat route, which renders it and parses the answer."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from hybrid.front.conversation import images, json_text, rules, schemas, tools
from hybrid.front.conversation.outline import Outline
from hybrid.front.conversation.record import Conversation, Media, Message, Part, Refused, ToolReference
from hybrid.front.conversation.special_tokens import JOINER
from hybrid.front.conversation.template import ReasoningTags, Template

Fields = dict[str, Any]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    body: bytes
    outline: Outline
    functions: Mapping[str, tools.Function]
    escaped: frozenset[str]
    """The characters after which the answer may have a joiner to take out. Empty if nothing was escaped."""
    images: tuple[images.Decoded, ...]


def prompt_of(conversation: Conversation, template: Template) -> Prompt:
    functions = tools.functions(conversation, template)
    given, decoded = (
        images.with_decoded(conversation.messages)
        if "image" in template.media
        else (conversation.messages, [])
    )
    fitted = rules.fitted(given, template)
    messages = [_message(message, template, functions) for message in fitted]
    options = _options(conversation.options, template)
    if not isinstance(settings := options.get("chat_template_kwargs") or {}, dict):
        raise Refused("'chat_template_kwargs' must be an object.")
    top = conversation.top or tools.at_top(conversation)
    declared = {tool.qualified_name: tool for tool in conversation.tools}
    shown = [
        functions[tool.qualified_name]
        if declared.get(tool.qualified_name) is tool
        else tools.as_shown(tool, template)
        for tool in top
    ]
    sections = tuple(_sections(messages, shown, template))
    if template.reasoning_tags and settings.get("preserve_reasoning") is not False:
        _keep_reasoning(messages, template.reasoning_tags)
    fields = options | {"messages": messages}
    if shown:
        offered = [functions[name] for name in dict.fromkeys(conversation.choice.among) or functions] or shown
        bias = options.get("logit_bias")
        if (
            conversation.choice.mode == "none"
            and template.call_token
            and isinstance(bias, dict | list | None)
        ):
            fields["logit_bias"] = _banning(bias, template.call_token)
        fields |= {"tools": offered, "tool_choice": conversation.choice.mode}
        if offered != shown:
            # The engine's grammar follows `tools`, and the template's own variable may differ from it. So a
            # forced call leaves the prompt as it is.
            fields["chat_template_kwargs"] = settings | {"tools": shown}
    body = json_text.written(_with_forms(fields, conversation))
    outline = Outline(sections, repr((settings, options.get("reasoning_effort"))))
    return Prompt(
        body,
        outline,
        functions,
        template.markup.openers if JOINER.encode() in body else frozenset(),
        tuple(decoded),
    )


def _with_forms(fields: Fields, conversation: Conversation) -> Fields:
    """The engine would drop the tools beside a schema, so our scheduler is given it under another name."""
    if grammars := {tool.qualified_name: tool.grammar for tool in conversation.tools if tool.grammar}:
        fields = fields | {"free_form_grammars": grammars}
    if (schema := schemas.answer_schema(fields)) is None:
        return fields
    rest = {name: value for name, value in fields.items() if name not in ("json_schema", "response_format")}
    if not conversation.tools or conversation.choice.mode == "none":
        shape = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return rest | {"response_format": {"type": "json_schema", "json_schema": {"schema": shape}}}
    return rest | ({"answer_schema": schema} if conversation.choice.mode == "auto" else {})


def _banning(bias: Any, token: int) -> Any:
    return bias | {str(token): False} if isinstance(bias, dict) else [*(bias or ()), [token, False]]


def _options(given: Mapping[str, Any], template: Template) -> Fields:
    """Agents ask any model for an effort, so one that the template rejects gives way to the nearest."""
    options = {name: value for name, value in given.items() if name not in ("tools", "tool_choice")}
    if (effort := options.get("reasoning_effort")) in EFFORTS and effort in template.rejected_efforts:
        taken = (each for each in EFFORTS if each not in template.rejected_efforts)
        wanted = EFFORTS.index(effort)
        options["reasoning_effort"] = min(
            taken, key=lambda each: abs(EFFORTS.index(each) - wanted), default=""
        )
    return options


def media_part(media: Media) -> Fields:
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": media.source}}
    return {"type": f"input_{media.kind}", f"input_{media.kind}": {"data": media.source}}


def _message(message: Message, template: Template, functions: Mapping[str, tools.Function]) -> Fields:
    # Instructions may teach the template's tags, and an answer that is sent back may have them.
    tokens = template.control if message.role in ("system", "assistant") else template.markup

    def text_of(part: Part) -> str:
        if isinstance(part, ToolReference):
            found = functions.get(part.name)
            return json_text.written(found["function"]).decode() if found else tokens.escaped(part.name)
        return tokens.escaped(str(part))

    content: list[Fields] = []
    for is_media, parts in groupby(message.parts, lambda part: isinstance(part, Media)):
        if is_media:
            content += (media_part(part) for part in parts if isinstance(part, Media))
        else:
            content.append({"type": "text", "text": "\n".join(map(text_of, parts))})
    only_text = all(part["type"] == "text" for part in content)
    escaped = template.markup.escaped
    optional = {
        "reasoning_content": escaped(message.reasoning),
        "name": escaped(message.name),
        "tool_call_id": escaped(message.call_id),
        "tool_calls": [
            {
                "id": escaped(call.id),
                "type": "function",
                "function": {
                    "name": escaped(call.name),
                    "arguments": template.markup.escaped_within(json_text.parsed(call.arguments.encode())),
                },
            }
            for call in message.calls
        ],
    }
    return {
        "role": escaped(message.role),
        "content": "".join(part["text"] for part in content) if only_text else content,
        **{name: value for name, value in optional.items() if value},
    }


def _keep_reasoning(messages: list[Fields], tags: ReasoningTags) -> None:
    """Once the user speaks again, the template would rewrite every tool call since the user last did."""
    last_user = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[:last_user]:
        reasoning, content = message.get("reasoning_content", "").strip(), message["content"]
        if "tool_calls" in message and isinstance(content, str) and (reasoning or tags.when_empty):
            inline = f"{tags.opening}{reasoning}{tags.closing}{content.strip()}"
            # Without any reasoning_content, the template would look for the tags in the content.
            message |= {"content": inline, "reasoning_content": " "}


def _sections(
    messages: list[Fields], shown: list[tools.Function], template: Template
) -> Iterator[tuple[str, str]]:
    listed = [(f"tools[{n}]", json_text.written(each["function"]).decode()) for n, each in enumerate(shown)]
    said = [
        (f"messages[{n}].{message['role'] if message['role'] in ROLES else 'other'}", _text(message))
        for n, message in enumerate(messages)
    ]
    before_tools = int(messages[0]["role"] == "system" and not template.tools_before_system)
    yield from said[:before_tools] + listed * template.shows_tools + said[before_tools:]


def _text(message: Fields) -> str:
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part.get("text") or f"[{zlib.crc32(json_text.written(part))}]" for part in content)
    calls = (json_text.written(call["function"]).decode() for call in message.get("tool_calls", ()))
    return "".join((message.get("reasoning_content", ""), content, *calls))
