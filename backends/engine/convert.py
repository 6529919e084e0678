"""Converts safetensors to GGUF with the engine's own converter and quantiser."""

import importlib.util
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from backends.engine import source
from backends.engine.build import Engine, build_tools
from backends.engine.select import choose_cpu
from backends.vendors.detection import detect
from planner.common import child
from planner.common.cache import exclusive
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.files import read_text
from planner.model.facts import Model
from planner.model.gguf import read_header

# What the converter writes itself, and what the quantiser makes well without an importance matrix.
DIRECT = ("F32", "F16", "BF16", "Q8_0")
QUANTISED = (
    "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL",
    "MXFP4_MOE", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K",
)  # fmt: skip
DEFAULT_QUANT = "Q8_0"
BERT_RERANKERS = Path(__file__).with_name("bert_rerankers.py")
LIMIT_S = 24 * 3600


def require_convertible(what: str, quant: str) -> None:
    if quant not in DIRECT + QUANTISED:
        raise HybridError(
            f"{what} cannot be converted to {quant}.", f"Choose from {', '.join(DIRECT + QUANTISED)}."
        )
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise HybridError(
            f"{what} has only safetensors, and converting them needs the `convert` extra.",
            'Install it (`pip install ".[convert]"` in a checkout), or choose a GGUF.',
        )


def require_right_scores(model: Model) -> None:
    """The engine's converter drops a BERT's pooler, and the engine lacks the ReLU of DistilBERT's head."""
    if not model.scoring or model.scoring.twin or model.architecture != "bert":
        return
    if read_header(model.files[0]).metadata.get("tokenizer.ggml.model") == "bert":  # RoBERTa has another
        raise HybridError(
            f"{model.files[0]} is a BERT reranker whose scores would be wrong: llama.cpp's own conversion "
            "does not keep such a model as it was trained.",
            "Give the original model, as a Hugging Face OWNER/NAME or a folder of safetensors, for hybrid to "
            "convert. If it is a DistilBERT or has several outputs, choose another reranker.",
        )


def convert(folder: Path, target: Path, quant: str, projector: bool = False) -> Path:
    """Makes `target` once. It appears whole or not at all."""
    with exclusive(target, f"converting {target.name}"):
        if not target.exists():
            require_convertible(str(folder), quant)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                _convert(folder, Path(scratch) / target.name, quant, projector).rename(target)
    return target


def _is_bert_reranker(folder: Path) -> bool:
    """What is wrong with its configuration, the converter says."""
    with suppress(ValueError, LookupError, TypeError):
        config = json.loads(read_text(folder / "config.json"))
        one_score = len(config["id2label"]) == 1 and config.get("type_vocab_size", 2) == 2
        return one_score and "BertForSequenceClassification" in config["architectures"]
    return False


def _convert(folder: Path, file: Path, quant: str, projector: bool) -> Path:
    converter = source.obtain() / "convert_hf_to_gguf.py"
    say(f"Converting {file.name}. This is done once.")
    command = [sys.executable, *([str(BERT_RERANKERS)] if _is_bert_reranker(folder) else [])]
    command += [str(converter), str(folder), "--outfile", str(file)]
    command += [
        "--outtype",
        quant.lower() if quant in DIRECT else "auto",
        *(["--mmproj"] if projector else []),
    ]
    child.run(command, f"Converting {folder}", LIMIT_S, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    if quant in DIRECT:
        return file
    machine = detect()
    engine = build_tools(Engine(choose_cpu(machine.processor)), machine)
    quantised, threads = file.with_suffix(".quantised"), sum(len(cpu.cpus) for cpu in machine.cpus)
    say(f"Quantising it to {quant}.")
    quantiser = engine.bin / "llama-quantize"
    child.run(
        [quantiser, file, quantised, quant, str(threads)], f"Quantising to {quant}", LIMIT_S, cwd=engine.bin
    )
    return quantised
