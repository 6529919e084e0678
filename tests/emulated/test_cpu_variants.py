"""The wheel's and the AVX512 image's CPU variants, each on an emulated processor that it is for."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from backends.measure.agreement import Agreement
from tests.emulated import bochs
from tests.support import placing

WHEEL, IMAGE = os.environ.get("HYBRID_TEST_WHEEL"), "hybrid:avx512"
pytestmark = pytest.mark.skipif(WHEEL is None, reason="`make emulated` runs these")
GUEST = Path(__file__).with_name("guest")
PROCESSORS = {
    "avx512-vbmi-vnni-bf16": "model=sapphire_rapids",
    "avx512-vbmi-vnni": "model=corei7_icelake_u",
    "avx512-vnni-bf16": 'model=sapphire_rapids, exclude_features="avx512vbmi,avx512vbmi2"',
    "avx512-vnni": 'model=corei7_icelake_u, exclude_features="avx512vbmi,avx512vbmi2"',
    "avx512": "model=corei7_skylake_x",
    "avx2-avxvnni": "model=arrow_lake",
}
SMALL = {"hidden": 256, "ffn": 512, "head_size": 128}
MODELS = {"dense": ("tiny", "Q4_K_M"), "moe": ("tiny-moe", "IQ2_XXS"), "bf16": ("tiny", "BF16")}
SINGLE = {"strategy": "single", "cpu_domains": 1}
CHECKS = {
    "divided context": ("dense", {"strategy": "tp", "cpu_domains": 2, "context_parallel": 2}),
    "our kernels": ("moe", SINGLE),
    "the engine's kernels": ("dense", {**SINGLE, "kernels": False}),
    "bf16": ("bf16", {**SINGLE, "kernels": False}),
}


@pytest.fixture(scope="module")
def models(shaped):
    return {name: shaped(*model, **SMALL, attention_gain=16) for name, model in MODELS.items()}


@pytest.fixture(scope="module")
def initrd(models, reference, tmp_path_factory):
    """The image, the wheel, and the models with what this machine's own engine computes for them."""
    root, own = bochs.install(), tmp_path_factory.mktemp("layer")
    subprocess.check_call(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", own / "wheel", WHEEL]
    )
    (check := own / "check").mkdir()
    shutil.copy(GUEST / "init", own)
    for file in (*GUEST.glob("*.py"), placing.__file__, root / "usr/bin/busybox"):
        shutil.copy(file, check)
    for name, file in models.items():
        shutil.copy(file, check / f"{name}.gguf")
        shutil.copy(reference(file).logits, check / f"{name}.logits")
    (check / "checks.json").write_text(json.dumps(CHECKS))
    container = subprocess.check_output(["buildah", "from", "--pull-never", IMAGE], text=True).strip()
    try:
        image = subprocess.check_output(["buildah", "mount", container], text=True).strip()
        return bochs.write_initrd(root, [image, own], tmp_path_factory.mktemp("initrd") / "initrd")
    finally:
        subprocess.check_output(["buildah", "rm", container])


@pytest.fixture(scope="module")
def consoles(request, initrd):
    """What the selected tests need boots side by side, one on each core."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield {
            (variant, script): pool.submit(bochs.boot, bochs.install(), PROCESSORS[variant], initrd, script)
            for variant, script in ((each["variant"], each["script"]) for each in selected)
        }


@pytest.fixture
def console(consoles, variant, script):
    print(text := consoles[variant, script].result())
    return text


def findings(console):
    lines = (json.loads(line) for line in console.splitlines() if line.startswith('["'))
    return {(source, name): value for source, name, value in lines}


@pytest.mark.parametrize(("variant", "script"), [(variant, "agree.py") for variant in PROCESSORS])
def test_it_is_chosen_and_agrees(console, models, reference, variant):
    found, has_avx512 = findings(console), variant.startswith("avx512")
    for source in ("wheel", "image") if has_avx512 else ("wheel",):
        assert found[source, "variant"] == variant
        for name, (model, _) in CHECKS.items():
            assert all(reference(models[model]).accepts(Agreement(**each)) for each in found[source, name])
    assert has_avx512 or "this processor lacks avx512f: use the avx2 image" in console


@pytest.mark.parametrize(("variant", "script"), [("avx512-vbmi-vnni-bf16", "serve.py")])
def test_it_serves_from_an_empty_cache(console):
    found = findings(console)
    for source in ("wheel", "image"):
        assert found[source, "usage"]["completion_tokens"] == 8
