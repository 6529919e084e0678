"""The gate's check that every card works, on stand-in cards."""

import subprocess
from dataclasses import replace

import pytest

from backends.launch import engine_process
from backends.measure.timing import time_request
from hybrid.cert.server import Server
from hybrid.evaluate.e2e.check import Failed
from planner.common import child
from tests.support.four_cards import COMMAND
from tests.support.placing import placed

BOTH = ("cuda:0", "cuda:1")


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "tp"},
        {"strategy": "pp", "isolate": ("cuda:1",)},
        {"strategy": "overlay", "experts": "spread", "lead": ("cuda:0",)},
    ],
    ids=lambda options: options["strategy"],
)
def test_every_card_is_counted_however_its_work_reaches_it(on_cards, options):
    runtime, file, _ = on_cards("tiny-moe")
    with (
        placed(runtime, file, devices=BOTH, split=(1, 1), speculation="off", **options) as launch,
        engine_process.start(launch, engine_process.Options("model")) as engine,
    ):
        engine.wait_until_ready()
        loaded = engine.graphs()
        time_request(engine, 8, 4)
        assert all(engine.graphs()[card] > loaded[card] for card in BOTH)


def test_a_card_that_is_given_nothing_is_not_counted(on_cards):
    runtime, file, _ = on_cards("tiny")
    with placed(runtime, file, strategy="pp", devices=BOTH, split=(1, 1), speculation="off") as launch:
        lopsided = replace(launch, placement_arguments=[*launch.placement_arguments, "--tensor-split", "1,0"])
        with engine_process.start(lopsided, engine_process.Options("model")) as engine:
            engine.wait_until_ready()
            time_request(engine, 8, 4)
            assert engine.graphs()["cuda:0"] > engine.graphs()["cuda:1"] == 0


def test_an_idle_card_fails_the_gate(on_cards):
    _, file, _ = on_cards("tiny")
    options = ["--devices", "cuda:0", "--ctx", "512", "--port", "0", "--disk-cache", "0"]
    with child.running([*COMMAND, "serve", file, *options], stderr=subprocess.STDOUT) as process:
        server = Server(process, "")
        loaded = server.plan()
        with pytest.raises(Failed, match="cuda:0 has computed nothing"):
            server.devices_did_work(loaded)
        server.client.call("/v1/completions", {"prompt": [300, 301], "max_tokens": 4, "ignore_eos": True})
        assert server.devices_did_work(loaded).endswith("graphs")
