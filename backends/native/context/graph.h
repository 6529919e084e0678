// The graph with which one part attends over its own cells. Besides the result it gives the log-sum-exp (LSE)
// of each row's scores, by which the parts' results are weighed.
#pragma once

#include "ggml-cpp.h"

namespace hybrid {

struct PartGraph {
    // `whole` is the engine's FLASH_ATTN_EXT. `ours` is whether our CPU kernels compute on this part.
    PartGraph(const ggml_tensor* whole, size_t part, bool ours);

    ggml_context_ptr context;
    ggml_cgraph* graph;
    ggml_tensor* queries;  // by sequence, head and token
    ggml_tensor* mask;     // by sequence and token
    ggml_tensor* result;   // by sequence, token and head, as the whole's is
    ggml_tensor* lse;      // in the order of the queries
};

}  // namespace hybrid
