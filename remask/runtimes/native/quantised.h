// Matrix products in which the activations are quantised too: to int8, or rounded to bf16.
//
// A scale belongs to one block of one token, a block's integer sum is exact, and blocks are added
// in one order. So an output is the same to the bit however many tokens share the pass.
#pragma once
#include <math.h>

#include "dots.h"
#include "products.h"

enum { BLOCK = 32, GROUPS = BLOCK / 4 };  // inputs that share a scale; four meet in a lane

// One block of one token's activations. A tile of them is stored [block][token].
typedef struct {
    union {
        int8_t bytes[BLOCK];
        int16_t shorts[BLOCK];
        uint32_t words[BLOCK / 2];
    };
    float scale;
    int32_t offset;  // cancels what was added to the weights to make them unsigned
} Block;

INLINE int is_quantised(int kind) {
    return kind == INT8 || kind == INT4 || kind == BF16_PAIRS || kind >= INT8_RUNS;
}

// The bytes of one block of a panel: any scales, then weights. The scales are a word of two bf16
// for each lane, or an fp16 for each output.
INLINE int block_bytes(int kind) {
    return kind == BF16_PAIRS ? 2 * BLOCK * PANEL
                              : 2 * PANEL + BLOCK * PANEL / (kind == INT4 ? 2 : 1);
}

// Tries a few factors that keep a block within int8. Returns the one with the least rounding error.
INLINE float best_factor(const float *x, float peak) {
    float best = 0, least_error = INFINITY;
    for (float code = 127; code > 122 && peak > 1e-30f; code -= 1.5f) {
        floats squares = {0};
        float factor = code / peak, error = 0;
        for (int k = 0; k < BLOCK; k += LANES) {
            floats scaled = load(x + k) * factor,
                   rest = scaled - (scaled + ROUNDING_SHIFT - ROUNDING_SHIFT);
            squares += rest * rest;
        }
        for (int lane = 0; lane < LANES; lane++) error += squares[lane];
        error /= code * code;
        best = error < least_error ? factor : best,
        least_error = error < least_error ? error : least_error;
    }
    return best;
}

// Compared as integers, NaN is the largest magnitude, so it reaches a scale and then the logits.
INLINE float largest_of(const float *x, int count) {
    typedef int32_t __attribute__((may_alias)) Bits;
    union {
        int32_t bits;
        float value;
    } largest = {0};
    for (int k = 0; k < count; k++)
        largest.bits = greatest(largest.bits, ((const Bits *)x)[k] & INT32_MAX);
    return largest.value;
}

// The magnitude that a scale of activations must fit, for weights of this kind.
INLINE float peak_of(int kind, const float *x, const int count) {
    float peak = largest_of(x, count);
#ifdef ADDS_PAIRS
    // Two neighbours' codes must add up to 128 at most, since each meets a weight of up to 255.
    float pairs[count / 2];
    for (int k = 0; k < count / 2; k++) pairs[k] = x[2 * k] + x[2 * k + 1];
    if (kind == INT8 && largest_of(pairs, count / 2) > peak) peak = largest_of(pairs, count / 2);
#endif
    return peak;
}

// Returns the sum of the codes.
INLINE int round_to_bytes(const float *x, const int count, float factor, int8_t *restrict to) {
    int sum = 0;
    for (int k = 0; k < count; k++) {
        union {
            float shifted;
            int32_t bits;
        } code = {x[k] * factor + ROUNDING_SHIFT};
        sum += to[k] = (int8_t)code.bits;
    }
    return sum;
}

INLINE void quantise_block(int kind, const float *x, Block *to) {
    if (kind == BF16_PAIRS) {
        uint32_t bits[BLOCK];
        memcpy(bits, x, sizeof bits);
        for (int k = 0; k < BLOCK; k++)
            to->shorts[k] = isnan(x[k]) ? 0x7fc0 : (bits[k] + 0x7fff + (bits[k] >> 16 & 1)) >> 16;
        return;
    }
    float peak = peak_of(kind, x, BLOCK), factor = best_factor(x, peak);
    to->offset = -round_to_bytes(x, BLOCK, factor, to->bytes) * (kind == INT4 ? 8 : BYTE_OFFSET);
    to->scale = factor > 0 ? 1 / factor : peak;
}

// One token's activations, into every `step`-th block.
static void quantise(int kind, const float *x, int size, Block *to, int step) {
    int at = 0;
    for (; at + BLOCK <= size; at += BLOCK, to += step) quantise_block(kind, x + at, to);
    if (at == size) return;
    float last[BLOCK] = {0};
    memcpy(last, x + at, (size - at) * sizeof(float));
    quantise_block(kind, last, to);
}

