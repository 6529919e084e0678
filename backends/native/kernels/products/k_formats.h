// The formats whose blocks have 256 weights, each with a code of its own.
#pragma once

#include "kernels/products/layout.h"

namespace hybrid::HYBRID_ISA {

struct Q2_K : Layout<8, 20, 0, uint16_t, 2, 80> {
    static constexpr int ZERO = 0, REACH = 3, PARTS = 2, HEAD_WORDS = 4;
    static constexpr bool MINIMUM = true;
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(4 + run / 4 * 8 + step), run % 4 * 2, 2, 0);
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        return to_floats(byte(0, 2 * run + part) & 15) * half(0);
    }
    HYBRID_INLINE Floats minimum(int run, int part) const {
        return to_floats(byte(0, 2 * run + part) >> 4) * half(1);
    }
};

struct Q3_K : Layout<8, 27, 0, uint16_t, 1, 108, 3> {
    static constexpr int ZERO = 4, REACH = 4, PARTS = 2, HEAD_WORDS = 11;
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(8 + run / 4 * 8 + step), run % 4 * 2, 2, 0) | byte_bits(word(step), run, 1, 2);
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        const int n = 2 * run + part;
        const Words four =
            byte_bits(word(24 + n / 4 % 2), n / 8 * 4, 4, 0) | byte_bits(word(26), n / 4 * 2, 2, 4);
        return to_floats((four >> n % 4 * 8 & 255) - 32) * half(0);
    }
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
    static constexpr int ZERO = 0, REACH = 15, HEAD_WORDS = 3;
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(3 + run / 2 * 8 + step), run % 2 * 4, 4, 0);
    }
    HYBRID_INLINE Floats minimum(int run, int) const { return six_bits(run, 1); }
};

struct Q5_K : WithMinimum<43> {
    static constexpr int ZERO = 16, REACH = 16;  // centred, so that a run's sum fits 16 bits
    static constexpr int HEAD_WORDS = 11;
    HYBRID_INLINE Words codes(int run, int step) const {
        return byte_bits(word(11 + run / 2 * 8 + step), run % 2 * 4, 4, 0) |
               byte_bits(word(3 + step), run, 1, 4);
    }
    HYBRID_INLINE Floats minimum(int run, int) const {
        return six_bits(run, 1) - scale(run, 0) * float(ZERO);
    }
};

struct PlainQ6_K : Layout<8, 52, 0, uint16_t, 1, 208, 4> {
    static constexpr int ZERO = 32, REACH = 32, PARTS = 2, HEAD_WORDS = 4;
    HYBRID_INLINE Words codes(int run, int step) const {
        const Words low = word(run / 4 * 16 + run % 2 * 8 + step), high = word(32 + run / 4 * 8 + step);
        return byte_bits(low, run % 4 / 2 * 4, 4, 0) | byte_bits(high, run % 4 * 2, 2, 4);
    }
    HYBRID_INLINE Floats scale(int run, int part) const {
        const int byte = run % 2 * 2 + part;
        return to_floats(Words(Ints(word(48 + run / 2) << (24 - 8 * byte)) >> 24)) * half(0);
    }
};

struct Q6_K : PlainQ6_K {
    using AsInFile = PlainQ6_K;
    // GGUF splits every code in two. Here three words hold four steps: three whole, and one in their top
    // bits.
    void recode(char* to) const {
        Words plain[8 * STEPS];
        HYBRID_UNROLL for (int run = 0; run < 8; run++) {
            for (int step = 0; step < STEPS; step++) plain[run * STEPS + step] = PlainQ6_K::codes(run, step);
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
};

struct IQ4_XS : Layout<8, 33, 4, uint16_t, 2, 0> {
    static constexpr int ZERO = 128, REACH = 127, HEAD_WORDS = 1;
    HYBRID_INLINE Words codes(int run, int step) const {
        return look_up<ZERO>(kvalues_iq4nl, nibbles(1 + 4 * run, step));
    }
    HYBRID_INLINE Floats scale(int run, int) const {
        const Words six = (word(0) >> 4 * run & 15) | (load_shorts(field(1)) << 4 >> 2 * run & 48);
        return to_floats(six - 32) * half(0);
    }
};

}  // namespace hybrid::HYBRID_ISA
