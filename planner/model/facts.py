"""What planning needs to know of a model, read from the headers of all its shards."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planner.common.errors import HybridError
from planner.common.units import GIB
from planner.model.drafter import Drafter, read_drafter
from planner.model.engine_facts import chosen
from planner.model.gguf import Header, Tensor, read_header
from planner.model.layer import (
    EXPERT_TENSOR,
    LATENT_TENSORS,
    Layer,
    Weights,
    head_size,
    largest,
    read_layer,
    weights_of,
)
from planner.model.quantisation import quantisation_of

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
LAZY_BYTES = 4 * GIB  # the engine leaves a look-up table larger than this on disk
MAX_LAYERS = 2**12
RANK_POOLING, UNSPECIFIED_POOLING = 4, (-1, 2**32 - 1)


@dataclass(frozen=True)
class Scoring:
    sigmoid: bool
    """The engine's score is a logit, and the model's authors give a probability."""
    twin: str | None
    """How a document's tokens are spelled: see backends/engine/bert_rerankers.py."""


@dataclass(frozen=True)
class Model:
    files: tuple[Path, ...]
    name: str
    architecture: str
    size_bytes: int
    main_type: str
    """The tensor type that holds the most bytes."""
    layers: tuple[Layer, ...]
    """The MTP layers included, last."""
    mtp_layers: int
    input_bytes: int
    """Embedding tables, which stay with the host CPU."""
    head_bytes: int
    head: Weights
    tied_head: bool
    """The head is the embedding table. The engine gives all of it to every tensor-parallel rank."""
    hidden: int
    feed_forward: int
    head_size: int
    heads: int
    kv_heads: int
    vocabulary: int
    trained_context: int
    experts: int
    experts_used: int
    expert_width: int
    expert_biases: bool
    sliding_window: bool
    has_chat_template: bool
    has_pooling: bool
    embeds: bool
    """It is an embedding model."""
    long_rope: bool = False
    """Its RoPE frequencies depend on the context that it is run with."""
    unscaled_context: int = 0
    """The length that a YaRN scale multiplies. 0 if YaRN does not apply to it."""
    scoring: Scoring | None = None
    """Of a reranker, which counts as an embedding model too."""
    parameters: int = 0
    has_indexer: bool = False
    """It scores or compresses all the cached keys, and attends to only some."""
    value_size: int = 0
    """The width of a head's values, where `head_size` is that of its keys."""
    largest_experts_bytes: int = 0
    """Of one tensor."""
    lazy_bytes: int = 0
    """Look-up tables that stay in the file, from which a token reads a few rows."""
    is_latent: bool = False
    """Its cached values are a part of its cached keys."""
    streams: int = 1
    """Hyper-connections carry so many residual streams from layer to layer."""
    drafter: Drafter | None = None
    quantisation: str = ""

    @property
    def identity(self) -> str:
        """The same for copies of one file under any name. Reading the weights would take too long."""
        shape = (self.architecture, self.size_bytes, self.layers, self.head, self.vocabulary)
        return hashlib.sha256(repr(shape).encode()).hexdigest()[:16]


def shards(path: Path) -> list[Path]:
    """All the files of the model that `path` is any shard of."""
    if not (part := SHARD.fullmatch(path.name)):
        return [path]
    names = (
        f"{part['stem']}-{n + 1:05}-of-{part['count']}{part['suffix']}" for n in range(int(part["count"]))
    )
    return [path.with_name(name) for name in names] or [path]


def name_of(path: Path) -> str:
    return shard["stem"] if (shard := SHARD.fullmatch(path.name)) else path.name.removesuffix(".gguf")


def read_model(path: Path) -> Model:
    return model_of(_read_shards(path))


def model_of(headers: list[Header]) -> Model:
    first = headers[0]
    tensors = [tensor for header in headers for tensor in header.tensors]
    _require_language_model(first, tensors)
    try:
        return _facts(headers, tensors)
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise HybridError(
            f"{first.path} has missing or invalid metadata: {error}.", "Convert or download the model again."
        ) from error


