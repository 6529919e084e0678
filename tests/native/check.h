// What the plugin's C++ tests share. test_plugin.py compiles them with the plugin, under each sanitizer.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "ggml-cpp.h"
#include "ggml.h"

#define CHECK(condition) GGML_ASSERT(condition)

using Values = std::vector<float>;

inline ggml_context_ptr new_context() {
    return ggml_context_ptr(ggml_init({size_t(1) << 21, nullptr, true}));
}

inline ggml_backend_ptr open_device(const char* name) {
    return ggml_backend_ptr(ggml_backend_init_by_name(name, nullptr));
}

inline Values random_values(size_t count, unsigned seed) {
    std::mt19937 random(seed);
    Values values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    return values;
}

inline void fill(ggml_tensor* tensor, unsigned seed) {
    const Values values = random_values(size_t(ggml_nelements(tensor)), seed);
    std::vector<char> data(ggml_nbytes(tensor));
    ggml_quantize_chunk(tensor->type, values.data(), data.data(), 0, ggml_nrows(tensor), tensor->ne[0],
                        nullptr);
    ggml_backend_tensor_set(tensor, data.data(), 0, data.size());
}

inline Values values_of(const ggml_tensor* tensor) {
    Values values(size_t(ggml_nelements(tensor)));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

inline double relative_error(const Values& found, const Values& expected) {
    double error = 0, size = 0;
    for (size_t i = 0; i < expected.size(); i++) {
        error += std::pow(found.at(i) - expected[i], 2);
        size += std::pow(expected[i], 2);
    }
    return std::sqrt(error / size);
}

inline ggml_cgraph* graph_of(ggml_context* ctx, ggml_tensor* result) {
    ggml_cgraph* graph = ggml_new_graph_custom(ctx, 128, false);
    ggml_build_forward_expand(graph, result);
    return graph;
}

void test_threads();
void test_domains();
void test_overlay();
void test_context();
