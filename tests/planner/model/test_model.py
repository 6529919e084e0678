import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from planner.common.errors import HybridError
from planner.common.units import GIB, MIB
from planner.model.facts import read_model, require_projector
from planner.model.gguf import LEAST_READ_BYTES, read_header


def refusal(path):
    with pytest.raises(HybridError) as caught:
        read_model(path)
    assert path.name.split("-0000")[0] in caught.value.cause
    return str(caught.value)


def small_gguf(path, architecture="llama", tensors=3, kind=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    if kind:
        writer.add_type(kind)
    writer.add_block_count(3)
    writer.add_embedding_length(32)
    writer.add_context_length(64)
    for n in range(tensors):
        writer.add_tensor(f"blk.{n % 3}.part{n}.weight", np.zeros((4, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_real_file_reads_as_the_reference_reader_reads_it(shaped):
    file = shaped("tiny-moe", mtp=True)
    reference = [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in gguf.GGUFReader(file).tensors
    ]
    assert [(t.name, t.shape, t.type, t.size_bytes) for t in read_header(file).tensors] == reference


def test_a_130_gb_file(shaped):
    model = read_model(shaped("122b-a10b", "Q8_0"))
    assert model.size_bytes == pytest.approx(129.9e9, rel=0.002)  # the published file
    assert (model.vocabulary, model.experts, model.experts_used, len(model.layers)) == (248_320, 256, 8, 48)
    assert [layer.kv_values for layer in model.layers[:4]] == [0, 0, 0, 2 * 2 * 256]
    assert [bool(layer.state_bytes) for layer in model.layers[:4]] == [True, True, True, False]


def test_a_table_that_stays_on_disk_is_not_counted(shaped):
    model = read_model(shaped("flash-next"))
    assert model.input_bytes < GIB and model.size_bytes > 90 * GIB


def test_real_models(smollm, granite):
    dense, moe = read_model(smollm), read_model(granite)
    assert (dense.architecture, len(dense.layers), dense.layers[0].kv_values, dense.experts) == (
        "llama",
        30,
        384,
        0,
    )
    assert dense.head_bytes >= dense.input_bytes > 20 * MIB  # its head is its embedding table
    assert (len(moe.layers), moe.experts, moe.experts_used, moe.main_type) == (24, 32, 8, "Q4_K")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "web page"),
        (b'{"error": "Invalid username"}', "JSON text"),
        (b"Entry not found", "starts with b'Entry not found'"),
        (struct.pack("<Q", 123) + b'{"__metadata__":', "safetensors"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"\0" * 4096, "never finished"),
        (b"GGUF", "cut off"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 1, 1), "version 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_under_the_name(tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "clip"}, "--mmproj"),
        ({"architecture": "llama9"}, "'llama9', which the engine lacks"),
        ({"kind": "adapter"}, "LoRA adapter"),
        ({"tensors": 0}, "no weights"),
    ],
)
def test_ggufs_that_are_no_model(tmp_path, options, cause):
    assert cause in refusal(small_gguf(tmp_path / "model.gguf", **options))


def test_a_model_is_no_projector(shaped):
    with pytest.raises(HybridError, match="not a projector"):
        require_projector(shaped("tiny"))


def test_a_cut_at_any_byte_is_noticed(tmp_path):
    whole = small_gguf(tmp_path / "whole.gguf").read_bytes()
    for length in range(4, len(whole), 7):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        assert "cut off" in refusal(tmp_path / "cut.gguf")


def test_damage_never_gives_another_error(tmp_path, shaped):
    rng, whole, file = random.Random(0), shaped("tiny").read_bytes(), tmp_path / "damaged.gguf"
    file.write_bytes(whole)
    refused = 0
    for _ in range(400):
        at = rng.choice([rng.randrange(1200), rng.randrange(24_000)])
        with file.open("r+b") as opened:
            opened.write(whole[:at] + rng.randbytes(2) + whole[at + 2 : 25_000])
        try:
            read_model(file)
        except HybridError:
            refused += 1
    assert refused > 100


def key(kind, rest):
    return struct.pack("<IQQ", 3, 0, 1) + struct.pack("<Q", 1) + b"k" + struct.pack("<I", kind) + rest


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<IQQ", 3, 2**40, 0),
        struct.pack("<IQQ", 3, 0, 2**33),
        key(8, struct.pack("<Q", 2**34)),
        key(9, struct.pack("<IQ", 8, 2**30)),
        key(9, struct.pack("<IQ", 10, 2**30)),
        struct.pack("<IQQQ", 3, 1, 0, 0) + struct.pack("<I", 2**31),
    ],
    ids=["tensors", "keys", "string", "strings", "numbers", "dimensions"],
)
def test_absurd_counts_are_refused_without_allocating(tmp_path, header):
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(b"GGUF" + header)
        file.truncate(100 * GIB)
    tracemalloc.start()
    try:
        assert "damaged header" in refusal(tmp_path / "huge.gguf")
        assert tracemalloc.get_traced_memory()[1] < LEAST_READ_BYTES + MIB // 8
    finally:
        tracemalloc.stop()


def test_shards(tmp_path):
    small_gguf(tmp_path / "big.gguf", tensors=6, split_max_tensors=2)
    files = sorted(tmp_path.iterdir())
    model = read_model(files[1])
    assert (model.files, model.name, model.size_bytes) == (tuple(files), "big", 6 * 512)
    assert "is not what its name says" in refusal(files[2].rename(tmp_path / "renamed.gguf"))
    assert "missing: big-00003-of-00003.gguf" in refusal(files[0])
    files[2].write_bytes(files[1].read_bytes())
    assert "big-00003-of-00003.gguf is not what its name says" in refusal(files[0])
