// How keys and values lie in the pool. A page has a lane of keys and then one of values, and a lane
// has each KV head's PAGE_SIZE slots in turn. Keys are packed as a Matrix is, with a slot for each
// output. Values have a row for each slot.
//
// In int8 the keys are rotated, as INT8_RUNS are. A head's values are followed by each slot's
// largest magnitude, in fp16.
#pragma once
#include "rotated.h"

enum { PAGE_SIZE = 32 };  // slots; a whole number of panels

// A key and a query are multiplied by these before their rotation, so that no mean piles up.
#define SIGNS(a, b) a, b, a, a, b, b, b, a, b, a, a, a, a, b, b, a
static const float KEY_SIGNS[] = {
    SIGNS(1, -1), SIGNS(1, -1), SIGNS(1, -1), SIGNS(-1, 1),
    SIGNS(1, -1), SIGNS(-1, 1), SIGNS(1, -1), SIGNS(1, -1),
};
#undef SIGNS

INLINE int padded(int size) { return parts(size, PANEL) * PANEL; }

INLINE int run_of(int size) { return size % 128 ? 64 : 128; }

INLINE int value_bytes(const Cache *cache) {
    return cache->kind == INT8 ? 1 : cache->kind == FP16 ? 2 : 4;
}

// What one KV head's key takes, with its scales.
INLINE int slot_bytes(const Attention *a) {
    int scales = a->cache.kind == INT8 ? 2 * (a->size / run_of(a->size)) : 0;
    return padded(a->size) * value_bytes(&a->cache) + scales;
}

INLINE const int64_t *block_table(const Cache *cache, const Batch *batch, int64_t sequence) {
    return batch->block_tables + (cache->group * batch->sequences + sequence) * batch->table_width;
}

// Where a KV head's keys are in page 0.
INLINE char *keys_of(const Attention *a, int kv_head) {
    return a->cache.data + kv_head * PAGE_SIZE * slot_bytes(a);
}

// Writes `count` values to every `step`-th place of `to`, from place `first` on.
INLINE void store_in_cache(const Cache *cache, const float *x, int count, char *to, int first,
                           const int step) {
    if (cache->kind == FP16)
        for (int at = 0; at < count; at++) ((uint16_t *)to)[first + at * step] = to_fp16(x[at]);
    else
        for (int at = 0; at < count; at++) ((float *)to)[first + at * step] = x[at];
}

static void store_key(const Attention *a, const float *x, char *keys, int slot) {
    char *panel = keys + slot / PANEL * PANEL * slot_bytes(a);
    int output = slot % PANEL, run = run_of(a->size);
    if (a->cache.kind != INT8) return store_in_cache(&a->cache, x, a->size, panel, output, PANEL);
    for (int at = 0; at < a->size; at += run, panel += PANEL * (2 + run)) {
        float rotated[LONGEST_RUN];
        Codes codes;
        rotate_run(x + at, KEY_SIGNS, run, rotated);
        // The scale is rounded up to bf16. It also undoes the gain of the two rotations.
        union {
            float value;
            uint32_t bits;
        } scale = {largest_of(rotated, run) / 127 + 1e-30f};
        scale.bits = isnan(scale.value) ? 0x7fc00000 : (scale.bits + 0xffff) & 0xffff0000;
        round_to_bytes(rotated, run, 1 / scale.value, codes.bytes);
        scale.value /= run;
        ((uint16_t *)panel)[output % LANES * 2 + output / LANES] = scale.bits >> 16;
        for (int n = 0; n < run / 4; n++)
            ((uint32_t *)panel)[LANES + n * PANEL + output] = codes.words[n] ^ 0x80808080;
    }
}

static void store_value(const Attention *a, const float *x, char *values, int slot) {
    int size = a->size;
    if (a->cache.kind != INT8)
        return store_in_cache(&a->cache, x, size, values, slot * padded(size), 1);
    float peak = largest_of(x, size);
    round_to_bytes(x, size, peak > 1e-30f ? 127 / peak : 0, (int8_t *)values + slot * size);
    ((uint16_t *)(values + PAGE_SIZE * size))[slot] = to_fp16(peak);
}

