// The formats that look groups of 4 or 8 weights up in a grid. Those look-ups are what limits their speed.
#pragma once

#include "kernels/products/layout.h"

namespace hybrid::HYBRID_ISA {

// An entry is four nibbles, one in each byte of a word.
//
// A gather takes 10 to 40 cycles, by the processor and its microcode. AVX512 has a way round it for all but
// the largest grid: an entry is kept in 16 bits, and permutations find two for each lane at once.
template <size_t N>
class Grid {
  public:
    template <typename Make>
    explicit Grid(const Make& entry) {
        for (size_t n = 0; n < N; n++) entries_[n] = Entry(entry(n) | (PERMUTED ? entry(n) >> 12 : 0));
    }

    HYBRID_INLINE Words gathered(Words indices) const { return gather(entries_, indices); }

    // The entries for `indices(n)`. The compiler shares the work between an even `n` and the next. The high
    // nibbles are left to the caller to clear.
    template <typename Indices>
    HYBRID_INLINE Words at(int n, const Indices& indices) const {
#if HYBRID_LANES == 16
        if constexpr (PERMUTED) {
            const Words both = pick_shorts<N>(entries_, indices(n & ~1) | indices(n | 1) << 16);
            return exchanged(both, 12, 0x0000f0f0) >> n % 2 * 4;
        } else
#endif
            return gathered(indices(n));
    }

    // For a format whose indices are whole bytes: the entries for `byte(first_word, n)` of its tile.
    template <bool GATHERS, typename F>
    HYBRID_INLINE Words at_byte(const F& tile, int first_word, int n) const {
#if HYBRID_LANES == 8
        if constexpr (!GATHERS)
            return gather_by_loads(entries_, tile.block + tile.word_at(first_word + n / 4) + n % 4);
#endif
        return at(n, [&](int each) HYBRID_INLINE_LAMBDA { return tile.byte(first_word, each); });
    }

