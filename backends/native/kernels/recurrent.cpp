// The ops of a recurrent layer: GATED_DELTA_NET, and the SSM_CONV before it.
#include <algorithm>
#include <cmath>

#include "kernels/vector.h"

namespace hybrid::HYBRID_ISA {
namespace {

// Rows of a head's state never mix, so this many go through all the tokens while they stay in L1.
constexpr int STATE_ROWS = 32, MAX_STATE_WIDTH = 256;

struct Token {
    const float *query, *key, *value;
    float decay, beta;
    float* result;
};

// For each row s: delta = beta (v - decay s.k), s = decay s + delta k, and the result is s.q, scaled. Both
// dot products are taken from the old row, so that it is read twice and written once.
void advance(const Token& token, const float* before, float* after, int width) {
    const float *query = token.query, *key = token.key, decay = token.decay;
    Floats products = {};
    for (int at = 0; at < width; at += LANES) products += load<Floats>(query + at) * load<Floats>(key + at);
    const float overlap = sum(products), scale = 1 / std::sqrt(float(width));
    float deltas[STATE_ROWS];
    for (int row = 0; row < STATE_ROWS; row += 4) {
        Floats by_key[4] = {}, by_query[4] = {};
        for (int at = 0; at < width; at += LANES) {
            HYBRID_UNROLL for (int n = 0; n < 4; n++) {
                const Floats state = load<Floats>(before + (row + n) * width + at);
                by_key[n] += state * load<Floats>(key + at);
                by_query[n] += state * load<Floats>(query + at);
            }
        }
        const Four delta =
            (load<Four>(token.value + row) - decay * sums(by_key[0], by_key[1], by_key[2], by_key[3])) *
            token.beta;
        store(deltas + row, delta);
        store(token.result + row,
              (decay * sums(by_query[0], by_query[1], by_query[2], by_query[3]) + delta * overlap) * scale);
    }
    for (int row = 0; row < STATE_ROWS; row += 4) {
        for (int at = 0; at < width; at += LANES) {
            const Floats part = load<Floats>(key + at);
            HYBRID_UNROLL for (int n = row; n < row + 4; n++) store(
                after + n * width + at, load<Floats>(before + n * width + at) * decay + part * deltas[n]);
        }
    }
}

// The op's result is every token's output, and then the state after each of the last few, the latest first.
void run_delta_net(const Thread& thread, ggml_tensor* op) {
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *gate = op->src[3],
                      *beta = op->src[4];
    const int64_t width = v->ne[0], heads = v->ne[1], tokens = v->ne[2], sequences = v->ne[3];
    const int64_t kept = op->op_params[0], slices = width / STATE_ROWS;
    float *results = row_of(op, 0), *states = results + ggml_nelements(v);
    alignas(CACHE_LINE) float working[STATE_ROWS * MAX_STATE_WIDTH];
    for (auto [job, end] = thread.share(sequences * heads * slices); job < end; job++) {
        const int64_t row = job % slices * STATE_ROWS, head = job / slices % heads,
                      sequence = job / slices / heads;
        const float* before = row_of(op->src[5], 0, 0, sequence) + (head * width + row) * width;
        for (int64_t t = 0; t < tokens; t++) {
            const auto shared = [&](const ggml_tensor* x) {
                return row_of(x, head % x->ne[1], t, sequence / (sequences / x->ne[3]));
            };
            const Token token{shared(q),
                              shared(k),
                              row_of(v, head, t, sequence) + row,
                              std::exp(*row_of(gate, head, t, sequence)),
                              *row_of(beta, head, t, sequence),
                              results + ((sequence * tokens + t) * heads + head) * width + row};
            const int64_t age = tokens - 1 - t;
            float* after =
                age < kept ? states + (((age * sequences + sequence) * heads + head) * width + row) * width
                           : working;
            advance(token, before, after, int(width));
            before = after;
        }
    }
}

bool takes_delta_net(const ggml_tensor* op) {
    return op->op == GGML_OP_GATED_DELTA_NET && op->src[3]->ne[0] == 1 &&
           op->src[2]->ne[0] % STATE_ROWS == 0 && op->src[2]->ne[0] <= MAX_STATE_WIDTH;
}

// Each channel's tokens lie together in the input, and each token's channels in the result.
void run_convolution(const Thread& thread, ggml_tensor* op) {
    const ggml_tensor *input = op->src[0], *taps = op->src[1];
    constexpr int CHANNELS = 16;  // a cache line of the result
    for (auto [job, end] = thread.share(op->ne[2] * op->ne[0] / CHANNELS); job < end; job++) {
        const int64_t first = job * CHANNELS % op->ne[0], sequence = job * CHANNELS / op->ne[0];
        for (int64_t token = 0; token < op->ne[1]; token++) {
            for (int64_t channel = first; channel < first + CHANNELS; channel += 4) {
                __m128 products[4];
                HYBRID_UNROLL for (int n = 0; n < 4; n++) products[n] =
                    load<Four>(row_of(input, channel + n, sequence) + token) *
                    load<Four>(row_of(taps, channel + n));
                _MM_TRANSPOSE4_PS(products[0], products[1], products[2], products[3]);
                store(row_of(op, token, sequence) + channel,
                      products[0] + products[1] + products[2] + products[3]);
            }
        }
    }
}

bool takes_convolution(const ggml_tensor* op) {
    return op->op == GGML_OP_SSM_CONV && op->src[0]->type == GGML_TYPE_F32 &&
           op->src[1]->type == GGML_TYPE_F32 && op->src[1]->ne[0] == 4 && op->ne[0] % 16 == 0;
}

}  // namespace

const Kernel delta_net{takes_delta_net, nullptr, run_delta_net};
const Kernel convolution{takes_convolution, nullptr, run_convolution};

}  // namespace hybrid::HYBRID_ISA
