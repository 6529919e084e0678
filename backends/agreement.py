"""Does a placement compute what the unmodified engine computes?

Both are given the same tokens, and their next-token distributions are compared. Correct kernels round
differently, so the yardstick is how far the engine's own kernel paths are from each other on this model.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from backends import child
from backends.site import Site
from backends.timing import PROSE
from planner.errors import HybridError


CHUNKS, CHUNK_TOKENS = 2, 128
SCORED_TOKENS = CHUNKS * (CHUNK_TOKENS // 2 - 1)  # the engine scores the second half of each chunk
OTHER_KERNELS = ("--no-repack", "--flash-attn", "off")
LIMIT_S = 3600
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


def record_reference(site: Site, logits: Path) -> Reference:
    """`site` must be a placement without the plugin."""
    _perplexity(site, logits)
    return Reference(logits, _compare(site, logits, OTHER_KERNELS))


def measure(site: Site, reference: Reference, token_by_token: bool) -> Agreement:
    """One token at a time takes the decode kernels, and a batch takes the prefill kernels."""
    return _compare(site, reference.logits, ["--ubatch-size", "1"] if token_by_token else [])


def _compare(site: Site, logits: Path, arguments: Sequence[str]) -> Agreement:
    output = _perplexity(site, logits, "--kl-divergence", *arguments)
    kl, top = re.search(r"Mean +KLD: +(\S+)", output), re.search(r"Same top p: +(\S+)", output)
    if not kl or not top:
        raise HybridError(f"The engine gave no KL divergence:\n{child.last_lines(output)}")
    return Agreement(float(kl[1]), float(top[1]) / 100)


def _perplexity(site: Site, logits: Path, *arguments: str) -> str:
    command = [str(site.engine.bin / "llama-perplexity"), *site.placement_arguments, "--file", str(PROSE)]
    command += ["--ctx-size", str(CHUNK_TOKENS), "--chunks", str(CHUNKS), "--no-warmup"]
    # Both chunks go in one batch as two sequences, which is what two users at once amount to.
    command += ["--batch-size", str(CHUNKS * CHUNK_TOKENS), "--ubatch-size", str(CHUNK_TOKENS * CHUNKS // 2)]
    command += ["--kl-divergence-base", str(logits), *arguments]
    return child.run(command, "The agreement check", LIMIT_S, env=site.env, cwd=site.folder)