  private:
    static constexpr bool PERMUTED = LANES == 16 && N <= 1024;
    using Entry = std::conditional_t<PERMUTED, uint16_t, uint32_t>;
    alignas(CACHE_LINE) Entry entries_[N];
};

// A grid of eight bytes an entry, each turned into 2 bits, so that one look-up serves two steps.
template <size_t N, typename Rank>
Grid<N> grid_of_pairs(const uint64_t (&grid)[N], const Rank& rank) {
    return Grid<N>([&](size_t i) {
        uint32_t entry = 0;
        for (int n = 0; n < 8; n++)
            entry |= uint32_t(rank(int8_t(grid[i] >> 8 * n))) << (n % 4 * 8 + n / 4 * 2);
        return entry;
    });
}

template <int words, int words_at = 2, int fields = 1, int fields_at = 0>
struct GridLayout : Layout<8, words, words_at, uint16_t, fields, fields_at> {
    static constexpr bool UNROLLED = false;
    static constexpr int LEAST_PREFETCH_BYTES = 4 << 10;
    // Of words that have `bits` for each run, from `first_word` on: this run's, in the lowest places.
    HYBRID_INLINE Words of_run(int first_word, int bits, int run) const {
        return this->word(first_word + run * bits / 32) >> run * bits % 32;
    }
};

// Every eighth sign is left out, and makes the number of minus signs even. `word` has the others in 28 bits.
// They go where `by_step` puts them, which leaves the top four bits as they are.
HYBRID_INLINE Words recode_seven_signs(Words word) {
    Words eights{};
    HYBRID_UNROLL for (int n = 0; n < 4; n++) eights |= (word >> 7 * n & 127) << 8 * n;
    return by_step(eights) | (word & 0xf0000000);
}
HYBRID_INLINE Words all_signs(Words recoded) {
    const Words given = recoded & 0x0fffffff;
    Words parity = given ^ given << 16;
    parity ^= parity << 8;
    return given | ((parity ^ parity << 4) & 0xf0000000);
}

// The 2-bit formats have three magnitudes.
template <int words>
struct TwoBits : GridLayout<words> {
    static constexpr int ZERO = 43, REACH = 43;
    template <size_t N>
    static Grid<N> grid_of(const uint64_t (&grid)[N]) {
        return grid_of_pairs(grid, [](int magnitude) { return magnitude >> 4; });
    }
    static HYBRID_INLINE Words signed_codes(Words entries, Words signs, int step) {
        static constexpr int8_t VALUES[16] = {8, 25, 43, 0, -8, -25, -43};
        return look_up<ZERO>(VALUES, byte_bits(entries, step % 2 * 2, 2, 0) | step_bit(signs, step, 2));
    }
    HYBRID_INLINE Floats scale_from(Words nibble) const {
        return (to_floats(nibble & 15) * 0.25f + 0.125f) * this->half(0);
    }
};

template <bool GATHERS>
struct IQ2_XXS : TwoBits<16> {
    static constexpr int PARTS =
        VNNI ? 1 : 2;  // a narrow sum over a whole run would halve the inputs' levels
    static inline const auto GRID = grid_of(iq2xxs_grid);
    void recode(char* to) const {
        for (int run = 0; run < RUNS; run++)
            store(to + word_at(2 * run + 1), recode_seven_signs(word(2 * run + 1)));
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        return signed_codes(GRID.template at_byte<GATHERS>(*this, 2 * run, step / 2),
                            all_signs(word(2 * run + 1)), step);
    }
    HYBRID_INLINE Floats scale(int run, int) const { return scale_from(word(2 * run + 1) >> 28); }
};

struct IQ2_XS : TwoBits<18> {
    static constexpr int PARTS = 2;
    static inline const auto GRID = grid_of(iq2xs_grid);
    // GGUF has 9 bits of index and 7 signs for each group. Here a run is as in IQ2_XXS, with the indices'
    // ninth bits above the signs.
    void recode(char* to) const {
        for (int run = 0; run < RUNS; run++) {
            Words low{}, rest{};
            HYBRID_UNROLL for (int n = 0; n < 4; n++) {
                const Words group = word(2 * run + n / 2) >> n % 2 * 16;
                low |= (group & 255) << 8 * n;
                rest |= (group >> 9 & 127) << 7 * n | (group >> 8 & 1) << (28 + n);
            }
            store(to + word_at(2 * run), low);
            store(to + word_at(2 * run + 1), recode_seven_signs(rest));
        }
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        const Words rest = word(2 * run + 1);
        const auto index = [&](int n)
                               HYBRID_INLINE_LAMBDA { return byte(2 * run, n) | (rest >> (20 + n) & 256); };
        return signed_codes(GRID.at(step / 2, index), all_signs(rest), step);
    }
    HYBRID_INLINE Floats scale(int run, int part) const { return scale_from(of_run(16, 8, run) >> 4 * part); }
};

struct IQ2_S : TwoBits<20> {
    static constexpr int PARTS = 2;
    static inline const auto GRID = grid_of(iq2s_grid);
    void recode(char* to) const {
        for (int run = 0; run < RUNS; run++) store(to + word_at(8 + run), by_step(word(8 + run)));
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        const auto index = [&](int n) HYBRID_INLINE_LAMBDA {
            return byte(run, n) | bits_of(of_run(16, 8, run), 2 * n, 2, 8);
        };
        return signed_codes(GRID.at(step / 2, index), word(8 + run), step);
    }
    HYBRID_INLINE Floats scale(int run, int part) const { return scale_from(of_run(18, 8, run) >> 4 * part); }
};

template <bool GATHERS>
struct IQ3_XXS : GridLayout<24> {
    static constexpr int ZERO = 62, REACH = 62;
    // The magnitudes' ranks, doubled to leave the lowest bit to the sign.
    static inline const Grid<256> GRID{[](size_t n) { return iq3xxs_grid[n] >> 2 & 14 * EACH_BYTE; }};
    void recode(char* to) const {
        for (int run = 0; run < RUNS; run++)
            store(to + word_at(16 + run), recode_seven_signs(word(16 + run)));
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        static constexpr int8_t VALUES[] = {4,  -4,  12, -12, 20, -20, 28, -28,
                                            36, -36, 44, -44, 52, -52, 62, -62};
        return look_up<ZERO>(VALUES,
                             byte_bits(GRID.template at_byte<GATHERS>(*this, 2 * run, step), 0, 4, 0) |
                                 step_bit(all_signs(word(16 + run)), step, 0));
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        return (to_floats(word(16 + run) >> 28) * 0.5f + 0.25f) * half(0);
    }
};

struct IQ3_S : GridLayout<27> {
    static constexpr int ZERO = 15, REACH = 15;
    // The magnitudes are odd, so the sign can take their lowest bit.
    static inline const Grid<512> GRID{[](size_t n) { return iq3s_grid[n] & 14 * EACH_BYTE; }};
    void recode(char* to) const {
        for (int run = 0; run < RUNS; run++) store(to + word_at(18 + run), by_step(word(18 + run)));
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        static constexpr int8_t VALUES[] = {1, -1, 3, -3, 5, -5, 7, -7, 9, -9, 11, -11, 13, -13, 15, -15};
        const auto index = [&](int n) HYBRID_INLINE_LAMBDA {
            return byte(2 * run, n) | bits_of(of_run(16, 8, run), n, 1, 8);
        };
        return look_up<ZERO>(VALUES,
                             byte_bits(GRID.at(step, index), 0, 4, 0) | step_bit(word(18 + run), step, 0));
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        return to_floats((of_run(26, 4, run) & 15) * 2 + 1) * half(0);
    }
};

// The 1-bit formats have -1, 0 or 1, moved up or down by an eighth. Codes count in eighths.
inline const auto TERNARY_GRID = grid_of_pairs(iq1s_grid, [](int value) { return value + 1; });

HYBRID_INLINE Words ternary_codes(Words index, Words word, int down_bit, int step) {
    const Words up = ~Words(Ints(word << (31 - down_bit)) >> 31) & 2 * EACH_BYTE;
    return byte_bits(TERNARY_GRID.gathered(index), step % 2 * 2, 2, 3) | up;
}

struct IQ1_S : GridLayout<12> {
    static constexpr int ZERO = 9, REACH = 9;
    HYBRID_INLINE Words codes(int run, int step) const {
        const Words rest = of_run(8, 16, run), high = bits_of(rest, step / 2 * 3, 3, 8);
        return ternary_codes(byte(run, step / 2) | high, rest, 15, step);
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        return (to_floats(of_run(8, 16, run) >> 12 & 7) * 0.25f + 0.125f) * half(0);
    }
};

struct IQ1_M : GridLayout<12, 0, 4, 48> {
    static constexpr int ZERO = 9, REACH = 9, PARTS = 2;
    // Each field has four 3-bit scales and a quarter of the block's own. That one is made whole in the last
    // field, whose small scales take its place in the others.
    void recode(char* to) const {
        Words fields[4], whole{};
        for (int n = 0; n < 4; n++) whole |= (fields[n] = load_shorts(field(n))) >> 12 << 4 * n;
        for (int n = 0; n < 4; n++) {
            const Words made = n == 3 ? whole : (fields[n] & 0xfff) | bits_of(fields[3], 4 * n, 4, 12);
            store_shorts(to + field_at(n), Words(Ints(made << 16) >> 16));
        }
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        const Words rest = of_run(8, 16, run);
        const int at = step / 2 * 4;
        return ternary_codes(byte(run, step / 2) | bits_of(rest, at, 3, 8), rest, at + 3, step);
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        const auto moved = [&](int n) { return bits_of(load_shorts(field(n)), 12, 4, 4 * n); };
        const Words four = run < 6 ? load_shorts(field(run / 2)) : moved(0) | moved(1) | moved(2);
        return (to_floats(four >> (run % 2 * 6 + 3 * part) & 7) * 0.25f + 0.125f) * half(3);
    }
};

}  // namespace hybrid::HYBRID_ISA
