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
#if HYBRID_VNNI
HYBRID_INLINE Words vnni_products(Words total, Words a, Words b) {
    return Words(_mm512_dpbusd_epi32(__m512i(total), __m512i(a), __m512i(b)));
}
#endif

HYBRID_INLINE Words pick_bytes(Words from, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(from), __m512i(indices)));
}
HYBRID_INLINE Words repeat_16_bytes(const void* from) {
    return Words(_mm512_maskz_broadcast_i32x4(ALL, load<__m128i>(from)));
}

HYBRID_INLINE Floats load_halves(const void* from) { return _mm512_maskz_cvtph_ps(ALL, load<__m256i>(from)); }
HYBRID_INLINE Words load_shorts(const void* from) {
    return Words(_mm512_maskz_cvtepu16_epi32(ALL, load<__m256i>(from)));
}
HYBRID_INLINE Words load_bytes(const void* from) {
    return Words(_mm512_maskz_cvtepu8_epi32(ALL, load<__m128i>(from)));
}

HYBRID_INLINE Words gather(const uint32_t* table, Words indices) {
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, ALL, __m512i(indices), table, 4));
}

HYBRID_INLINE __m256 lower(Floats v) { return _mm512_maskz_extractf32x8_ps(0xff, v, 0); }
HYBRID_INLINE __m256 upper(Floats v) { return _mm512_maskz_extractf32x8_ps(0xff, v, 1); }

HYBRID_INLINE float largest(Floats values) { return largest(_mm256_max_ps(lower(values), upper(values))); }
HYBRID_INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
    return sums(lower(a) + upper(a), lower(b) + upper(b), lower(c) + upper(c), lower(d) + upper(d));
}

}  // namespace hybrid::HYBRID_ISA
