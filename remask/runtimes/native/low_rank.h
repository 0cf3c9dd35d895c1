// What the adapter and the requests' LoRAs add to a matrix product. A token's sums have one order,
// whichever tokens are beside it.
#pragma once
#include "products.h"
#include "step.h"

enum { RANKS_AT_ONCE = 8 };                           // a rank is padded to a multiple of this
enum { TOKENS_AT_ONCE = LANES == 8 ? 1 : TILE / 4 };  // as many as the registers hold sums for

// The tokens of one tile that a LowRank acts on.
typedef struct {
    const LowRank *factors;
    int column;  // where their a x starts, in a token's row of `low`
    int count, tokens[TILE];
} Segment;

typedef float quad __attribute__((vector_size(16)));
typedef int16_t codes __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats vector_at(const int16_t *data, int64_t index) {
#if defined(__AVX512F__) && !defined(PORTABLE)
    ints wide = (ints)_mm512_cvtepi16_epi32(((const __m256i_u *)data)[index]);
#else
    ints wide = __builtin_convertvector(((const codes *)data)[index], ints);
#endif
    return __builtin_convertvector(wide, floats);
}

// Appends the segments of the tile [first, end), the adapter's before the LoRAs'.
static Segment *find_segments(const Step *step, int first, int end, Segment *segments) {
    const LowRank *all = step->op->linear.low_ranks;
    Segment *last = segments;
    for (int is_lora = 0; is_lora < 2; is_lora++) {
        const uint8_t *choices = is_lora ? step->loras : step->gate;
        for (int token = first; choices && token < end; token++) {
            const LowRank *factors = all + is_lora * choices[token];
            if (!choices[token] || !factors->rank) continue;
            Segment *own = segments;
            while (own < last && own->factors != factors) own++;
            if (own == last) *last++ = (Segment){factors, is_lora * all->rank};
            own->tokens[own->count++] = token;
        }
    }
    return last;
}

INLINE float total_of(floats v) {
    quad quads[LANES / 4];
    memcpy(quads, &v, sizeof v);
    for (int n = 1; n < LANES / 4; n++) quads[0] += quads[n];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// `count` tokens times RANKS_AT_ONCE rows of a, from `row` on.
INLINE void reduce_tokens(const Linear *p, const int16_t *a, int row, const int *tokens,
                          const int count, const float *x, float *low) {
    floats sums[3][RANKS_AT_ONCE] = {0}, given[3];
    int64_t inputs = p->weights.inputs, vectors = parts(inputs, LANES);
    for (int at = 0; at < vectors; at++) {
#pragma GCC unroll 3
        for (int n = 0; n < count; n++)
            given[n] = load_some(x + tokens[n] * inputs + at * LANES, inputs - at * LANES);
#pragma GCC unroll 8
        for (int r = 0; r < RANKS_AT_ONCE; r++) {
            floats weights = vector_at(a, row * vectors + at * RANKS_AT_ONCE + r);
#pragma GCC unroll 3
            for (int n = 0; n < count; n++) sums[n][r] = add_product(sums[n][r], weights, given[n]);
        }
    }
#pragma GCC unroll 3
    for (int n = 0; n < count; n++)
#pragma GCC unroll 8
        for (int r = 0; r < RANKS_AT_ONCE; r++)
            low[(int64_t)tokens[n] * p->low_width + row + r] = total_of(sums[n][r]);
}

static void reduce_segment(const Linear *p, const Segment *s, int row, const float *x, float *low) {
    for (int at = 0, count; at < s->count; at += count) {
        count = least(s->count - at, TOKENS_AT_ONCE);
#define CASE(n)                            \
    if (n <= TOKENS_AT_ONCE && count == n) \
        reduce_tokens(p, s->factors->a, row, s->tokens + at, n, x, low + s->column);
        CASE(1) CASE(2) CASE(3)
#undef CASE
    }
}

// Adds b times one token's a x to its two vectors of a panel.
INLINE void expand_token(const LowRank *factors, int panel, const float *low, floats *sums) {
    for (int n = 0; n < 2; n++) {
        Band band = factors->bands[2 * panel + n];
        floats terms[4] = {0};  // a band's count is a multiple of 4
        for (int at = 0; at < band.count; at += 4)
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++)
                terms[k] += low[band.first + at + k] * vector_at(factors->b, band.start + at + k);
        floats total = (terms[0] + terms[1]) + (terms[2] + terms[3]);
        sums[n] = add_product(sums[n], total, splat(band.scale));
    }
}

// `sums` are those of the tile that starts at the token `first`.
static void expand_segment(const Linear *p, const Segment *s, int panel, const float *low,
                           int first, Sums sums) {
    for (const int *token = s->tokens; token < s->tokens + s->count; token++) {
        const float *own = low + (int64_t)*token * p->low_width + s->column;
        expand_token(s->factors, panel, own, sums[*token - first]);
    }
}

// Fetches a panel's part of b.
INLINE void prefetch_band(const LowRank *factors, int panel) {
    const Band *bands = factors->bands + 2 * panel;
    int64_t end = (int64_t)(bands[1].start + bands[1].count) * LANES;
    for (int64_t at = (int64_t)bands[0].start * LANES; at < end; at += 32)
        __builtin_prefetch(factors->b + at, 0, 2);
}
