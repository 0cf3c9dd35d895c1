// The processor's dot-product instructions. Each lane holds one output's next few weights, and
// every lane meets the same few activations.
#pragma once
#include "vectors.h"

#if !defined(PORTABLE) && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif !defined(PORTABLE) && defined(__AVX2__) && !defined(__AVX512F__)
#define X86(name) _mm256_##name
typedef __m256i Register;
#endif

#if defined(X86) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)))
#define HAS_VNNI
#elif defined(X86)
// Without VNNI, two neighbouring products are first added in 16 bits, which saturates. That code
// is in assembly so that the sums stay in place: GCC would reorder the additions, and spill.
#define ADDS_PAIRS
#elif !defined(PORTABLE) && defined(__ARM_FEATURE_DOTPROD)
#define HAS_SDOT
#endif

#if !defined(PORTABLE) && (defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC))
#define HAS_BF16_DOT
#endif

// What `dot_bytes` needs added to a signed weight.
#ifdef HAS_SDOT
enum { BYTE_OFFSET = 0 };
#else
enum { BYTE_OFFSET = 128 };
#endif

// Weights are packed unsigned, with 128 added.
INLINE words stored_bytes(words weights) { return weights ^ (BYTE_OFFSET ? 0 : 0x80808080); }

INLINE words splat_word(uint32_t word) { return word + (words){0}; }

// Four products a lane. Activations are signed, and weights unsigned unless BYTE_OFFSET is 0.
INLINE ints dot_bytes(ints sum, words weights, words x) {
#if defined(HAS_VNNI)
    return (ints)X86(dpbusd_epi32)((Register)sum, (Register)weights, (Register)x);
#elif defined(HAS_SDOT)
    return (ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#elif defined(ADDS_PAIRS)
    static const uint32_t ones[] = {[0 ... LANES - 1] = 0x00010001};
    ints pairs;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs)
            : "v"(weights), "v"(x), "m"(*(const words *)ones));
    return sum;
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (ints)(weights >> shift & 255) * ((ints)(x << (24 - shift)) >> 24);
    return sum;
#endif
}

enum { RUN_SHIFT = 4, RUN_UNIT = 1 << RUN_SHIFT };

#ifdef ADDS_PAIRS
// Two products of a 4-bit weight and a byte, in each half of a lane. A block's sum fits 16 bits.
INLINE ints dot_nibbles(ints sum, words weights, words x) {
    ints product;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+v"(sum), "=&v"(product)
            : "v"(weights), "v"(x));
    return sum;
}

// `dot_bytes` of a word of activations with two vectors of weights, for a long run. Each half of a
// lane sums in units of RUN_UNIT, rounded down, and may wrap around. On AMD's cores a shift runs
// beside the multiplications, where widening to 32 bits would take the place of one.
INLINE void dot_run(ints sums[2], words one, words other, const uint32_t *x) {
    ints pairs, input;
    __asm__(
        "vpbroadcastd %6, %3; vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3;"
        "vpsraw %7, %2, %2; vpsraw %7, %3, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
        : "+v"(sums[0]), "+v"(sums[1]), "=&v"(pairs), "=&v"(input)
        : "v"(one), "v"(other), "m"(*x), "i"(RUN_SHIFT));
}

// A lane's total, from halves that count in this unit.
INLINE ints widened(ints sum, int unit) {
    return (ints)X86(madd_epi16)((Register)sum, X86(set1_epi16)(unit));
}
#else
INLINE ints dot_nibbles(ints sum, words weights, words x) { return dot_bytes(sum, weights, x); }

INLINE void dot_run(ints sums[2], words one, words other, const uint32_t *x) {
    sums[0] = dot_bytes(sums[0], one, splat_word(*x));
    sums[1] = dot_bytes(sums[1], other, splat_word(*x));
}

INLINE ints widened(ints sum, int unit) { return sum; }
#endif

#ifdef HAS_BF16_DOT
// Two products of bf16 values a lane.
INLINE floats dot_bf16(floats sum, words weights, words x) {
#ifdef __AVX512BF16__
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)x);
#else
    return (floats)vbfdotq_f32((float32x4_t)sum, (bfloat16x8_t)weights, (bfloat16x8_t)x);
#endif
}
#endif
