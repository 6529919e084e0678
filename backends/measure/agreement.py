"""Does a placement compute what the unmodified engine computes?

Both are given the same tokens, and their next-token distributions are compared. Correct kernels round
differently, so the yardstick is how far the engine's own kernel paths are from each other on this model.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.engine.build import tool
from backends.launch.prepare import Launch
from backends.measure.timing import PROSE
from planner.common import child

CHUNKS, CHUNK_TOKENS = 2, 128
SCORED_TOKENS = CHUNKS * (CHUNK_TOKENS // 2 - 1)  # the engine scores the second half of each chunk
OTHER_KERNELS = ("--no-repack", "--flash-attn", "off")
LIMIT_S = 3600
HEADER = struct.Struct("8s3i")
LOG_FLOOR = -16  # the file does not tell smaller probabilities apart
# Over so few tokens, the mean KL of equally correct paths varies by up to about a factor of two.
KL_FACTOR = 3
# The reference is stored in 16 bits, and a model may have so few kernel paths that they do not differ.
KL_FLOOR = 1e-3


@dataclass(frozen=True)
class Agreement:
    mean_kl: float
    same_top: float
    """The share of positions at which both put the same token first."""


@dataclass(frozen=True)
class Reference:
    logits: Path
    spread: Agreement

    @property
    def limit(self) -> Agreement:
        """The worst that is still agreement. Top tokens get three standard errors of two such counts."""
        differing = max(1 - self.spread.same_top, 0.03)
        error = math.sqrt(2 * differing * (1 - differing) / SCORED_TOKENS)
        return Agreement(KL_FACTOR * self.spread.mean_kl + KL_FLOOR, 1 - differing - 3 * error)

    def accepts(self, found: Agreement) -> bool:
        return found.mean_kl <= self.limit.mean_kl and found.same_top >= self.limit.same_top


def record_reference(launch: Launch, logits: Path) -> Reference:
    """`launch` must be a placement without the plugin."""
    record_logits(launch, logits)
    return Reference(logits, compare(logits, record_logits(launch, launch.folder / "logits", *OTHER_KERNELS)))


def measure(launch: Launch, reference: Reference, token_by_token: bool) -> Agreement:
    """One token at a time takes the decode kernels, and a batch takes the prefill kernels."""
    arguments = ["--batch-size", str(CHUNK_TOKENS), "--ubatch-size", "1"] if token_by_token else []
    return compare(reference.logits, record_logits(launch, launch.folder / "logits", *arguments))


def record_logits(launch: Launch, logits: Path, *arguments: str) -> Path:
    command = [
        str(tool(launch.engine, "llama-perplexity")),
        *launch.placement_arguments,
        "--file",
        str(PROSE),
    ]
    command += ["--ctx-size", str(CHUNK_TOKENS), "--chunks", str(CHUNKS), "--no-warmup"]
    # Both chunks go in one batch as two sequences, which is what two users at once amount to.
    command += ["--batch-size", str(CHUNKS * CHUNK_TOKENS), "--ubatch-size", str(CHUNK_TOKENS)]
    command += ["--kl-divergence-base", str(logits), *arguments]
    child.run(command, "The agreement check", LIMIT_S, env=launch.env, cwd=launch.folder)
    return logits


def compare(reference: Path, other: Path) -> Agreement:
    """The engine can print these figures itself, but it sometimes exits before its log is written."""
    return between(log_probabilities(reference), log_probabilities(other))


def between(expected: NDArray[np.float64], found: NDArray[np.float64]) -> Agreement:
    divergence = np.where(expected > LOG_FLOOR, np.exp(expected) * (expected - found), 0).sum(axis=1)
    return Agreement(
        float(divergence.mean()), float((expected.argmax(axis=1) == found.argmax(axis=1)).mean())
    )


def log_probabilities(file: Path) -> NDArray[np.float64]:
    """After a header and the tokens, each position has a scale, a minimum, and 16 bits for every token."""
    data = file.read_bytes()
    _, chunk_tokens, vocabulary, chunks = HEADER.unpack_from(data)
    row = np.dtype([("scale", "f4"), ("minimum", "f4"), ("steps", "u2", (vocabulary + 1) // 2 * 2)])
    rows = np.frombuffer(data, row, offset=HEADER.size + 4 * chunk_tokens * chunks)
    steps = rows["steps"][:, :vocabulary].astype(np.float64)
    return np.asarray(rows["minimum"][:, None] + rows["scale"][:, None] * steps)
