"""The real engine and real models. They are made once, in the user's cache."""

import functools
import os
import socket
from dataclasses import replace

import pytest
from hypothesis import settings

from backends.engine.build import build_tools
from backends.engine.runtime import prepare
from backends.measure.agreement import compare, record_logits, record_reference
from backends.vendors.detection import detect
from hybrid.models import resolve
from planner.common import child
from tests.support.placing import placed
from tools.shaped.shapes import SHAPES
from tools.shaped.writer import write

os.environ["HYBRID_LEARN"] = "0"  # so that no test's requests change another's plan
# Commands look for a running server. Nothing listens on this port, which is held so that nothing can.
NO_SERVER = socket.socket()
NO_SERVER.bind(("127.0.0.1", 0))
os.environ["HYBRID_URL"] = f"http://127.0.0.1:{NO_SERVER.getsockname()[1]}"
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYBRID_TEST_PROFILE", "quick"))


@pytest.fixture(scope="session")
def runtime():
    """Without the cards of the machine that runs the tests, so that plans are the same everywhere."""
    machine = detect()
    prepared = prepare(machine.but(devices=tuple(machine.cpus)))
    build_tools(prepared.selection.engine, machine)
    return prepared


@pytest.fixture(scope="session")
def smollm():
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return resolve("ibm-granite/granite-3.1-1b-a400m-instruct:Q4_K_M")


@pytest.fixture(scope="session")
def tool_caller():
    return resolve("ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="session")
def smolvlm():
    """By name, which brings its projector."""
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """Makes a file of the named shape. All but the tiny ones are sparse."""

    @functools.cache
    def make(name, mix="Q4_K_M", **changes):
        file = tmp_path_factory.mktemp("shaped") / f"{name}-{mix}.gguf"
        return write(file, replace(SHAPES[name], **changes), mix, sparse=not name.startswith("tiny"))

    return make


@pytest.fixture(scope="session")
def model_named(request, shaped):
    """A real model by its fixture's name, or a tiny shaped one."""
    variants = {
        "tiny": lambda: shaped("tiny", mtp=True),
        "tiny-moe": lambda: shaped("tiny-moe", mtp=True),
        "tiny-fused": lambda: shaped("tiny-moe", "UD-IQ3_S", fused=True),
        "tiny-latent": lambda: shaped("tiny-latent"),
        # Its indexer drops keys within the agreement check's tokens, so each layer has a mask of its own.
        "tiny-sparse": lambda: shaped("tiny-latent", "F16", attention_gain=4, indexer_top_k=48),
        "tiny-attentive": lambda: shaped("tiny", attention_gain=16),
        "tiny-attentive-moe": lambda: shaped("tiny-moe", attention_gain=16),
        "tiny-gpt-oss": lambda: shaped("tiny-gpt-oss", "MXFP4"),
    }
    return lambda name: variants[name]() if name in variants else request.getfixturevalue(name)


@pytest.fixture(scope="session")
def exact_logits(runtime, tmp_path_factory):
    """What the unmodified engine computes with a file's weights as 32-bit floats."""

    @functools.cache
    def record(file, *arguments):
        exact = tmp_path_factory.mktemp("exact") / "model.gguf"
        command = [runtime.selection.engine.bin / "llama-quantize", "--allow-requantize", file, exact, "F32"]
        child.run(command, "Dequantising", 120)
        with placed(runtime, exact, strategy="single", cpu_domains=1, kernels=False) as launch:
            return record_logits(launch, exact.with_name("logits"), *arguments)

    return record


@pytest.fixture(scope="session")
def reference(runtime, exact_logits, tmp_path_factory):
    """What the unmodified engine computes for a file."""

    @functools.cache
    def record(file):
        with placed(runtime, file, strategy="single", cpu_domains=1, kernels=False) as launch:
            assert "GGML_BACKEND_PATH" not in launch.env
            found = record_reference(launch, tmp_path_factory.mktemp("reference") / "logits")
        if not file.name.startswith("tiny"):
            return found
        # In so few layers the engine's own paths round alike, and so understate how much it rounds.
        return replace(found, spread=compare(exact_logits(file), found.logits))

    return record


@pytest.fixture(scope="session")
def nltk_data(tmp_path_factory):
    """An empty folder in place of the sentence splitter that the accuracy harnesses would fetch."""
    folder = tmp_path_factory.mktemp("nltk")
    (folder / "tokenizers/punkt_tab").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NLTK_DATA", str(folder))
        yield folder
