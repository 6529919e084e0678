// Attention over a divided cache must come out as it does from the CPU over a whole one. Our kernels are not
// in this program, so the parts take the way that cards do.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "check.h"
#include "context/device.h"

namespace {

constexpr int WIDTH = 32, STREAMS = 3;

struct Case {
    int cells = 512, depth = 300, tokens = 5, heads = 4, kv_heads = 2, sequences = 2;
    ggml_type type = GGML_TYPE_F16;
    float cap = 0;
    bool sinks = false;
};

struct Cache {
    ggml_context_ptr context = new_context();
    ggml_tensor *keys, *values;
    ggml_backend_buffer_ptr buffer;

    Cache(const Case& c, bool divided) {
        const auto make = [&](const char* name) {
            return ggml_set_name(
                ggml_new_tensor_3d(context.get(), c.type, WIDTH * c.kv_heads, c.cells, STREAMS), name);
        };
        keys = make("cache_k_l0"), values = make("cache_v_l0");
        buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(
            context.get(), hybrid::cache_type(ggml_backend_cpu_buffer_type(), divided)));
        ggml_backend_buffer_clear(buffer.get(), 0);
        fill(keys, 1), fill(values, 2);
    }
};

std::vector<char> bytes_of(const ggml_tensor* tensor) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return bytes;
}

// Stores a batch at the end of the last streams, and attends to what is before each token.
Values attend(const Case& c, const Cache& cache, ggml_backend_t backend) {
    const ggml_context_ptr context = new_context();
    ggml_context* ctx = context.get();
    const int rows = c.tokens * c.sequences, first = STREAMS - c.sequences;
    ggml_tensor* q = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, WIDTH, c.heads, c.tokens, c.sequences);
    ggml_tensor* added = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH * c.kv_heads, rows);
    ggml_tensor* indices = ggml_new_tensor_1d(ctx, GGML_TYPE_I64, rows);
    ggml_tensor* mask = ggml_new_tensor_4d(ctx, GGML_TYPE_F16, c.cells, c.tokens, 1, c.sequences);
    ggml_tensor* sinks = c.sinks ? ggml_new_tensor_1d(ctx, GGML_TYPE_F32, c.heads) : nullptr;
    ggml_cgraph* graph = ggml_new_graph_custom(ctx, 64, false);
    const auto stored = [&](ggml_tensor* all) {
        ggml_tensor* flat = ggml_reshape_2d(ctx, all, all->ne[0], c.cells * STREAMS);
        ggml_build_forward_expand(graph, ggml_set_rows(ctx, flat, added, indices));
        return ggml_view_4d(ctx, all, WIDTH, c.cells, c.kv_heads, c.sequences, all->nb[1],
                            ggml_row_size(c.type, WIDTH), all->nb[2], size_t(first) * all->nb[2]);
    };
    ggml_tensor* result = ggml_flash_attn_ext(ctx, ggml_permute(ctx, q, 0, 2, 1, 3), stored(cache.keys),
                                              stored(cache.values), mask, 2.0f, 0, c.cap);
    ggml_flash_attn_ext_add_sinks(result, sinks);
    ggml_build_forward_expand(graph, result);
    const ggml_backend_buffer_ptr operands(ggml_backend_alloc_ctx_tensors(ctx, backend));
    fill(q, 3), fill(added, 4);
    if (sinks) fill(sinks, 5);
    for (int row = 0; row < rows; row++) {
        const int cell = c.depth + row % c.tokens;
        static_cast<int64_t*>(indices->data)[row] = (first + row / c.tokens) * c.cells + cell;
        ggml_fp16_t* biases = static_cast<ggml_fp16_t*>(mask->data) + size_t(row) * size_t(c.cells);
        std::fill_n(std::fill_n(biases, cell + 1, 0), c.cells - cell - 1, ggml_fp32_to_fp16(-INFINITY));
    }
    CHECK(ggml_backend_supports_op(backend, result));
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    return values_of(result);
}

void check(const Case& c) {
    const Cache whole(c, false), divided(c, true);
    const Values expected = attend(c, whole, open_device("CPU").get());
    CHECK(relative_error(attend(c, divided, open_device("context").get()), expected) < 5e-3);
    CHECK(bytes_of(divided.keys) == bytes_of(whole.keys) &&
          bytes_of(divided.values) == bytes_of(whole.values));
}

void any_range_of_bytes_is_where_it_would_be() {
    const Cache whole(Case{}, false), divided(Case{}, true);
    std::mt19937 random(1);
    for (size_t round = 0, bytes = ggml_nbytes(whole.keys); round < 50; round++) {
        const size_t offset = random() % bytes, size = random() % (bytes - offset) >> random() % 12;
        std::vector<char> data(size), found(size);
        ggml_backend_tensor_get(whole.values, data.data(), offset, size);
        ggml_backend_tensor_get(divided.values, found.data(), offset, size);
        CHECK(found == data);
        for (ggml_tensor* keys : {whole.keys, divided.keys}) {
            ggml_backend_tensor_set(keys, data.data(), offset, size);
            ggml_backend_tensor_memset(keys, uint8_t(round), offset / 2, size / 2);
        }
        CHECK(bytes_of(divided.keys) == bytes_of(whole.keys));
    }
}

}  // namespace

void test_context() {
    any_range_of_bytes_is_where_it_would_be();
    check({});
    check({256, 0, 3});  // only the first part has any keys
    check({512, 28, 40, 4, 2, 1, GGML_TYPE_Q8_0});
    check({512, 200, 1, 4, 1, 3, GGML_TYPE_F16, 3.0f, true});
    check({12288, 100, 264, 8, 2, 2});  // the heads' scores do not all exist at once
}
