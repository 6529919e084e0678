#include <cstdio>
#include <vector>

#include "ggml-cpp.h"
#include "probe/probe.h"

namespace {

// Small whole numbers keep the product exact in any precision that a device may compute in.
bool computes_correctly(ggml_backend_dev_t device) {
    constexpr int n = 64;
    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    if (!backend) return false;
    const ggml_context_ptr ctx(
        ggml_init({4 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
    ggml_tensor* matrix = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, n, n);
    ggml_tensor* product = ggml_mul_mat(ctx.get(), matrix, matrix);
    ggml_cgraph* graph = ggml_new_graph(ctx.get());
    ggml_build_forward_expand(graph, product);
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(ctx.get(), backend.get()));
    if (!buffer) return false;

    std::vector<float> values(n * n), result(n * n), expected(n * n);
    for (int i = 0; i < n * n; i++) values[i] = float(i * 7 % 5 - 2);
    for (int i = 0; i < n * n; i++) {
        for (int k = 0; k < n; k++) expected[i] += values[i / n * n + k] * values[i % n * n + k];
    }
    ggml_backend_tensor_set(matrix, values.data(), 0, ggml_nbytes(matrix));
    if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) return false;
    ggml_backend_tensor_get(product, result.data(), 0, ggml_nbytes(product));
    return result == expected;
}

}  // namespace

int hybrid::probe::devices() {
    ggml_backend_load_all();
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        ggml_backend_dev_props props{};
        ggml_backend_dev_get_props(device, &props);
        std::printf("device\t%s\t%s\t%s\t%s\t%zu\t%zu\t%d\n", props.name,
                    ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)), props.description,
                    props.device_id ? props.device_id : "", props.memory_total, props.memory_free,
                    computes_correctly(device));
    }
    return 0;
}
