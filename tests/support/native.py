"""Compiles the tests' own C++ against the built engine."""

import subprocess
from pathlib import Path

from backends.engine import build, source

SOURCES = Path(__file__).parents[1] / "native"


def compiler(*flags):
    tree = source.obtain()
    includes = ["-isystem", tree / "ggml/include", "-isystem", tree / "ggml/src", "-I", build.NATIVE]
    return ["c++", "-std=c++17", "-Wall", "-Wextra", "-Wshadow", "-Werror", *includes, *flags]


def libraries(engine):
    return [f"-L{engine.bin}", "-lggml-cpu", "-lggml", "-lggml-base", "-pthread", "-ldl"]


def module(engine, name, output, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = compiler("-shared", "-fPIC", *flags, SOURCES / name, "-o", output, "-Wl,-rpath,$ORIGIN")
    subprocess.run([*command, *libraries(engine)], check=True)
    return output
