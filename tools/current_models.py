"""Writes the list that `hybrid models recommend` ranks: python -m tools.current_models

The tensor types of most files are inferred from how such files are usually mixed. So each comes with its
published size, which the shape must give.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import gguf

from hybrid.models.current import FILE, Current, Tensors
from tools.shaped import families
from tools.shaped.shapes import SHAPES, Shape
from tools.shaped.writer import MIXES, tensor_type

TOLERANCE = 0.04  # of a published size
Mix = Mapping[str, str]
TABLE = {r"per_layer_token_embd": "IQ4_NL"}
TWO_BITS = {r"(gate|up)_exps": "IQ2_XS", r"down_exps": "IQ3_XXS"}


@dataclass(frozen=True)
class Published:
    repository: str
    shape: Shape
    files: Mapping[str, tuple[float, Mix]]
    """By quantisation: the size in GB, and the types."""
    shape_source: str


LLAMA_CPP = "https://github.com/ggml-org/llama.cpp"
CONFIGS = "https://github.com/ai-dynamo/aiconfigurator, which has a copy of its config.json"
MODELS = (
    Published(
        "ggml-org/SmolLM3-3B-GGUF",
        SHAPES["smollm3"],
        {"Q4_K_M": (1.92, {r"^token_embd|[02468]\.(ffn_down|attn_v)": "Q6_K", "": "Q4_K"})},
        "https://huggingface.co/HuggingFaceTB/SmolLM3-3B",
    ),
    Published(
        "unsloth/Qwen3.5-9B-GGUF",
        SHAPES["9b"],
        {"Q4_K_M": (5.68, MIXES["Q4_K_M"])},
        "Public load logs of llama.cpp for that file",
    ),
    Published("ggml-org/gpt-oss-20b-GGUF", SHAPES["gpt-oss-20b"], {"MXFP4": (12.1, MIXES["MXFP4"])}, CONFIGS),
    Published(
        "unsloth/Qwen3.8-27B-GGUF",
        replace(SHAPES["27b"], mtp=True),
        {"UD-IQ4_XS": (14.25, {r"^output": "Q5_K", r"ffn_gate": "IQ3_S", "": "IQ4_XS"})},
        f"{LLAMA_CPP}/pull/22673",
    ),
    Published(
        "unsloth/Qwen3.6-35B-A3B-GGUF",
        SHAPES["35b-a3b"],
        {
            "UD-IQ3_S": (13.68, MIXES["UD-IQ3_S"]),
            "UD-Q4_K_XL": (22.4, MIXES["UD-Q4_K"]),
            "Q8_0": (36.9, MIXES["Q8_0"]),
        },
        f"{LLAMA_CPP}/pull/23269",
    ),
    Published(
        "unsloth/Nemotron-3-Nano-30B-A3B-GGUF",
        SHAPES["nemotron-3-nano"],
        {"Q4_K_M": (24.6, {r"^output|[0-9]*[13579]\.ffn_down": "Q8_0", "": "Q5_0"})},
        CONFIGS,
    ),
    Published(
        "ggml-org/gpt-oss-120b-GGUF",
        SHAPES["gpt-oss-120b"],
        {"MXFP4": (63.39, MIXES["MXFP4"])},
        f"{LLAMA_CPP}/issues/15253",
    ),
    Published(
        "unsloth/Qwen3.5-122B-A10B-GGUF",
        SHAPES["122b-a10b"],
        {"Q4_K_M": (76.5, MIXES["UD-Q4_K"]), "Q8_0": (129.9, MIXES["Q8_0"])},
        CONFIGS,
    ),
    Published(
        "unsloth/Qwen3.8-Flash-Next-GGUF",
        SHAPES["flash-next"],
        {
            "UD-Q2_K_XL": (78.9, TABLE | TWO_BITS | {r"down_exps": "IQ4_NL", "": "Q6_K"}),
            "UD-Q4_K_XL": (111.3, TABLE | MIXES["UD-Q4_K"] | {r"down_exps": "Q5_1"}),
        },
        "https://github.com/ikawrakow/ik_llama.cpp/pull/2365",
    ),
    Published(
        "unsloth/DeepSeek-V4-Flash-GGUF",
        SHAPES["deepseek-v4-flash"],
        {"UD-Q4_K_XL": (155, MIXES["MXFP4"])},
        CONFIGS,
    ),
    Published(
        "unsloth/GLM-5.2-GGUF",
        SHAPES["glm-5.2"],
        {"UD-Q2_K_XL": (253.9, TWO_BITS | {"": "Q8_0"}), "UD-Q4_K_XL": (467.3, MIXES["UD-Q4_K"])},
        CONFIGS,
    ),
)


def described(model: Published) -> Current:
    layers: defaultdict[Tensors, list[int]] = defaultdict(list)
    for name, shape, role in families.tensors(model.shape):
        types = tuple(tensor_type(name, shape, role, mix).name for _, mix in model.files.values())
        *place, own = name.split(".", 2) if name.startswith("blk.") else (name,)
        layers[Tensors(name=own, shape=shape[::-1], types=types)] += map(int, place[1:])
    architecture = model.shape.architecture
    keys = families.metadata(model.shape) | {"vocab_size": model.shape.vocab}
    metadata = {f"{architecture}.{name}": value for name, value in keys.items()}
    current = Current(
        repository=model.repository,
        quantisations=tuple(model.files),
        sources=(f"https://huggingface.co/{model.repository}", model.shape_source),
        metadata={gguf.Keys.General.ARCHITECTURE: architecture, **metadata},
        tensors=tuple(tensors.but(layers=tuple(numbers)) for tensors, numbers in layers.items()),
    )
    for (name, made), (size_gb, _) in zip(current.models().items(), model.files.values(), strict=True):
        if abs(made.size_bytes / 1e9 / size_gb - 1) > TOLERANCE:
            raise SystemExit(f"{name} would have {made.size_bytes / 1e9:.1f} GB, and has {size_gb}.")
    return current


def text() -> str:
    """A line for each model."""
    lines = (
        json.dumps(described(each).model_dump(exclude_defaults=True), separators=(",", ":"))
        for each in MODELS
    )
    return "[\n" + ",\n".join(lines) + "\n]\n"


if __name__ == "__main__":
    FILE.write_text(text())
