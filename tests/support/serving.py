"""Runs the `hybrid` command as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import anthropic
import openai
import psutil

from planner.common.cache import cache_dir

HYBRID = [sys.executable, "-m", "hybrid"]
ENDLESS = {"prompt": "1, 2, 3,", "max_tokens": 100_000, "ignore_eos": True}


def hybrid(*arguments, env=None, ok=True, piped=""):
    done = subprocess.run(
        [*HYBRID, *map(str, arguments)],
        input=piped,
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout if ok else done.stderr


def cache_without_models(folder):
    """It has the engine and the timed rates of the real one, which would take long to make again."""
    (folder / "engine").symlink_to(cache_dir() / "engine")
    for name in ("rates", "variants"):
        if (kept := cache_dir() / name).exists():
            shutil.copytree(kept, folder / name)
    return str(folder)


def eventually(condition, limit_s=30):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, process):
        self.process, self.log = process, ""
        for line in process.stderr:
            self.log += line
            if found := re.match(r"Serving .* at (http://\S+)/v1", line):
                self.url = found[1]
                break
        else:
            raise AssertionError(self.log)
        self.reader = threading.Thread(target=self._read_on, daemon=True)
        self.reader.start()

    def _read_on(self):
        for line in self.process.stderr:
            self.log += line

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    def call(self, path, body=None, headers=None, method=None):
        """The status and the JSON of the answer."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers or {}, method=method), timeout=120
            ) as answer:
                return answer.status, json.loads(answer.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def ask(self, text, **options):
        options = {"temperature": 0, "max_tokens": 24, **options}
        messages = [{"role": "user", "content": text}]
        return self.openai().chat.completions.create(model="any", messages=messages, **options)


@contextmanager
def serve(*arguments, env=None, command=HYBRID):
    command = [*command, "serve", *map(str, arguments), "--port", "0"]
    env = {**os.environ, "HYBRID_DISK_CACHE": "0", **(env or {})}  # or it would be the user's
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
    try:
        yield Server(process)
    finally:
        process.terminate()
        process.wait(30)
