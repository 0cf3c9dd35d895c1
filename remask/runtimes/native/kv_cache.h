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
        Run codes;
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

// Multiplies each of `rows` rows of weights on a page's slots by the scales of its int8 values.
INLINE void scale_by_values(const Attention *a, const char *values, const char *next,
                            float *weights, int64_t step, int rows) {
    __builtin_prefetch(next + PAGE_SIZE * a->size);
    for (int at = 0; at < PAGE_SIZE; at += LANES) {
        floats scales = from_fp16((const uint16_t *)(values + PAGE_SIZE * a->size) + at) / 127;
        for (int r = 0; r < rows; r++)
            store(weights + r * step + at, load(weights + r * step + at) * scales, LANES);
    }
}
