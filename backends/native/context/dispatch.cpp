#include "context/dispatch.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "context/cache.h"

namespace hybrid {
namespace {

// Below this many values, waking the domains to merge takes longer than they save.
constexpr int64_t THREADED_VALUES = 256 * 1024;
constexpr double MERGED_VALUE_NS = 0.3;

}  // namespace

Parts::Parts() {
    for (size_t number = 0; number < size_t(stripes().parts); number++) parts_.emplace_back(number);
}

void Parts::run(CacheStep step) {
    if (step.attention) step.new_mask = has_new_mask(step.attention);
    for (const bool domains : {true, false}) {
        for (Part& part : parts_) {
            if (bool(part.domain) == domains) part.start(step);
        }
    }
    for (const bool blocking : {false, true}) {
        for (Part& part : parts_) {
            if (part.blocks() == blocking) part.ask_for_results();
        }
    }
    for (Part& part : parts_) part.wait();
    if (step.attention) merge(step.attention);
}

// A graph's input stays the same for one pass, in which the layers rise. A computed mask may differ by layer.
bool Parts::has_new_mask(const ggml_tensor* attention) {
    const ggml_tensor* mask = attention->src[3];
    const int layer = divided(attention->src[1]).layer;
    const bool same = mask == last_mask_ && mask->flags & GGML_TENSOR_FLAG_INPUT && layer > last_layer_;
    last_mask_ = mask;
    last_layer_ = layer;
    return !same;
}

void Parts::merge(const ggml_tensor* attention) {
    const int64_t rows = ggml_nrows(attention);
    std::vector<Domain*> domains;
    for (const Part& part : parts_) {
        if (part.domain) domains.push_back(part.domain);
    }
    if (domains.empty() || ggml_nelements(attention) < THREADED_VALUES) return merge(attention, 0, rows);
    const double row_ns = MERGED_VALUE_NS * double(attention->ne[0] * stripes().parts);
    for (int64_t n = 0, count = int64_t(domains.size()); n < count; n++) {
        Domain* domain = domains[size_t(n)];
        domain->queue.submit([=, first = rows * n / count, end = rows * (n + 1) / count] {
            domain->for_each(size_t(end - first), row_ns, [&](size_t from, size_t to) {
                merge(attention, first + int64_t(from), first + int64_t(to));
            });
        });
    }
    for (Domain* domain : domains) domain->queue.drain();
}

// Each part's result counts in proportion to e^LSE. A sink takes a share of the weight and adds no value.
void Parts::merge(const ggml_tensor* attention, int64_t first_row, int64_t end_row) const {
    const int64_t width = attention->ne[0], heads = attention->ne[1], tokens = attention->ne[2];
    const ggml_tensor* sinks = attention->src[4];
    std::vector<float> weights(parts_.size());
    for (int64_t row = first_row; row < end_row; row++) {
        const float sink = sinks ? static_cast<const float*>(sinks->data)[row % heads] : -INFINITY;
        float top = std::max(sink, -FLT_MAX);
        for (size_t n = 0; n < parts_.size(); n++) {
            weights[n] = parts_[n].lse(row / heads / tokens, row / heads % tokens, row % heads);
            top = std::max(top, weights[n]);
        }
        float total = std::exp(sink - top);
        for (float& weight : weights) total += weight = std::exp(weight - top);
        float* __restrict merged = static_cast<float*>(attention->data) + row * width;
        std::fill_n(merged, width, 0.0f);
        for (size_t n = 0; n < parts_.size(); n++) {
            if (weights[n] == 0) continue;
            const float* __restrict own = parts_[n].result(row);
            const float share = weights[n] / total;
            for (int64_t at = 0; at < width; at++) merged[at] += share * own[at];
        }
    }
}

}  // namespace hybrid
