// Preloaded, it is a fault: when a slot is copied or restored, the second card gets nothing of its part.
#include <dlfcn.h>

#include <string_view>

#include "ggml-backend.h"

void ggml_backend_tensor_set(ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
    static const auto real = reinterpret_cast<decltype(&ggml_backend_tensor_set)>(dlsym(RTLD_NEXT, __func__));
    const std::string_view name = tensor->name, card = ggml_backend_buffer_name(tensor->buffer);
    if (card != "CUDA1" || (name.rfind("cache_k_l", 0) && name.rfind("cache_v_l", 0)))
        real(tensor, data, offset, size);
}
