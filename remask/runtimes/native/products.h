// Matrix products over packed weights, in fp32. Every output is one sum in the order of its
// inputs, so it is the same to the bit however many rows share the pass.
#pragma once
#include "ops.h"
#include "vectors.h"

typedef struct {
    const float *x;  // the tile's first row
    int64_t x_step;
    const char *weights;
    int64_t weights_step;  // from one input to the next, in bytes
    int inputs;
    // Two streams are prefetched, so that loads overlap with arithmetic: `ahead` into L2, and the
    // weights themselves into L1, `lead` bytes before they are read.
    const char *ahead;
    int64_t ahead_step, lead;
    int fp16_scales;
} Operands;

typedef floats Sums[TILE][2];

// With whole vectors. `memset` and `memcpy` may store halves, and loading those back stalls.
INLINE void clear(Sums sums) {
    floats zero = {0};
    __asm__("" : "+m"(zero));
#pragma GCC unroll 12
    for (int r = 0; r < TILE; r++) sums[r][0] = sums[r][1] = zero;
}

INLINE void prefetch(const char *ahead, const void *weights, int64_t lead, const int bytes) {
    for (int at = 0; at < bytes; at += 64) {
        __builtin_prefetch((const char *)weights + lead + at, 0, 3);
        __builtin_prefetch(ahead + at, 0, 2);
    }
}

INLINE void add_input(const int kind, const int rows, const char *w, const float *const *x,
                      int64_t k, Sums s) {
    floats low, high;
    if (kind == BF16) {
        words pair = *(const words *)w;
        low = (floats)(pair << 16), high = high_halves(pair);
    } else if (kind == INT8) {  // the values of an int8 KV cache
        low = from_bytes((const int8_t *)w), high = from_bytes((const int8_t *)w + LANES);
    } else if (kind == FP16) {
        low = from_fp16((const uint16_t *)w), high = from_fp16((const uint16_t *)w + LANES);
    } else {
        low = load((const float *)w), high = load((const float *)w + LANES);
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        floats input = splat(x[r][k]);
        s[r][0] = add_product(s[r][0], low, input), s[r][1] = add_product(s[r][1], high, input);
    }
}

INLINE void accumulate_as(const int kind, const int rows, Operands o, Sums sums) {
    Sums s;
    const float *x[TILE];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++)
        s[r][0] = sums[r][0], s[r][1] = sums[r][1], x[r] = o.x + r * o.x_step;
    const int64_t step = kind == BF16 ? 2 * PANEL : o.weights_step;
    const int stride = kind == FP32   ? 2
                       : kind == INT8 ? 8
                                      : 4;  // 8 bytes for each of a panel's outputs
    const char *w = o.weights;
    int64_t k = 0;
    for (; k + stride <= o.inputs;
         k += stride, w += stride * step, o.ahead += stride * o.ahead_step) {
        prefetch(o.ahead, w, o.lead, 8 * PANEL);
#pragma GCC unroll 4
        for (int n = 0; n < stride; n++) add_input(kind, rows, w + n * step, x, k + n, s);
    }
    for (; k < o.inputs; k++, w += step) add_input(kind, rows, w, x, k, s);
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) sums[r][0] = s[r][0], sums[r][1] = s[r][1];
}

#define EACH_TILE_SIZE \
    CASE(1)            \
    CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)

// Each kind and number of rows gets its own unrolled loop.
static void accumulate(int kind, int rows, Operands o, Sums sums) {
#define CASE(n)                                                 \
    case n:                                                     \
        if (n > TILE) break;                                    \
        if (kind == BF16) accumulate_as(BF16, n, o, sums);      \
        else if (kind == FP16) accumulate_as(FP16, n, o, sums); \
        else if (kind == INT8) accumulate_as(INT8, n, o, sums); \
        else accumulate_as(FP32, n, o, sums);                   \
        break;
    switch (rows) { EACH_TILE_SIZE }
#undef CASE
}

INLINE const char *panel_of(const Matrix *m, int panel) { return m->data + panel * m->panel_bytes; }

INLINE Operands operands(const Matrix *m, int panel, const float *x, int64_t x_step) {
    int64_t step = PANEL * (m->kind == FP32 ? 4 : 2);
    const char *weights = panel_of(m, panel);
    return (Operands){x, x_step, weights, step, m->inputs, weights, 0, 0, m->fp16_scales};
}
