// Multiplies some tiles of one matrix by some columns, on one thread, with the weights exactly as they are
// stored.
//
// One or two columns are limited by memory, so the weights are decoded as they stream past. More go by
// panels.
#pragma once

#include "kernels/products/inputs.h"
#include "kernels/products/panels.h"
#include "kernels/products/strips.h"

namespace hybrid::HYBRID_ISA {

// One run of a tile, decoded.
template <typename I>
struct Decoded {
    Words operands[I::OPERANDS][2];
    Floats scales[I::MINIMUM ? 2 * I::PARTS : I::PARTS][2];

    HYBRID_INLINE Words operand(int n, int side) const { return operands[n][side]; }
    HYBRID_INLINE Floats scale(int part, int side) const { return scales[part][side]; }
    HYBRID_INLINE Floats minimum(int part, int side) const { return scales[I::PARTS + part][side]; }
};

// The same, decoded on use.
template <typename F>
struct Encoded {
    const char* block;
    int run;

    HYBRID_INLINE F format(int side) const { return read_as<F>(block, side); }
    HYBRID_INLINE Words operand(int n, int side) const {
        return operand_of<InputFor<F>>(format(side).codes(run, InputFor<F>::WIDE ? n / 2 : n), n);
    }
    HYBRID_INLINE Floats scale(int part, int side) const { return format(side).scale(run, part); }
    HYBRID_INLINE Floats minimum(int part, int side) const { return format(side).minimum(run, part); }
};

template <int COLUMNS, typename I, typename Weights>
HYBRID_INLINE void add_run(const Weights& weights, const I* const* inputs, int64_t run, Floats (*totals)[2]) {
    constexpr int EACH = I::OPERANDS / I::PARTS;
    HYBRID_UNROLL for (int part = 0; part < I::PARTS; part++) {
        Words sums[COLUMNS][2];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) sums[c][0] = sums[c][1] =
            splat(I::BIASED ? inputs[c][run].bias[part]
                  : VNNI    ? SUM_ORIGIN_BITS
                            : 0u);
        HYBRID_UNROLL for (int n = part * EACH; n < (part + 1) * EACH; n++) {
            const Words codes[] = {weights.operand(n, 0), weights.operand(n, 1)};
            HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++)
                add_step<I::WIDE>(sums[c], codes, splat(inputs[c][run].operands[n]));
        }
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
            HYBRID_UNROLL for (int side = 0; side < 2; side++) {
                const Floats scaled = times_scale<I>(sums[c][side], weights.scale(part, side));
                Floats total = totals[c][side] + scaled * inputs[c][run].scale;
                if constexpr (I::MINIMUM) total -= weights.minimum(part, side) * inputs[c][run].sums[part];
                totals[c][side] = total;
            }
        }
    }
}

template <typename F, int COLUMNS>
void stream(const Tiles& tiles, const Column* columns) {
    using I = InputFor<F>;
    constexpr size_t BLOCK_BYTES = F::BYTES * TILE_ROWS, RUN_BYTES = BLOCK_BYTES / F::RUNS;
    const int64_t runs = tiles.runs, apart = ceil_div(tiles.count, variant.streams);
    const size_t tile_bytes = size_t(runs / F::RUNS) * BLOCK_BYTES, gap = size_t(apart) * tile_bytes;
    const size_t ahead = size_t(std::max(variant.prefetch_bytes, F::LEAST_PREFETCH_BYTES));
    for (int64_t tile = 0; tile < apart; tile++) {
        const int64_t streams = ceil_div(tiles.count - tile, apart);
        const char* leader = tiles.weights + size_t(tile) * tile_bytes;
        Floats totals[MAX_STREAMS][COLUMNS][2];
        HYBRID_UNROLL for (int n = 0; n < MAX_STREAMS * COLUMNS; n++) totals[n / COLUMNS][n % COLUMNS][0] =
            totals[n / COLUMNS][n % COLUMNS][1] = Floats{};
        const I* inputs[COLUMNS];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) inputs[c] = static_cast<const I*>(columns[c].inputs);
        for (int64_t first = 0; first < runs; first += F::RUNS, leader += BLOCK_BYTES) {
            each_run<F>([&](int run) HYBRID_INLINE_LAMBDA {
                const char* block = leader;
                for (int64_t n = 0; n < streams; n++, block += gap) {
                    if (ahead) {
                        HYBRID_UNROLL for (size_t at = 0; at < RUN_BYTES; at += CACHE_LINE)
                            __builtin_prefetch(block + ahead + size_t(run) * RUN_BYTES + at);
                    }
                    if (run == 0) read_head<F>(block);
                    add_run<COLUMNS>(Encoded<F>{block, run}, inputs, run, totals[n]);
                }
            });
            HYBRID_UNROLL for (const I*& input : inputs) input += F::RUNS;
        }
        for (int64_t n = 0; n < streams; n++) {
            const int64_t row = tiles.first_row + (tile + n * apart) * TILE_ROWS;
            for (int c = 0; c < COLUMNS; c++) write_totals(columns[c].results + row, totals[n][c], false);
        }
    }
}

