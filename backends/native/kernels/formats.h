// The weight formats, as read from a packed tile.
//
// A tile is TILE_ROWS rows. Packing interleaves their GGUF blocks a 32-bit word at a time,
// so a vector has the same word of LANES rows: each lane works on a row of its own, and no sum
// crosses lanes. The small fields that fill no word follow, interleaved likewise.
//
// Every format is read as runs of 32 weights. A run is 8 steps, each a vector of four unsigned codes a row:
//
//     weight = scale(run, part) * (code - ZERO) - minimum(run)
#pragma once

#include <array>

#include "kernels/vector.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace hybrid::HYBRID_ISA {

constexpr int TILE_ROWS = 2 * LANES, RUN = 32, STEPS = 8;
constexpr uint32_t EACH_BYTE = 0x01010101;

template <int runs, int words, int words_at, typename FieldType, int fields, int fields_at>
struct Layout {
    using Field = FieldType;
    static constexpr int RUNS = runs, WORDS = words, WORDS_AT = words_at, FIELDS = fields,
                         FIELDS_AT = fields_at;
    static constexpr size_t BYTES = 4 * WORDS + sizeof(Field) * FIELDS;
    // What a format may replace: how many scales a run has, and whether it has a minimum.
    static constexpr int PARTS = 1;
    static constexpr bool MINIMUM = false;

    const char* block;
    int side;  // which LANES rows of the tile

    // Rearranges the bits of a block that has been interleaved, for a format that gains by it.
    void recode(char*) const {}

    HYBRID_INLINE int word_at(int n) const { return 4 * (n * TILE_ROWS + side * LANES); }
    HYBRID_INLINE Words word(int n) const { return load<Words>(block + word_at(n)); }
    HYBRID_INLINE const char* field(int n) const {
        return block + 4 * WORDS * TILE_ROWS + int(sizeof(Field)) * (n * TILE_ROWS + side * LANES);
    }
    HYBRID_INLINE Floats half(int n) const { return load_halves(field(n)); }
    // Of 16 bytes that hold a run: the low nibbles come first.
    HYBRID_INLINE Words nibbles(int first_word, int step) const {
        return word(first_word + step % 4) >> step / 4 * 4 & 15 * EACH_BYTE;
    }
};

// Moves the `count` bits at `from` to `to`, in every byte, and clears the rest.
HYBRID_INLINE Words byte_bits(Words value, int from, int count, int to) {
    return (from > to ? value >> (from - to) : value << (to - from)) &
           (((1u << count) - 1) << to) * EACH_BYTE;
}

// Of a word with a bit for each weight of a run: this step's four bits, one to a byte.
HYBRID_INLINE Words spread_bits(Words bits, int step) {
    alignas(16) static constexpr uint32_t OWN_WORD[] = {0, 4 * EACH_BYTE, 8 * EACH_BYTE, 12 * EACH_BYTE};
    const Words repeated = pick_bytes(bits, repeat_16_bytes(OWN_WORD) + uint32_t(step / 2) * EACH_BYTE);
    const Bytes own = Bytes(repeated & 0x08040201u << step % 2 * 4), one = Bytes(splat(EACH_BYTE));
    return Words(own < one ? own : one);
}

template <int ZERO>
HYBRID_INLINE Words look_up(const int8_t* values, Words indices) {
    return pick_bytes(Words(Bytes(repeat_16_bytes(values)) + uint8_t(ZERO)), indices);
}

// REACH is the largest distance of a code from ZERO.
struct Q8_0 : Layout<1, 8, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 128, REACH = 128;
    HYBRID_INLINE Words codes(int, int step) const { return word(step) ^ 128 * EACH_BYTE; }
    HYBRID_INLINE Floats scale(int, int) const { return half(0); }
};

struct Q4_0 : Layout<1, 4, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 8, REACH = 8;
    HYBRID_INLINE Words codes(int, int step) const { return nibbles(0, step); }
    HYBRID_INLINE Floats scale(int, int) const { return half(0); }
};

struct Q5_0 : Layout<1, 5, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 16, REACH = 16;
    HYBRID_INLINE Words codes(int, int step) const {
        return nibbles(1, step) | spread_bits(word(0), step) << 4;
    }
    HYBRID_INLINE Floats scale(int, int) const { return half(0); }
};

struct IQ4_NL : Layout<1, 4, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 128, REACH = 127;
    HYBRID_INLINE Words codes(int, int step) const { return look_up<ZERO>(kvalues_iq4nl, nibbles(0, step)); }
    HYBRID_INLINE Floats scale(int, int) const { return half(0); }
};

