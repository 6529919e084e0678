"""The real engine and real models. They are made once, in the user's cache."""

import functools
from dataclasses import replace

import pytest

from backends.runtime import prepare
from hybrid.models import resolve
from planner.detect import detect
from tools.shaped.shapes import SHAPES
from tools.shaped.writer import write


@pytest.fixture(scope="session")
def runtime():
    """Without the cards of the machine that runs the tests, so that plans are the same everywhere."""
    machine = detect()
    return prepare(machine.but(devices=tuple(machine.cpus)))


@pytest.fixture(scope="session")
def smollm():
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return resolve("ibm-granite/granite-3.1-1b-a400m-instruct:Q4_K_M")


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """Makes a file of the named shape. All but the tiny ones are sparse."""

    @functools.cache
    def make(name, mix="Q4_K_M", **changes):
        file = tmp_path_factory.mktemp("shaped") / f"{name}-{mix}.gguf"
        return write(file, replace(SHAPES[name], **changes), mix, sparse=not name.startswith("tiny"))

    return make
