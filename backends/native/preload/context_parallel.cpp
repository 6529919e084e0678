// Preloaded into any of the engine's programs whose KV cache is divided by position. The engine always puts
// a layer's cache on the layer's device, so this hands it to the plugin instead.
#include <dlfcn.h>

#include <cstddef>
#include <cstdio>
#include <cstring>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "llama-kv-cache.h"
#include "llama-model.h"

namespace {

constexpr const char* EMPLACE =
    "_ZN17llama_memory_bufs7emplaceESt10unique_ptrI12ggml_context20ggml_context_deleterEP24ggml_backend_"
    "buffer_typePKc";
constexpr const char* SPLIT_STATE = "_Z33llama_meta_device_get_split_statePK11ggml_tensorPv";

// The layers that attend to the whole context. A draft model is loaded later, and keeps its cache whole, as
// MTP layers do.
bool is_divided(const llama_model& model, uint32_t layer) {
    static const llama_model* const first = &model;
    const llama_hparams& facts = model.hparams;
    return &model == first && layer < facts.n_layer() && !facts.is_recr(layer) && !facts.is_swa(layer);
}

// An indexer's cache has the same names, and is read by another op.
bool is_divided(const llama_memory_bufs* buffers, ggml_context* tensors) {
    const auto& cache = *reinterpret_cast<const llama_kv_cache*>(reinterpret_cast<const char*>(buffers) -
                                                                 offsetof(llama_kv_cache, ctxs_bufs));
    uint32_t layer = 0;
    return !cache.is_indexer && !cache.v_trans &&
           std::sscanf(ggml_get_first_tensor(tensors)->name, "cache_k_l%u", &layer) == 1 &&
           is_divided(cache.model, layer);
}

}  // namespace

ggml_backend_buffer_t llama_memory_bufs::emplace(ggml_context_ptr tensors, ggml_backend_buffer_type_t type,
                                                 const char* name) {
    using Emplace = ggml_backend_buffer_t(llama_memory_bufs*, ggml_context_ptr, decltype(type), const char*);
    static const auto real = reinterpret_cast<Emplace*>(dlsym(RTLD_NEXT, EMPLACE));
    static const auto cache_type = reinterpret_cast<decltype(type) (*)(decltype(type), bool)>(
        ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("hybrid"), "hybrid_cache_type"));
    type = cache_type(type, !std::strcmp(name, "kv cache") && is_divided(this, tensors.get()));
    return real(this, std::move(tensors), type, name);
}

// A tensor-parallel group can take a result from another device only if every rank has all of it. So each
// rank has the whole of those layers' attention matrices.
ggml_backend_meta_split_state llama_meta_device_get_split_state(const ggml_tensor* tensor, void* group) {
    static const auto real =
        reinterpret_cast<decltype(&llama_meta_device_get_split_state)>(dlsym(RTLD_NEXT, SPLIT_STATE));
    const llama_model& model = *static_cast<llama_meta_device_get_split_state_userdata*>(group)->model;
    uint32_t layer = 0;
    const bool whole = std::sscanf(tensor->name, "blk.%u.", &layer) == 1 && is_divided(model, layer) &&
                       std::strstr(tensor->name, ".attn_");
    return whole ? ggml_backend_meta_split_state{GGML_BACKEND_SPLIT_AXIS_MIRRORED, {}, {1}, 1}
                 : real(tensor, group);
}

// The scheduler leaves the views of the cache at the end of the graph before, and a group aborts on them.
ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, ggml_cgraph* graph) {
    static const auto real =
        reinterpret_cast<decltype(&ggml_backend_graph_compute_async)>(dlsym(RTLD_NEXT, __func__));
    if (!ggml_backend_is_meta(backend)) return real(backend, graph);
    ggml_cgraph own = *graph;
    while (own.n_nodes > 1 && !ggml_backend_buffer_is_meta(own.nodes[own.n_nodes - 1]->buffer)) own.n_nodes--;
    return real(backend, &own);
}

// Shifting rotates the keys in place. A request can ask for it, with n_cache_reuse.
bool llama_memory_can_shift(llama_memory_t) { return false; }
