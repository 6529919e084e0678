"""RULER (Hsieh et al., NVIDIA): is one value found again in a long prompt?

lm-evaluation-harness generates and scores the items. These are its three retrieval tasks that need no corpus.
"""

import io
import random
from collections.abc import Mapping
from contextlib import redirect_stderr
from functools import partial
from types import SimpleNamespace
from typing import Any

from lm_eval.tasks.ruler import common_utils, niah_utils, prepare_niah

from hybrid.evaluate.accuracy.item import Item, Message, Selection, asking
from hybrid.evaluate.client import Client
from planner.common.errors import HybridError

HARNESS = "lm-eval"
# By the harness's names: what the haystack, the keys and the values are made of.
TASKS = {
    "niah_single_1": ("repeat", "words", "numbers"),
    "niah_multikey_2": ("needle", "words", "numbers"),
    "niah_multikey_3": ("needle", "uuids", "uuids"),
}
ITEMS_OF_A_TASK, ANSWER_TOKENS = 500, 128  # the harness's own
DEFAULT_LENGTH, SHORTEST_LENGTH, TEMPLATE_TOKENS = 16_384, 640, 128


def items(selection: Selection, client: Client) -> list[Item]:
    spare = TEMPLATE_TOKENS + selection.thinking_tokens
    longest = client.context - spare if client.context else None
    length = selection.length or min(DEFAULT_LENGTH, longest or DEFAULT_LENGTH)
    if longest is not None and max(length, SHORTEST_LENGTH) > longest:
        raise HybridError(
            f"RULER needs a context of {max(length, SHORTEST_LENGTH) + spare:,} tokens, "
            f"and {client.model} has {client.context:,}."
        )
    total = min(selection.sample or len(TASKS) * ITEMS_OF_A_TASK, len(TASKS) * ITEMS_OF_A_TASK)
    random.seed(selection.seed)
    return [
        Item(
            f"{task}/{length}/{row['index']}",
            {"messages": asking(row["input"]), "max_tokens": ANSWER_TOKENS},
            partial(_finds, row),
        )
        for number, task in enumerate(TASKS)
        for row in _generated(task, len(range(number, total, len(TASKS))), length, client)
    ]


def _generated(task: str, count: int, length: int, client: Client) -> list[dict[str, Any]]:
    if not count:
        return []
    haystack, keys, values = TASKS[task]
    with redirect_stderr(io.StringIO()):  # its progress bar
        rows: list[dict[str, Any]] = prepare_niah.generate_samples(
            prepare_niah.get_haystack(haystack),
            partial(_tokenized, client),
            max_seq_length=length,
            type_haystack=haystack,
            type_needle_k=keys,
            type_needle_v=values,
            template=niah_utils.TEMPLATE,
            num_samples=count,
            tokens_to_generate=ANSWER_TOKENS,
        )
    return rows


def _tokenized(client: Client, text: str) -> SimpleNamespace:
    """llama.cpp reads the first field, and vLLM the second."""
    reply = client.call("/tokenize", {"content": text, "prompt": text})
    if reply.status != 200:
        raise HybridError(f"RULER sizes its prompts with {client.url}/tokenize, which gave {reply.status}.")
    return SimpleNamespace(input_ids=reply.json["tokens"])


def _finds(row: Mapping[str, Any], message: Message) -> bool:
    scores = common_utils.process_results(row, [message.get("content") or ""])
    return bool(scores[str(row["max_length"])] == 1)
