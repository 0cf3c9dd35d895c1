// What the adapter and the requests' LoRAs add to a matrix product. A token's sums have one order,
// whichever tokens are beside it.
#pragma once
#include "step.h"

enum { RANKS_AT_ONCE = 8 };  // a rank is padded to a multiple of this

// Adjacent tokens that one LowRank acts on.
typedef struct {
    const LowRank *factors;
    int first, count;
    int column;  // where their a x starts, in a token's row of `low`
} Segment;

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats vector_at(const char *data, int64_t index, const int is_bf16) {
    if (!is_bf16) return ((const floats *)data)[index];
    return (floats)(__builtin_convertvector(((const halves *)data)[index], words) << 16);
}

INLINE int vector_bytes(const LowRank *factors) { return LANES * (factors->is_bf16 ? 2 : 4); }

INLINE void prefetch_bytes(const char *data, int64_t from, int64_t to) {
    for (int64_t at = from & -64; at < to; at += 64) __builtin_prefetch(data + at, 0, 2);
}

// Appends the segments among the tokens [first, end), the adapter's before the LoRAs'.
static Segment *find_segments(const Step *step, int first, int end, Segment *segments) {
    const LowRank *all = step->op->linear.low_ranks;
    for (int is_lora = 0; is_lora < 2; is_lora++) {
        const uint8_t *choices = is_lora ? step->loras : step->gate;
        for (int at = first, next; choices && at < end; at = next) {
            for (next = at + 1; next < end && choices[next] == choices[at];) next++;
            const LowRank *own = all + is_lora * choices[at];
            if (choices[at] && own->rank)
                *segments++ = (Segment){own, at, next - at, is_lora * all->rank};
        }
    }
    return segments;
}

// One token times RANKS_AT_ONCE rows of a, from `row` on.
INLINE void reduce_token(const char *a, const int is_bf16, int row, const float *x, int inputs,
                         float *low) {
    floats sums[RANKS_AT_ONCE] = {0};
    int64_t vectors = parts(inputs, LANES);
    for (int at = 0; at < vectors; at++) {
        floats input = load_some(x + at * LANES, inputs - at * LANES);
#pragma GCC unroll 8
        for (int r = 0; r < RANKS_AT_ONCE; r++)
            sums[r] += input * vector_at(a, (row + r) * vectors + at, is_bf16);
    }
    for (int r = 0; r < RANKS_AT_ONCE; r++) {
        float lanes[LANES];
        store(lanes, sums[r], LANES);
#pragma GCC unroll 4
        for (int half = LANES / 2; half; half /= 2)
            for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
        low[row + r] = lanes[0];
    }
}

static void reduce_segment(const Linear *p, Segment segment, int row, const float *x, float *low) {
    int64_t inputs = p->weights.inputs;
    for (int token = segment.first; token < segment.first + segment.count; token++) {
        float *to = low + (int64_t)token * p->low_width + segment.column;
        if (segment.factors->is_bf16)
            reduce_token(segment.factors->a, 1, row, x + token * inputs, inputs, to);
        else reduce_token(segment.factors->a, 0, row, x + token * inputs, inputs, to);
    }
}

// Adds b times one token's a x to its two vectors of a panel.
INLINE void expand_token(const LowRank *factors, const int is_bf16, int panel, const float *low,
                         floats *sums) {
    for (int n = 0; n < 2; n++) {
        Band band = factors->bands[2 * panel + n];
        floats terms[4] = {0};  // a band's count is a multiple of 4
        for (int at = 0; at < band.count; at += 4)
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++)
                terms[k] +=
                    low[band.first + at + k] * vector_at(factors->b, band.start + at + k, is_bf16);
        sums[n] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
}

// `sums` are those of the segment's first token.
static void expand_segment(const Linear *p, Segment segment, int panel, const float *low,
                           floats (*sums)[2]) {
    low += (int64_t)segment.first * p->low_width + segment.column;
    for (int r = 0; r < segment.count; r++, low += p->low_width) {
        if (segment.factors->is_bf16) expand_token(segment.factors, 1, panel, low, sums[r]);
        else expand_token(segment.factors, 0, panel, low, sums[r]);
    }
}

// Fetches a panel's part of b, and as large a part of the a that the same owner has in `next`.
static void prefetch_factors(const Linear *p, const LowRank *own, const Linear *next, int panel) {
    const Band *bands = own->bands + 2 * panel;
    int64_t size = vector_bytes(own), panels = parts(p->weights.outputs, PANEL);
    prefetch_bytes(own->b, bands[0].start * size, (bands[1].start + bands[1].count) * size);
    if (!next->low_ranks) return;
    const LowRank *later = next->low_ranks + (own - p->low_ranks);
    size = (int64_t)later->rank * parts(next->weights.inputs, LANES) * vector_bytes(later);
    prefetch_bytes(later->a, size * panel / panels, size * (panel + 1) / panels);
}
