// Keeps the engine's fast CPU paths inside a domain.
//
// The engine interleaves weights for its fastest kernels (repack, AMX) only in buffers of its own, which a
// tensor-parallel rank cannot have. So a domain loads plain weights, and packs each in place, with the
// engine's code, when a graph first multiplies by it.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ggml-backend.h"

namespace hybrid {

class Packing {
  public:
    // Some packed layouts are larger than the plain one.
    static size_t alloc_size(const ggml_tensor* tensor);

    // Takes note of an op that the engine may run. A weight that it reads any other way is never packed.
    void observe(const ggml_tensor* op);

    // Points the weights of a snapshot's graph at their packed layout. Returns the matrices that are yet to
    // be packed: pass each to `pack` before the graph runs.
    std::vector<ggml_tensor> adopt(ggml_cgraph* graph);
    static void pack(ggml_tensor& matrix, std::vector<char>& scratch);

    void require_plain(const ggml_tensor* tensor);
    void forget(ggml_backend_buffer_t buffer);

  private:
    struct Layout {
        ggml_backend_buffer_t home = nullptr;
        // An empty buffer of the engine's packed type, which is how its kernels know the layout. Null if
        // plain.
        ggml_backend_buffer_t badge = nullptr;
        void* extra = nullptr;
    };

    Layout choose_layout(const ggml_tensor* op, std::vector<ggml_tensor>& pending) const;

    std::mutex mutex_;
    std::unordered_set<std::string> plain_names_;
    std::unordered_map<const void*, Layout> layouts_;  // by the address of the weight's data
};

}  // namespace hybrid
