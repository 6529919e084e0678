// Our kernels write the LSE as they go. The engine's fused attention has none to give, so on any other device
// plain ops score the keys once more. An attention sink would reveal it too, but only one within a few units
// of the LSE itself, since CUDA scales its sums by the sink in 16-bit floats.
#include "context/graph.h"

#include <algorithm>
#include <cstring>

#include "context/cache.h"
#include "ggml-impl.h"
#include "kernels/hook.h"

namespace hybrid {
namespace {

// How many scores exist at once, unless a single head has more.
constexpr int64_t MOST_SCORES = 16 << 20;
constexpr size_t NODES_FOR_SOME_HEADS = 24, OTHER_NODES = 16;

// Of the keys or the values.
ggml_tensor* view_on(ggml_context* ctx, const ggml_tensor* whole, size_t part, int64_t cells) {
    ggml_tensor* slice = divided(whole).on_part[part];
    const size_t stream_bytes = root_of(whole)->nb[2];
    const size_t offset = whole->view_offs / stream_bytes * slice->nb[2] + whole->view_offs % stream_bytes;
    ggml_tensor* view = ggml_view_4d(ctx, slice, whole->ne[0], whole->ne[2], cells, whole->ne[3],
                                     whole->nb[2], whole->nb[1], slice->nb[2], offset);
    return ggml_permute(ctx, view, 0, 2, 1, 3);
}

// All the heads, or else as many of one KV head's as divide them evenly.
int64_t heads_at_once(int64_t heads, int64_t sharing, int64_t scores_of_one) {
    if (heads * scores_of_one <= MOST_SCORES) return heads;
    int64_t some = std::clamp<int64_t>(MOST_SCORES / scores_of_one, 1, sharing);
    while (sharing % some) some--;
    return some;
}

// The best key's probability is e^(score - LSE), and is never too small to take the logarithm of.
ggml_tensor* lse_of(ggml_context* ctx, const ggml_tensor* attention, int64_t first_head, int64_t heads) {
    ggml_tensor *q = attention->src[0], *k = attention->src[1];
    const int64_t sharing = q->ne[2] / k->ne[2], kv_heads = std::max<int64_t>(1, heads / sharing);
    const int64_t cells = k->ne[1], tokens = q->ne[1], sequences = q->ne[3],
                  rows = tokens * heads * sequences;
    const int64_t rows_of_one = tokens * heads / kv_heads;
    k = ggml_view_4d(ctx, k, k->ne[0], cells, kv_heads, sequences, k->nb[1], k->nb[2], k->nb[3],
                     size_t(first_head / sharing) * k->nb[2]);
    q = ggml_view_4d(ctx, q, q->ne[0], rows_of_one, kv_heads, sequences, q->nb[1],
                     size_t(rows_of_one) * q->nb[1], q->nb[3], size_t(first_head) * q->nb[2]);
    ggml_tensor* scores = ggml_mul_mat(ctx, k, q);
    ggml_prec_set_acc(scores, GGML_PREC_F32);
    float scale = ggml_get_op_params_f32(attention, 0);
    if (const float cap = ggml_get_op_params_f32(attention, 2); cap != 0) {
        scores = ggml_tanh(ctx, ggml_scale(ctx, scores, scale / cap));
        scale = cap;
    }
    ggml_tensor* by_head = ggml_reshape_4d(ctx, scores, cells, tokens, heads, sequences);
    ggml_tensor* weights = ggml_soft_max_ext(ctx, by_head, attention->src[3], scale, 0);
    ggml_tensor* best =
        ggml_reshape_2d(ctx, ggml_argmax(ctx, ggml_reshape_2d(ctx, weights, cells, rows)), 1, rows);
    const auto at_best = [&](ggml_tensor* all) {
        return ggml_get_rows(ctx, ggml_reshape_3d(ctx, all, 1, cells, rows), best);
    };
    return ggml_sub(ctx, ggml_scale(ctx, at_best(scores), scale), ggml_log(ctx, at_best(weights)));
}

}  // namespace

PartGraph::PartGraph(const ggml_tensor* whole, size_t part, [[maybe_unused]] bool ours) {
    const ggml_tensor *q = whole->src[0], *k = whole->src[1];
    const int64_t tokens = q->ne[1], heads = q->ne[2], sequences = q->ne[3];
    const int64_t cells = stripes().each_for(k->ne[1]);
    const int64_t some = heads_at_once(heads, heads / k->ne[2], cells * tokens * sequences);
    const size_t nodes = OTHER_NODES + NODES_FOR_SOME_HEADS * size_t(heads / some);
    context.reset(ggml_init(
        {nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(nodes, false), nullptr, true}));
    ggml_context* ctx = context.get();
    graph = ggml_new_graph_custom(ctx, nodes, false);
    queries = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, q->ne[0], tokens, heads, sequences);
    mask = ggml_new_tensor_4d(ctx, GGML_TYPE_F16, cells, tokens, 1, sequences);
    lse = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, tokens, heads, sequences);
    result = ggml_flash_attn_ext(ctx, queries, view_on(ctx, k, part, cells),
                                 view_on(ctx, whole->src[2], part, cells), mask, 0, 0, 0);
    std::memcpy(result->op_params, whole->op_params, sizeof result->op_params);
    ggml_set_input(queries);
    ggml_set_input(lse);
    ggml_set_output(lse);
    ggml_set_output(result);
#ifdef HYBRID_KERNELS
    if (ours && kernel_for(result)) result->src[PARTNER] = lse;
#endif
    ggml_build_forward_expand(graph, result);
    for (int64_t head = 0; !result->src[PARTNER] && head < heads; head += some) {
        ggml_tensor* place = ggml_view_3d(ctx, lse, tokens, some, sequences, lse->nb[1], lse->nb[2],
                                          size_t(head) * lse->nb[1]);
        ggml_build_forward_expand(graph, ggml_cpy(ctx, lse_of(ctx, result, head, some), place));
    }
}

}  // namespace hybrid
