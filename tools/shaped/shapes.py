"""The dimensions of published models, and of tiny ones of the same families."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    """Of each expert, where there are experts."""
    vocab: int
    context: int = 262_144
    experts: int = 0
    experts_used: int = 0
    delta_value_heads: int = 0
    delta_key_heads: int = 16
    mtp: bool = False
    fused: bool = False
    tied: bool = False
    """The embedding table is the head too."""
    attention_gain: float = 1
    """Random attention averages its values away. This scales its output, so that a fault in it shows."""
    indexer_top_k: int = 2048
    """How many keys sparse attention chooses for a token."""
    ngram_rows: int = 20_000_096
    """For each head of Flash-Next's n-gram table."""
    dense_layers: int = 3
    """How many layers of a GLM or a Kimi come before the first with experts."""


SHAPES = {
    "smollm3": Shape("smollm3", 36, 2048, 16, 4, 128, 11_008, 128_256, 65_536, tied=True),
    "9b": Shape("qwen35", 32, 4096, 16, 4, 256, 12_288, 248_320, delta_value_heads=32),
    "27b": Shape("qwen35", 64, 5120, 24, 4, 256, 17_408, 248_320, delta_value_heads=48),
    "35b-a3b": Shape("qwen35moe", 40, 2048, 16, 2, 256, 512, 248_320, 262_144, 256, 8, 32),
    "122b-a10b": Shape("qwen35moe", 48, 3072, 32, 2, 256, 1024, 248_320, 262_144, 256, 8, 64),
    "flash-next": Shape("qwen4exp", 48, 2560, 24, 2, 256, 640, 248_320, 262_144, 512, 10, 48),
    "flash-next-slice": Shape(
        "qwen4exp", 4, 2560, 24, 2, 256, 640, 248_320, 262_144, 64, 10, 48, ngram_rows=4096
    ),
    "llama-2-7b": Shape("llama", 32, 4096, 32, 32, 128, 11_008, 32_000, 4096),
    "llama-3.1-8b": Shape("llama", 32, 4096, 32, 8, 128, 14_336, 128_256, 131_072),
    "llama-3.1-70b": Shape("llama", 80, 8192, 64, 8, 128, 28_672, 128_256, 131_072),
    "30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151_936, 40_960, 128, 8),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201_088, 131_072, 32, 4),
    "gpt-oss-120b": Shape("gpt-oss", 36, 2880, 64, 8, 64, 2880, 201_088, 131_072, 128, 4),
    "glm-5.2": Shape("glm-dsa", 78, 6144, 64, 1, 256, 2048, 154_880, 1_048_576, 256, 8),
    "glm-5.2-slice": Shape("glm-dsa", 4, 6144, 64, 1, 256, 2048, 154_880, 1_048_576, 16, 8),
    "deepseek-v4-flash": Shape(
        "deepseek4", 43, 4096, 64, 1, 512, 2048, 129_280, 1_048_576, 256, 6, indexer_top_k=512
    ),
    "kimi-linear": Shape(
        "kimi-linear", 27, 2304, 32, 1, 128, 1024, 163_840, 1_048_576, 256, 8, dense_layers=1
    ),
    "nemotron-3-nano": Shape("nemotron_h_moe", 52, 2688, 32, 2, 128, 1856, 131_072, 262_144, 128, 6, 64),
    "one-kv-head": Shape("llama", 4, 1024, 8, 1, 128, 2816, 8192),
    "tiny": Shape("qwen35", 4, 512, 4, 2, 256, 1024, 1024, delta_value_heads=4, delta_key_heads=4),
    "tiny-moe": Shape("qwen35moe", 4, 512, 4, 2, 256, 512, 1024, 262_144, 16, 4, 4, 4),
    "tiny-wide": Shape("qwen35moe", 4, 512, 4, 2, 256, 512, 1024, 262_144, 64, 4, 4, 4),
    "tiny-latent": Shape("glm-dsa", 4, 256, 4, 1, 128, 256, 1024, 1_048_576, 8, 2),
    "tiny-gpt-oss": Shape("gpt-oss", 4, 256, 8, 2, 64, 256, 1024, 131_072, 16, 4),
}