// Adds the products of two vectors of weights with word `at` of every token's block.
#define EACH_ROW(dot, low, high, at)                              \
    do {                                                          \
        words one = low, other = high;                            \
        _Pragma("GCC unroll 12") for (int r = 0; r < rows; r++) { \
            words input = splat_word(x[r].words[at]);             \
            s[r][0] = dot(s[r][0], one, input);                   \
            s[r][1] = dot(s[r][1], other, input);                 \
        }                                                         \
    } while (0)

// The exact sums of one block. A vector of `w` has four inputs for each of LANES outputs. In int4
// the high nibbles hold the next four.
INLINE void sum_block(const int kind, const int rows, const words *w, const Block *x,
                      const char *ahead, int64_t lead, ints s[TILE][2]) {
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) s[r][0] = s[r][1] = (ints){0};
    const int steps = kind == INT4 ? GROUPS / 2 : GROUPS;
#pragma GCC unroll 2
    for (int n = 0; n < steps; n++, w += 2) {
        prefetch(ahead + 8 * LANES * n, w, lead, 8 * LANES);
        static const uint32_t nibbles[] = {[0 ... LANES - 1] = 0x0f0f0f0f};
        if (kind == INT4) {
            EACH_ROW(dot_nibbles, masked(w[0], nibbles), masked(w[1], nibbles), 2 * n);
            EACH_ROW(dot_nibbles, masked(w[0] >> 4, nibbles), masked(w[1] >> 4, nibbles),
                     2 * n + 1);
        } else {
            EACH_ROW(dot_bytes, stored_bytes(w[0]), stored_bytes(w[1]), n);
        }
    }
}

INLINE floats block_total(const int kind, ints sum, const Block *x) {
    if (kind == INT4) sum = widened(sum, 1);
    return __builtin_convertvector(sum + x->offset, floats);
}

INLINE void add_block(const int kind, const int rows, ints s[TILE][2], const Block *x, floats low,
                      floats high, Sums sums) {
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        sums[r][0] = add_product(sums[r][0], block_total(kind, s[r][0], x + r), low * x[r].scale);
        sums[r][1] = add_product(sums[r][1], block_total(kind, s[r][1], x + r), high * x[r].scale);
    }
}

INLINE void accumulate_integers(const int kind, const int rows, Operands o, const Block *x,
                                Sums sums) {
    for (int k = 0; k < o.inputs; k += BLOCK) {
        const words *w = (const words *)o.weights;
        ints s[TILE][2];
        prefetch(o.ahead, w, o.lead, 2 * PANEL);
        sum_block(kind, rows, w + 1, x, o.ahead + 2 * PANEL, o.lead, s);
        floats low = (floats)(*w << 16), high = high_halves(*w);
        if (o.fp16_scales)
            low = from_fp16((const uint16_t *)w), high = from_fp16((const uint16_t *)w + LANES);
        add_block(kind, rows, s, x, low, high, sums);
        o.weights += block_bytes(kind), o.ahead += BLOCK * o.ahead_step, x += rows;
    }
}

// A vector of weights has two inputs for each of LANES outputs.
INLINE void accumulate_pairs(const int rows, Operands o, const Block *x, Sums sums) {
#ifdef HAS_BF16_DOT
    Sums s;
    memcpy(s, sums, rows * sizeof s[0]);
    const words *w = (const words *)o.weights;
    for (int k = 0; k < o.inputs; k += BLOCK, x += rows) {
        for (int n = 0; n < BLOCK / 2; n++, w += 2, o.ahead += 2 * o.ahead_step) {
            prefetch(o.ahead, w, o.lead, 8 * LANES);
            EACH_ROW(dot_bf16, w[0], w[1], n);
        }
    }
    memcpy(sums, s, rows * sizeof s[0]);
#endif
}

static void accumulate_quantised(int kind, int rows, Operands o, const Block *x, Sums sums) {
#define CASE(n)                                                          \
    case n:                                                              \
        if (n > TILE) break;                                             \
        if (kind == INT8) accumulate_integers(INT8, n, o, x, sums);      \
        else if (kind == INT4) accumulate_integers(INT4, n, o, x, sums); \
        else accumulate_pairs(n, o, x, sums);                            \
        break;
    switch (rows) { EACH_TILE_SIZE }
#undef CASE
}
