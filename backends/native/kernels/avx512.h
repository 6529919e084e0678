// The vector layer for 512 bits. Include vector.h; avx2.h says what each function does.
//
// Some use an all-ones mask, since GCC 12 warns about the unmasked intrinsics' own undefined operand.
#pragma once

namespace hybrid::HYBRID_ISA {

constexpr __mmask16 ALL = 0xffff;

HYBRID_INLINE Shorts byte_products(Words a, Words b) {
    return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
HYBRID_INLINE Words short_products(Words a, Words b) {
    return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#if HYBRID_VNNI && defined(__AVX512VNNI__)
// As assembly that stays in order. GCC 12 regroups the intrinsics, and then copies the sums from register to
// register.
HYBRID_INLINE Words vnni_products(Words total, Words a, Words b) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
}
HYBRID_INLINE Words vnni_short_products(Words total, Words a, Words b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
}
#elif HYBRID_VNNI
HYBRID_INLINE Words vnni_products(Words total, Words a, Words b) {
    return Words(_mm512_dpbusd_epi32(__m512i(total), __m512i(a), __m512i(b)));
}
HYBRID_INLINE Words vnni_short_products(Words total, Words a, Words b) {
    return Words(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
}
#endif
HYBRID_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HYBRID_INLINE Words rounded(Floats values) { return Words(_mm512_maskz_cvtps_epi32(ALL, values)); }
HYBRID_INLINE Floats square_root(Floats values) { return _mm512_maskz_sqrt_ps(ALL, values); }
HYBRID_INLINE Floats fraction(Floats x) { return _mm512_maskz_reduce_ps(ALL, x, _MM_FROUND_TO_NEG_INF); }
HYBRID_INLINE Floats times_two_to(Floats y, Floats x) { return _mm512_maskz_scalef_ps(ALL, y, x); }

HYBRID_INLINE uint32_t lanes_set(Ints truths) {
    return _mm512_test_epi32_mask(__m512i(truths), __m512i(truths));
}

HYBRID_INLINE Words pick_bytes(Words from, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(from), __m512i(indices)));
}
HYBRID_INLINE Words repeat_16_bytes(const void* from) {
    return Words(_mm512_maskz_broadcast_i32x4(ALL, load<__m128i>(from)));
}

HYBRID_INLINE Floats load_halves(const void* from) { return _mm512_maskz_cvtph_ps(ALL, load<__m256i>(from)); }
HYBRID_INLINE Floats load_small_floats(const void* from) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
    return _mm512_maskz_cvtph_ps(ALL, shifted & _mm256_set1_epi16(~0x4000));
}
HYBRID_INLINE Words load_shorts(const void* from) {
    return Words(_mm512_maskz_cvtepu16_epi32(ALL, load<__m256i>(from)));
}
HYBRID_INLINE Words load_bytes(const void* from) {
    return Words(_mm512_maskz_cvtepu8_epi32(ALL, load<__m128i>(from)));
}

HYBRID_INLINE Words gather(const uint32_t* table, Words indices) {
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, ALL, __m512i(indices), table, 4));
}

// Of N entries, those that each 16 bits of `indices` name.
template <int N>
HYBRID_INLINE Words pick_shorts(const uint16_t* table, Words indices) {
    const __m512i own = __m512i(indices);
    const __mmask32 upper_half = _mm512_test_epi16_mask(own, _mm512_set1_epi16(N / 2));
    if constexpr (N == 128) {  // lanes that the first permutation skips keep their index
        const auto part = [&](int n) { return load<__m512i>(table + 2 * LANES * n); };
        const __m512i lower = _mm512_mask2_permutex2var_epi16(part(0), own, ~upper_half, part(1));
        return Words(_mm512_mask2_permutex2var_epi16(part(2), lower, upper_half, part(3)));
    } else {
        return Words(_mm512_mask_blend_epi16(upper_half, __m512i(pick_shorts<N / 2>(table, indices)),
                                             __m512i(pick_shorts<N / 2>(table + N / 2, indices))));
    }
}

HYBRID_INLINE __m256 lower(Floats v) { return _mm512_maskz_extractf32x8_ps(0xff, v, 0); }
HYBRID_INLINE __m256 upper(Floats v) { return _mm512_maskz_extractf32x8_ps(0xff, v, 1); }

HYBRID_INLINE float largest(Floats values) { return largest(_mm256_max_ps(lower(values), upper(values))); }
HYBRID_INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
    return sums(lower(a) + upper(a), lower(b) + upper(b), lower(c) + upper(c), lower(d) + upper(d));
}

HYBRID_INLINE Words load_pieces(const char* const* rows, size_t offset) {
    __m512i all = _mm512_maskz_broadcast_i32x4(ALL, load<__m128i>(rows[0] + offset));
    HYBRID_UNROLL for (int n = 1; n < 4; n++) all =
        _mm512_mask_broadcast_i32x4(all, __mmask16(15 << 4 * n), load<__m128i>(rows[4 * n] + offset));
    return Words(all);
}
HYBRID_INLINE void load_two_pieces(const char* const* rows, size_t offset, Words& first, Words& second) {
    const auto pair = [&](int n) HYBRID_INLINE_LAMBDA {
        const __m512i lower = _mm512_maskz_broadcast_i64x4(0xff, load<__m256i>(rows[n] + offset));
        return _mm512_maskz_inserti64x4(0xff, lower, load<__m256i>(rows[n + 4] + offset), 1);
    };
    const __m512i a = pair(0), b = pair(8);
    first = Words(_mm512_maskz_shuffle_i32x4(ALL, a, b, 0x88));
    second = Words(_mm512_maskz_shuffle_i32x4(ALL, a, b, 0xdd));
}
template <int BITS>
HYBRID_INLINE Words interleave(Words a, Words b, bool second) {
    const __m512i x = __m512i(a), y = __m512i(b);
    if (BITS == 16) return Words(second ? _mm512_unpackhi_epi16(x, y) : _mm512_unpacklo_epi16(x, y));
    if (BITS == 32)
        return Words(second ? _mm512_maskz_unpackhi_epi32(ALL, x, y)
                            : _mm512_maskz_unpacklo_epi32(ALL, x, y));
    return Words(second ? _mm512_maskz_unpackhi_epi64(0xff, x, y) : _mm512_maskz_unpacklo_epi64(0xff, x, y));
}
HYBRID_INLINE Words widen(__m256i bytes, int) { return Words(_mm512_cvtepi8_epi16(bytes)); }
HYBRID_INLINE Words load_signed_bytes(const void* from) {
    return Words(_mm512_maskz_cvtepi8_epi32(ALL, load<__m128i>(from)));
}
HYBRID_INLINE void store_shorts(void* to, Words values) {
    store(to, _mm512_maskz_cvtepi32_epi16(ALL, __m512i(values)));
}
HYBRID_INLINE void store_bytes(void* to, Words values) {
    store(to, _mm512_maskz_cvtepi32_epi8(ALL, __m512i(values)));
}

}  // namespace hybrid::HYBRID_ISA