struct MXFP4 : Layout<1, 4, 1, uint8_t, 1, 0> {
    static constexpr int ZERO = 12, REACH = 12;
    HYBRID_INLINE Words codes(int, int step) const { return look_up<ZERO>(kvalues_fp4, nibbles(0, step)); }
    // The table's values are doubled. The lowest exponent, 2^-128, becomes 0.
    HYBRID_INLINE Floats scale(int, int) const { return Floats(load_bytes(field(0)) << 23) * 0.5f; }
};

// Three words hold a 6-bit scale and minimum for each run.
template <int words>
struct WithMinimum : Layout<8, words, 4, uint16_t, 2, 0> {
    static constexpr bool MINIMUM = true;
    HYBRID_INLINE Floats six_bits(int run, int which) const {
        const Words own = this->word(which);
        const Words four = run < 4 ? own & 63 * EACH_BYTE
                                   : byte_bits(this->word(2), 4 * which, 4, 0) | byte_bits(own, 6, 2, 4);
        return to_floats(four >> run % 4 * 8 & 255) * this->half(which);
    }
    HYBRID_INLINE Floats scale(int run, int) const { return six_bits(run, 0); }
};

struct Q4_K : WithMinimum<35> {
    static constexpr int ZERO = 0, REACH = 15;
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(3 + run / 2 * 8 + step), run % 2 * 4, 4, 0);
    }
    HYBRID_INLINE Floats minimum(int run) const { return six_bits(run, 1); }
};

struct Q5_K : WithMinimum<43> {
    static constexpr int ZERO = 16, REACH = 16;  // centred, so that a run's sum fits 16 bits
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(11 + run / 2 * 8 + step), run % 2 * 4, 4, 0) |
               byte_bits(word(3 + step), run, 1, 4);
    }
    HYBRID_INLINE Floats minimum(int run) const { return six_bits(run, 1) - scale(run, 0) * float(ZERO); }
};

struct Q6_K : Layout<8, 52, 0, uint16_t, 1, 208> {
    static constexpr int ZERO = 32, REACH = 32, PARTS = 2;
    // GGUF splits every code in two. Here three words hold four steps: three whole, and one in their top
    // bits.
    void recode(char* to) const {
        Words plain[8 * STEPS];
        HYBRID_UNROLL for (int run = 0; run < 8; run++) {
            for (int step = 0; step < STEPS; step++) {
                const Words low = word(run / 4 * 16 + run % 2 * 8 + step),
                            high = word(32 + run / 4 * 8 + step);
                plain[run * STEPS + step] =
                    byte_bits(low, run % 4 / 2 * 4, 4, 0) | byte_bits(high, run % 4 * 2, 2, 4);
            }
        }
        for (int four = 0; four < 16; four++) {
            HYBRID_UNROLL for (int n = 0; n < 3; n++)
                store(to + word_at(3 * four + n),
                      plain[4 * four + n] | byte_bits(plain[4 * four + 3], 2 * n, 2, 6));
        }
    }
    HYBRID_INLINE Words codes(int run, int step) const {
        const int first = (2 * run + step / 4) * 3;
        if (step % 4 < 3) return byte_bits(word(first + step % 4), 0, 6, 0);
        return byte_bits(word(first), 6, 2, 0) | byte_bits(word(first + 1), 6, 2, 2) |
               byte_bits(word(first + 2), 6, 2, 4);
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        const int byte = run % 2 * 2 + part;
        return to_floats(Words(Ints(word(48 + run / 2) << (24 - 8 * byte)) >> 24)) * half(0);
    }
};

struct IQ4_XS : Layout<8, 33, 4, uint16_t, 2, 0> {
    static constexpr int ZERO = 128, REACH = 127;
    HYBRID_INLINE Words codes(int run, int step) const {
        return look_up<ZERO>(kvalues_iq4nl, nibbles(1 + 4 * run, step));
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        const Words six = (word(0) >> 4 * run & 15) | (load_shorts(field(1)) << 4 >> 2 * run & 48);
        return to_floats(six - 32) * half(0);
    }
};

// The next two look magnitudes up in a grid, and have a sign bit for each weight.
struct IQ3_S : Layout<8, 27, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 15, REACH = 15;
    HYBRID_INLINE Words codes(int run, int step) const {
        // The grid's magnitudes are odd, so the sign can take their lowest bit.
        static constexpr int8_t VALUES[] = {-1, 1, -3, 3, -5, 5, -7, 7, -9, 9, -11, 11, -13, 13, -15, 15};
        const Words low = word(2 * run + step / 4) >> step % 4 * 8 & 255;
        const Words high = word(16 + run / 4) >> (run % 4 * 8 + step) << 8 & 256;
        return look_up<ZERO>(VALUES, gather(iq3s_grid, low | high) ^ spread_bits(word(18 + run), step));
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        return to_floats((word(26) >> 4 * run & 15) * 2 + 1) * half(0);
    }
};

