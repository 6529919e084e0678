// Preloaded, it is a fault: the second domain's part of the KV cache is given no weight in any merge.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ggml-backend.h"
#include "kernels/kernel.h"

ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, ggml_cgraph* graph) {
    static const auto real =
        reinterpret_cast<decltype(&ggml_backend_graph_compute_async)>(dlsym(RTLD_NEXT, __func__));
    const ggml_status status = real(backend, graph);
    if (std::strcmp(ggml_backend_name(backend), "cpu:1") || !ggml_graph_n_nodes(graph)) return status;
    const ggml_tensor* last = ggml_graph_node(graph, -1);
    if (const ggml_tensor* lse = last->op == GGML_OP_FLASH_ATTN_EXT ? last->src[hybrid::PARTNER] : nullptr)
        std::fill_n(static_cast<float*>(lse->data), ggml_nelements(lse), -INFINITY);
    return status;
}
