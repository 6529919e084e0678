"""Choosing a model before it is downloaded."""

import json
from dataclasses import replace

import pytest

from hybrid.models.current import FILE
from planner.common.units import GIB
from tests.support.hub import OLD, hub_with
from tests.support.serving import cache_without_models, hybrid, serve
from tools import current_models
from tools.shaped.shapes import SHAPES
from tools.shaped.writer import write

CARD = "rtx-3090 + ryzen 7950x + {}GiB"


@pytest.fixture(scope="module")
def large(shaped):
    files = {
        f"{mix}/big-{mix}.gguf": shaped("122b-a10b", mix)
        for mix in ("Q8_0", "Q6_K", "Q4_K_M", "Q3_K_M", "Q2_K")
    }
    return files | {"big-Q5_K_M.gguf": b"<html>"}


@pytest.fixture
def hub(large, runtime, tmp_path):
    with hub_with(large) as server:
        server.env = {"HF_ENDPOINT": server.url, "HYBRID_CACHE": cache_without_models(tmp_path)}
        yield server


def plan(hub, *arguments, **options):
    return hybrid("plan", *arguments, env=hub.env, **options)


def test_headers_give_the_plan_that_the_whole_file_does(hub, large, tmp_path):
    options = ("--machine", CARD.format(192), "--json")
    distant = json.loads(plan(hub, "acme/tiny:q8_0", *options))
    local = json.loads(plan(hub, large["Q8_0/big-Q8_0.gguf"], *options))
    assert distant["model"]["size_bytes"] > 120 * GIB and distant["model"]["quantisation"] == "Q8_0"
    assert distant["model"]["identity"] == local["model"]["identity"]
    assert distant | {"model": None} == local | {"model": None}
    assert sum(hub.sent) < 6e6 and not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("memory", "best", "default"),
    [(192, "Q4_K_M", "Q4_K_M"), (40, "Q3_K_M", "Q3_K_M"), (24, "Q2_K", "Q2_K"), (8, None, "Q4_K_M")],
)
def test_the_table_marks_the_best_that_fits(hub, memory, best, default):
    table = json.loads(plan(hub, "acme/tiny", "--machine", CARD.format(memory), "--compare", "--json"))
    assert (table["best"], table["default"]) == (best and f"acme/tiny:{best}", f"acme/tiny:{default}")
    assert [each["size_bytes"] for each in table["options"]] == sorted(
        each["size_bytes"] for each in table["options"]
    )
    assert "a web page" in table["options"][0]["problem"]
    assert sum(hub.sent) < 7e6  # the vocabulary is read once


def test_the_table_on_this_machine(hub):
    lines = plan(hub, "hf.co/acme/tiny").splitlines()
    assert lines[0].split() == ["Quantisation", "Size", "Placement", "Context", "Prefill", "Decode", "Turn"]
    assert [line[2:].split()[0] for line in lines[2:7]] == ["Q2_K", "Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"]


def test_another_vocabulary_of_the_same_size_is_not_skipped(hub, large, tmp_path):
    with large["Q8_0/big-Q8_0.gguf"].open("rb") as file:
        head = file.read(2**23)
    old, new = ((len(x)).to_bytes(8, "little") + x for x in (b"<think>", b"<" + b"t" * 37 + b">"))
    with (odd := tmp_path / "odd.gguf").open("wb") as file:
        file.write(head.replace(old, new, 1))
        file.truncate(large["Q8_0/big-Q8_0.gguf"].stat().st_size + len(new) - len(old))
    hub.commits = {OLD: large | {"Q8_0/big-Q8_0.gguf": odd}}
    table = json.loads(plan(hub, "acme/tiny", "--machine", CARD.format(192), "--compare", "--json"))
    assert table["options"][-1]["quantisation"] == "Q8_0" and table["options"][-1]["fits"]


def test_serve_takes_a_smaller_file_where_the_default_does_not_fit(hub, shaped, tmp_path):
    small = write(tmp_path / "small.gguf", replace(SHAPES["tiny"], context=1024), "Q8_0")
    hub.commits = {OLD: {"m-Q4_K_M.gguf": shaped("glm-5.2"), "m-Q2_K.gguf": small}}
    with serve("acme/tiny", "--memory", "cpu:0=4GiB", env=hub.env) as server:
        assert "Q4_K_M does not fit in this machine's memory. Taking acme/tiny:Q2_K" in server.log
        assert server.log.index("Taking") < server.log.index("Model   m-Q2_K")
    hub.commits[OLD]["m-Q4_K_M.gguf"] = small
    assert "m-Q2_K" in hybrid("models", "pull", "acme/tiny", env=hub.env)  # a name keeps its meaning
    hybrid("models", "rm", "acme/tiny", env=hub.env)
    assert "m-Q4_K_M" in hybrid("models", "pull", "acme/tiny", env=hub.env)


def test_recommend_ranks_by_fit_and_time_without_the_network(shaped):
    machine = ("--machine", CARD.format(64), "--json")
    ranked = json.loads(hybrid("models", "recommend", *machine, env={"HF_HUB_OFFLINE": "1"}))["options"]
    keys = [(not each["fits"], each["plan"]["predicted"]["workload_s"]) for each in ranked]
    assert keys == sorted(keys) and ranked[0]["fits"] and not ranked[-1]["fits"]
    listed = next(each["plan"] for each in ranked if "gpt-oss-120b" in each["name"])
    of_file = json.loads(hybrid("plan", shaped("gpt-oss-120b", "MXFP4"), *machine))
    assert listed["predicted"] == of_file["predicted"]


def test_the_list_is_what_its_tool_writes():
    assert FILE.read_text() == current_models.text()
