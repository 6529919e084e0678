// Multiplies some tiles of one matrix by some columns, on one thread.
//
// One or two columns are limited by memory, so the weights are decoded as they stream past. For more, a
// panel of them is decoded once into L1 and used for every group of columns.
#pragma once

#include "kernels/inputs.h"

namespace hybrid::HYBRID_ISA {

// Columns at once. 2 x 4 sums leave AVX2 registers for half of the floating-point totals, which measures
// faster than 2 x 6 with none. AVX512 has room for all of 2 x 6, and 12 sums cover the latency of VNNI on two
// ports.
constexpr int GROUP = LANES == 8 ? 4 : 6;
constexpr size_t PANEL_BYTES = 26 << 10;    // leaves a 32 KiB L1 room for a group's inputs
constexpr size_t INPUTS_BYTES = 192 << 10;  // of the columns that share a panel: under half of a small L2
// A core's prefetchers fetch more for several streams than for one: 23 GB/s against 16 on two Zen 3 cores.
constexpr int STREAMS = 4;
constexpr size_t PREFETCH_BYTES = 2 << 10;  // what memory delivers to a core within its latency

struct Column {
    const void* inputs;
    float* results;
};

// Consecutive tiles. Only a lone one may have fewer than TILE_ROWS rows.
struct Tiles {
    const char* packed;
    int64_t count, first_row, runs;
    int rows;
};

// One run of a tile, decoded.
template <typename I>
struct Decoded {
    Words operands[I::OPERANDS][2];
    Floats scales[I::PARTS + I::MINIMUM][2];

    HYBRID_INLINE Words operand(int n, int side) const { return operands[n][side]; }
    HYBRID_INLINE Floats scale(int part, int side) const { return scales[part][side]; }
    HYBRID_INLINE Floats minimum(int side) const { return scales[I::PARTS][side]; }
};

// The same, decoded on use.
template <typename F>
struct Encoded {
    const char* block;
    int run;

    HYBRID_INLINE F format(int side) const { return read_as<F>(block, side); }
    HYBRID_INLINE Words operand(int n, int side) const {
        if constexpr (!InputFor<F>::WIDE) return format(side).codes(run, n);
        const Shorts codes = Shorts(format(side).codes(run, n / 2));
        return Words(n % 2 ? codes >> 8 : codes & 255);
    }
    HYBRID_INLINE Floats scale(int part, int side) const { return format(side).scale(run, part); }
    HYBRID_INLINE Floats minimum(int side) const { return format(side).minimum(run); }
};

template <typename I>
HYBRID_INLINE Words add_products(Words total, Words codes, Words inputs) {
#if HYBRID_VNNI
    total = vnni_products(total, codes, inputs);
#else
    total =
        I::WIDE ? total + short_products(codes, inputs) : Words(Shorts(total) + byte_products(codes, inputs));
#endif
    pin(total);
    return total;
}

template <int COLUMNS, typename I, typename Weights>
HYBRID_INLINE void add_run(const Weights& weights, const I* const* inputs, int64_t run, Floats (*totals)[2]) {
    constexpr int EACH = I::OPERANDS / I::PARTS;
    HYBRID_UNROLL for (int part = 0; part < I::PARTS; part++) {
        Words sums[COLUMNS][2];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) sums[c][0] = sums[c][1] =
            splat(I::BIASED ? inputs[c][run].bias[part] : 0u);
        HYBRID_UNROLL for (int n = part * EACH; n < (part + 1) * EACH; n++) {
            const Words codes[] = {weights.operand(n, 0), weights.operand(n, 1)};
            HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
                const Words input = splat(inputs[c][run].operands[n]);
                HYBRID_UNROLL for (int side = 0; side < 2; side++) sums[c][side] =
                    add_products<I>(sums[c][side], codes[side], input);
            }
        }
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
            HYBRID_UNROLL for (int side = 0; side < 2; side++) {
                const Words whole =
                    VNNI || I::WIDE ? sums[c][side] : short_products(sums[c][side], splat(0x00010001u));
                Floats total =
                    totals[c][side] + to_floats(whole) * weights.scale(part, side) * inputs[c][run].scale;
                if constexpr (I::MINIMUM) total -= weights.minimum(side) * inputs[c][run].sum;
                totals[c][side] = total;
            }
        }
    }
}

