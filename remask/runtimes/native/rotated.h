// Matrix products on rotated inputs. The exporter has given the weights the inverse rotation.
//
// A Hadamard rotation spreads an outlier over its whole run of inputs. So one scale can serve 256
// weights or activations as well as it serves 32 plain ones, and the inner loop is integer
// arithmetic alone. As in quantised.h, no bit of an output depends on the batch.
#pragma once
#include "quantised.h"

enum { LONGEST_RUN = 256, SMALLEST_ROTATION = 16 };

// One run of one token's activations. A tile of them is stored [run][token].
typedef struct {
    float scale;
    int32_t offset;  // cancels what was added to the weights to make them unsigned
    union {
        int8_t bytes[LONGEST_RUN];
        uint32_t words[LONGEST_RUN / 4];
    };
} Run;

// Writes `x * scales`, times Sylvester's Hadamard matrix of size `count`. The smallest rotations
// are plain products, since they would otherwise move values between the lanes of a vector.
INLINE void rotate(const float *x, const float *scales, const int count, float *restrict to) {
    float scaled[LONGEST_RUN];
    for (int at = 0; at < count; at++) scaled[at] = x[at] * scales[at];
    for (int first = 0; first < SMALLEST_ROTATION; first += LANES) {
        floats sums[LONGEST_RUN / SMALLEST_ROTATION] = {0};
#pragma GCC unroll 16
        for (int row = 0; row < SMALLEST_ROTATION; row++) {
            floats signs;
            for (int lane = 0; lane < LANES; lane++)
                signs[lane] = __builtin_parity(row & (first + lane)) ? -1 : 1;
            for (int n = 0; n < count / SMALLEST_ROTATION; n++)
                sums[n] += signs * scaled[n * SMALLEST_ROTATION + row];
        }
        for (int step = 1; step < count / SMALLEST_ROTATION; step *= 2) {
            for (int n = 0; n < count / SMALLEST_ROTATION; n++) {
                if (n & step) continue;
                floats one = sums[n], other = sums[n + step];
                sums[n] = one + other, sums[n + step] = one - other;
            }
        }
        for (int n = 0; n < count / SMALLEST_ROTATION; n++)
            store(to + n * SMALLEST_ROTATION + first, sums[n], LANES);
    }
}

static void rotate_run(const float *x, const float *scales, int run, float *to) {
    if (run == 256) rotate(x, scales, 256, to);
    else if (run == 128) rotate(x, scales, 128, to);
    else rotate(x, scales, 64, to);
}

INLINE void quantise_run(const float *x, const int count, Run *to) {
    float peak = peak_of(INT8, x, count), factor = peak > 1e-30f ? 127 / peak : 0;
    to->offset = -round_to_bytes(x, count, factor, to->bytes) * BYTE_OFFSET;
    to->scale = peak / 127;
}

// Rotates and quantises one run of activations.
static void prepare_run(const float *x, const float *scales, int run, Run *to) {
    float rotated[LONGEST_RUN];
    rotate_run(x, scales, run, rotated);
    if (run == 256) quantise_run(rotated, 256, to);
    else if (run == 128) quantise_run(rotated, 128, to);
    else quantise_run(rotated, 64, to);
}

// A run of a panel has a word of two bf16 scales for each lane, and then its weights. In int4, a
// word for each output comes between them, with a signed step for each block of the run. A weight
// is its nibble less 8, times that step, which fits a byte.
INLINE void accumulate_tile(const int kind, const int rows, int run, Operands o, const Run *x,
                            Sums sums) {
    static const uint32_t nibbles[] = {[0 ... LANES - 1] = 0x0f0f0f0f};
    const words *w = (const words *)o.weights;
    for (int k = 0; k < o.inputs; k += run, x += rows) {
        const words *scales = w;
        w += kind == INT4_RUNS ? 3 : 1;
        ints s[TILE][2];
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) s[r][0] = s[r][1] = x[r].offset + (ints){0};
        prefetch(o.ahead, scales, o.lead, (w - scales) * sizeof *w);
        o.ahead += (kind == INT4_RUNS ? 8 : 2) * o.ahead_step;
        const int groups = kind == INT8_RUNS ? run / 4 : 0;
        const int blocks = kind == INT4_RUNS ? run / BLOCK : 0;
#pragma GCC unroll 1
        for (int n = 0; n < groups; n++, w += 2) {
            prefetch(o.ahead, w, o.lead, 8 * LANES), o.ahead += 4 * o.ahead_step;
            EACH_ROW(dot_bytes, stored_bytes(w[0]), stored_bytes(w[1]), n);
        }
#pragma GCC unroll 1
        for (int block = 0; block < blocks; block++) {
            words steps[2], zeros[2];
            for (int n = 0; n < 2; n++) {
                steps[n] = (words)((ints)(scales[1 + n] << (24 - 8 * block)) >> 24);
                zeros[n] = 0x80808080 - 0x08080808 * steps[n];
            }
#define BYTES(n, shift) stored_bytes(masked(w[n] >> shift, nibbles) * steps[n] + zeros[n])
#pragma GCC unroll 1
            for (int n = block * GROUPS; n < (block + 1) * GROUPS; n += 2, w += 2) {
                prefetch(o.ahead, w, o.lead, 8 * LANES), o.ahead += 8 * o.ahead_step;
                EACH_ROW(dot_bytes, BYTES(0, 0), BYTES(1, 0), n);
                EACH_ROW(dot_bytes, BYTES(0, 4), BYTES(1, 4), n + 1);
            }
#undef BYTES
        }
        floats low = (floats)(*scales << 16), high = high_halves(*scales);
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            floats one = __builtin_convertvector(s[r][0], floats);
            floats other = __builtin_convertvector(s[r][1], floats);
            sums[r][0] = add_product(sums[r][0], one, low * x[r].scale);
            sums[r][1] = add_product(sums[r][1], other, high * x[r].scale);
        }
    }
}

static void accumulate_runs(int kind, int rows, int run, Operands o, const Run *x, Sums sums) {
#define CASE(n)                                                                \
    case n:                                                                    \
        if (n > TILE) break;                                                   \
        if (kind == INT8_RUNS) accumulate_tile(INT8_RUNS, n, run, o, x, sums); \
        else accumulate_tile(INT4_RUNS, n, run, o, x, sums);                   \
        break;
    switch (rows) { EACH_TILE_SIZE }
#undef CASE
}
