// How weights lie in a packed tile, and what the formats share.
//
// A tile is TILE_ROWS rows. Packing interleaves their GGUF blocks a 32-bit word at a time,
// so a vector has the same word of LANES rows: each lane works on a row of its own, and no sum
// crosses lanes. The small fields that fill no word are interleaved likewise.
//
// A block lies in the order in which decode reads it, since some processors' prefetchers give up at a step
// back. So a block of 8 runs begins with its *head*, which all of them share: the fields, and some words.
//
// Every format is read as runs of 32 weights. A run is 8 steps, each a vector of four unsigned codes a row:
//
//     weight = scale(run, part) * (code - ZERO) - minimum(run, part)
//
// A format's REACH is the largest distance of a code from ZERO.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/vector.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace hybrid::HYBRID_ISA {

constexpr int TILE_ROWS = 2 * LANES, RUN = 32, STEPS = 8;
constexpr uint32_t EACH_BYTE = 0x01010101;

template <int runs, int words, int words_at, typename FieldType, int fields, int fields_at,
          int last_words_first = 0>
struct Layout {
    using Field = FieldType;
    static constexpr int RUNS = runs, WORDS = words, WORDS_AT = words_at, FIELDS = fields,
                         FIELDS_AT = fields_at;
    static constexpr size_t BYTES = 4 * WORDS + sizeof(Field) * FIELDS;
    static constexpr int LEADING_BYTES = RUNS == 8 ? int(sizeof(Field)) * FIELDS * TILE_ROWS : 0;
    // What a format may replace: how many scales a run has, its head's words, and whether it has a minimum.
    static constexpr int PARTS = 1, HEAD_WORDS = 0;
    static constexpr bool MINIMUM = false;
    // Whether a block's runs get code of their own. The code for a whole block of a grid format would not fit
    // the cache of decoded instructions, and runs at a third of the speed.
    static constexpr bool UNROLLED = true;
    // For a format that is not read in order, and so cannot leave prefetching to the processor.
    static constexpr int LEAST_PREFETCH_BYTES = 0;

    const char* block;
    int side;  // which LANES rows of the tile

    // Rearranges the bits of a block that has been interleaved, for a format that gains by it.
    void recode(char*) const {}
    // A format whose `recode` costs more than one use gains names another here, which reads the file's bits.
    using AsInFile = void;

    HYBRID_INLINE int word_at(int n) const {
        if (last_words_first) n = (n + last_words_first) % WORDS;
        return LEADING_BYTES + 4 * (n * TILE_ROWS + side * LANES);
    }
    HYBRID_INLINE int field_at(int n) const {
        return (LEADING_BYTES ? 0 : 4 * WORDS * TILE_ROWS) +
               int(sizeof(Field)) * (n * TILE_ROWS + side * LANES);
    }
    HYBRID_INLINE Words word(int n) const { return load<Words>(block + word_at(n)); }
    HYBRID_INLINE const char* field(int n) const { return block + field_at(n); }
    HYBRID_INLINE Floats half(int n) const { return load_halves(field(n)); }
    HYBRID_INLINE Words byte(int first_word, int n) const {
        return word(first_word + n / 4) >> n % 4 * 8 & 255;
    }
    // Of 16 bytes that hold a run: the low nibbles come first.
    HYBRID_INLINE Words nibbles(int first_word, int step) const {
        return word(first_word + step % 4) >> step / 4 * 4 & 15 * EACH_BYTE;
    }
};

// Moves the `count` bits at `from` to `to`, and clears the rest.
HYBRID_INLINE Words bits_of(Words value, int from, int count, int to) {
    return (from > to ? value >> (from - to) : value << (to - from)) & ((1u << count) - 1) << to;
}

// The same in every byte.
HYBRID_INLINE Words byte_bits(Words value, int from, int count, int to) {
    return (from > to ? value >> (from - to) : value << (to - from)) &
           (((1u << count) - 1) << to) * EACH_BYTE;
}

// Swaps the bits in `lower` with those that lie so far above them.
HYBRID_INLINE Words exchanged(Words bits, int apart, uint32_t lower) {
    const Words differing = (bits >> apart ^ bits) & lower;
    return bits ^ (differing | differing << apart);
}

// GGUF keeps a bit for each weight of a run in the weights' order. This gives each byte the bits of one of a
// step's four weights instead, so that `step_bit` is a shift. The bits of the weights 7, 15, 23 and 31 end in
// the top four places.
HYBRID_INLINE Words by_step(Words bits) { return exchanged(exchanged(bits, 7, 0x00aa00aa), 14, 0x0000cccc); }
HYBRID_INLINE Words step_bit(Words bits, int step, int to) {
    return byte_bits(bits, step % 2 * 4 + step / 2, 1, to);
}

template <int ZERO>
HYBRID_INLINE Words look_up(const int8_t* values, Words indices) {
    return pick_bytes(Words(Bytes(repeat_16_bytes(values)) + uint8_t(ZERO)), indices);
}

