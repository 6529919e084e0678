// Multiplies plain weights by one or two columns, reading them in the order of memory.
//
// A strip is LANES blocks that follow each other, whatever rows they belong to. Each half of a tile is taken
// a strip at a time, with a block in each lane. So every lane has inputs of its own, and gives a block's part
// of a row's result.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/products/format.h"
#include "kernels/products/inputs.h"

namespace hybrid::HYBRID_ISA {

// A column's rounded inputs, for strips that start at any block of a row. There is a page for every LANES
// blocks. It has a line for each word of a block's inputs, with that word of those blocks and of the next
// LANES. After a row's last block come its first ones again.
template <typename F>
struct StripInputs {
    using I = InputFor<F>;
    static constexpr size_t RUN_WORDS = sizeof(I) / 4, LINES = RUN_WORDS * F::RUNS, LINE = 2 * LANES;

    static size_t words_for(size_t blocks) { return (blocks + LANES - 1) / LANES * LINES * LINE; }

    static void fill(uint32_t* to, const void* inputs, size_t blocks) {
        const size_t halves = blocks % LANES && LANES % blocks ? 2 : 1;  // or every strip starts a page
        for (size_t first = 0; first < blocks; first += LANES, to += LINES * LINE) {
            for (size_t half = 0, block = first; half < halves; half++) {
                const char* lanes[LANES];
                for (int lane = 0; lane < LANES; lane++, block = block + 1 < blocks ? block + 1 : 0)
                    lanes[lane] = static_cast<const char*>(inputs) + block * LINES * 4;
                for (size_t n = 0; n < LINES; n += 4) {
                    const size_t line = std::min(n, LINES - 4);
                    Words four[4];
                    load_transposed(lanes, 4 * line, four);
                    HYBRID_UNROLL for (size_t i = 0; i < 4; i++)
                        store(to + (line + i) * LINE + half * LANES, four[i]);
                }
            }
        }
    }

    HYBRID_INLINE static StripInputs from(const uint32_t* pages, size_t block) {
        return {pages + block / LANES * LINES * LINE + block % LANES};
    }

    // `field` is the offset of an array in a run's inputs.
    HYBRID_INLINE Words of(int run, size_t field, int n = 0) const {
        return load<Words>(first + (size_t(run) * RUN_WORDS + field / 4 + size_t(n)) * LINE);
    }

    const uint32_t* first;
};

template <typename F, int COLUMNS>
HYBRID_INLINE void add_strip_run(const char* strips, const StripInputs<F>* inputs, int run,
                                 Floats (*totals)[2]) {
    using I = InputFor<F>;
    constexpr int EACH = I::OPERANDS / I::PARTS;
    HYBRID_UNROLL for (int part = 0; part < I::PARTS; part++) {
        Words sums[COLUMNS][2];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) sums[c][0] = sums[c][1] =
            I::BIASED ? inputs[c].of(run, offsetof(I, bias), part) : splat(VNNI ? SUM_ORIGIN_BITS : 0u);
        HYBRID_UNROLL for (int n = part * EACH; n < (part + 1) * EACH; n++) {
            const auto codes_of = [&](int side) HYBRID_INLINE_LAMBDA {
                return operand_of<I>(read_as<F>(strips, side).codes(run, I::WIDE ? n / 2 : n), n);
            };
            const Words codes[] = {codes_of(0), codes_of(1)};
            HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++)
                add_step<I::WIDE>(sums[c], codes, inputs[c].of(run, offsetof(I, operands), n));
        }
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
            HYBRID_UNROLL for (int side = 0; side < 2; side++) {
                const F weights = read_as<F>(strips, side);
                totals[c][side] += times_scale<I>(sums[c][side], weights.scale(run, part)) *
                                   Floats(inputs[c].of(run, offsetof(I, scale)));
                if constexpr (I::MINIMUM) {
                    totals[c][side] -=
                        weights.minimum(run, part) * Floats(inputs[c].of(run, offsetof(I, sums), part));
                }
            }
        }
    }
}

// The sums of LANES rows of `count` values. This overwrites the values.
inline Floats row_sums(float* values, size_t count) {
    Words evens;
    for (int lane = 0; lane < LANES; lane++) evens[lane] = uint32_t(2 * lane);
    for (; count % 2 == 0; count /= 2) {
        for (size_t n = 0; n < count / 2; n++) {
            const Floats a = load<Floats>(values + 2 * n * LANES),
                         b = load<Floats>(values + (2 * n + 1) * LANES);
            store(values + n * LANES, __builtin_shuffle(a, b, evens) + __builtin_shuffle(a, b, evens + 1));
        }
    }
    if (count == 1) return load<Floats>(values);
    Floats total{};
    for (size_t n = 0; n < count; n++)
        total += Floats(gather(reinterpret_cast<const uint32_t*>(values) + n, evens / 2 * uint32_t(count)));
    return total;
}

