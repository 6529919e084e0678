// A KV cache that is divided by position. To the engine its tensors have the usual shapes, and can be read
// and written as bytes, so saving and copying slots work as ever.
#pragma once

#include <vector>

#include "context/stripes.h"
#include "ggml-backend.h"

namespace hybrid {

struct DividedTensor {
    int layer;
    std::vector<ggml_tensor*> on_part;  // each has the whole's rows and streams, and fewer cells
};

Stripes stripes();
ggml_backend_dev_t part_device(size_t part);

// The type that divides a cache, in place of the one that the engine has chosen.
ggml_backend_buffer_type_t divided_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t chosen);
// The reverse. Any other type is its own.
ggml_backend_buffer_type_t undivided_type(ggml_backend_buffer_type_t type);

inline const ggml_tensor* root_of(const ggml_tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}
// Of a cache tensor, or a view of one.
bool is_divided(const ggml_tensor* tensor);
inline const DividedTensor& divided(const ggml_tensor* tensor) {
    return *static_cast<const DividedTensor*>(root_of(tensor)->extra);
}

}  // namespace hybrid