def require_projector(path: Path) -> None:
    if read_header(path).metadata.get("general.architecture") != "clip":
        raise HybridError(f"{path} is not a projector.", "--mmproj takes the model's mmproj-*.gguf file.")


def _read_shards(path: Path) -> list[Header]:
    given = read_header(path)
    files = shards(path)
    if missing := [file.name for file in files if not file.exists()]:
        raise HybridError(
            f"{path} is one of {len(files)} shards, and these are missing: {', '.join(missing[:8])}.",
            f"Download every shard into {path.parent}.",
        )
    headers = [given if file == path else read_header(file) for file in files]
    for number, header in enumerate(headers):
        stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if stated != (number, len(files)):
            raise HybridError(
                f"{header.path} is not what its name says: its header calls it part {stated[0]!r} "
                f"(counting from 0) of {stated[1]!r}.",
                "Keep the shards' own names (NAME-00001-of-0000N.gguf) in one folder, and do not join them.",
            )
    found = sum(len(header.tensors) for header in headers)
    if (expected := headers[0].metadata.get("split.tensors.count", found)) != found:
        raise HybridError(
            f"The shards of {files[0]} hold {found} tensors, not {expected}: they are from different models.",
            "Download them all again from one place.",
        )
    return headers


def _require_language_model(header: Header, tensors: list[Tensor]) -> None:
    architecture, kind = (header.metadata.get(f"general.{key}") for key in ("architecture", "type"))
    give_model = "Give the language model's own GGUF."
    if architecture == "clip":
        what, remedy = (
            "a projector for images or audio",
            "Give the language model, and this file as --mmproj.",
        )
    elif kind in ("adapter", "imatrix"):
        what = "a LoRA adapter" if kind == "adapter" else "an importance matrix"
        remedy = "Give the language model, and this file as --lora." if kind == "adapter" else give_model
    elif not tensors:
        what, remedy = "a GGUF with no weights in it", give_model
    elif architecture is None:
        what, remedy = "a GGUF that names no architecture", give_model
    elif architecture not in chosen().architectures:
        what = f"a model of the architecture {str(architecture)[:80]!r}, which the engine lacks"
        remedy = "Get a llama.cpp that has it, and run `hybrid engine build --source DIR`."
    elif any(tensor.name.startswith("dec.blk.") for tensor in tensors):
        # The engine's server would run the decoder without ever giving the prompt to the encoder.
        what, remedy = "an encoder-decoder model, which the engine cannot serve", "Choose another model."
    else:
        return
    raise HybridError(f"{header.path} is {what}.", remedy)


