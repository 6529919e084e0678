"""The metadata and tensors that the engine expects of each architecture."""

from tools.shaped.families import latent, nemotron, plain, qwen
from tools.shaped.families.parts import Keys, Tensors
from tools.shaped.shapes import Shape

FAMILIES = plain.FAMILIES | qwen.FAMILIES | latent.FAMILIES | nemotron.FAMILIES


def metadata(s: Shape) -> Keys:
    keys: Keys = {
        "context_length": s.context,
        "block_count": s.layers + s.mtp,
        "embedding_length": s.hidden,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": s.experts_used}
        keys |= {"expert_feed_forward_length": s.ffn}
    if s.mtp:
        keys["nextn_predict_layers"] = 1
    return keys | FAMILIES[s.architecture].keys(s)


def tensors(s: Shape) -> Tensors:
    yield "token_embd.weight", (s.vocab, s.hidden), "matrix"
    if not s.tied:
        yield "output.weight", (s.vocab, s.hidden), "matrix"
    yield from FAMILIES[s.architecture].outside_layers(s)
    for layer in range(s.layers + s.mtp):
        for name, shape, role in FAMILIES[s.architecture].layer(s, layer):
            yield f"blk.{layer}.{name}", shape, role
