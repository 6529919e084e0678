"""Fills a shape with random blocks of the right types, and writes it."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from tools.shaped.families import metadata, tensors
from tools.shaped.families.parts import Role
from tools.shaped.shapes import Shape

Array = np.ndarray[Any, Any]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How byte-level BPE spells each byte.
BYTE_TOKENS = {byte: chr(byte) for byte in VISIBLE_BYTES} | {
    byte: chr(256 + n) for n, byte in enumerate(byte for byte in range(256) if byte not in VISIBLE_BYTES)
}
# Byte offset of a block's f16 scale. Any value of its other bytes is valid.
SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208} | dict.fromkeys(
    ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XXS"), 0
)
HAS_MINIMUM = {"Q2_K", "Q4_K", "Q5_K"}
# A mix gives each matrix the type of the first pattern that matches its name. The first three
# follow published files.
MIXES = {
    "UD-IQ3_S": {r"(gate|up)_exps": "IQ2_S", r"down_exps": "IQ3_S", "": "Q6_K"},
    "Q4_K_M": {r"^output|[02468]\.(ffn_down|attn_qkv)|attn_v": "Q6_K", "": "Q4_K"},
    "IQ4_XS": {r"^output": "Q6_K", r"^token_embd": "Q4_K", r"attn_qkv|ssm_out|attn_v": "Q5_K", "": "IQ4_XS"},
    "Q8_0": {"": "Q8_0"},
    "Q4_0": {r"^output": "Q6_K", "": "Q4_0"},
    "MXFP4": {r"_exps": "MXFP4", "": "Q8_0"},
    "UD-IQ2": {r"(gate|up)_exps": "IQ2_S", r"down_exps": "IQ4_XS", "": "Q8_0"},
    "Q3_K_M": {r"^output": "Q6_K", r"ffn_down|attn_(v|qkv|output)": "Q4_K", "": "Q3_K"},
    "Q2_K": {r"^output": "Q6_K", r"attn_v": "Q4_K", r"ffn_down|attn_output": "Q3_K", "": "Q2_K"},
    "IQ2_XXS": {r"^output": "Q5_K", r"(gate|up)_exps": "IQ2_XXS", r"down_exps": "IQ3_XXS", "": "Q4_K"},
    "UD-Q4_K": {r"(gate|up)_exps": "Q4_K", r"down_exps": "Q5_K", "": "Q8_0"},
    "UD-Q5_K": {r"(gate|up)_exps": "Q5_K", r"down_exps": "Q6_K", "": "Q8_0"},
    "Q6_K": {"": "Q6_K"},
    "MXFP4-F16": {r"_exps": "MXFP4", "": "F16"},
    "F32": {"": "F32"},
    "F16": {"": "F16"},
    "BF16": {"": "BF16"},
}


def random_blocks(rng: np.random.Generator, quant: Quant, count: int, std: float) -> Array:
    """Random blocks whose values have a mean near zero and the given spread."""
    size, at = gguf.GGML_QUANT_SIZES[quant][1], SCALE_AT[quant.name]
    blocks = np.frombuffer(rng.bytes(count * size), np.uint8).reshape(count, size).copy()

    def scaled(part: Array, *fields: float) -> Array:
        raw = np.array(fields if quant.name in HAS_MINIMUM else fields[:1], np.float16).view(np.uint8)
        part[:, at : at + raw.size] = raw
        return part

    def sample(*fields: float) -> Array:
        return np.asarray(gguf.quants.dequantize(scaled(blocks[:4096].copy(), *fields), quant))

    minimum = -sample(1, 0).mean() / sample(0, 1).mean() if quant.name in HAS_MINIMUM else 0.0
    scale = std / sample(1, minimum).std()
    return scaled(blocks, scale, scale * minimum)


def add_vocabulary(w: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE with one merge, so a character of ASCII text is about one token."""
    tokens = [*BYTE_TOKENS.values(), "zq"]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tags = ["<think>", "</think>"]  # a recurrent model is rewound over these, which must be few tokens
    tokens += [f"\u0120w{i}" for i in range(size - len(tokens) - len(tags) - len(special))]
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("qwen2")
    w.add_token_list(tokens + tags + special)
    kinds = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.USER_DEFINED] * len(tags)
    w.add_token_types(kinds + [gguf.TokenType.CONTROL] * len(special))
    w.add_token_merges(["z q"])
    w.add_bos_token_id(size - 3)
    w.add_eos_token_id(size - 1)
    w.add_add_bos_token(False)
    w.add_chat_template(CHATML)


def tensor_type(name: str, shape: tuple[int, ...], role: Role, mix: Mapping[str, str]) -> Quant:
    if role != "matrix":
        return Quant.F32
    kind = next(Quant[kind] for pattern, kind in mix.items() if re.search(pattern, name))
    # As in published files, rows that are no multiple of 256 take a type with 32-value blocks.
    return Quant.Q4_0 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def values(
    rng: np.random.Generator, s: Shape, name: str, shape: tuple[int, ...], role: Role, kind: Quant
) -> Array:
    std = 1.0 if name == "token_embd.weight" else shape[-1] ** -0.5
    std *= s.attention_gain if name.endswith("attn_output.weight") else 1
    if role in ("ones", "decay"):
        return np.full(shape, 1.0 if role == "ones" else -1.0, np.float32)
    if kind.name in SCALE_AT:
        return random_blocks(rng, kind, math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0], std)
    return np.asarray(gguf.quants.quantize(rng.normal(0, std, shape).astype(np.float32), kind))


def add_metadata(w: gguf.GGUFWriter, s: Shape) -> None:
    w.add_name("shaped, random weights")
    kinds = gguf.GGUFValueType
    for name, value in metadata(s).items():
        kind = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32}.get(type(value), kinds.ARRAY)
        w.add_key_value(
            f"{s.architecture}.{name}", value, kind, kinds.UINT64 if isinstance(value, tuple) else None
        )
    add_vocabulary(w, s.vocab)


def write(path: Path, s: Shape, mix: str, sparse: bool = False) -> Path:
    rng = np.random.default_rng(0)
    w = gguf.GGUFWriter(path, s.architecture)
    add_metadata(w, s)
    typed = [
        (name, shape, role, tensor_type(name, shape, role, MIXES[mix])) for name, shape, role in tensors(s)
    ]
    total = 0
    for name, shape, _, kind in typed:
        block, size = gguf.GGML_QUANT_SIZES[kind]
        nbytes = math.prod(shape) // block * size
        w.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, raw_dtype=kind)
        total += w.ggml_pad(nbytes, w.data_alignment)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    for tensor in () if sparse else typed:
        w.write_tensor_data(values(rng, s, *tensor))
    w.close()
    if sparse:
        os.truncate(path, w.ggml_pad(path.stat().st_size, w.data_alignment) + total)
    return path
