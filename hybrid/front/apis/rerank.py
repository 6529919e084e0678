"""Reranking, in the shape that Jina's and Cohere's APIs share, and in that of Hugging Face's TEI."""

import math
import re
import secrets
from collections.abc import Sequence
from functools import partial

from hybrid.front.apis.call import Ask, Call, Served
from hybrid.front.apis.errors import CONTEXT_EXCEEDED, ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.writer import Writer
from hybrid.front.conversation import json_text

MAX_DOCUMENTS = 10_000
# Tokens around a pair: BERT's three, or else room for the instruction of a reranker's template.
SEPARATORS, TEMPLATE_TOKENS = 3, 96


def rerank_call(request: Fields, body: bytes, served: Served, returns_documents: bool) -> Call:
    is_tei = request["documents"] is None and request["texts"] is not None
    listing = "texts" if is_tei else "documents"
    query, given = request.required("query", str), request.required(listing, list)
    if len(given) > MAX_DOCUMENTS or not given:
        raise request.fault(listing, f"must have from 1 to {MAX_DOCUMENTS:,} entries")
    documents = [each.required("text", str) for each in request.blocks(listing)]
    if (top_n := request.get("top_n", int, len(documents))) < 1:
        raise request.fault("top_n", "must be 1 or more")
    asks = ("return_text", bool, False) if is_tei else ("return_documents", bool, returns_documents)
    shown = documents if request.get(*asks) else None
    prepare = partial(_request, query, documents, top_n, served)
    return Call("/v1/rerank", body, RerankWriter(served, shown, is_tei), prepare=prepare)


async def _request(query: str, documents: Sequence[str], top_n: int, served: Served, ask: Ask) -> bytes:
    """A document that is too long is cut, as those APIs do."""

    async def tokens_of(text: str) -> list[int]:
        return list((await ask("/tokenize", {"content": text, "parse_special": False}))["tokens"])

    twin = served.scoring and served.scoring.twin
    if twin:  # a space after punctuation changes no token, and keeps [SEP] from being read as one
        query = re.sub(r"[\[{]", r"\g<0> ", query.replace(twin, " "))
    most = served.longest_text - (SEPARATORS if twin else min(TEMPLATE_TOKENS, served.longest_text // 4))
    if (room := most - (length := len(await tokens_of(query)))) < 1:
        message = f"The query has {length} tokens, and this model takes {most} with a document."
        raise ApiError(400, message, CONTEXT_EXCEEDED)

    async def fitted(document: str) -> str:
        if twin:
            return " ".join(f"{twin}{token}" for token in (await tokens_of(document))[:room])
        if len(document.encode()) < room or len(tokens := await tokens_of(document)) <= room:
            return document
        return str((await ask("/detokenize", {"tokens": tokens[:room]}))["content"])

    return json_text.written(
        {"query": query, "documents": [await fitted(x) for x in documents], "top_n": top_n}
    )


class RerankWriter(Writer):
    def __init__(self, served: Served, documents: Sequence[str] | None, is_tei: bool) -> None:
        self.served, self.documents, self.is_tei = served, documents, is_tei

    def whole(self, body: bytes) -> bytes:
        answer = json_text.parsed(body)
        for result in answer["results"]:
            if self.served.scoring and self.served.scoring.sigmoid:
                result["relevance_score"] = (1 + math.tanh(result["relevance_score"] / 2)) / 2
            if self.documents:
                result["document"] = {"text": self.documents[result["index"]]}
        if self.is_tei:
            return json_text.written(
                [
                    {"index": x["index"], "score": x["relevance_score"], **x.get("document", {})}
                    for x in answer["results"]
                ]
            )
        return json_text.written(answer | {"id": secrets.token_hex(12), "model": self.served.name})