struct IQ2_S : Layout<8, 20, 2, uint16_t, 1, 0> {
    static constexpr int ZERO = 43, REACH = 43, PARTS = 2;
    // The grid's eight magnitudes as nibbles of 0, 2 or 4, so that one look-up serves two steps.
    static inline const std::array<uint32_t, 1024> GRID = [] {
        std::array<uint32_t, 1024> grid{};
        for (size_t i = 0; i < grid.size(); i++) {
            for (int n = 0; n < 8; n++)
                grid[i] |= uint32_t(iq2s_grid[i] >> (8 * n + 4) & 3) << (n % 4 * 8 + n / 4 * 4 + 1);
        }
        return grid;
    }();
    HYBRID_INLINE Words codes(int run, int step) const {
        static constexpr int8_t VALUES[16] = {8, -8, 25, -25, 43, -43};
        const Words low = word(run) >> step / 2 * 8 & 255;
        const Words high = word(16 + run / 4) >> (run % 4 * 8 + step / 2 * 2) << 8 & 768;
        const Words magnitudes = byte_bits(gather(GRID.data(), low | high), step % 2 * 4, 4, 0);
        return look_up<ZERO>(VALUES, magnitudes | spread_bits(word(8 + run), step));
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        return (to_floats(word(18 + run / 4) >> (run % 4 * 8 + 4 * part) & 15) * 0.25f + 0.125f) * half(0);
    }
};

template <typename F>
HYBRID_INLINE F read_as(const char* block, int side) {
    F format;
    format.block = block;
    format.side = side;
    return format;
}

// Calls `use` with a value of the type's format. False if it has none.
template <typename Use>
bool with_format(ggml_type type, const Use& use) {
    switch (type) {
        case GGML_TYPE_Q8_0:
            return use(Q8_0{}), true;
        case GGML_TYPE_Q4_0:
            return use(Q4_0{}), true;
        case GGML_TYPE_Q5_0:
            return use(Q5_0{}), true;
        case GGML_TYPE_IQ4_NL:
            return use(IQ4_NL{}), true;
        case GGML_TYPE_MXFP4:
            return use(MXFP4{}), true;
        case GGML_TYPE_Q4_K:
            return use(Q4_K{}), true;
        case GGML_TYPE_Q5_K:
            return use(Q5_K{}), true;
        case GGML_TYPE_Q6_K:
            return use(Q6_K{}), true;
        case GGML_TYPE_IQ4_XS:
            return use(IQ4_XS{}), true;
        case GGML_TYPE_IQ3_S:
            return use(IQ3_S{}), true;
        case GGML_TYPE_IQ2_S:
            return use(IQ2_S{}), true;
        default:
            return false;
    }
}

// Makes one tile of `rows` plain rows. If they are too few, the last stands in for the rest.
template <typename F>
void pack_tile(const char* plain, char* packed, int64_t blocks, int rows) {
    const char* starts[TILE_ROWS];
    for (int row = 0; row < TILE_ROWS; row++)
        starts[row] = plain + size_t((row < rows ? row : rows - 1) * blocks) * F::BYTES;
    const auto interleave = [&](size_t at, int count, auto piece) {
        for (int n = 0; n < count; n++, at += sizeof piece, packed += TILE_ROWS * sizeof piece) {
            HYBRID_UNROLL for (size_t row = 0; row < TILE_ROWS; row++)
                std::memcpy(packed + row * sizeof piece, starts[row] + at, sizeof piece);
        }
    };
    for (size_t block = 0; block < size_t(blocks); block++) {
        char* const start = packed;
        size_t at = block * F::BYTES + F::WORDS_AT;
        for (int n = 0; n < F::WORDS / 4; n++, at += 16, packed += 16 * TILE_ROWS) {
            HYBRID_UNROLL for (int row = 0; row < TILE_ROWS; row += 4) {
                __m128 words[4];
                HYBRID_UNROLL for (int i = 0; i < 4; i++) words[i] = load<Four>(starts[row + i] + at);
                _MM_TRANSPOSE4_PS(words[0], words[1], words[2], words[3]);
                HYBRID_UNROLL for (int i = 0; i < 4; i++) store(packed + 4 * (i * TILE_ROWS + row), words[i]);
            }
        }
        interleave(at, F::WORDS % 4, uint32_t{});
        interleave(block * F::BYTES + F::FIELDS_AT, F::FIELDS, typename F::Field{});
        for (int side = 0; side < 2; side++) read_as<F>(start, side).recode(start);
    }
}

}  // namespace hybrid::HYBRID_ISA
