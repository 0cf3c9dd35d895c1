// Matrix products on rotated inputs. The exporter has given the weights the inverse rotation.
//
// A Hadamard rotation spreads an outlier over its whole run of inputs. So one scale can serve 256
// weights or activations as well as it serves 32 plain ones, and the inner loop is integer
// arithmetic alone. As in quantised.h, no bit of an output depends on the batch.
#pragma once
#include "quantised.h"

enum { LONGEST_RUN = 256 };
enum { UNROLLED = TILE < 12 ? 2 : 1 };  // words in a turn of the inner loop: a small tile needs two

// The most activations that share a scale. In 16-bit sums, more would need coarser codes.
#ifdef ADDS_PAIRS
enum { LONGEST_SPAN = 128 };
#else
enum { LONGEST_SPAN = LONGEST_RUN };
#endif

// One token's activations in a run, or in half of one. A tile of them is stored [span][token].
typedef struct {
    float scale;
    int32_t offset;  // cancels what was added to the weights to make them unsigned
    union {
        int8_t bytes[LONGEST_SPAN];
        uint32_t words[LONGEST_SPAN / 4];
    };
} Codes;

INLINE int span_of(int run) { return least(run, LONGEST_SPAN); }

// One stage of the rotation, between lanes that are `step` apart.
INLINE floats rotate_lanes(floats v, const int step) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words lanes = *(const words *)numbers;
#ifdef __clang__
    floats partners;
    for (int lane = 0; lane < LANES; lane++) partners[lane] = v[lane ^ step];
#else
    floats partners = __builtin_shuffle(v, lanes ^ step);
#endif
    return add_product(partners, choose((lanes & step) != 0, splat(-1), splat(1)), v);
}

// Writes `x * scales`, times Sylvester's Hadamard matrix of size `count`.
INLINE void rotate(const float *x, const float *scales, const int count, float *restrict to) {
    floats *v = (floats *)to;
    for (int n = 0; n < count / LANES; n++) {
        floats own = load(x + n * LANES) * load(scales + n * LANES);
#pragma GCC unroll 4
        for (int step = 1; step < LANES; step *= 2) own = rotate_lanes(own, step);
        v[n] = own;
    }
#pragma GCC unroll 6
    for (int step = 1; step < count / LANES; step *= 2) {
#pragma GCC unroll 32
        for (int n = 0; n < count / LANES; n++) {
            if (n & step) continue;
            floats one = v[n], other = v[n + step];
            v[n] = one + other, v[n + step] = one - other;
        }
    }
}

static void rotate_run(const float *x, const float *scales, int run, float *to) {
    if (run == 256) rotate(x, scales, 256, to);
    else if (run == 128) rotate(x, scales, 128, to);
    else rotate(x, scales, 64, to);
}

#ifdef ADDS_PAIRS
// The scale also keeps each half of a lane within 16 bits, whatever the weights. The margin is for
// the rounding of codes and of products.
INLINE float peak_of_span(const float *x, const int count) {
    enum { MOST_CODES = 32768 * RUN_UNIT / 128 - LONGEST_SPAN / 4 - 16 };
    floats sizes = {0};
    float halves[2] = {0}, peak = peak_of(INT8, x, count);
    for (int k = 0; k < count; k += LANES) sizes += (floats)((words)load(x + k) & INT32_MAX);
    for (int lane = 0; lane < LANES; lane++) halves[lane / 2 % 2] += sizes[lane];
    float needed = largest_of(halves, 2) * (127.0f / MOST_CODES);
    return needed > peak ? needed : peak;
}

// For each half of a lane. It also gives back what `dot_run` rounds off on average: less for two
// codes that end in zero bits, since their products do too.
INLINE int32_t offset_of_span(const Codes *span, const int count, int sum) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
    shorts sums = {0}, lost = {0};
    for (int k = 0; k < count; k += 4 * LANES) {
        shorts pairs = *(const shorts *)(span->bytes + k), bits = pairs | pairs >> 8 | RUN_UNIT;
        sums += (pairs << 8 >> 8) + (pairs >> 8);
        lost += RUN_UNIT - (bits & -bits);  // twice the average
    }
    int halves[2] = {RUN_UNIT, RUN_UNIT};
    for (int lane = 0; lane < 2 * LANES; lane++)
        halves[lane % 2] += lost[lane] - 2 * BYTE_OFFSET * sums[lane];
    uint32_t low = halves[0] >> (RUN_SHIFT + 1), high = halves[1] >> (RUN_SHIFT + 1);
    return high << 16 | (low & 0xffff);
}
#else
INLINE float peak_of_span(const float *x, const int count) { return largest_of(x, count); }
INLINE int32_t offset_of_span(const Codes *span, int count, int sum) { return -sum * BYTE_OFFSET; }
#endif

INLINE void quantise_span(const float *x, const int count, Codes *to) {
    float peak = peak_of_span(x, count), factor = peak > 1e-30f ? 127 / peak : 0;
    to->offset = offset_of_span(to, count, round_to_bytes(x, count, factor, to->bytes));
    to->scale = peak / 127;
}

// Rotates and quantises one run of activations, into every `step`-th span. Returns the next one.
static Codes *prepare_run(const float *x, const float *scales, int run, Codes *to, int step) {
    float rotated[LONGEST_RUN];
    rotate_run(x, scales, run, rotated);
    for (int at = 0; at < run; at += LONGEST_SPAN, to += step) {
        if (run >= LONGEST_SPAN) quantise_span(rotated + at, LONGEST_SPAN, to);
        else if (run == 128) quantise_span(rotated, 128, to);
        else quantise_span(rotated, 64, to);
    }
    return to;
}

