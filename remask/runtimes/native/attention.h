// Attention over the cache, a tile of queries at a time, so that memory is linear in the context.
#pragma once
#include <math.h>

#include "model.h"

typedef struct {
    const Model *model;
    const Layer *layer;
    const Batch *batch;
    const int *row_of;       // for each token
    const int *first_tasks;  // for each row, and then the number of all
    float *qkv, *mixed, *scratch;
    int64_t scratch_step;  // for each thread
} Attention;

static void normalise(const float *x, const float *gains, int size, float eps, float *to) {
    floats squares = {0};
    float total = 0;
    int at = 0;
    for (; at + LANES <= size; at += LANES) squares += load(x + at) * load(x + at);
    for (; at < size; at++) total += x[at] * x[at];
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    float scale = 1 / sqrtf(total / size + eps);
    for (at = 0; at < size; at++) to[at] = x[at] * scale * gains[at];
}

static void rotate(float *restrict head, const float *cosines, const float *sines, int half) {
    for (int at = 0; at < half; at++) {
        float one = head[at], other = head[at + half];
        head[at] = one * cosines[at] - other * sines[at];
        head[at + half] = other * cosines[at] + one * sines[at];
    }
}

INLINE int padded_size(const Model *m) { return parts(m->head_size, PANEL) * PANEL; }

INLINE int64_t cache_of(const Attention *job, int row, int kv_head) {
    const Model *m = job->model;
    int64_t head = (int64_t)(job->batch->first_row + row) * m->kv_heads + kv_head;
    return head * m->capacity * padded_size(m);
}

// Rotate the queries and keys of a tile of tokens, and write their keys and values.
static void remember(const void *argument, int task, int thread) {
    const Attention *job = argument;
    const Model *m = job->model;
    const Batch *batch = job->batch;
    int size = m->head_size, half = size / 2, padded = padded_size(m);
    for (int token = task * TILE; token < least((task + 1) * TILE, batch->firsts[batch->rows]);
         token++) {
        float *head = job->qkv + (int64_t)token * job->layer->qkv.weights.outputs;
        int row = job->row_of[token];
        int64_t turn = batch->positions[token] * half;
        int64_t slot = batch->write_index[row] + token - batch->firsts[row];
        for (int n = 0; n < m->heads; n++, head += size) {
            if (job->layer->q_norm) normalise(head, job->layer->q_norm, size, m->eps, head);
            rotate(head, m->q_cos + turn, m->q_sin + turn, half);
        }
        for (int n = 0; n < m->kv_heads; n++, head += size) {
            if (job->layer->k_norm) normalise(head, job->layer->k_norm, size, m->eps, head);
            rotate(head, m->k_cos + turn, m->k_sin + turn, half);
            float *key = job->layer->keys + cache_of(job, row, n) + slot / PANEL * PANEL * padded;
            for (int at = 0; at < size; at++) key[at * PANEL + slot % PANEL] = head[at];
            float *value = job->layer->values + cache_of(job, row, n) + slot * padded;
            memcpy(value, head + m->kv_heads * size, size * sizeof(float));
        }
    }
}

// Turn scores into weights, and return their total. Lanes go by slot, so hidden slots change
// nothing.
static float soften(float *scores, int count) {
    floats most = splat(-INFINITY), totals = {0};
    for (int at = 0; at < count; at += LANES)
        most = choose(load(scores + at) > most, load(scores + at), most);
    float peak = -INFINITY, total = 0;
    for (int lane = 0; lane < LANES; lane++) peak = most[lane] > peak ? most[lane] : peak;
    for (int at = 0; at < count; at += LANES) {
        floats weights = exponential(load(scores + at) - peak);
        store(scores + at, weights, LANES);
        totals += weights;
    }
    for (int lane = 0; lane < LANES; lane++) total += totals[lane];
    return total;
}

// A tile is some of a row's queries that share a KV head: those of one token, then the next's.
static void attend(const void *argument, int task, int thread) {
    const Attention *job = argument;
    const Model *m = job->model;
    const Batch *batch = job->batch;
    int row = 0;
    while (task >= job->first_tasks[row + 1]) row++;
    task -= job->first_tasks[row];
    int size = m->head_size, padded = padded_size(m), group = m->heads / m->kv_heads;
    int tokens = batch->firsts[row + 1] - batch->firsts[row], start = batch->write_index[row];
    int tiles = parts(tokens * group, TILE), kv_head = task / tiles, first = task % tiles * TILE;
    int count = least(TILE, tokens * group - first), seen = 0;

    float *queries = job->scratch + thread * job->scratch_step, *scores = queries + TILE * size;
    float *mixed[TILE], totals[TILE], scale = 1 / sqrtf(size);
    const uint8_t *sees[TILE];
    for (int r = 0; r < count; r++) {
        int new = (first + r) / group, head = kv_head *group + (first + r) % group;
        int64_t token = batch->firsts[row] + new;
        const float *query = job->qkv + token * job->layer->qkv.weights.outputs + head * size;
        for (int at = 0; at < size; at++) queries[r * size + at] = query[at] * scale;
        mixed[r] = job->mixed + (token * m->heads + head) * size;
        sees[r] = batch->pattern + ((int64_t)row * batch->width + new) * batch->width;
        for (int at = tokens; at > seen; at--) seen = sees[r][at - 1] ? at : seen;
    }
    int slots = start + seen, step = parts(slots, PANEL) * PANEL;
    const float *keys = job->layer->keys + cache_of(job, row, kv_head);
    const float *values = job->layer->values + cache_of(job, row, kv_head);
    for (int64_t slot = 0; slot < slots; slot += PANEL) {
        Sums sums;
        memset(sums, 0, count * sizeof sums[0]);
        const char *panel = (const char *)(keys + slot * padded);
        const char *ahead = (const char *)(values + slot * padded);
        accumulate(FP32, count, (Operands){queries, size, panel, 4 * PANEL, size, ahead, 4 * PANEL},
                   sums);
        for (int r = 0; r < count; r++) memcpy(scores + r * step + slot, sums[r], sizeof sums[r]);
    }
    for (int r = 0; r < count; r++) {
        float *own = scores + (int64_t)r * step;
        for (int at = start; at < step; at++)
            own[at] = at < slots && sees[r][at - start] ? own[at] : -INFINITY;
        totals[r] = soften(own, step);
    }
    for (int at = 0; at < size; at += PANEL) {
        Sums sums;
        memset(sums, 0, count * sizeof sums[0]);
        const char *panel = (const char *)(values + at);
        accumulate(
            FP32, count,
            (Operands){scores, step, panel, 4 * padded, slots, panel + 64 * padded, 4 * padded},
            sums);
        for (int r = 0; r < count; r++) {
            store(mixed[r] + at, sums[r][0] / totals[r], size - at);
            store(mixed[r] + at + LANES, sums[r][1] / totals[r], size - at - LANES);
        }
    }
}
