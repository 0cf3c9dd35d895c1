// Vectors as wide as the machine's, in the dialect that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <string.h>

// A tile has two vectors of sums for each of its rows, and they must all stay in registers.
#if defined(LANES)  // given with TILE, to try another machine's layout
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

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int greatest(int a, int b) { return a > b ? a : b; }
INLINE int parts(int count, int size) { return (count + size - 1) / size; }
INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats choose(ints which, floats a, floats b) {
    return (floats)((which & (ints)a) | (~which & (ints)b));
}

// The first `count` lanes, if that is not all of them.
INLINE void store(float *to, floats v, int count) {
    if (count >= LANES) *(floats *)to = v;
    else if (count > 0) memcpy(to, &v, count * sizeof(float));
}

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Compilers make poor code of the plain loop.
INLINE floats from_bytes(const int8_t *codes) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)codes)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)codes)));
#else
    floats v;
    for (int lane = 0; lane < LANES; lane++) v[lane] = codes[lane];
    return v;
#endif
}

// In place. Left to choose, GCC moves the sums from register to register, and spills one.
INLINE floats add_product(floats sum, floats a, floats b) {
#if defined(__AVX2__) && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// With AVX2 the mask must stay in memory, since no register is left for it.
INLINE floats high_halves(words pairs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    static const words mask = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
    floats high;
    __asm__("vpand %2, %1, %0" : "=x"(high) : "x"(pairs), "m"(mask));
    return high;
#else
    return (floats)(pairs & 0xffff0000);
#endif
}

// To fp32's precision. Below -60 it is 0, since subnormal numbers are slow. NaN stays NaN.
INLINE floats exponential(floats x) {
    ints is_tiny = x < -60.0f;
    x = choose(is_tiny, splat(0), choose(x > 80.0f, splat(80), x));
    floats shifted = x * 1.44269504f + 12582912.0f;  // its low bits are now the rounded power of 2
    floats n = shifted - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats sum = r * (1.0f / 5040) + 1.0f / 720;
    sum = (sum * r + 1.0f / 120) * r + 1.0f / 24;
    sum = (sum * r + 1.0f / 6) * r + 0.5f;
    sum = (sum * r + 1.0f) * r + 1.0f;
    return choose(is_tiny, splat(0), sum * (floats)(((words)shifted + 127) << 23));
}
