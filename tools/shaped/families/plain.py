"""Architectures with attention of the usual kind in every layer."""

from tools.shaped.families.parts import Family, Tensors, attention, feed_forward, norms
from tools.shaped.shapes import Shape


def llama_layer(s: Shape, layer: int) -> Tensors:
    yield from norms(s, "attn_norm", "ffn_norm")
    yield from attention(s)
    yield from feed_forward(s)


def gpt_oss_layer(s: Shape, layer: int) -> Tensors:
    yield from norms(s, "attn_norm", "post_attention_norm")
    yield "attn_sinks.weight", (s.heads,), "small"
    for name, shape, role in (*attention(s), *feed_forward(s, "_exps")):
        yield name, shape, role
        yield name.replace("weight", "bias"), shape[:-1], "small"


FAMILIES = {
    "llama": Family(lambda s: {}, llama_layer),
    "smollm3": Family(lambda s: {}, llama_layer),
    "gpt-oss": Family(lambda s: {"attention.sliding_window": 128}, gpt_oss_layer),
}