// One of so many steps of asking for some bytes. They go to L2, which can wait for more lines at once than
// L1.
template <size_t BYTES, size_t ALL_STEPS>
HYBRID_INLINE void ask_for(const char* bytes, size_t step) {
    constexpr size_t EACH = (BYTES + ALL_STEPS - 1) / ALL_STEPS;
    HYBRID_UNROLL for (size_t at = 0; at < EACH; at += CACHE_LINE)
        __builtin_prefetch(bytes + step * EACH + at, 0, 2);
}

inline uint32_t* strip_memory(size_t words) {
    struct alignas(CACHE_LINE) Line {
        uint32_t words[CACHE_LINE / 4];
    };
    thread_local std::vector<Line> memory;
    memory.resize(std::max(memory.size(), words / (CACHE_LINE / 4) + 1));
    return memory.data()->words;
}

template <typename F, int COLUMNS>
void stream_strips(const Tiles& tiles, const Column* columns) {
    constexpr size_t STRIP_BYTES = F::BYTES * LANES, AHEAD = 8 << 10;
    const size_t blocks = size_t(tiles.runs / F::RUNS), turn = LANES % blocks;
    GGML_ASSERT(tiles.row_bytes == blocks * F::BYTES);
    const size_t input_words = StripInputs<F>::words_for(blocks);
    uint32_t* const pages = strip_memory(COLUMNS * (input_words + TILE_ROWS * blocks));
    float* const parts = reinterpret_cast<float*>(pages + COLUMNS * input_words);
    for (size_t c = 0; c < COLUMNS; c++)
        StripInputs<F>::fill(pages + c * input_words, columns[c].inputs, blocks);

    // The two sides read the first and the second half of all the rows, and so never jump.
    const size_t apart = size_t(tiles.count) * blocks * STRIP_BYTES;
    const char *plain = tiles.weights, *const end = plain + apart;
    // Requests to memory must come evenly. Of a long block, the second side is asked for while multiplying.
    constexpr bool LONG = F::RUNS > 2;
    constexpr size_t FOURS = (F::WORDS + 3) / 4, PACKING_STEPS = LONG ? 2 * FOURS : FOURS;
    const auto pack_next = [&](char* to) HYBRID_INLINE_LAMBDA {
        const char* sides[] = {plain, plain + apart};
        const auto lane = [&](size_t n)
                              HYBRID_INLINE_LAMBDA { return sides[n / LANES] + n % LANES * F::BYTES; };
        pack_block<F>(lane, to, [&](size_t side, size_t four) HYBRID_INLINE_LAMBDA {
            ask_for<STRIP_BYTES, PACKING_STEPS>(sides[LONG ? 0 : side] + AHEAD,
                                                LONG ? side * FOURS + four : four);
        });
        plain += STRIP_BYTES;
    };
    // A strip is packed one ahead, since a vector that was stored in small parts cannot be loaded at once.
    alignas(CACHE_LINE) char buffers[2][2 * STRIP_BYTES];
    char *packed = buffers[0], *next = buffers[1];
    pack_next(next);
    for (int64_t tile = 0; tile < tiles.count; tile++) {
        for (size_t strip = 0, block = 0; strip < blocks; strip++) {
            std::swap(packed, next);
            if (plain < end) pack_next(next);
            StripInputs<F> inputs[COLUMNS];
            HYBRID_UNROLL for (size_t c = 0; c < COLUMNS; c++) inputs[c] =
                StripInputs<F>::from(pages + c * input_words, block);
            Floats totals[COLUMNS][2] = {};
            each_run<F>([&](int run) HYBRID_INLINE_LAMBDA {
                if (LONG) ask_for<STRIP_BYTES, F::RUNS>(plain + apart + AHEAD, size_t(run));
                add_strip_run<F, COLUMNS>(packed, inputs, run, totals);
            });
            HYBRID_UNROLL for (size_t each = 0; each < 2 * COLUMNS; each++)
                store(parts + (each * blocks + strip) * LANES, totals[each / 2][each % 2]);
            block += turn - (block + turn >= blocks ? blocks : 0);
        }
        for (size_t each = 0; each < 2 * COLUMNS; each++) {
            const int64_t row = tiles.first_row + (int64_t(each % 2) * tiles.count + tile) * LANES;
            store(columns[each / 2].results + row, row_sums(parts + each * LANES * blocks, blocks));
        }
    }
}

}  // namespace hybrid::HYBRID_ISA