def _facts(headers: list[Header], tensors: list[Tensor]) -> Model:
    metadata, path = headers[0].metadata, headers[0].path
    architecture = metadata["general.architecture"]
    keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if not 0 < keys["block_count"] <= MAX_LAYERS:
        raise ValueError(f"block_count is {keys['block_count']:,}, and the limit is {MAX_LAYERS:,}")
    blocks: list[list[Tensor]] = [[] for _ in range(keys["block_count"])]
    rest: dict[str, int] = {}
    types: Counter[str] = Counter()
    for tensor in tensors:
        types[tensor.type] += tensor.size_bytes
        if block := re.match(r"blk\.(\d+)\.", tensor.name):
            blocks[int(block[1])].append(tensor)
        else:
            rest[tensor.name] = tensor.size_bytes
    tables = {name: size for name, size in rest.items() if "_embd." in name}
    lazy = sum(size for name, size in tables.items() if "per_layer" in name and size > LAZY_BYTES)
    tied = 0 if "output.weight" in rest else rest.get("token_embd.weight", 0)
    long_rope = any("rope_factors_long" in tensor.name for tensor in tensors)
    main_type = types.most_common(1)[0][0]
    return Model(
        files=tuple(header.path for header in headers),
        name=name_of(path),
        architecture=architecture,
        size_bytes=types.total(),
        main_type=main_type,
        layers=tuple(read_layer(keys, number, block) for number, block in enumerate(blocks)),
        mtp_layers=_mtp_layers(keys, blocks),
        input_bytes=sum(tables.values()) - lazy,
        lazy_bytes=lazy,
        head_bytes=sum(rest.values()) - sum(tables.values()) + tied,
        head=weights_of([t for t in tensors if t.name == ("token_embd.weight" if tied else "output.weight")]),
        tied_head=bool(tied),
        heads=largest(keys, "attention.head_count"),
        kv_heads=largest(keys, "attention.head_count_kv") or largest(keys, "attention.head_count"),
        expert_width=max((t.shape[0] for t in tensors if t.name.endswith("ffn_down_exps.weight")), default=0),
        expert_biases=any(tensor.name.endswith("_exps.bias") for tensor in tensors),
        hidden=int(keys["embedding_length"]),
        feed_forward=largest(keys, "feed_forward_length") or largest(keys, "expert_feed_forward_length"),
        head_size=head_size(keys, "key"),
        value_size=head_size(keys, "value"),
        largest_experts_bytes=max(
            (t.size_bytes for t in tensors if re.search(EXPERT_TENSOR, t.name)), default=0
        ),
        vocabulary=len(metadata.get("tokenizer.ggml.tokens", ())) or largest(keys, "vocab_size"),
        trained_context=int(keys["context_length"]),
        experts=largest(keys, "expert_count"),
        experts_used=largest(keys, "expert_used_count"),
        sliding_window=bool(keys.get("attention.sliding_window")),
        has_chat_template="tokenizer.chat_template" in metadata,
        has_pooling=bool(_pooling(keys)),
        embeds=bool(_pooling(keys)) or keys.get("attention.causal") is False,
        long_rope=long_rope,
        unscaled_context=0 if long_rope or "position_embd.weight" in rest else _unscaled_context(keys),
        scoring=_scoring(keys, rest),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        has_indexer=any(key.startswith(("attention.indexer.", "attention.compress_")) for key in keys),
        is_latent=any(tensor.name.endswith(LATENT_TENSORS) for tensor in tensors),
        streams=largest(keys, "hyper_connection.count") or 1,
        drafter=read_drafter(keys, rest),
        quantisation=quantisation_of(name_of(path), metadata.get("general.file_type"), main_type),
    )


def _unscaled_context(keys: dict[str, Any]) -> int:
    """YaRN would replace a linear scale that the model was trained with, and not add to it."""
    if "rope.freq_base" not in keys and "rope.dimension_count" not in keys:
        return 0
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    kind = keys.get("rope.scaling.type", "linear")
    if kind == "yarn":
        return int(keys.get("rope.scaling.original_context_length") or keys["context_length"] / factor)
    return int(keys["context_length"]) if factor == 1 or kind == "none" else 0


def _pooling(keys: dict[str, Any]) -> int:
    """0 stands for none. The engine writes "unspecified" as -1, in an unsigned field."""
    pooling = int(keys.get("pooling_type", 0))
    return 0 if pooling in UNSPECIFIED_POOLING else pooling


def _scoring(keys: dict[str, Any], tensors: Collection[str]) -> Scoring | None:
    """Older rerankers state no pooling, and are known by their head."""
    pooling, has_head = _pooling(keys), "cls.weight" in tensors or "cls.output.weight" in tensors
    if pooling != RANK_POOLING and (pooling or not has_head or keys.get("attention.causal") is not False):
        return None
    is_logit = not keys["general.architecture"].startswith("qwen3")  # there the engine takes a softmax
    return Scoring(bool(keys.get("hybrid.rerank.sigmoid", is_logit)), keys.get("hybrid.rerank.twin"))


def _mtp_layers(keys: dict[str, Any], blocks: list[list[Tensor]]) -> int:
    """Some files declare MTP layers whose tensors were left out."""
    present = any(".nextn." in tensor.name for tensor in blocks[-1])
    return min(int(keys.get("nextn_predict_layers", 0)), len(blocks) - 1) if present else 0
