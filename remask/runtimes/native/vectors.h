// Vectors as wide as the machine's, in the dialect that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <string.h>

// A tile has two vectors of sums for each of its rows, and they must all stay in registers.
#if defined(LANES)  // tests define it and TILE, to try another machine's layout in plain C
#define PORTABLE
#elif defined(__AVX512F__)
enum { LANES = 16, TILE = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, TILE = 12 };
#else
enum { LANES = 4, TILE = 4 };
#endif
enum { PANEL = 2 * LANES };

#define ROUNDING_SHIFT 12582912.0f  // once this is added, a float's low bits are its rounded value
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int greatest(int a, int b) { return a > b ? a : b; }
INLINE int parts(int count, int size) { return (count + size - 1) / size; }
INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats choose(ints which, floats a, floats b) {
    return (floats)((which & (ints)a) | (~which & (ints)b));
}

// Reads at most `count` floats. The other lanes are zero.
INLINE floats load_some(const float *from, int count) {
    floats v = {0};
    if (count >= LANES) return load(from);
    if (count > 0) memcpy(&v, from, count * sizeof(float));
    return v;
}

// Writes at most `count` floats.
INLINE void store(float *to, floats v, int count) {
    if (count >= LANES) *(floats *)to = v;
    else if (count > 0) memcpy(to, &v, count * sizeof(float));
}

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

INLINE floats from_fp16(const uint16_t *halves) {
#if defined(__AVX512F__) && !defined(PORTABLE)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)halves));
#elif defined(__AVX2__) && defined(__F16C__) && !defined(PORTABLE)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves));
#elif defined(__aarch64__) && !defined(PORTABLE)
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
#else
    words bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = (int16_t)halves[lane];
    return (floats)(bits << 13 & 0x8fffe000) * 0x1p112f;
#endif
}

// Gives `b` where either is NaN.
INLINE floats larger(floats a, floats b) {
#if defined(__AVX2__) && !defined(PORTABLE)
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return choose(a > b, a, b);
#endif
}

INLINE floats from_bytes(const int8_t *bytes) {
#if defined(__AVX512F__) && !defined(PORTABLE)
    ints wide = (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
#elif defined(__AVX2__) && !defined(PORTABLE)
    ints wide = (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
#else
    ints wide;
    for (int lane = 0; lane < LANES; lane++) wide[lane] = bytes[lane];
#endif
    return __builtin_convertvector(wide, floats);
}

// Rounded to the nearest. Values that are too large saturate, and subnormal ones become 0.
INLINE uint16_t to_fp16(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    int32_t size = least(bits & INT32_MAX, 0x477fe000) - (112 << 23);
    int32_t half = size < 1 << 23 ? 0 : (size + 0xfff + (size >> 13 & 1)) >> 13;
    return half | (bits >> 16 & 0x8000);
}

// The assembly keeps each sum in its register. GCC would move them around, and spill one.
INLINE floats add_product(floats sum, floats a, floats b) {
#if defined(__AVX2__) && defined(__FMA__) && !defined(PORTABLE)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// With AVX2 the mask must stay in memory, since no register is left for it.
INLINE words masked(words bits, const uint32_t *mask) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(PORTABLE)
    __asm__("vpand %2, %1, %0" : "=x"(bits) : "x"(bits), "m"(*(const words *)mask));
    return bits;
#else
    return bits & mask[0];
#endif
}

INLINE floats high_halves(words pairs) {
    static const uint32_t mask[] = {[0 ... LANES - 1] = 0xffff0000};
    return (floats)masked(pairs, mask);
}

// exp(x) to fp32's precision. Below -60 it is 0, since subnormal numbers are slow. NaN stays NaN.
INLINE floats exponential(floats x) {
    ints is_tiny = x < -60.0f;
    x = choose(is_tiny, splat(0), choose(x > 80.0f, splat(80), x));
    floats shifted = x * 1.44269504f + ROUNDING_SHIFT;
    floats n = shifted - ROUNDING_SHIFT, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats sum = r * (1.0f / 5040) + 1.0f / 720;
    sum = (sum * r + 1.0f / 120) * r + 1.0f / 24;
    sum = (sum * r + 1.0f / 6) * r + 0.5f;
    sum = (sum * r + 1.0f) * r + 1.0f;
    return choose(is_tiny, splat(0), sum * (floats)(((words)shifted + 127) << 23));
}

// The same within 0.01%, for an x of at most 0.
INLINE floats coarse_exponential(floats x) {
    floats shifted = x * 1.44269504f + (ROUNDING_SHIFT + 127);
    floats r = x * 1.44269504f - (shifted - (ROUNDING_SHIFT + 127));
    floats power = ((r * 0.0551716f + 0.2426111f) * r + 0.6932610f) * r + 0.9999281f;
    return choose(x < -60.0f, splat(0), power * (floats)((words)shifted << 23));
}
