// One layer's expert ops in one of the engine's graphs: a recipe, and where its inputs and results are.
#pragma once

#include <optional>

#include "overlay/recipe.h"

namespace hybrid {

// Rows in host memory, addressed by a token and one of its expert slots.
struct Rows {
    char* data;
    size_t slot_stride, token_stride;

    template <typename T>
    T* at(int slot, int token) const {
        return reinterpret_cast<T*>(data + size_t(slot) * slot_stride + size_t(token) * token_stride);
    }
};

struct Block {
    struct Bound {
        size_t step;
        Rows rows;
    };
    struct WeightedSum {
        size_t step;
        Rows weights, result;
    };

    std::shared_ptr<Recipe> recipe;
    int slots = 0, tokens = 0;
    Rows ids{};
    std::vector<Bound> inputs, outputs;
    std::optional<WeightedSum> sum;
    int end = 0;  // the index of the graph's first node after the block
};

// Whether a block starts at this node.
bool starts_block(const ggml_tensor* node);

// The block keeps addresses and no tensors, so the engine may rebuild `graph` while it runs.
Block read_block(const ggml_cgraph& graph, int first);

}  // namespace hybrid
