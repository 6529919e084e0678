"""A card that has fallen back on Vulkan, as a stand-in whose driver has faults."""

import os

import pytest

from backends.engine.runtime import prepare
from backends.measure import kept_rates
from hybrid import doctor
from planner.plan.request import Request
from planner.search.devices import usable_devices
from tests.support import machines
from tests.support.cards import with_stand_ins
from tests.support.placing import assert_agrees, placed


@pytest.fixture(scope="module")
def box(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("box")
    tree = machines.Tree(folder / "root").processor("Ryzen", machines.AVX2, 6, 32)
    tree.amd(0x09, "MI50", 90006, 32, [(4, 16), (4, 16)])
    return with_stand_ins(runtime, folder, tree, vulkan=True)


@pytest.fixture
def machine_lacking(box, monkeypatch):
    def machine(kernel):
        for variable, value in {**box[1], "STAND_IN_BROKEN": "Vulkan", "STAND_IN_KERNEL": kernel}.items():
            monkeypatch.setitem(os.environ, variable, value)
        return box[0]

    return machine


def levels(machine):
    return [
        finding.level
        for finding in doctor.examine(machine)
        if finding.subject == "rocm:0" and "runs on Vulkan" not in finding.text
    ]


def test_it_serves_without_cooperative_matrices_that_are_wrong(machine_lacking, model_named, reference):
    expected = reference(file := model_named("tiny"))
    runtime = prepare(machine := machine_lacking("coopmat"))
    assert "rocm:0 runs without cooperative matrices" in runtime.selection.notes[-1]
    with placed(runtime, file, devices=("rocm:0",)) as launch:
        assert launch.names == {"rocm:0": "Vulkan0"}
        assert_agrees(launch, expected)
    assert levels(machine) == ["warning", "ok"]


def test_a_sound_driver_keeps_them_and_has_rates_of_its_own(machine_lacking):
    sound, faulty = (prepare(machine_lacking(kernel)) for kernel in ("none", "coopmat"))
    assert "GGML_VK_DISABLE_COOPMAT" not in sound.view(["rocm:0"]).env
    (card,) = (device for device in usable_devices(sound.machine, Request()) if not device.is_cpu)
    assert len({kept_rates.identity(each.selection, card, True) for each in (sound, faulty)}) == 2


def test_another_fault_still_leaves_the_card_out(machine_lacking):
    runtime = prepare(machine := machine_lacking("q4_K"))
    assert "failed the vulkan backend's self-test" in runtime.machine.gpus[0].unusable.cause
    assert not runtime.selection.notes and levels(machine) == ["problem"]
