"""What a divided KV cache reuses, from a slot, from memory or from the disk, is what it would compute."""

import functools
from dataclasses import dataclass, replace
from statistics import fmean

import pytest

from hybrid.evaluate.dialects import CHAT_API, Turn
from tests.support import native
from tests.support.conversations import QWEN, going_on, working
from tests.support.four_cards import CARDS, COMMAND
from tests.support.serving import eventually, serve
from tools.shaped.scripted import template_file

COMMON = ("--ctx", 4096, "--micro-batch", 256, "--speculate", "off")
COMMON += ("--chat-template", template_file(QWEN.template))
OPENING, MAIN = working("main", 700, 500)
DIALOGUES = {
    "from the disk": MAIN,
    "same slot": going_on(MAIN),
    "copied slot": replace(OPENING, turns=(Turn("user", "Another."),)),
    "parked in memory": going_on(going_on(MAIN)),
}
SMALL = {"hidden": 256, "ffn": 256, "head_size": 64, "attention_gain": 16}
KINDS = {
    "grouped-query": ("tiny", {**SMALL, "architecture": "llama"}),
    "latent": ("tiny-latent", {"attention_gain": 16}),
    "delta-net": ("tiny", {**SMALL, "delta_value_heads": 2, "delta_key_heads": 2}),
}
# Of the mean difference in log-probabilities. Rounding gives under 0.001, and a lost part over 0.03.
# That holds while the latent shape's indexer takes every key, so the prompts stay under 2,048 tokens.
LIMIT = 0.005


@dataclass
class Answer:
    computed: int
    logprobs: dict

    def distance(self, other):
        shared = self.logprobs.keys() & other.logprobs.keys()
        return fmean(abs(self.logprobs[token] - other.logprobs[token]) for token in shared)


def ask(server, dialogue, **options):
    letter = {"65": 100}  # half a character would come with no probabilities
    body = CHAT_API.body(dialogue, 1, logprobs=True, top_logprobs=20, logit_bias=letter, **options)
    status, answer = server.call(CHAT_API.path, body)
    assert status == 200, answer
    likeliest = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return Answer(answer["timings"]["prompt_n"], {each["id"]: each["logprob"] for each in likeliest})


@pytest.fixture(scope="module")
def undivided(shaped):
    """A model, and its answers from one whole cache with nothing reused."""

    @functools.cache
    def made(kind):
        shape, changes = KINDS[kind]
        file = shaped(shape, "F16", **changes)  # quantised products round more than a lost part changes
        with serve(file, *COMMON, "--devices", "cpu:0", "--parallel", 1) as server:
            return file, {key: ask(server, each, cache_prompt=False) for key, each in DIALOGUES.items()}

    return made


def reusing(file, devices, options, folder, env):
    """The answers of a server that reuses a slot, copies one and parks one, and of its successor."""
    arguments = (file, *COMMON, "--devices", ",".join(devices), "--split", ",".join("1" * len(devices)))
    arguments += ("--context-parallel", len(devices), "--parallel", 2, *options)
    arguments += ("--disk-cache", "200MiB", "--disk-cache-dir", folder)
    answers = {}
    with serve(*arguments, env=env, command=COMMAND) as server:
        assert ask(server, MAIN).computed > 1200
        eventually(lambda: server.call("/status")[1]["disk_cache"]["saved"])
        for key in ("same slot", "copied slot"):
            answers[key] = ask(server, DIALOGUES[key])
        for side in "ab":  # longer than the main conversation, which so gives up its slot
            ask(server, working(side, 2600, 0)[0])
        answers["parked in memory"] = ask(server, DIALOGUES["parked in memory"])
        status = server.call("/status")[1]
        assert status["restarts"] == status["disk_cache"]["restored"] == 0
        assert server.call("/plan")[1]["context_devices"] == list(devices)
        server.process.kill()
    with serve(*arguments, env=env, command=COMMAND) as server:
        answers["from the disk"] = ask(server, MAIN)
        assert server.call("/status")[1]["disk_cache"]["restored"] == 1
    return answers


@pytest.mark.parametrize(
    ("kind", "devices", "options"),
    [
        pytest.param("grouped-query", CARDS[:3], ("--strategy", "pp"), marks=pytest.mark.slow),
        pytest.param("latent", CARDS, ("--strategy", "pp"), marks=pytest.mark.slow),
        ("delta-net", CARDS[:2], ("--strategy", "tp")),
        pytest.param(
            "latent", ("cpu:0", "cpu:1"), ("--strategy", "pp", "--cpu-domains", 2), marks=pytest.mark.slow
        ),
        pytest.param(
            "delta-net",
            ("cpu:0", "cpu:1", "cpu:2"),
            ("--strategy", "pp", "--cpu-domains", 3),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_reuse_changes_no_answer(four_card_box, undivided, tmp_path, kind, devices, options):
    file, expected = undivided(kind)
    found = reusing(file, devices, options, tmp_path, four_card_box[1] | {"STAND_IN_LAZY": "1"})
    for key, answer in found.items():
        assert answer.computed < 200 and answer.distance(expected[key]) < LIMIT, key


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_part_that_is_not_restored_shows(runtime, four_card_box, undivided, tmp_path, kind):
    file, expected = undivided(kind)
    engine = runtime.selection.engine
    faulty = native.module(engine, "skip_restore.cpp", tmp_path / "faulty.so", f"-Wl,-rpath,{engine.bin}")
    env = four_card_box[1] | {"LD_PRELOAD": str(faulty)}
    found = reusing(file, CARDS, ("--strategy", "pp"), tmp_path, env)
    shows = {key for key, answer in found.items() if answer.distance(expected[key]) > LIMIT}
    assert shows == {"copied slot", "parked in memory", "from the disk"}