// x86's bf16 dot product is two fp32 multiply-adds in turn, the high halves first. With the earlier
// slot in the high half, a sum is the same whichever slots share a pair, as a draft tree needs.
#if defined(HAS_BF16_DOT) && defined(__AVX512BF16__)
#define ADDS_BF16_IN_ORDER
#endif

// Multiplies each of `rows` rows of weights on a page's slots by the scales of its int8 values.
// With ADDS_BF16_IN_ORDER, the results go in pairs to the first half of each row.
INLINE void scale_by_values(const Attention *a, const char *values, const char *next,
                            float *weights, int64_t step, int rows) {
    const uint16_t *peaks = (const uint16_t *)(values + PAGE_SIZE * a->size);
    floats scales[PAGE_SIZE / LANES], scaled[PAGE_SIZE / LANES];
    __builtin_prefetch(next + PAGE_SIZE * a->size);
    for (int n = 0; n < PAGE_SIZE / LANES; n++) {  // a slot past the end may hold a NaN
        floats peak = from_fp16(peaks + n * LANES);
        scales[n] = choose((peak < INFINITY) & (peak > 0), peak * (1.0f / 127), splat(0));
    }
    for (int r = 0; r < rows; r++, weights += step) {
        for (int n = 0; n < PAGE_SIZE / LANES; n++)
            scaled[n] = load(weights + n * LANES) * scales[n];
#ifdef ADDS_BF16_IN_ORDER
        words pairs = (words)_mm512_cvtne2ps_pbh((__m512)scaled[1], (__m512)scaled[0]);
        *(words *)weights = pairs << 16 | pairs >> 16;
#else
        for (int n = 0; n < PAGE_SIZE / LANES; n++) store(weights + n * LANES, scaled[n], LANES);
#endif
    }
}

#ifdef ADDS_BF16_IN_ORDER
INLINE void mix_pairs(const int rows, Operands o, Sums sums) {
    Sums s;
    const uint32_t *weights = (const uint32_t *)o.x;
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) s[r][0] = sums[r][0], s[r][1] = sums[r][1];
    for (int slot = 0; slot < o.inputs; slot += 2, weights++) {
        const int8_t *one = (const int8_t *)o.weights + slot * o.weights_step;
        __builtin_prefetch(o.ahead + slot * o.ahead_step, 0, 2);
        words pairs[2];  // a byte's value is exact in bf16
        for (int n = 0; n < 2; n++, one += LANES)
            pairs[n] = (words)from_bytes(one) | (words)from_bytes(one + o.weights_step) >> 16;
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            words both = splat_word(weights[r * o.x_step]);
            for (int n = 0; n < 2; n++) s[r][n] = dot_bf16(s[r][n], pairs[n], both);
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) sums[r][0] = s[r][0], sums[r][1] = s[r][1];
}
#endif

// Adds the first `slots` of a page's values, times each row's `weights`, to `sums`: one entry for
// each panel of the head. It fetches the page `next` meanwhile. Slots are added in their order.
static void mix_values(const Attention *a, const char *values, const char *next, int slots,
                       float *weights, int64_t step, int rows, Sums *sums) {
    int kind = a->cache.kind, bytes = value_bytes(&a->cache), line = bytes * PANEL;
    if (kind == INT8) scale_by_values(a, values, next, weights, step, rows);
    for (int at = 0; at < a->size; at += PANEL, next += PAGE_SIZE * line) {
        int64_t a_slot = padded(a->size) * bytes;
        Operands o = {weights, step, values + at * bytes, a_slot, slots, next, line};
#ifdef ADDS_BF16_IN_ORDER
#define CASE(n)                            \
    case n:                                \
        mix_pairs(n, o, sums[at / PANEL]); \
        continue;
        if (kind == INT8) switch (rows) { EACH_TILE_SIZE }
#undef CASE
#endif
        accumulate(kind, rows, o, sums[at / PANEL]);
    }
}
