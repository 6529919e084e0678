// Included before the kernels, this runs their AVX512 and VNNI code on an AVX2 processor. SIMDe 0.7 has the
// products and the shuffles. What it lacks is made of AVX2's, a half at a time, or of a loop over the lanes.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/shuffle.h>

#include <cmath>
#include <type_traits>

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

template <typename Item, typename Whole, typename Make>
Whole from_lanes(const Make& make) {
    constexpr int COUNT = sizeof(Whole) / sizeof(Item);
    Item lanes[COUNT];
    for (int n = 0; n < COUNT; n++) lanes[n] = Item(make(n));
    Whole whole;
    __builtin_memcpy(&whole, lanes, sizeof whole);
    return whole;
}

using Lanes = unsigned __attribute__((vector_size(64)));
using ShortLanes = unsigned short __attribute__((vector_size(64)));

inline __m512i permute_two(__m512i a, __m512i indices, unsigned mask, __m512i b) {
    return from_lanes<short, __m512i>([&](int n) {
        const unsigned short index = ShortLanes(indices)[n];
        return mask >> n & 1 ? ShortLanes(index & 32 ? b : a)[index & 31] : index;
    });
}

template <typename V>
__m512i blend_lanes(unsigned mask, __m512i a, __m512i b) {
    return from_lanes<std::decay_t<decltype(V{}[0])>, __m512i>(
        [&](int n) { return V(mask >> n & 1 ? b : a)[n]; });
}

template <typename V>
unsigned test_lanes(__m512i a, __m512i b) {
    unsigned mask = 0;
    for (unsigned n = 0; n < sizeof(V) / sizeof(V{}[0]); n++) mask |= unsigned(V(a & b)[n] != 0) << n;
    return mask;
}

#define AS_512(value) simde__m512i(value)
#define BY_LANE(item, type, expression) from_lanes<item, type>([&](int lane) { return expression; })
#define UNPACK(name, a, b) BY_HALF(__m512i, _mm256_##name(half_of<__m256i>(a, n), half_of<__m256i>(b, n)))
#define BY_HALF(type, expression) from_halves<type>([&](int n) { return expression; })

#undef _mm512_maskz_extractf32x8_ps
#undef _mm512_maskz_inserti64x4
#undef _mm512_maskz_shuffle_i32x4
#undef _mm512_maskz_reduce_ps
#undef _mm512_mask_blend_epi16
#undef _mm512_mask_i32gather_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32(total, a, b) simde_mm512_dpbusd_epi32(AS_512(total), AS_512(a), AS_512(b))
#define _mm512_maddubs_epi16(a, b) simde_mm512_maddubs_epi16(AS_512(a), AS_512(b))
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(AS_512(a), AS_512(b))
#define _mm512_shuffle_epi8(a, b) simde_mm512_shuffle_epi8(AS_512(a), AS_512(b))
#define _mm512_maskz_broadcast_i32x4 simde_mm512_maskz_broadcast_i32x4
#define _mm512_maskz_broadcast_i64x4(all, v) from_halves<__m512i>([&](int) { return v; })
#define _mm512_maskz_inserti64x4(all, whole, v, at) \
    from_halves<__m512i>([&](int side) { return side == at ? v : half_of<__m256i>(whole, side); })
#define _mm512_maskz_shuffle_i32x4(all, a, b, picks) \
    BY_LANE(unsigned, __m512i, Lanes(lane < 8 ? a : b)[(picks >> lane / 4 * 2 & 3) * 4 + lane % 4])
#define _mm512_maskz_extractf32x8_ps(all, v, n) half_of<__m256>(v, n)
#define _mm512_maskz_cvtph_ps(all, v) BY_HALF(__m512, _mm256_cvtph_ps(half_of<__m128i>(v, n)))
#define _mm512_maskz_cvtepu16_epi32(all, v) BY_HALF(__m512i, _mm256_cvtepu16_epi32(half_of<__m128i>(v, n)))
#define _mm512_maskz_cvtepu8_epi32(all, v) \
    BY_HALF(__m512i, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(half_of<long long>(v, n))))
#define _mm512_mask_i32gather_epi32(old, all, at, table, size) \
    BY_HALF(__m512i,                                           \
            _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), half_of<__m256i>(at, n), size))
#define _mm256_dpwssd_avx_epi32(total, a, b) _mm256_add_epi32(total, _mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32(total, a, b) (Lanes(total) + Lanes(_mm512_madd_epi16(a, b)))
#define _mm512_fmadd_ps(a, b, c) \
    BY_HALF(__m512, _mm256_fmadd_ps(half_of<__m256>(a, n), half_of<__m256>(b, n), half_of<__m256>(c, n)))
#define _mm512_maskz_cvtps_epi32(all, v) BY_HALF(__m512i, _mm256_cvtps_epi32(half_of<__m256>(v, n)))
#define _mm512_maskz_sqrt_ps(all, v) BY_HALF(__m512, _mm256_sqrt_ps(half_of<__m256>(v, n)))
#define _mm512_maskz_reduce_ps(all, v, downwards) \
    (v - BY_HALF(__m512, _mm256_floor_ps(half_of<__m256>(v, n))))
#define _mm512_maskz_scalef_ps(all, y, x) \
    BY_LANE(float, __m512, std::ldexp(y[lane], int(std::floor(x[lane]))))
#define _mm512_mask2_permutex2var_epi16 permute_two
#define _mm512_test_epi16_mask test_lanes<ShortLanes>
#define _mm512_test_epi32_mask test_lanes<Lanes>
#define _mm512_set1_epi16(value) __m512i(ShortLanes{} + static_cast<unsigned short>(value))
#define _mm512_mask_blend_epi16 blend_lanes<ShortLanes>
#define _mm512_mask_broadcast_i32x4(old, mask, v) \
    blend_lanes<Lanes>(mask, old, simde_mm512_broadcast_i32x4(v))
#define _mm512_unpacklo_epi16(a, b) UNPACK(unpacklo_epi16, a, b)
#define _mm512_unpackhi_epi16(a, b) UNPACK(unpackhi_epi16, a, b)
#define _mm512_maskz_unpacklo_epi32(all, a, b) UNPACK(unpacklo_epi32, a, b)
#define _mm512_maskz_unpackhi_epi32(all, a, b) UNPACK(unpackhi_epi32, a, b)
#define _mm512_maskz_unpacklo_epi64(all, a, b) UNPACK(unpacklo_epi64, a, b)
#define _mm512_maskz_unpackhi_epi64(all, a, b) UNPACK(unpackhi_epi64, a, b)
#define _mm512_cvtepi8_epi16(v) BY_HALF(__m512i, _mm256_cvtepi8_epi16(half_of<__m128i>(v, n)))
#define _mm512_maskz_cvtepi8_epi32(all, v) \
    BY_HALF(__m512i, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half_of<long long>(v, n))))
#define _mm512_maskz_cvtepi32_epi16(all, v) BY_LANE(short, __m256i, Lanes(v)[lane])
#define _mm512_maskz_cvtepi32_epi8(all, v) BY_LANE(char, __m128i, Lanes(v)[lane])