template <typename I>
struct ExactPanel : PanelPlace {
    // 2 x 4 sums leave AVX2 registers for half of the floating-point totals. AVX512 has room for all of 2 x
    // 6, and 12 sums cover the latency of VNNI on two ports.
    static constexpr int GROUP = LANES == 8 ? 4 : 6;
    static constexpr int64_t RUNS = std::max<int64_t>(8, PANEL_BYTES / sizeof(Decoded<I>) / 8 * 8);
    static constexpr size_t INPUT_BYTES = sizeof(I);

    Decoded<I> decoded[RUNS];

    template <int COLUMNS>
    __attribute__((noinline)) void multiply(const Column* columns) {
        Floats totals[COLUMNS][2];
        const I* inputs[COLUMNS];
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
            totals[c][0] = totals[c][1] = Floats{};
            inputs[c] = static_cast<const I*>(columns[c].inputs) + first_run;
            __builtin_prefetch(columns[c].results + first_row, 1);
            __builtin_prefetch(columns[c].results + first_row + LANES, 1);
        }
        WeightLookahead own = ahead;
        for (const Decoded<I>*run = decoded, *end = decoded + runs; run < end; run++) {
            own.step();
            add_run<COLUMNS>(*run, inputs, 0, totals);
            HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++) {
                inputs[c]++;
                asm("" : "+r"(inputs[c]));  // or each would be added to an index on every use
            }
        }
        ahead = own;
        HYBRID_UNROLL for (int c = 0; c < COLUMNS; c++)
            write_totals(columns[c].results + first_row, totals[c], first_run > 0);
    }
};

template <typename F, typename I = InputFor<F>>
void decode(const char* first, size_t row_bytes, ExactPanel<I>& panel) {
    BlockReader<F> reader(first, row_bytes, panel.runs / F::RUNS);
    WeightLookahead ahead = panel.ahead;
    Decoded<I>* __restrict to = panel.decoded;
    for (int64_t runs = panel.runs; runs > 0; runs -= F::RUNS, to += F::RUNS) {
        const char* __restrict block = reader.next();
        for (int side = 0; side < 2; side++) {
            each_run<F>([&](int run) HYBRID_INLINE_LAMBDA {
                if (run % 2 == side) ahead.step();
                const Encoded<F> from{block, run};
                Words operands[I::OPERANDS];  // all before any is stored, or what steps share is read again
                HYBRID_UNROLL for (int n = 0; n < I::OPERANDS; n++) operands[n] = from.operand(n, side);
                HYBRID_UNROLL for (int n = 0; n < I::OPERANDS; n++) to[run].operands[n][side] = operands[n];
                HYBRID_UNROLL for (int part = 0; part < I::PARTS; part++) {
                    to[run].scales[part][side] = from.scale(part, side);
                    if constexpr (I::MINIMUM)
                        to[run].scales[I::PARTS + part][side] = from.minimum(part, side);
                }
            });
        }
    }
    panel.ahead = ahead;
}

template <typename F>
void multiply_tiles(const Tiles& tiles, const Column* columns, int64_t count) {
    using Plain = std::conditional_t<std::is_void_v<typename F::AsInFile>, F, typename F::AsInFile>;
    const bool plain = tiles.row_bytes;
    if (count == 1) return plain ? stream_strips<Plain, 1>(tiles, columns) : stream<F, 1>(tiles, columns);
    if (count == 2) return plain ? stream_strips<Plain, 2>(tiles, columns) : stream<F, 2>(tiles, columns);
    multiply_panels<ExactPanel<InputFor<F>>>(tiles, columns, count, F::RUNS, F::BYTES,
                                             plain ? &decode<Plain> : &decode<F>);
}

}  // namespace hybrid::HYBRID_ISA