template <typename F, typename Use>
HYBRID_INLINE void each_run(const Use& use) {
    if constexpr (F::UNROLLED) {
        HYBRID_UNROLL for (int run = 0; run < F::RUNS; run++) use(run);
    } else {
        _Pragma("GCC unroll 1") for (unsigned run = 0; run < F::RUNS; run++) use(int(run));
    }
}

template <typename F>
HYBRID_INLINE F read_as(const char* block, int side) {
    F format;
    format.block = block;
    format.side = side;
    return format;
}

// Touches a block's head in the order of memory, before its runs jump about in it.
template <typename F>
HYBRID_INLINE void read_head(const char* block) {
    constexpr size_t BYTES = F::HEAD_WORDS ? F::LEADING_BYTES + 4 * F::HEAD_WORDS * TILE_ROWS : 0;
    _Pragma("GCC unroll 32") for (const char* line = block; line < block + BYTES;
                                  line +=
                                  CACHE_LINE) static_cast<void>(*static_cast<const volatile char*>(line));
}

// Packs one block of a tile. `row` gives where a row's plain block starts. `between` is called before each
// four words, with the side and their number.
template <typename F, typename Row, typename Between>
HYBRID_INLINE void pack_block(const Row& row, char* __restrict block, const Between& between) {
    constexpr size_t FOURS = (F::WORDS + 3) / 4;
    // Volatile, since GCC would otherwise join the fields by shifts, which takes longer than storing each.
    volatile auto* fields = reinterpret_cast<typename F::Field*>(block + read_as<F>(block, 0).field_at(0));
    HYBRID_UNROLL for (size_t side = 0; side < 2; side++) {
        const char* rows[LANES];
        HYBRID_UNROLL for (size_t r = 0; r < LANES; r++) rows[r] = row(side * LANES + r);
        // Where too few words are left, the last overlap those before.
        const auto move = [&](size_t n, auto count) HYBRID_INLINE_LAMBDA {
            constexpr size_t COUNT = decltype(count)::value;
            const size_t first = std::min<size_t>(n, F::WORDS - COUNT);
            Words words[COUNT];
            HYBRID_UNROLL for (size_t i = 0; i < COUNT / 4; i++) between(side, n / 4 + i);
            load_transposed<COUNT>(rows, F::WORDS_AT + 4 * first, words);
            HYBRID_UNROLL for (size_t i = n - first; i < COUNT; i++)
                store(block + read_as<F>(block, int(side)).word_at(int(first + i)), words[i]);
        };
        constexpr size_t EIGHTS = F::WORDS >= 8 ? FOURS / 2 : 0;
        HYBRID_UNROLL for (size_t n = 0; n < EIGHTS; n++) move(8 * n, std::integral_constant<size_t, 8>{});
        HYBRID_UNROLL for (size_t n = 2 * EIGHTS; n < FOURS; n++)
            move(4 * n, std::integral_constant<size_t, 4>{});
        HYBRID_UNROLL for (int n = 0; n < F::FIELDS; n++) {
            HYBRID_UNROLL for (size_t r = 0; r < LANES;
                               r++) fields[size_t(n) * TILE_ROWS + side * LANES + r] =
                load<typename F::Field>(row(side * LANES + r) + F::FIELDS_AT + size_t(n) * sizeof *fields);
        }
    }
    for (int side = 0; side < 2; side++) read_as<F>(block, side).recode(block);
}

// Packs so many blocks of a tile whose plain rows are `row_bytes` apart.
template <typename F>
__attribute__((noinline)) void pack_tile(const char* plain, size_t row_bytes, char* packed, int64_t blocks) {
    for (; blocks > 0; blocks--, plain += F::BYTES, packed += F::BYTES * TILE_ROWS)
        pack_block<F>([&](size_t row) HYBRID_INLINE_LAMBDA { return plain + row * row_bytes; }, packed,
                      [](size_t, size_t) {});
}

// Where the kernels read a tile's blocks. Plain ones are packed for them a few at a time, and stay in L1.
template <typename F>
class BlockReader {
  public:
    static constexpr int64_t AT_ONCE = 8 / F::RUNS;
    static constexpr size_t BLOCK_BYTES = F::BYTES * TILE_ROWS;

    BlockReader(const char* first, size_t row_bytes, int64_t blocks)
        : next_(first), row_bytes_(row_bytes), left_(blocks) {}

    HYBRID_INLINE const char* next() {
        if (!row_bytes_) return std::exchange(next_, next_ + BLOCK_BYTES);
        if (taken_ == AT_ONCE) {
            pack_tile<F>(next_, row_bytes_, packed_, std::min(left_, AT_ONCE));
            next_ += AT_ONCE * F::BYTES, left_ -= AT_ONCE, taken_ = 0;
        }
        return packed_ + size_t(taken_++) * BLOCK_BYTES;
    }

  private:
    const char* next_;
    const size_t row_bytes_;
    int64_t left_, taken_ = AT_ONCE;
    alignas(CACHE_LINE) char packed_[AT_ONCE * BLOCK_BYTES];
};

}  // namespace hybrid::HYBRID_ISA
