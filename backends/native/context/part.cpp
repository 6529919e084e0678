#include "context/part.h"

#include <algorithm>
#include <cmath>

#include "context/cache.h"
#include "domain/device.h"
#include "kernels/kernel.h"

namespace hybrid {
namespace {

constexpr ggml_fp16_t HIDDEN = 0xfc00;  // -infinity

}  // namespace

Part::Part(size_t number)
    : domain(domain_of(part_device(number))),
      number_(number),
      backend_(ggml_backend_dev_init(part_device(number), nullptr)),
      workspace_(ggml_gallocr_new(ggml_backend_dev_buffer_type(part_device(number)))) {
    if (!backend_) GGML_ABORT("hybrid: cannot open %s for attention", config().context_parts[number].c_str());
}

// A domain fetches its own operands, at the same time as the others.
void Part::start(const CacheStep& step) {
    if (!domain) return run(step);
    domain->queue.submit([this, &step] { run(step); });
}

template <typename Write>
void Part::send(ggml_tensor* tensor, size_t offset, size_t bytes, const Write& write) {
    void* data = domain ? static_cast<char*>(tensor->data) + offset : staging_.take(bytes);
    write(data);
    if (!domain) ggml_backend_tensor_set_async(backend_.get(), tensor, data, offset, bytes);
}

void Part::run(const CacheStep& step) {
    graph_.reset();
    if (step.attention) graph_.emplace(step.attention, number_, domain && config().kernels);
    if (!domain) {
        size_t pieces = 4, bytes = 0;
        for (const ggml_tensor* op : step.stores) {
            pieces += size_t(op->src[0]->ne[1]);
            bytes += size_t(op->src[0]->ne[1]) * op->nb[1];
        }
        if (graph_) {
            for (const ggml_tensor* tensor : {graph_->queries, graph_->mask, graph_->result, graph_->lse})
                bytes += ggml_nbytes(tensor);
        }
        staging_.reset(backend_.get(), pieces, bytes);
    }
    if (graph_) place_graph();
    for (const ggml_tensor* op : step.stores) store(op);
    if (!graph_) return;
    if (step.new_mask) {
        send(graph_->mask, 0, ggml_nbytes(graph_->mask),
             [&](void* data) { gather_mask(step.attention->src[3], static_cast<ggml_fp16_t*>(data)); });
    }
    send(graph_->queries, 0, ggml_nbytes(graph_->queries), [q = step.attention->src[0]](void* data) {
        float* next = static_cast<float*>(data);
        for (int64_t head = 0; head < q->ne[2] * q->ne[3]; head++) {
            for (int64_t token = 0; token < q->ne[1]; token++)
                next = std::copy_n(row_of(q, token, head % q->ne[2], head / q->ne[2]), q->ne[0], next);
        }
    });
    if (ggml_backend_graph_compute_async(backend_.get(), graph_->graph) != GGML_STATUS_SUCCESS)
        GGML_ABORT("hybrid: %s failed to attend over its part", ggml_backend_name(backend_.get()));
    if (!domain) return;
    result_ = static_cast<const float*>(graph_->result->data);
    lse_ = static_cast<const float*>(graph_->lse->data);
}

void Part::place_graph() {
    const char* name = ggml_backend_name(backend_.get());
    for (int n = 0; !checked_ && n < ggml_graph_n_nodes(graph_->graph); n++) {
        const ggml_tensor* node = ggml_graph_node(graph_->graph, n);
        if (!ggml_backend_supports_op(backend_.get(), node))
            GGML_ABORT("hybrid: %s lacks %s, which context parallelism needs", name, ggml_op_desc(node));
    }
    checked_ = true;
    ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend_.get());
    const size_t mask_bytes = ggml_backend_buft_get_alloc_size(type, graph_->mask);
    if (!mask_memory_ || mask_memory_->size < mask_bytes) {
        mask_memory_.reset();
        mask_memory_.reset(ggml_backend_buft_alloc_buffer(type, mask_bytes));
    }
    const bool placed =
        mask_memory_ &&
        ggml_backend_tensor_alloc(mask_memory_.get(), graph_->mask,
                                  ggml_backend_buffer_get_base(mask_memory_.get())) == GGML_STATUS_SUCCESS &&
        ggml_gallocr_reserve(workspace_.get(), graph_->graph) &&
        ggml_gallocr_alloc_graph(workspace_.get(), graph_->graph);
    if (!placed) GGML_ABORT("hybrid: %s is out of memory for attention over its part", name);
}

