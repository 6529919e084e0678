"""Measures agreement, with the wheel's hybrid or the image's. Each finding is a line of JSON."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from placing import placed

from backends.engine.runtime import prepare
from backends.measure import agreement
from backends.vendors.detection import detect

HERE = Path(__file__).parent


def report(name, value):
    print(json.dumps([sys.argv[1], name, value]), flush=True)


runtime = prepare(detect())
report("variant", runtime.selection.engine.cpu.key)
for name, (model, options) in json.loads((HERE / "checks.json").read_text()).items():
    with placed(runtime, HERE / f"{model}.gguf", **options) as launch:
        reference = agreement.Reference(HERE / f"{model}.logits", spread=None)
        report(name, [asdict(agreement.measure(launch, reference, singly)) for singly in (False, True)])
