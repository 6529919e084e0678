// Included before the kernels, this runs their AVX512 and VNNI code on an AVX2 processor. SIMDe 0.7 has the
// products and the shuffles. The loads that it lacks are made of AVX2's, a half at a time.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/shuffle.h>

template <typename Half, typename Whole>
Half half_of(Whole whole, int n) {
    Half halves[2];
    __builtin_memcpy(halves, &whole, sizeof whole);
    return halves[n];
}

template <typename Whole, typename Make>
Whole from_halves(const Make& make) {
    const decltype(make(0)) halves[] = {make(0), make(1)};
    Whole whole;
    __builtin_memcpy(&whole, halves, sizeof whole);
    return whole;
}

#define WIDE(value) simde__m512i(value)
#define BY_HALF(type, expression) from_halves<type>([&](int n) { return expression; })

#undef _mm512_maskz_extractf32x8_ps
#undef _mm512_mask_i32gather_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32(total, a, b) simde_mm512_dpbusd_epi32(WIDE(total), WIDE(a), WIDE(b))
#define _mm512_maddubs_epi16(a, b) simde_mm512_maddubs_epi16(WIDE(a), WIDE(b))
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(WIDE(a), WIDE(b))
#define _mm512_shuffle_epi8(a, b) simde_mm512_shuffle_epi8(WIDE(a), WIDE(b))
#define _mm512_maskz_broadcast_i32x4 simde_mm512_maskz_broadcast_i32x4
#define _mm512_maskz_extractf32x8_ps(all, v, n) half_of<__m256>(v, n)
#define _mm512_maskz_cvtph_ps(all, v) BY_HALF(__m512, _mm256_cvtph_ps(half_of<__m128i>(v, n)))
#define _mm512_maskz_cvtepu16_epi32(all, v) BY_HALF(__m512i, _mm256_cvtepu16_epi32(half_of<__m128i>(v, n)))
#define _mm512_maskz_cvtepu8_epi32(all, v) \
    BY_HALF(__m512i, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(half_of<long long>(v, n))))
#define _mm512_mask_i32gather_epi32(old, all, at, table, size) \
    BY_HALF(__m512i,                                           \
            _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), half_of<__m256i>(at, n), size))
