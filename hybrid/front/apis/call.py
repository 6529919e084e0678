"""A client's request as a call to the engine."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hybrid.front.apis import logprobs
from hybrid.front.apis.answer import Asked
from hybrid.front.apis.errors import ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.stored import StoredResponses
from hybrid.front.apis.writer import Json, Writer
from hybrid.front.conversation import json_text, truncation
from hybrid.front.conversation.defaults import Defaults
from hybrid.front.conversation.images import Decoded
from hybrid.front.conversation.outline import Outline
from hybrid.front.conversation.prompt import prompt_of
from hybrid.front.conversation.record import Conversation
from hybrid.front.conversation.schemas import Schema, answer_schema
from hybrid.front.conversation.template import Template
from planner.model.facts import Scoring

ENGINE_CHAT = "/v1/chat/completions"
ENGINE_COUNT = "/v1/chat/completions/input_tokens"
ENGINE_COMPLETION = "/v1/completions"
ENGINE_INFILL, ENGINE_NATIVE = "/infill", "/completion"
OWN_FORM = (ENGINE_INFILL, ENGINE_NATIVE)
"""Their chunks have llama.cpp's own form, and their streams are not resumed."""
SEED_BITS = 30  # the engine's have 32, and it adds the number of each choice
MOST_CHARACTERS_A_TOKEN, USUAL_CHARACTERS_A_TOKEN = 64, 4
ALWAYS_COUNTED_CHARACTERS = 2**20
MOST_TEXTS = 8192  # in one request. The engine takes them all in at once.

Ability = Literal["generation", "embeddings", "reranking"]
Ask = Callable[[str, Json], Awaitable[Json]]
"""Posts to a route of the engine."""


@dataclass(frozen=True)
class Served:
    """The model, as far as the APIs have to know it."""

    name: str
    context: int
    longest_text: int = 0
    """In tokens, to embed or to score."""
    scoring: Scoring | None = None
    defaults: Defaults = field(default_factory=Defaults)
    responses: StoredResponses = field(default_factory=StoredResponses)
    """Those of the key that asks."""


@dataclass(frozen=True)
class Call:
    path: str
    body: bytes
    writer: Writer
    stream: bool = False
    outline: Outline | None = None
    """A call has an outline if it has just one prompt."""
    conversation: Conversation | None = None
    seed: int | None = None
    """For a stream that has none, so that another engine can generate it again."""
    prepare: Callable[[Ask], Awaitable[bytes]] | None = None
    """Makes its body, where that takes the engine's tokenizer."""
    overflow: ApiError | None = None
    """Its answer, if the prompt is so long that the engine need not be asked."""
    owner: str = ""
    """It says whose prompt cache the call uses."""
    storable: bool = True
    """The disk cache may have it."""
    repeatable: bool = True
    """The same request should give the same answer, so earlier ones must not bear on its drafts."""
    thread: str = ""
    schema: Schema | None = None
    """A finished answer must fit it."""
    images: tuple[Decoded, ...] = ()

    @property
    def truncates(self) -> bool:
        return bool(self.conversation and self.conversation.truncates)

    @property
    def query(self) -> str:
        return scheduler_query(self.owner, self.storable, self.repeatable)

    def fitted(self, template: Template) -> "Call":
        """A conversation gets its body only now, once its model is loaded."""
        assert self.conversation
        prompt = prompt_of(self.conversation, template)
        self.writer.escaped = prompt.escaped
        outline = prompt.outline if self.path == ENGINE_CHAT else None
        return replace(self, body=prompt.body, outline=outline, images=prompt.images)


def conversation_call(
    path: str, conversation: Conversation, request: Fields, served: Served, writer: Callable[[Asked], Writer]
) -> Call:
    conversation = served.defaults.applied(conversation)
    conversation = replace(
        conversation, options={**conversation.options, **logprobs.options(conversation.alternatives)}
    )
    if conversation.truncates and _overflow(conversation.characters, served):
        excess = conversation.characters - MOST_CHARACTERS_A_TOKEN * served.context // 2
        rest = truncation.shortened(conversation.messages, served.context, excess)
        conversation = replace(conversation, messages=tuple(rest or conversation.messages))
    tools = {tool.qualified_name: tool for tool in conversation.tools}
    asked = Asked(served.name, served.context, request.values, tools, conversation.alternatives)
    options = Fields(conversation.options)
    stream = path == ENGINE_CHAT and options["stream"] is True
    overflow = _overflow(conversation.characters, served) if path == ENGINE_CHAT else None
    call = Call(
        path, b"", writer(asked), stream, None, conversation, _seed(options, served), overflow=overflow
    )
    # The start of an answer that the client has begun is not in what the engine gives.
    is_whole = path == ENGINE_CHAT and all(
        message.role != "assistant" for message in conversation.messages[-1:]
    )
    return replace(
        call, repeatable=_is_repeatable(options, served), schema=_schema(options) if is_whole else None
    )


