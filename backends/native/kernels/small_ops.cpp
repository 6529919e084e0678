// Small ops that the engine does on one thread, or a value at a time.
#include <algorithm>

#include "kernels/vector.h"

namespace hybrid::HYBRID_ISA {
namespace {

constexpr int64_t LONG_ROW = 16 << 10, BLOCK = 16;

bool all_floats(const ggml_tensor* op, int sources) {
    return op->type == GGML_TYPE_F32 && op->ne[3] == 1 && op->nb[0] == sizeof(float) &&
           std::all_of(op->src, op->src + sources, [](auto* t) { return t->type == GGML_TYPE_F32; });
}

// A sequence's state is one row, which the threads divide as the delta net will.
void get_rows(const Thread& thread, const ggml_tensor* op) {
    const auto [start, end] = thread.share(op->ne[0]);
    for (int64_t row = 0; row < op->ne[1]; row++) {
        const int32_t from = row_of<int32_t>(op->src[1], 0)[row];
        GGML_ASSERT(from >= 0 && from < op->src[0]->ne[1]);
        std::memcpy(row_of(op, row) + start, row_of(op->src[0], from) + start,
                    size_t(end - start) * sizeof(float));
    }
}

// Joins rows end to end. The second source is a transposed view, so it goes in blocks of whole cache lines.
void concatenate(const Thread& thread, const ggml_tensor* op) {
    const int64_t blocks = ceil_div(op->ne[1], BLOCK);
    for (auto [job, end] = thread.share(blocks * op->ne[2]); job < end; job++) {
        const int64_t first = job % blocks * BLOCK, rows = std::min(BLOCK, op->ne[1] - first);
        char* to = row_of<char>(op, first, job / blocks);
        for (const ggml_tensor* source : {op->src[0], op->src[1]}) {
            const char* from = row_of<char>(source, first, job / blocks);
            const size_t from_row = source->nb[1], to_row = op->nb[1];
            for (int64_t column = 0; column < source->ne[0];
                 column++, from += source->nb[0], to += sizeof(float)) {
                for (size_t row = 0; row < size_t(rows); row++)
                    store(to + row * to_row, load<float>(from + row * from_row));
            }
        }
    }
}

// Each expert's result times its router weight.
void scale_rows(const Thread& thread, const ggml_tensor* op) {
    for (auto [n, end] = thread.share(op->ne[1] * op->ne[2]); n < end; n++) {
        const int64_t slot = n % op->ne[1], token = n / op->ne[1], width = op->ne[0];
        const float *from = row_of(op->src[0], slot, token), factor = *row_of(op->src[1], slot, token);
        float* to = row_of(op, slot, token);
        for (int64_t at = 0; at < width; at += LANES) store(to + at, load<Floats>(from + at) * factor);
    }
}

using Op = void (*)(const Thread&, const ggml_tensor*);

Op op_for(const ggml_tensor* op) {
    const ggml_tensor *first = op->src[0], *second = op->src[1];
    switch (op->op) {
        case GGML_OP_GET_ROWS:
            return op->ne[0] >= LONG_ROW && all_floats(op, 1) && ggml_is_matrix(op) &&
                           ggml_is_contiguous(second)
                       ? get_rows
                       : nullptr;
        case GGML_OP_CONCAT:
            return op->op_params[0] == 0 && all_floats(op, 2) && second->nb[1] == sizeof(float) ? concatenate
                                                                                                : nullptr;
        case GGML_OP_MUL: {
            const bool one_for_each_row = second->ne[0] == 1 && ggml_nrows(second) == ggml_nrows(op);
            return one_for_each_row && op->ne[0] % LANES == 0 && all_floats(op, 2) &&
                           first->nb[0] == sizeof(float)
                       ? scale_rows
                       : nullptr;
        }
        default:
            return nullptr;
    }
}

}  // namespace

const Kernel small_ops{[](const ggml_tensor* op) { return op_for(op) != nullptr; }, nullptr,
                       [](const Thread& thread, ggml_tensor* op) { op_for(op)(thread, op); }};

}  // namespace hybrid::HYBRID_ISA
