"""Serves a model as a user would, with the wheel's hybrid or the image's, and prints what came of it."""

import json
import subprocess
import sys
import urllib.request

from planner.common import child

COMMAND = [sys.executable, "-m", "hybrid", "serve", "/check/dense.gguf", "--auto", "--port", "0"]
BODY = json.dumps({"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}).encode()

with child.running(COMMAND, stderr=subprocess.STDOUT) as server:
    for line in server.stdout:
        print(line, end="", flush=True)
        if line.startswith("Serving "):
            with urllib.request.urlopen(f"{line.split()[-1]}/completions", BODY) as answer:
                print(json.dumps([sys.argv[1], "usage", json.load(answer)["usage"]]), flush=True)
            break
