"""`hybrid run`"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated

import typer

from hybrid.cli.server_link import USUAL_URL, Key, Link, Url, refusal
from hybrid.evaluate.client import lines
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.units import MIB, format_size

MAX_INPUT_BYTES = 16 * MIB
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would act on these
DIM, PLAIN = "\x1b[2m", "\x1b[0m"
HELP = "Alt+Enter starts a line, and Ctrl-C stops an answer. /clear forgets the chat, and /bye ends it."
Message = dict[str, str]


def run(
    model: Annotated[str, typer.Argument(help="A served model's name, a GGUF file, or OWNER/NAME[:QUANT].")],
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]", help="Answer this, and end.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Whether the model reasons.")] = None,
    url: Url = USUAL_URL,
    api_key: Key = None,
) -> None:
    """Chat with a model in the terminal, or answer what is piped in. It starts a server if none runs."""
    question = "\n\n".join(part for part in (_piped(), " ".join(prompt or ())) if part.strip())
    if not (question or sys.stdin.isatty()):
        raise HybridError("There is nothing to answer.", "Give a PROMPT, or pipe text in.")
    link = Link(url, api_key)
    chat = Chat(link, link.serving(model) or model, system, thinking)
    if question:
        chat.answer(question)
    else:
        _converse(chat)


def _piped() -> str:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise HybridError(f"The piped text is larger than {format_size(MAX_INPUT_BYTES)}.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError as error:
        raise HybridError("What is piped in is not UTF-8 text.") from error


def _converse(chat: "Chat") -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](">>> ", key_bindings=keys)
    say(f"This is {chat.model}. {HELP}")
    with suppress(EOFError):
        while True:
            try:
                if (text := session.prompt().strip()).lower() in ("/bye", "/exit", "/quit"):
                    return
                if text.lower() == "/clear":
                    chat.turns.clear()
                elif text.lower() in ("/?", "/help"):
                    say(HELP)
                elif text:
                    chat.answer(text)
            except KeyboardInterrupt:
                pass
            except HybridError as error:
                say(f"error: {error}")


class Chat:
    """It takes Ollama's route, on which a long chat loses its oldest turns and goes on."""

    def __init__(self, link: Link, model: str, system: str | None, thinking: bool | None) -> None:
        self._link, self.model, self._thinking = link, model, thinking
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []

    def answer(self, question: str) -> None:
        """Only the answer goes to standard output. One that is cut short stays in the chat."""
        asked, text, has_thought = {"role": "user", "content": question}, "", False
        try:
            for thought, content in self._stream(asked):
                if thought and sys.stderr.isatty():
                    print(DIM + CONTROLS.sub("", thought) + PLAIN, end="", file=sys.stderr, flush=True)
                    has_thought = True
                if content and has_thought and not text:
                    say("\n")
                text += content
                print(CONTROLS.sub("", content) if sys.stdout.isatty() else content, end="", flush=True)
        finally:
            if text:
                self.turns += [asked, {"role": "assistant", "content": text}]
                print(flush=True)

    def _stream(self, asked: Message) -> Iterator[tuple[str, str]]:
        body = {
            "model": self.model,
            "messages": [*self._opening, *self.turns, asked],
            "think": self._thinking,
        }
        with closing(self._link.client.open("/api/chat", json.dumps(body).encode())) as answer:
            if answer.status != 200:
                raise refusal(answer.status, answer.read())
            for event in (json.loads(line) for line in lines(answer) if line.strip()):
                if "error" in event:
                    raise HybridError(event["error"])
                yield event["message"].get("thinking", ""), event["message"].get("content", "")
                if event.get("done_reason") == "length":
                    raise HybridError("The answer is cut off, since the context is full.")
                if event.get("done"):
                    return
        raise HybridError("The answer is cut off, since the server has ended.")
