// The Conv operator, which keeps its inputs in the same pages as Attention, and BlockConv.
#pragma once
#include "attention.h"

// Conv's lanes of a page are one array: [PAGE_SIZE, padded channels]. This is the row that holds
// the input `age` slots before a token's, or null if that is before the start of its sequence.
static char *conv_input(const Step *step, int token, int age) {
    const Cache *cache = &step->op->conv.cache;
    const Batch *batch = step->batch;
    int64_t sequence = batch->sequence[token];
    int64_t slot = batch->lengths[sequence] - batch->starts[sequence + 1] + token - age;
    if (slot < 0) return NULL;
    return cache->data + block_table(cache, batch, sequence)[slot / PAGE_SIZE] * cache->page_bytes +
           slot % PAGE_SIZE * padded(step->op->width) * value_bytes(cache);
}

static void write_conv_input(const void *argument, int token, int thread) {
    const Step *step = argument;
    int64_t width = step->op->width;
    char *row = conv_input(step, token, 0);
    store_in_cache(&step->op->conv.cache, step->x + token * width, width, row, 0, 1);
}

// Even a token's own input is read from the cache, so the result does not depend on chunking.
static void convolve(const void *argument, int token, int thread) {
    const Step *step = argument;
    const Conv *conv = &step->op->conv;
    int64_t width = step->op->width, taps = conv->cache.window;
    const void *rows[taps];
    for (int tap = 0; tap < taps; tap++) rows[tap] = conv_input(step, token, taps - 1 - tap);
    for (int at = 0; at < width; at += LANES) {
        floats sum = {0};
        for (int tap = 0; tap < taps; tap++) {
            if (!rows[tap]) continue;
            floats x = conv->cache.kind == FP16 ? from_fp16((const uint16_t *)rows[tap] + at)
                                                : load((const float *)rows[tap] + at);
            sum += x * load(conv->taps + tap * width + at);
        }
        store(step->out + token * width + at, sum, width - at);
    }
}

static void convolve_block(const void *argument, int token, int thread) {
    const Step *step = argument;
    const BlockConv *conv = &step->op->block_conv;
    int64_t width = step->op->width, size = width / conv->groups;
    int place = token - step->batch->starts[step->batch->sequence[token]];
    float *out = memset(step->out + token * width, 0, width * sizeof(float));
    for (int age = 0; age < conv->taps && age <= place; age++) {
        const float *x = step->x + (token - age) * width, *base = conv->base + age * width;
        const float *dynamic = step->y + ((int64_t)token * conv->taps + age) * conv->groups;
        for (int group = 0; group < conv->groups; group++)
            for (int at = group * size; at < (group + 1) * size; at++)
                out[at] += (base[at] + dynamic[group]) * x[at];
    }
}