// Adds the products of two vectors of weights with word `at` of every token's span.
INLINE void add_word(const int rows, ints s[TILE][2], const Codes *x, words one, words other,
                     int at) {
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) dot_run(s[r], one, other, x[r].words + at);
}

INLINE ints step_of(words steps, int block) { return (ints)(steps << (24 - 8 * block)) >> 24; }

// A run of a panel has a word of two bf16 scales for each lane, and then its weights. In int4, a
// word for each output comes between them, with a signed step for each block of the run. A weight
// is its nibble less 8, times that step, which fits a byte.
INLINE void accumulate_tile(const int kind, const int rows, int run, Operands o, const Codes *x,
                            Sums sums) {
    static const uint32_t nibbles[] = {[0 ... LANES - 1] = 0x0f0f0f0f};
    const words *w = (const words *)o.weights, *scales = w;
    for (int k = 0, span = span_of(run); k < o.inputs; k += span, x += rows) {
        if (span == run || !(k & span)) {
            scales = w, w += kind == INT4_RUNS ? 3 : 1;
            prefetch(o.ahead, scales, o.lead, (w - scales) * sizeof *w);
            o.ahead += (kind == INT4_RUNS ? 8 : 2) * o.ahead_step;
        }
        ints s[TILE][2];
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) s[r][0] = s[r][1] = x[r].offset + (ints){0};
        const int groups = kind == INT8_RUNS ? span / 4 : 0;
        const int blocks = kind == INT4_RUNS ? span / BLOCK : 0;
#pragma GCC unroll 1
        for (int first = 0; first < groups; first += UNROLLED) {
            if (UNROLLED > 1) __builtin_prefetch((const char *)(x + rows) + 32 * first);
#pragma GCC unroll 2
            for (int n = first; n < first + UNROLLED; n++, w += 2) {
                prefetch(o.ahead, w, o.lead, 8 * LANES), o.ahead += 4 * o.ahead_step;
                add_word(rows, s, x, stored_bytes(w[0]), stored_bytes(w[1]), n);
            }
        }
#pragma GCC unroll 1
        for (int block = 0; block < blocks; block++) {
            words steps[2], zeros[2];
            for (int n = 0; n < 2; n++) {
                steps[n] = (words)step_of(scales[1 + n], block);
                zeros[n] = 0x80808080 - 0x08080808 * steps[n];
            }
#define BYTES(n, shift) stored_bytes(masked(w[n] >> shift, nibbles) * steps[n] + zeros[n])
#pragma GCC unroll 1
            for (int n = block * GROUPS; n < (block + 1) * GROUPS; n += 2, w += 2) {
                prefetch(o.ahead, w, o.lead, 8 * LANES), o.ahead += 8 * o.ahead_step;
                add_word(rows, s, x, BYTES(0, 0), BYTES(1, 0), n);
                add_word(rows, s, x, BYTES(0, 4), BYTES(1, 4), n + 1);
            }
#undef BYTES
        }
        floats low = (floats)(*scales << 16), high = high_halves(*scales);
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            __asm__("" : "+m"(sums[r]));  // or GCC moves the sums between two places on the stack
            floats one = __builtin_convertvector(widened(s[r][0], RUN_UNIT), floats);
            floats other = __builtin_convertvector(widened(s[r][1], RUN_UNIT), floats);
            sums[r][0] = add_product(sums[r][0], one, low * x[r].scale);
            sums[r][1] = add_product(sums[r][1], other, high * x[r].scale);
        }
    }
}

static void accumulate_runs(int kind, int rows, int run, Operands o, const Codes *x, Sums sums) {
#define CASE(n)                                                                \
    case n:                                                                    \
        if (n > TILE) break;                                                   \
        if (kind == INT8_RUNS) accumulate_tile(INT8_RUNS, n, run, o, x, sums); \
        else accumulate_tile(INT4_RUNS, n, run, o, x, sums);                   \
        break;
    switch (rows) { EACH_TILE_SIZE }
#undef CASE
}

// Without VNNI, products of nibbles are cheaper than those of bytes. So int4 keeps its nibbles, and
// its rotated inputs are quantised in blocks, as in quantised.h.
INLINE int takes_blocks(const Matrix *m) {
#ifdef ADDS_PAIRS
    if (m->kind == INT4_RUNS) return 1;
#endif
    return !m->input_scales;
}

INLINE void accumulate_steps(const int rows, int run, Operands o, const Block *x, Sums sums) {
    const words *w = (const words *)o.weights;
    for (int k = 0; k < o.inputs; k += run) {
        const words *scales = w;
        prefetch(o.ahead, w, o.lead, 3 * sizeof *w), w += 3;
        for (int block = 0; block < run / BLOCK; block++, w += GROUPS, x += rows) {
            ints s[TILE][2];
            sum_block(INT4, rows, w, x, o.ahead, o.lead, s), o.ahead += BLOCK * o.ahead_step;
            floats factors[] = {(floats)(*scales << 16), high_halves(*scales)};
            for (int n = 0; n < 2; n++)
                factors[n] *= __builtin_convertvector(step_of(scales[1 + n], block), floats);
            add_block(INT4, rows, s, x, factors[0], factors[1], sums);
        }
    }
}

static void accumulate_nibbles(int rows, int run, Operands o, const Block *x, Sums sums) {
#define CASE(n)                                              \
    case n:                                                  \
        if (n <= TILE) accumulate_steps(n, run, o, x, sums); \
        break;
    switch (rows) { EACH_TILE_SIZE }
#undef CASE
}