// The rows are rounded here, and go in runs of neighbouring cells.
void Part::store(const ggml_tensor* op) {
    const ggml_tensor* rows = op->src[0];
    ggml_tensor* slice = divided(op).on_part[number_];
    const int64_t* indices = static_cast<const int64_t*>(op->src[1]->data);
    const int64_t cells = root_of(op)->ne[1];
    std::vector<std::pair<int64_t, int64_t>> own;  // a row, and its place in the slice
    for (int64_t row = 0; row < rows->ne[1]; row++) {
        const int64_t stream = indices[row] / cells, cell = indices[row] % cells;
        if (stripes().part_of(cell) == number_)
            own.emplace_back(row, stream * slice->ne[1] + stripes().within_part(cell));
    }
    const ggml_from_float_t round = ggml_get_type_traits_cpu(slice->type)->from_float;
    for (size_t first = 0, end; first < own.size(); first = end) {
        for (end = first + 1; end < own.size() && own[end].second == own[end - 1].second + 1;) end++;
        send(slice, size_t(own[first].second) * slice->nb[1], (end - first) * slice->nb[1], [&](void* data) {
            for (size_t n = first; n < end; n++)
                round(row_of(rows, own[n].first), static_cast<char*>(data) + (n - first) * slice->nb[1],
                      rows->ne[0]);
        });
    }
}

// A token with no key here is shown the first, because a softmax over nothing is NaN.
void Part::gather_mask(const ggml_tensor* whole, ggml_fp16_t* own) {
    const int64_t cells = graph_->mask->ne[0], tokens = graph_->mask->ne[1];
    const int64_t stride = Stripes::BLOCK * stripes().parts;
    has_keys_.resize(size_t(ggml_nrows(graph_->mask)));
    for (int64_t row = 0; row < int64_t(has_keys_.size()); row++, own += cells) {
        const auto* given = row_of<ggml_fp16_t>(whole, row % tokens, 0, row / tokens % whole->ne[3]);
        ggml_fp16_t* next = own;
        for (int64_t cell = int64_t(number_) * Stripes::BLOCK; cell < whole->ne[0]; cell += stride)
            next = std::copy_n(given + cell, std::min(Stripes::BLOCK, whole->ne[0] - cell), next);
        std::fill(next, own + cells, HIDDEN);
        has_keys_[size_t(row)] = std::any_of(own, next, [](ggml_fp16_t bias) { return bias != HIDDEN; });
        if (!has_keys_[size_t(row)]) own[0] = 0;
    }
}

void Part::ask_for_results() {
    if (domain || !graph_) return;
    const auto fetched = [&](const ggml_tensor* tensor) {
        void* data = staging_.take(ggml_nbytes(tensor));
        ggml_backend_tensor_get_async(backend_.get(), tensor, data, 0, ggml_nbytes(tensor));
        return static_cast<const float*>(data);
    };
    result_ = fetched(graph_->result);
    lse_ = fetched(graph_->lse);
}

float Part::lse(int64_t sequence, int64_t token, int64_t head) const {
    const int64_t tokens = graph_->lse->ne[0], heads = graph_->lse->ne[1];
    return has_keys_[size_t(sequence * tokens + token)] ? lse_[(sequence * heads + head) * tokens + token]
                                                        : -INFINITY;
}

}  // namespace hybrid
