"""Serves a model as a user would, with the wheel's hybrid or the image's, and prints what came of it."""

import json
import subprocess
import sys
import urllib.request

command = [sys.executable, "-m", "hybrid", "serve", "/check/dense.gguf", "--auto", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    for line in server.stderr:
        print(line, end="", flush=True)
        if line.startswith("Serving "):
            url = next(word for word in line.split() if word.startswith("http"))
            body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "grammar": "root ::= [a-z]+"}
            with urllib.request.urlopen(
                f"{url.rstrip('.')}/completions", json.dumps(body).encode()
            ) as answer:
                print(json.dumps([sys.argv[1], "usage", json.load(answer)["usage"]]), flush=True)
            server.terminate()
