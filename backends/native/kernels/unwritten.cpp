#include "kernels/unwritten.h"

#include <algorithm>

#include "kernels/best.h"

namespace hybrid {
namespace {

// Some nodes that are to be dropped together, for the sake of one reader.
class Omission {
  public:
    Omission(FusedGraph& graph, int reader_at) : graph_(graph), reader_at_(reader_at), first_(reader_at) {}

    // Gives a copy that is marked as unwritten, or null if the node has other readers.
    ggml_tensor* omit(const ggml_tensor* node, int readers = 1) {
        const int at = graph_.place_of(node, reader_at_);
        if (at < 0 || graph_.uses(node) != readers) return nullptr;
        omitted_.push_back(at);
        first_ = std::min(first_, at);
        ggml_tensor* copy = graph_.copy_of(node);
        copy->flags |= UNWRITTEN;
        return copy;
    }

    // The reader will read it after all. What it reads `early` is read before it writes its result.
    ggml_tensor* keep(ggml_tensor* source, bool early = false) {
        if (source) kept_.emplace_back(source, early);
        return source;
    }

    // The engine may have given a source's memory to a later node.
    bool carry_out() {
        for (int at = first_ + 1; at <= reader_at_; at++) {
            const ggml_tensor* writer = graph_.original(at);
            if (!computes(writer) || std::count(omitted_.begin(), omitted_.end(), at)) continue;
            for (const auto& [source, early] : kept_) {
                if (overlap(writer, source) && !(early && at == reader_at_) &&
                    graph_.place_of(source->view_src ? source->view_src : source, reader_at_) < at)
                    return false;
            }
        }
        for (const int at : omitted_) graph_.drop(at);
        return true;
    }

  private:
    FusedGraph& graph_;
    const int reader_at_;
    int first_;
    std::vector<int> omitted_;
    std::vector<std::pair<const ggml_tensor*, bool>> kept_;
};

bool has_whole_rows(const ggml_tensor* t) { return !t || t->nb[0] == ggml_type_size(t->type); }

ggml_tensor* mask_without_writing(Omission& omission, const FusedGraph& graph, ggml_tensor* mask) {
    ggml_tensor* made = mask;
    while (made->op == GGML_OP_RESHAPE && graph.uses(made) == 1 && made->src[0]->ne[0] == mask->ne[0])
        made = made->src[0];
    const bool joins = made->op == GGML_OP_CONCAT && made->op_params[0] == 0 && made == mask;
    const bool readable = std::all_of(made->src, made->src + GGML_MAX_SRC, has_whole_rows);
    ggml_tensor* copy = readable && (joins || made->op == GGML_OP_TOP_K_MASK) ? omission.omit(made) : nullptr;
    if (!copy) return omission.keep(mask);
    if (joins) {
        for (int n = 0; n < 2; n++) copy->src[n] = mask_without_writing(omission, graph, made->src[n]);
        return copy;
    }
    const bool zeros = made->src[0]->op == GGML_OP_FILL && made->src[0]->op_params[0] == 0;
    ggml_tensor* filled = zeros ? omission.omit(made->src[0]) : nullptr;
    if (filled) filled->src[0] = nullptr;
    copy->src[0] = filled ? filled : omission.keep(made->src[0]);
    for (int n = 1; n < GGML_MAX_SRC; n++) omission.keep(made->src[n], true);
    return copy;
}

void omit_mask(FusedGraph& graph, int at) {
    ggml_tensor* mask = graph.original(at)->src[3];
    Omission omission(graph, at);
    ggml_tensor* made = mask_without_writing(omission, graph, mask);
    if (made == mask || !omission.carry_out()) return;
    // The reader takes the shape from this, and the rest from its first source.
    ggml_tensor* shaped = graph.copy_of(mask);
    shaped->op = GGML_OP_RESHAPE, shaped->flags |= UNWRITTEN;
    std::fill_n(shaped->src, GGML_MAX_SRC, nullptr);
    shaped->src[0] = made;
    graph.own_copy(at)->src[3] = shaped;
}

// A view that is marked as unwritten, with the sources of the node behind it.
ggml_tensor* view_of_sources(FusedGraph& graph, const ggml_tensor* view) {
    ggml_tensor* copy = graph.copy_of(view);
    copy->flags |= UNWRITTEN;
    std::copy_n(view->src[0]->src, 2, copy->src);
    return copy;
}

void omit_joined_caches(FusedGraph& graph, int at) {
    const ggml_tensor *keys = graph.original(at)->src[1], *values = graph.original(at)->src[2],
                      *joined = keys->src[0];
    const auto is_by_head = [&](const ggml_tensor* t) {
        return t->op == GGML_OP_PERMUTE && t->src[0] == joined && graph.uses(t) == 1 &&
               t->op_params[0] == 0 && t->op_params[1] == 2 && t->op_params[2] == 1;
    };
    if (!is_by_head(keys) || !is_by_head(values) || joined->op != GGML_OP_CONCAT || joined->op_params[0] != 2)
        return;
    Omission omission(graph, at);
    if (!omission.omit(joined, 2) || !has_whole_rows(omission.keep(joined->src[0])) ||
        !has_whole_rows(omission.keep(joined->src[1])) || !omission.carry_out())
        return;
    for (int n = 1; n <= 2; n++)
        graph.own_copy(at)->src[n] = view_of_sources(graph, graph.original(at)->src[n]);
}

void omit_gathered_keys(FusedGraph& graph, int at) {
    const ggml_tensor *keys = graph.original(at)->src[1], *rows = keys->src[0];
    if (keys->op != GGML_OP_RESHAPE || graph.uses(keys) != 1 || rows->op != GGML_OP_GET_ROWS) return;
    if (rows->ne[0] != keys->ne[0] || ggml_nrows(rows) != keys->ne[2] || !ggml_is_vector(rows->src[1]))
        return;
    Omission omission(graph, at);
    if (omission.omit(rows) && has_whole_rows(omission.keep(rows->src[0])) &&
        has_whole_rows(omission.keep(rows->src[1])) && omission.carry_out())
        graph.own_copy(at)->src[1] = view_of_sources(graph, keys);
}

}  // namespace

void leave_sources_unwritten(FusedGraph& graph, int at) {
    const ggml_tensor* reader = graph.original(at);
    if (std::any_of(reader->src, reader->src + GGML_MAX_SRC, [](auto* t) { return t && ggml_is_empty(t); }))
        return;
    if (best_kernels().indexer.takes(reader)) omit_gathered_keys(graph, at);
    if (reader->op != GGML_OP_FLASH_ATTN_EXT || !reader->src[3]) return;
    ggml_tensor as_sparse = *reader;
    as_sparse.op_params[MOST_CHOSEN] = 1;
    if (!best_kernels().sparse_attention.takes(&as_sparse)) return;
    omit_mask(graph, at);
    omit_joined_caches(graph, at);
}

}  // namespace hybrid