__attribute__((noinline)) inline void write_some(float* to, Floats first, Floats second, int rows, bool add) {
    for (int row = 0; row < rows; row++)
        to[row] = (add ? to[row] : 0) + (row < LANES ? first : second)[row % LANES];
}

HYBRID_INLINE void write_totals(float* to, const Floats* totals, int rows, bool add) {
    if (rows < TILE_ROWS) return write_some(to, totals[0], totals[1], rows, add);
    store(to, add ? load<Floats>(to) + totals[0] : totals[0]);
    store(to + LANES, add ? load<Floats>(to + LANES) + totals[1] : totals[1]);
}

template <typename F, int COLUMNS>
void stream(const Tiles& tiles, const Column* columns) {
    using I = InputFor<F>;
    constexpr size_t BLOCK_BYTES = F::BYTES * TILE_ROWS, RUN_BYTES = BLOCK_BYTES / F::RUNS;
    const int64_t runs = tiles.runs, apart = ceil_div(tiles.count, STREAMS);
    const size_t tile_bytes = size_t(runs / F::RUNS) * BLOCK_BYTES, gap = size_t(apart) * tile_bytes;
    for (int64_t tile = 0; tile < apart; tile++) {
        const int64_t streams = ceil_div(tiles.count - tile, apart);
        const char* leader = tiles.packed + size_t(tile) * tile_bytes;
        Floats totals[STREAMS][COLUMNS][2];
        HYBRID_UNROLL for (int n = 0; n < STREAMS * COLUMNS * 2; n++)
            totals[n / 2 / COLUMNS][n / 2 % COLUMNS][n % 2] = Floats{};
        const I* inputs[COLUMNS];
        for (int c = 0; c < COLUMNS; c++) inputs[c] = static_cast<const I*>(columns[c].inputs);
        for (int64_t first = 0; first < runs; first += F::RUNS, leader += BLOCK_BYTES) {
            HYBRID_UNROLL for (int run = 0; run < F::RUNS; run++) {
                const char* block = leader;
                for (int64_t n = 0; n < streams; n++, block += gap) {
                    HYBRID_UNROLL for (size_t at = 0; at < RUN_BYTES; at += CACHE_LINE)
                        __builtin_prefetch(block + PREFETCH_BYTES + size_t(run) * RUN_BYTES + at);
                    add_run<COLUMNS>(Encoded<F>{block, run}, inputs, run, totals[n]);
                }
            }
            for (const I*& input : inputs) input += F::RUNS;
        }
        for (int64_t n = 0; n < streams; n++) {
            const int64_t row = tiles.first_row + (tile + n * apart) * TILE_ROWS;
            for (int c = 0; c < COLUMNS; c++)
                write_totals(columns[c].results + row, totals[n][c], tiles.rows, false);
        }
    }
}

template <typename F>
void decode(const char* __restrict block, int64_t runs, Decoded<InputFor<F>>* __restrict to) {
    using I = InputFor<F>;
    for (; runs > 0; runs -= F::RUNS, block += F::BYTES * TILE_ROWS, to += F::RUNS) {
        for (int side = 0; side < 2; side++) {
            HYBRID_UNROLL for (int run = 0; run < F::RUNS; run++) {
                const Encoded<F> from{block, run};
                HYBRID_UNROLL for (int n = 0; n < I::OPERANDS; n++) to[run].operands[n][side] =
                    from.operand(n, side);
                HYBRID_UNROLL for (int part = 0; part < I::PARTS; part++) to[run].scales[part][side] =
                    from.scale(part, side);
                if constexpr (I::MINIMUM) to[run].scales[I::PARTS][side] = from.minimum(side);
            }
        }
    }
}

