"""A seeded sample of the sweep. `make sweep` runs all of it."""

import random

import pytest

from planner.model.engine_facts import EVEN_MICRO_BATCHES
from planner.plan import features
from tests.support.placing import plan_for
from tests.sweep import models
from tests.sweep.__main__ import passed
from tests.sweep.cases import CASES, Outcome, sweeping
from tests.sweep.models import FAMILIES

OTHERS = random.Random(27).sample(sorted(features.checked().keys() - {*FAMILIES}), 8)
MOVED = sorted({*FAMILIES, *OTHERS, "gpt2"})  # gpt2 has a table of learnt positions
SPLITS_EACH = 4


@pytest.fixture(scope="module")
def sweep(runtime, written, tmp_path_factory):
    for architecture in (*MOVED, *EVEN_MICRO_BATCHES, "refact"):  # while there is a compiler
        written(architecture)
    with sweeping(runtime, tmp_path_factory.mktemp("sweep")) as found:
        yield found


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.parametrize("architecture", [*FAMILIES, *OTHERS])
def test_an_architecture_agrees_wherever_it_is_allowed(sweep, written, architecture, kind):
    others = random.Random(architecture + kind).sample([*CASES][1:], len(CASES) - 1)
    outcomes = sweep.outcomes(written(architecture), kind, ["single", *others], most=1 + SPLITS_EACH)
    assert len(outcomes) == 1 + SPLITS_EACH and outcomes[0].case == "single"
    assert not [each for each in outcomes if each.failure]


@pytest.mark.parametrize("architecture", MOVED)
def test_a_sequence_that_is_moved_goes_on_as_before(sweep, written, architecture):
    assert not [each for each in sweep.moved(written(architecture)) if each.failure]


@pytest.mark.parametrize("architecture", sorted(EVEN_MICRO_BATCHES))
def test_slots_need_not_divide_the_micro_batch(sweep, written, architecture):
    plan = plan_for(
        sweep.on_cpus, written(architecture), strategy="single", cpu_domains=1, slots=3, context=256
    )
    assert (plan.slots, plan.micro_batch) == (3, 258)  # and the engine's dry run has passed


def test_the_sweep_fails_what_the_table_leaves_out(sweep, written, monkeypatch):
    """The engine gives each rank the ALiBi slopes of the first heads, and we do not claim such attention."""
    cases = ["pp on domains", "tp on domains", "context on domains"]
    assert [each.case for each in sweep.outcomes(written("refact"), "floats", cases)] == cases[:1]
    monkeypatch.setattr(features, "allowed", lambda architecture: frozenset(features.NAMES))
    pp, tp, context = outcomes = sweep.outcomes(written("refact"), "floats", cases)
    assert not pp.failure and tp.distance > 0.1 and "the divided cache is copied" in context.failure
    assert passed(outcomes) == {"pp"}


def test_a_failure_costs_only_the_feature_that_caused_it():
    def outcome(*used, failure=None):
        return Outcome("", frozenset(used), None, failure)

    alone = [outcome("pp"), outcome("spread"), outcome("pp", "context")]
    assert passed([*alone, outcome("tp", failure="x"), outcome("tp", "spread", failure="x")]) == {
        "pp", "spread", "context",
    }  # fmt: skip
    assert passed([*alone, outcome("tp"), outcome("tp", "context", failure="x")]) == {"pp", "spread", "tp"}
