from pathlib import Path

import pytest

from planner.common.errors import HybridError
from planner.common.units import GIB
from planner.hardware import processors
from planner.hardware.machine_file import machine_from, read_machine
from planner.hardware.processors import known_processors
from planner.hardware.specifications import card_named, known_cards, peaks
from tests.support import machines
from tools.published import MACHINES

CPU = 'schema = 1\n[[devices]]\nkind = "cpu"\nmemory_gib = 32\ncores = 8\n'


def read(tmp_path, content):
    file = tmp_path / "machine.toml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_machine(file)


def test_a_file_as_windows_saves_it(tmp_path):
    clean = (MACHINES / "dual-xeon-mixed.toml").read_text()
    typed = clean.replace('"cuda"', '" CUDA"').replace('"avx512"', '"AVX512"').replace("\n", " \r\n\r\n")
    machine = read(tmp_path, b"\xef\xbb\xbf" + typed.encode())
    assert machine == read(tmp_path, clean)
    assert [device.id for device in machine.devices][1:5] == ["cpu:1", "cuda:0", "cuda:1", "rocm:0"]


def test_a_named_card_takes_the_tables_figures(tmp_path):
    named = read(tmp_path, CPU + '[[devices]]\nkind = "cuda"\nname = "geforce rtx3090"').gpus[0]
    stated = read_machine(MACHINES / "dual-xeon-mixed.toml").gpus[0]
    assert named.memory_bytes == 24 * GIB and peaks(named).read_bytes_s == peaks(stated).read_bytes_s
    assert card_named("NVIDIA GeForce RTX 4090 Laptop GPU") is None and card_named("Arc Pro B600") is None
    assert card_named("Intel(R) Arc(TM) Pro B60 Graphics") == known_cards()["Arc Pro B60"]


def test_what_devices_prints_is_a_machine_file(tmp_path):
    machine = machines.dual_xeon_mixed(tmp_path / "root").detect()
    assert read(tmp_path, machine.model_dump_json()) == machine


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CPU.replace("memory_gib", "memory_gb"), r"devices\[1\].memory_gb: there is no such field"),
        (CPU.replace("32", '"32 GB"'), r"devices\[1\].memory_gib: .*number, not '32 GB'"),
        (CPU.replace("32", "-1"), "greater than 0"),
        (CPU.replace("32", "nan"), "memory_gib"),
        (CPU.replace("32", "32,5"), "not valid TOML.*line 4"),
        (CPU.replace('"cpu"', '"tpu"'), r"kind: .*'cpu', 'cuda', 'rocm' or 'xpu'"),
        (CPU.replace("cores = 8", ""), "device 1 is a CPU, and needs cores"),
        (CPU.replace("schema = 1", "schema = 2"), "schema 2, and this release reads 1"),
        (CPU.replace("schema = 1", ""), "schema: it is missing"),
        (CPU + "count = 1000000", "count: .*256"),
        (
            CPU + '[[devices]]\nkind = "cuda"\nname = "GTX 9"\nmemory_gib = 8',
            "device 2 needs bandwidth_gb_s, int8_tops",
        ),
        (CPU + '[[devices]]\nkind = "cuda"\nname = "MI50"', "MI50 is a rocm card"),
        ('schema = 1\n[[devices]]\nkind = "rocm"\nname = "MI50"', "has no CPU"),
        (CPU.encode("utf-16"), "not UTF-8"),
        ('{"schema": 1, "devices": []}', "processor: it is missing"),
        (
            'schema = 1\n[[devices]]\nkind = "cpu"\nmemory_gib = inf',
            "memory_gib: Input should be a finite number",
        ),
        ("{", "not valid JSON"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_mistakes_get_the_field_and_the_cause(tmp_path, content, cause):
    with pytest.raises(HybridError, match=cause):
        read(tmp_path, content)


def test_an_id_must_start_with_its_kind(tmp_path):
    renamed = read(tmp_path, CPU).model_dump_json().replace("cpu:0", "socket0")
    with pytest.raises(HybridError, match="a cpu device with the id 'socket0'"):
        read(tmp_path, renamed)


def test_each_card_is_found_by_its_own_name():
    for name, card in known_cards().items():
        assert card_named(f"Some {name.upper()} Graphics") == card
        assert machine_from(f"{name.lower().replace(' ', '-')} + 64GB").gpus[0].name == name


@pytest.mark.parametrize(
    ("words", "cpu", "cards"),
    [
        ("2x rtx-3090 + 128GiB", (128, 8, "avx2"), [("cuda:0", 24), ("cuda:1", 24)]),
        (
            " 1 TB RAM,7900XTX+ 2 x B60 +32 Cores+AVX-512 ",
            (1024, 32, "avx512"),
            [("rocm:0", 24), ("xpu:0", 24), ("xpu:1", 24)],
        ),
        ("4060ti 8GB + 32g", (32, 8, "avx2"), [("cuda:0", 8)]),
        ("DGX Spark", (119, 8, "avx2"), [("cuda:0", 119)]),
    ],
)
def test_a_machine_in_words(words, cpu, cards):
    machine = machine_from(words)
    assert [(each.memory_bytes >> 30, each.cores, each.isa) for each in machine.cpus] == [cpu]
    assert [(each.id, each.memory_bytes >> 30) for each in machine.gpus] == cards


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("rtx-3090", "how much system memory"),
        ("rtx-3095 + 64GiB", "nor a known card"),
        ("3090 x2 + 64GiB", "nor a known card"),
        ("64GiB + 32GiB", "says again"),
        ("0x 3090 + 64GiB", "count"),
    ],
)
def test_words_that_are_no_machine(words, cause):
    with pytest.raises(HybridError, match=cause):
        machine_from(words)


@pytest.mark.parametrize(
    ("words", "name", "cores", "isa"),
    [
        ("AMD Ryzen 9 7950X3D", "Ryzen 9 7950X", [16], "avx512"),
        ("ryzen 7600", "Ryzen 5 7600", [6], "avx512"),
        ("i9-13900KF", "Core i9-13900K", [8], "avx2"),
        ("Intel(R) Xeon(R) CPU E5-2680 v4", "Xeon E5-2680 v4", [14], "avx2"),
        ("2x epyc 7702 + 32 cores", "EPYC 7702", [32, 32], "avx2"),
    ],
)
def test_a_processor_by_its_name(words, name, cores, isa):
    machine = machine_from(f"1080 ti + 7600 + {words} + 128GiB")
    assert [(cpu.name, cpu.cores, cpu.isa) for cpu in machine.cpus] == [(name, each, isa) for each in cores]
    assert sum(cpu.memory_bytes for cpu in machine.cpus) == 128 * 2**30
    assert [(gpu.name, gpu.architecture) for gpu in machine.gpus] == [
        ("GTX 1080 Ti", "sm_61"),
        ("RX 7600", "gfx1102"),
    ]


def test_every_known_processor_is_found_and_every_card_has_an_architecture(tmp_path):
    assert len(known_processors()) == (Path(processors.__file__).with_suffix(".toml")).read_text().count(
        "cores ="
    )
    for known in known_processors().values():
        assert machine_from(f"{known.name.removesuffix('+')} + 8GiB").cpus[0].name == known.name
    assert all(card.architecture for card in known_cards().values())
    (file := tmp_path / "m.toml").write_text(
        'schema = 1\n[[devices]]\nkind = "cpu"\nname = "EPYC 9654"\nmemory_gib = 8'
    )
    assert read_machine(file).cpus[0].bandwidth_gb_s == 460.8
