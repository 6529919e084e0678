"""OpenAI's embeddings: what the engine leaves out of that API."""

import base64
import math
import re
from array import array

from hybrid.front.apis import reading
from hybrid.front.apis.call import MOST_TEXTS, prompts_in
from hybrid.front.apis.errors import CONTEXT_EXCEEDED, ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.writer import Writer
from hybrid.front.conversation import json_text
from hybrid.front.conversation.record import Media, Refused
from hybrid.front.conversation.rules import link_objection

TOO_LARGE = re.compile(r"\((\d+) tokens\) is too large to process.*batch size: (\d+)")


class EmbeddingsWriter(Writer):
    def __init__(self, request: Fields) -> None:
        self.dimensions = request.get("dimensions", int, 0)
        if request["dimensions"] is not None and self.dimensions < 1:
            raise request.fault("dimensions", "must be 1 or more")
        given = request["input"]
        if len(prompts_in(given)) > MOST_TEXTS:
            raise request.fault("input", f"has more than {MOST_TEXTS:,} texts. Send them in parts")
        for entry in (
            each for each in (given if isinstance(given, list) else [given]) if isinstance(each, dict)
        ):
            for part in reading.parts_of(Fields(entry, "input")):
                if isinstance(part, Media) and (why := link_objection(part)):
                    raise Refused(why)

    def whole(self, body: bytes) -> bytes:
        if not self.dimensions:
            return body
        answer = json_text.parsed(body)
        for entry in answer["data"]:
            if isinstance(given := entry["embedding"], str):
                short = self._shortened(array("f", base64.b64decode(given)).tolist())
                entry["embedding"] = base64.b64encode(array("f", short)).decode()
            else:
                entry["embedding"] = self._shortened(given)
        return json_text.written(answer)

    def _shortened(self, vector: list[float]) -> list[float]:
        if self.dimensions > len(vector):
            raise ApiError(400, f"'dimensions' is {self.dimensions}, and this model gives {len(vector)}.")
        length = math.hypot(*(kept := vector[: self.dimensions])) or 1
        return [value / length for value in kept]

    def explained(self, error: ApiError) -> ApiError:
        found = TOO_LARGE.search(error.message)
        if not (counts := (int(found[1]), int(found[2])) if found else error.tokens_and_limit):
            return error
        # A model that can also generate keeps one place of its context free.
        tokens, limit = counts[0], counts[1] - (not found)
        message = f"A text has {tokens} tokens, and this server embeds at most {limit}. "
        message += "It is too large, so send it in parts."
        return ApiError(400, message, CONTEXT_EXCEEDED)