template <typename I>
struct Panel {
    static constexpr int64_t RUNS = std::max<int64_t>(8, PANEL_BYTES / sizeof(Decoded<I>) / 8 * 8);
    static constexpr size_t PREFETCHED_LINES = 3;

    Decoded<I> decoded[RUNS];
    int64_t first_run, runs, first_row;
    int rows;
    // The next panel's weights are fetched a little with every run, while this one is multiplied.
    const char* ahead;
    size_t ahead_step;

    template <int COLUMNS>
    __attribute__((noinline)) void multiply(const Column* columns) {
        Floats totals[COLUMNS][2];
        const I* inputs[COLUMNS];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
            totals[c][0] = totals[c][1] = Floats{};
            inputs[c] = static_cast<const I*>(columns[c].inputs) + first_run;
        }
        const char* next = ahead;
        for (int64_t run = 0; run < runs; run++, next += ahead_step) {
            for (size_t line = 0; line < PREFETCHED_LINES; line++)
                __builtin_prefetch(next + line * CACHE_LINE, 0, 2);
            add_run<COLUMNS>(decoded[run], inputs, 0, totals);
            HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
                inputs[c]++;
                asm("" : "+r"(inputs[c]));  // or each would be added to an index on every use
            }
        }
        ahead = next;
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++)
            write_totals(columns[c].results + first_row, totals[c], rows, first_run > 0);
    }

    template <int MOST = GROUP>
    void multiply_group(const Column* columns, int64_t size) {
        if constexpr (MOST > 2) {
            if (size < MOST) return multiply_group<MOST - 1>(columns, size);
        }
        multiply<MOST>(columns);
    }

    // At least two columns. The last two groups are of nearly equal size, since a small one wastes the
    // registers.
    void multiply(const Column* columns, int64_t count) {
        while (count) {
            const int64_t size = count <= GROUP ? count : std::min<int64_t>(GROUP, (count + 1) / 2);
            multiply_group(columns, size);
            columns += size;
            count -= size;
        }
    }
};

template <typename F>
void multiply_tiles(const Tiles& tiles, const Column* columns, int64_t count) {
    if (count == 1) return stream<F, 1>(tiles, columns);
    if (count == 2) return stream<F, 2>(tiles, columns);
    using P = Panel<InputFor<F>>;
    P panel;
    panel.rows = tiles.rows;
    const auto weights = [&](int64_t tile, int64_t run) {
        return tiles.packed + size_t(tile * tiles.runs + run) / F::RUNS * F::BYTES * TILE_ROWS;
    };
    const int64_t depth = ceil_div(tiles.runs / F::RUNS, ceil_div(tiles.runs, P::RUNS)) * F::RUNS;
    constexpr int64_t MOST = INPUTS_BYTES / sizeof(InputFor<F>) / P::RUNS;
    for (int64_t batches = ceil_div(count, MOST); batches; batches--) {
        const int64_t size = batches == 1 ? count : count / batches / GROUP * GROUP;
        const size_t step = F::BYTES * TILE_ROWS / F::RUNS / size_t(ceil_div(size, GROUP));
        panel.ahead_step = std::min(step + 1, P::PREFETCHED_LINES * CACHE_LINE);
        for (int64_t run = 0; run < tiles.runs; run += depth) {
            panel.first_run = run;
            panel.runs = std::min(depth, tiles.runs - run);
            for (int64_t tile = 0; tile < tiles.count; tile++) {
                panel.first_row = tiles.first_row + tile * TILE_ROWS;
                panel.ahead = tile + 1 < tiles.count
                                  ? weights(tile + 1, run)
                                  : weights(run + depth < tiles.runs ? 0 : tile, run + panel.runs);
                decode<F>(weights(tile, run), panel.runs, panel.decoded);
                panel.multiply(columns, size);
            }
        }
        columns += size;
        count -= size;
    }
}

}  // namespace hybrid::HYBRID_ISA
