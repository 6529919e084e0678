"""IFEval (Zhou et al., Google): does an answer follow every instruction? Scored by lm-evaluation-harness."""

import random
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import langdetect
from huggingface_hub import hf_hub_download
from lm_eval.tasks.ifeval import instructions_registry, utils

from hybrid.evaluate.accuracy.item import Item, Message, Selection, asking, json_lines
from hybrid.evaluate.client import Client
from planner.common.errors import HybridError

HARNESS = "lm-eval"
DATASET, FILE = "google/IFEval", "ifeval_input_data.jsonl"
ANSWER_TOKENS = 1280  # the harness's own limit


def items(selection: Selection, _: Client) -> list[Item]:
    file = selection.ifeval_data or _download()
    rows = selection.of(json_lines(file, "key", "prompt", "instruction_id_list", "kwargs"))
    for row in rows:  # before any answer is waited for
        try:
            if unknown := {*row["instruction_id_list"]} - instructions_registry.INSTRUCTION_DICT.keys():
                raise ValueError(f"it has no instruction {', '.join(unknown)}")
            _follows(row, {"content": "One sentence."})
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise HybridError(f"The harness cannot score item {row['key']} of {file}: {error}.") from error
        except LookupError as error:
            raise HybridError(
                "IFEval counts sentences with NLTK's punkt_tab, which could not be downloaded.",
                "Put it in a folder that NLTK_DATA names.",
            ) from error
    requests = ({"messages": asking(row["prompt"]), "max_tokens": ANSWER_TOKENS} for row in rows)
    return [
        Item(str(row["key"]), request, partial(_follows, row))
        for row, request in zip(rows, requests, strict=True)
    ]


def _download() -> Path:
    try:
        return Path(hf_hub_download(DATASET, FILE, repo_type="dataset"))
    except (OSError, httpx2.HTTPError) as error:
        raise HybridError(
            f"{FILE} could not be downloaded from the Hugging Face data set {DATASET}.",
            "Get it elsewhere and pass --ifeval-data FILE, or leave ifeval out of --suites.",
        ) from error


def _follows(row: Mapping[str, Any], message: Message) -> bool:
    # Both guess at random, and one answer must get one score.
    langdetect.DetectorFactory.seed = 0
    random.seed(0)
    return bool(utils.process_results(row, [message.get("content") or ""])["prompt_level_strict_acc"])
