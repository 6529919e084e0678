// Runs single ops on the engine's CPU backend, with the plugin's kernels in front of it.
#pragma once

#include <cstdio>
#include <functional>

#include "../check.h"
#include "ggml-cpu.h"
#include "ggml-cpu/traits.h"

struct Case {
    ggml_context_ptr context = new_context();
    ggml_backend_ptr backend{ggml_backend_cpu_init()};
    ggml_backend_buffer_ptr buffer;

    operator ggml_context*() const { return context.get(); }
    void allocate() { buffer.reset(ggml_backend_alloc_ctx_tensors(context.get(), backend.get())); }

    // Calls `check` with the op's result on each number of threads. It fails if no kernel takes the op.
    void run(ggml_tensor* op, const std::function<void(const Values&)>& check) {
        size_t size = 0;
        CHECK(ggml_cpu_extra_work_size(1, op, &size));
        for (const int threads : {1, 2, 5}) {
            ggml_backend_tensor_memset(op, 0xff, 0, ggml_nbytes(op));  // NaN
            ggml_backend_cpu_set_n_threads(backend.get(), threads);
            CHECK(ggml_backend_graph_compute(backend.get(), graph_of(*this, op)) == GGML_STATUS_SUCCESS);
            check(values_of(op));
        }
    }
};

inline std::vector<double> as_doubles(ggml_type type, const void* data, int64_t count) {
    Values values(static_cast<size_t>(count));
    ggml_get_type_traits(type)->to_float(data, values.data(), count);
    return {values.begin(), values.end()};
}

void test_products();
void test_attention();
void test_recurrent();