def completion_call(request: Fields, body: bytes, served: Served) -> Call:
    """The prompt is the client's, special tokens and all."""
    prompt = request["prompt"]
    if len(prompts := prompts_in(prompt)) > MOST_TEXTS:
        raise request.fault("prompt", f"has more than {MOST_TEXTS:,} prompts")
    is_one = isinstance(prompt, str | list) and prompts[:1] == [prompt]
    text = prompt if isinstance(prompt, str) else json_text.written(prompt).decode().removesuffix("]")
    outline = Outline((("prompt", text),)) if is_one else None
    seed = _seed(request, served) if len(prompts) == 1 else None  # equal prompts would get equal answers
    body = _with_defaults(request, body, served)
    longest = max((len(each) for each in prompts if isinstance(each, str)), default=0)
    stream, overflow = request["stream"] is True, _overflow(longest, served)
    call = Call(ENGINE_COMPLETION, body, Writer(), stream, outline, seed=seed, overflow=overflow)
    return replace(call, repeatable=_is_repeatable(request, served), schema=_schema(request))


def native_call(request: Fields, body: bytes, served: Served) -> Call:
    """llama.cpp's own completions."""
    prompts = prompts_in(request["prompt"])
    if any(isinstance(each, dict) and each.get("multimodal_data") for each in prompts):
        raise request.fault("prompt", "cannot have 'multimodal_data'. Send images to /v1/chat/completions")
    if request["stream"] is True and (
        len(prompts) > 1 or any(request[x] not in (None, 1) for x in ("n", "n_cmpl"))
    ):
        raise request.fault("stream", "takes one prompt and one answer here. Use /v1/completions for more")
    return replace(completion_call(request, body, served), path=ENGINE_NATIVE, seed=None)


def _schema(options: Fields) -> Schema | None:
    return None if (schema := answer_schema(options.values)) is None else Schema(schema)


def infill_call(request: Fields, body: bytes, served: Served) -> Call:
    extra = [chunk.text("filename") + chunk.required("text", str) for chunk in request.each("input_extra")]
    around = (
        request.required("input_prefix", str),
        request.text("prompt"),
        request.required("input_suffix", str),
    )
    outline = Outline((("prompt", "".join([*extra, *around])),))
    body, stream = _with_defaults(request, body, served), request["stream"] is True
    # An editor asks again at each key, so these are not worth the disk.
    return Call(ENGINE_INFILL, body, Writer(), stream, outline, storable=False)


def tokenize_call(request: Fields, body: bytes, served: Served) -> Call:
    """The engine takes 70 bytes for each character."""
    if len(body) > (
        most := max(2 * ALWAYS_COUNTED_CHARACTERS, 2 * USUAL_CHARACTERS_A_TOKEN * served.context)
    ):
        raise ApiError(413, f"A request to tokenize has at most {most:,} bytes. Send the text in parts.")
    return Call("/tokenize", body, Writer())


def _overflow(characters: int, served: Served) -> ApiError | None:
    """The engine would take minutes and gigabytes to count such a prompt, and cannot be interrupted."""
    if characters <= max(ALWAYS_COUNTED_CHARACTERS, MOST_CHARACTERS_A_TOKEN * served.context):
        return None
    return ApiError.too_long(characters // USUAL_CHARACTERS_A_TOKEN, served.context, estimated=True)


def _with_defaults(request: Fields, body: bytes, served: Served) -> bytes:
    missing = served.defaults.missing_from(request.values)
    return json_text.extended(body, **missing) if missing else body


def prompts_in(prompt: Any) -> list[Any]:
    """An array with a token in it is one prompt, and any other is several."""
    return prompt if isinstance(prompt, list) and not any(type(each) is int for each in prompt) else [prompt]


def _seed(options: Fields, served: Served) -> int | None:
    given = {**served.defaults.sampling, **options.without()}.get("seed", -1)
    return secrets.randbits(SEED_BITS) if options["stream"] is True and given == -1 else None


def _is_repeatable(options: Fields, served: Served) -> bool:
    given = {**served.defaults.sampling, **options.without()}
    is_greedy = given.get("temperature") == 0 or given.get("top_k") == 1
    # A stream under a grammar is resumed by generating it again.
    return (
        is_greedy
        or given.get("seed", -1) != -1
        or "grammar" in given
        or "json_schema" in given
        or given.get("cache_prompt") is False
    )


def scheduler_query(owner: str, storable: bool, repeatable: bool = True) -> str:
    """What our scheduler in the engine is told of a request."""
    return f"owner={owner}&store={storable:d}&repeatable={repeatable:d}"
