"""A tiny model of every architecture: the engine's own, with weights in which a fault shows."""

import os
import re

import gguf
import numpy as np

from planner.common import child
from planner.model.gguf import ARRAY, read_header
from tests.sweep.programs import model_writer

# Every run of the tests has these. All but the last two once ended with SIGFPE on our kernels.
FAMILIES = (
    "qwen4exp", "glm5-next", "glm-dsa", "deepseek32", "deepseek41", "kimi-k3", "nemotron_h_moe",
    "granitehybrid", "mamba2", "cogvlm", "zaya1",
)  # fmt: skip
# Published models of these have experts, and the engine's tiny ones have none.
WRITTEN_DENSE = ("gemma4", "granite_swa", "granitehybrid", "jamba", "nemotron_h_moe")
# Published models of these attend to the whole context in some layers, and the engine's tiny ones in none.
ALL_WINDOWS = ("exaone4", "lfm2")
KINDS = ("floats", "quantised")
SPREAD = 0.1  # of every weight that the engine writes
# Factors near zero would mute whatever they multiply.
FACTORS = re.compile(r"norm(_\w+)?(\.weight)?$|[._]scale$|layer_output_scale")
# These do not scale their attention's scores, which would be so large that any rounding decides the result.
UNSCALED_SCORES = {"gemma3n", "gemma4"}
# Only files in floats of 8 or 4 bits have these, and the engine builds another graph with them.
SCALES = re.compile(r"(?<!gate_inp)\.(scale|input_scale|k_scale|v_scale)$")
# A table of learnt positions ends with the trained context, too soon for the check of moved sequences.
POSITION_TABLE, POSITIONS = "position_embd.weight", 1024


def written(engine, folder, pattern=""):
    """The engine's files for the architectures that the pattern finds, by names such as `llama-moe`."""

    def write(matching, **env):
        command = [model_writer(engine), "--seed", "1", "--out", folder, "--arch", matching or "."]
        child.run(command, "Writing the tiny models", 600, cwd=engine.bin, env=os.environ | env)

    if names := [name for name in WRITTEN_DENSE if re.search(pattern, name)]:
        write(f"^({'|'.join(names)})$", WITH_EXPERTS="1")
    for name in names:
        (folder / f"{name}-dense.gguf").rename(folder / f"{name}-moe.gguf")
    write(pattern)
    # The engine's server has no encoder pass, so T5 is refused.
    return {file.stem: file for file in sorted(folder.glob("*.gguf")) if file.stem != "t5-dense"}


def in_floats(file, target, scales=True):
    """With factors near one, and matrices that keep the size of their inputs."""
    header = read_header(file, whole=["tokenizer.ggml.tokens"])
    architecture = header.metadata["general.architecture"]
    writer, layers = gguf.GGUFWriter(target, architecture), header.metadata[f"{architecture}.block_count"]
    # The engine's Qwen3 has one KV head, unlike any that is published, and `tp` cannot slice its norm.
    doubled = {"qwen3.attention.head_count_kv": 2} if architecture == "qwen3" else {}
    has_table = any(tensor.name == POSITION_TABLE for tensor in header.tensors)
    longer = {f"{architecture}.context_length": POSITIONS} if has_table else {}
    for key, value in (header.metadata | doubled | longer).items():
        if architecture in ALL_WINDOWS and "sliding_window" in key:
            continue
        kinds = [gguf.GGUFValueType(kind) for kind in header.types[key]]
        if key != "general.architecture" and (kinds[0] != ARRAY or (value and isinstance(value, tuple))):
            writer.add_key_value(key, value, *kinds)
    for tensor in header.tensors:
        # A model that loops over its layers is given scales for more layers than it has.
        block = re.match(r"blk\.(\d+)", tensor.name)
        if (SCALES.search(tensor.name) and not scales) or (block and int(block[1]) >= layers):
            continue
        kind = {"F32": np.float32, "F16": np.float16, "I32": np.int32}[tensor.type]
        start = header.data_start + tensor.offset
        values = np.fromfile(file, kind, np.prod(tensor.shape), offset=start).reshape(tensor.shape[::-1])
        if FACTORS.search(tensor.name):
            values += 0.1 if architecture in UNSCALED_SCORES and "attn_q_norm" in tensor.name else 1
        elif values.ndim > 1 and tensor.name.endswith(".weight") and "embd" not in tensor.name:
            values *= tensor.shape[0] ** -0.5 / SPREAD
        if doubled and re.search(r"attn_[kv]\.(weight|bias)", tensor.name):
            values = np.concatenate([values, values[::-1]])
        if tensor.name == POSITION_TABLE:
            values = np.resize(values, (POSITIONS, values.shape[1]))
        writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantised(engine, file, target):
    """In Q4_K_M, but for the rows that `tp` slices, which must be more than one block."""
    floats = in_floats(file, target.with_suffix(".floats"), scales=False)
    types = ("norm=f32", "(attn_output|ffn_down|ssm_out)=q4_0")
    options = [word for each in types for word in ("--tensor-type", each)]
    command = [engine.bin / "llama-quantize", *options, floats, target, "Q4_K_M", "1"]
    child.run(command, "Quantising", 600, cwd=engine.bin)
    floats.unlink()
    return target


def dequantised(engine, file, target):
    command = [engine.bin / "llama-quantize", "--allow-requantize", file, target, "F32", "1"]
    child.run(command, "Dequantising", 600, cwd=engine.bin)
    return target
