// The vector layer for 256 bits. Include vector.h.
#pragma once

namespace hybrid::HYBRID_ISA {

// Unsigned times signed bytes, neighbours added into 16 bits. That addition saturates.
HYBRID_INLINE Shorts byte_products(Words a, Words b) {
    return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
// Signed 16-bit values, neighbours added into 32 bits.
HYBRID_INLINE Words short_products(Words a, Words b) {
    return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
// Unsigned times signed bytes, four added to each lane of `total`.
#if HYBRID_VNNI
HYBRID_INLINE Words vnni_products(Words total, Words a, Words b) {
    return Words(_mm256_dpbusd_avx_epi32(__m256i(total), __m256i(a), __m256i(b)));
}
#endif

// Each byte of `indices` picks one of the 16 bytes around it.
HYBRID_INLINE Words pick_bytes(Words from, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(from), __m256i(indices)));
}
HYBRID_INLINE Words repeat_16_bytes(const void* from) {
    return Words(_mm256_broadcastsi128_si256(load<__m128i>(from)));
}

HYBRID_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
HYBRID_INLINE Words load_shorts(const void* from) {
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
HYBRID_INLINE Words load_bytes(const void* from) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }

HYBRID_INLINE Words gather(const uint32_t* table, Words indices) {
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
}

}  // namespace hybrid::HYBRID_ISA
