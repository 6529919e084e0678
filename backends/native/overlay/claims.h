// Which nodes of the engine's graph are the overlay's to compute.
//
// It claims what it recognises, node by node. Where an architecture puts an op of its own between two expert
// ops, the lead computes that op and the layer takes a second round trip, so no model is left out.
#pragma once

#include "ggml.h"

namespace hybrid {

bool is_expert_tensor(const ggml_tensor* tensor);

// A node of shape [values, experts used, tokens] whose every row needs one expert and one row of each
// source: the expert products, their biases, and the activation between them. A child computes these.
bool is_expert_rows(const ggml_tensor* node);

// The product of expert rows and the router's weights, and the additions that sum it for each token.
bool is_weighted_rows(const ggml_tensor* node);
bool is_weighted_sum(const ggml_tensor* node);

inline bool is_claimed(const ggml_tensor* node) {
    return is_expert_rows(node) || is_weighted_rows(node) || is_weighted_sum(node);
}

}  // namespace hybrid
