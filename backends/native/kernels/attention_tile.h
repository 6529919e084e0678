// Attention of some query rows to one tile of keys, with a running softmax. All sums are in 32-bit floats.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/vector.h"

namespace hybrid::HYBRID_ISA {

constexpr int MAX_KEYS = 64;
// 3 x 4 sums, three queries or probabilities and one key or value fill 16 registers.
constexpr int ROW_GROUP = 3;

// A query row's progress. Its weighted sum of values follows it in memory.
struct alignas(CACHE_LINE) Running {
    float top, total;
    float* values() { return reinterpret_cast<float*>(this + 1); }
};

struct QueryRow {
    const float* query;
    const float* mask;  // for this tile
    Running* running;
    alignas(CACHE_LINE) float scores[MAX_KEYS];
};

// A tile's keys or values. `count` is a multiple of LANES.
template <typename E>
struct CacheRows {
    const E* rows[MAX_KEYS];
    int count, width;
};

HYBRID_INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
HYBRID_INLINE Floats load_floats(const ggml_fp16_t* from) { return load_halves(from); }

// Fetches the next tile while this one is read in place. Heads read it in strides, which the processor's own
// prefetchers do not follow, so it is fetched in order: the two halves of its keys and of its values.
struct Lookahead {
    static constexpr int BYTES = 4 * CACHE_LINE;
    const char* streams[4];
    size_t done = 0;

    HYBRID_INLINE void fetch() {
        HYBRID_UNROLL for (const char* stream : streams) __builtin_prefetch(stream + done, 0, 2);
        done += CACHE_LINE;
    }
};

template <int ROWS, typename E>
void score(QueryRow* rows, const CacheRows<E>& keys, Lookahead* ahead) {
    const int width = keys.width;
    for (int key = 0; key < keys.count; key += 4) {
        Floats totals[ROWS][4] = {};
        for (int n = 0; ahead && n < 4 * width * int(sizeof(E)); n += Lookahead::BYTES) ahead->fetch();
        for (int at = 0; at < width; at += LANES) {
            HYBRID_UNROLL for (int n = 0; n < 4; n++) {
                const Floats part = load_floats(keys.rows[key + n] + at);
                HYBRID_UNROLL for (int r = 0; r < ROWS; r++) totals[r][n] +=
                    part * load_floats(rows[r].query + at);
            }
        }
        HYBRID_UNROLL for (int r = 0; r < ROWS; r++)
            store(rows[r].scores + key, sums(totals[r][0], totals[r][1], totals[r][2], totals[r][3]));
    }
}

// Turns scores into weights relative to the highest so far, and rescales what was summed under a lower one.
inline void weigh(QueryRow& row, int count, int value_width, float scale, float cap) {
    Running& running = *row.running;
    Floats highest = splat(running.top);
    for (int key = 0; key < count; key += LANES) {
        Floats scores = load_floats(row.scores + key) * scale;
        if (cap != 0)
            scores = cap - 2 * cap / (exponential(-larger(scores * (-2 / cap), splat(-80.0f))) + 1.0f);
        scores += load_floats(row.mask + key);
        store(row.scores + key, scores);
        highest = larger(highest, scores);
    }
    if (const float top = largest(highest); top > running.top) {
        const Floats factor = exponential(splat(running.top - top));
        for (int at = 0; at < value_width; at += LANES)
            store(running.values() + at, load_floats(running.values() + at) * factor);
        running.top = top;
        running.total *= factor[0];
    }
    Floats total = {};
    const float top = running.top;
    for (int key = 0; key < count; key += LANES) {
        const Floats weights = exponential(load_floats(row.scores + key) - top);
        store(row.scores + key, weights);
        total += weights;
    }
    running.total += sum(total);
}

template <int ROWS, int VECTORS, typename E>
HYBRID_INLINE void add_columns(QueryRow* rows, const CacheRows<E>& values, int at, Lookahead* ahead) {
    Floats totals[ROWS][VECTORS];
    HYBRID_UNROLL for (int r = 0; r < ROWS; r++) {
        HYBRID_UNROLL for (int n = 0; n < VECTORS; n++) totals[r][n] =
            load_floats(rows[r].running->values() + at + n * LANES);
    }
    constexpr int FETCH_EVERY = Lookahead::BYTES / (VECTORS * LANES * sizeof(ggml_fp16_t));
    for (int key = 0; key < values.count; key++) {
        if (std::is_same_v<E, ggml_fp16_t> && key % FETCH_EVERY == 0 && ahead) ahead->fetch();
        HYBRID_UNROLL for (int n = 0; n < VECTORS; n++) {
            const Floats part = load_floats(values.rows[key] + at + n * LANES);
            HYBRID_UNROLL for (int r = 0; r < ROWS; r++) totals[r][n] += part * rows[r].scores[key];
        }
    }
    HYBRID_UNROLL for (int r = 0; r < ROWS; r++) {
        HYBRID_UNROLL for (int n = 0; n < VECTORS; n++)
            store(rows[r].running->values() + at + n * LANES, totals[r][n]);
    }
}

template <int ROWS, typename E>
void add_values(QueryRow* rows, const CacheRows<E>& values, Lookahead* ahead) {
    int at = 0;
    for (; at + 4 * LANES <= values.width; at += 4 * LANES) add_columns<ROWS, 4>(rows, values, at, ahead);
    for (; at < values.width; at += LANES) add_columns<ROWS, 1>(rows, values, at, ahead);
}

template <typename Use>
HYBRID_INLINE void in_groups(QueryRow* rows, int count, const Use& use) {
    for (; count >= ROW_GROUP; count -= ROW_GROUP, rows += ROW_GROUP)
        use(rows, std::integral_constant<int, ROW_GROUP>{});
    if (count == 2) use(rows, std::integral_constant<int, 2>{});
    if (count == 1) use(rows, std::integral_constant<int, 1>{});
}

}  // namespace hybrid::HYBRID_ISA
