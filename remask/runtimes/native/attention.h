// Paged attention, a tile of queries at a time, so that its memory is linear in the context.
#pragma once
#include <math.h>

#include "model.h"

typedef struct {
    const Model *model;
    const Layer *layer;
    const Batch *batch;
    const int *first_tasks;  // for each sequence, and then the number of all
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
    if (gains)
        for (at = 0; at < size; at++) to[at] = x[at] * scale * gains[at];
    else
        for (at = 0; at < size; at++) to[at] = x[at] * scale;
}

static void rotate(float *restrict head, const float *cosines, const float *sines, int half) {
    for (int at = 0; at < half; at++) {
        float one = head[at], other = head[at + half];
        head[at] = one * cosines[at] - other * sines[at];
        head[at + half] = other * cosines[at] + one * sines[at];
    }
}

INLINE int padded_size(const Model *m) { return parts(m->head_size, PANEL) * PANEL; }

INLINE int cache_bytes(const Model *m) { return m->cache_kind == FP16 ? 2 : 4; }

// Where a KV head's keys in a page are, in bytes from `keys`, and likewise its values.
INLINE int64_t offset_in_cache(const Model *m, int64_t page, int kv_head) {
    return page * m->page_bytes + kv_head * PAGE_SIZE * padded_size(m) * cache_bytes(m);
}

// One head's key or value, into every `step`-th place from place `first` of `to`.
INLINE void store_head(const Model *m, const float *head, char *to, int first, const int step) {
    if (m->cache_kind == FP16)
        for (int at = 0; at < m->head_size; at++)
            ((uint16_t *)to)[first + at * step] = to_fp16(head[at]);
    else
        for (int at = 0; at < m->head_size; at++) ((float *)to)[first + at * step] = head[at];
}

// Rotate the queries and keys of a tile of tokens, and write their keys and values to the cache.
static void write_cache(const void *argument, int task, int thread) {
    const Attention *job = argument;
    const Model *m = job->model;
    const Batch *batch = job->batch;
    int size = m->head_size, half = size / 2, padded = padded_size(m);
    int end = least((task + 1) * TILE, batch->starts[batch->sequences]);
    for (int token = task * TILE; token < end; token++) {
        float *head = job->qkv + (int64_t)token * job->layer->qkv.weights.outputs;
        int64_t turn = batch->positions[token] * half, page = batch->slots[token] / PAGE_SIZE;
        int slot = batch->slots[token] % PAGE_SIZE;
        for (int n = 0; n < m->heads; n++, head += size) {
            if (job->layer->q_norm) normalise(head, job->layer->q_norm, size, m->eps, head);
            rotate(head, m->q_cos + turn, m->q_sin + turn, half);
        }
        for (int n = 0; n < m->kv_heads; n++, head += size) {
            if (job->layer->k_norm) normalise(head, job->layer->k_norm, size, m->eps, head);
            rotate(head, m->k_cos + turn, m->k_sin + turn, half);
            int64_t offset = offset_in_cache(m, page, n);
            int first_key = slot / PANEL * PANEL * padded + slot % PANEL;
            store_head(m, head, job->layer->keys + offset, first_key, PANEL);
            float *value = head + m->kv_heads * size;
            if (m->value_norm) normalise(value, NULL, size, m->eps, value);
            store_head(m, value, job->layer->values + offset, slot * padded, 1);
        }
    }
}

// The numerators of a softmax, in place.
static void exponentiate(float *scores, int count) {
    floats most = splat(-INFINITY);
    for (int at = 0; at < count; at += LANES)
        most = choose(load(scores + at) > most, load(scores + at), most);
    float peak = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) peak = most[lane] > peak ? most[lane] : peak;
    for (int at = 0; at < count; at += LANES)
        store(scores + at, exponential(load(scores + at) - peak), LANES);
}

// The slots that a token attends to. None is outside [from, end).
typedef struct {
    int from, until, end, last;  // bit i stands for the slot `last` - i
    uint64_t bits;
} Visible;

static Visible visible_to(const Attention *job, int64_t token) {
    const Batch *batch = job->batch;
    int64_t window = job->layer->window, position = batch->window_ends[token];
    Visible v = {.until = batch->visible_until[token], .bits = batch->visible_bits[token]};
    v.from = window && position >= window ? position + 1 - window : 0;
    v.last = batch->lengths[batch->sequence[token]] - 1;
    v.end = v.bits ? greatest(v.until, v.last + 1 - __builtin_ctzll(v.bits)) : v.until;
    return v;
}

INLINE int sees_by_bit(Visible v, int slot) {
    unsigned bit = v.last - slot;
    return bit < 64 && v.bits >> bit & 1;
}

// `scores` are those of the slots [begin, end).
static void mask_scores(float *scores, int begin, int end, Visible v) {
    for (int slot = begin; slot < least(v.from, end); slot++) scores[slot - begin] = -INFINITY;
    for (int slot = greatest(v.until, begin); slot < end; slot++)
        if (!sees_by_bit(v, slot)) scores[slot - begin] = -INFINITY;
}

// A lane sums every LANES-th visible slot. So a node of a tree gets the very total that it would
// get as plain text, wherever its ancestors lie.
static float total_weight(const float *weights, int begin, Visible v) {
    floats totals = {0};
    int slot = begin;
    for (; slot + LANES <= v.until; slot += LANES) totals += load(weights + slot - begin);
    for (int rank = slot; slot < v.end; slot++)
        if (slot < v.until || sees_by_bit(v, slot)) totals[rank++ % LANES] += weights[slot - begin];
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += totals[lane];
    return total;
}

// A tile is some of a sequence's queries that share a KV head: one token's, then the next's.
static void attend(const void *argument, int task, int thread) {
    const Attention *job = argument;
    const Model *m = job->model;
    const Batch *batch = job->batch;
    int sequence = 0;
    while (task >= job->first_tasks[sequence + 1]) sequence++;
    task -= job->first_tasks[sequence];
    int size = m->head_size, padded = padded_size(m), group = m->heads / m->kv_heads;
    int tokens = batch->starts[sequence + 1] - batch->starts[sequence];
    int tiles = parts(tokens * group, TILE), kv_head = task / tiles, first = task % tiles * TILE;
    int count = least(TILE, tokens * group - first), begin = INT32_MAX, end = 0;

    float *queries = job->scratch + thread * job->scratch_step, *scores = queries + TILE * size;
    float *mixed[TILE], totals[TILE], scale = m->attention_scale ?: 1 / sqrtf(size);
    Visible visible[TILE];
    for (int r = 0; r < count; r++) {
        int head = kv_head * group + (first + r) % group;
        int64_t token = batch->starts[sequence] + (first + r) / group;
        const float *query = job->qkv + token * job->layer->qkv.weights.outputs + head * size;
        for (int at = 0; at < size; at++) queries[r * size + at] = query[at] * scale;
        mixed[r] = job->mixed + (token * m->heads + head) * size;
        visible[r] = visible_to(job, token);
        begin = least(begin, visible[r].from), end = greatest(end, visible[r].end);
    }
    begin = least(begin, end) / PAGE_SIZE * PAGE_SIZE;
    int step = parts(end - begin, PANEL) * PANEL, last_page = (end - 1) / PAGE_SIZE;
    const int64_t *table = batch->block_tables + (int64_t)sequence * batch->table_width;
    const char *keys = job->layer->keys + offset_in_cache(m, 0, kv_head);
    const char *values = job->layer->values + offset_in_cache(m, 0, kv_head);
    int bytes = cache_bytes(m), line = bytes * PANEL;

    // Pages lie anywhere in the pool, so each is fetched while the one before it is used.
    for (int slot = begin; slot < end; slot += PANEL) {
        int page = slot / PAGE_SIZE, within = slot % PAGE_SIZE * padded * bytes;
        const char *panel = keys + table[page] * m->page_bytes + within;
        const char *next = page < last_page ? keys + table[page + 1] * m->page_bytes
                                            : values + table[begin / PAGE_SIZE] * m->page_bytes;
        Operands o = {queries, size, panel, line, size, next + within, line};
        Sums sums;
        memset(sums, 0, count * sizeof sums[0]);
        accumulate(m->cache_kind, count, o, sums);
        for (int r = 0; r < count; r++)
            memcpy(scores + r * step + slot - begin, sums[r], sizeof sums[r]);
    }
    for (int r = 0; r < count; r++) {
        mask_scores(scores + r * step, begin, begin + step, visible[r]);
        exponentiate(scores + r * step, step);
        totals[r] = total_weight(scores + r * step, begin, visible[r]);
    }
    Sums sums[padded / PANEL];
    memset(sums, 0, sizeof sums);
    for (int slot = begin; slot < end; slot += PAGE_SIZE) {
        const char *page = values + table[slot / PAGE_SIZE] * m->page_bytes;
        const char *next = values + table[least(slot / PAGE_SIZE + 1, last_page)] * m->page_bytes;
        for (int at = 0; at < size; at += PANEL) {
            Operands o = {scores + slot - begin,
                          step,
                          page + at * bytes,
                          padded * bytes,
                          least(PAGE_SIZE, end - slot),
                          next + at * PAGE_SIZE * bytes,
                          line};
            accumulate(m->cache_kind, count, o, sums[at / PANEL]);
        }
    }
    for (int at = 0; at < size; at += PANEL) {
        for (int r = 0; r < count; r++) {
            store(mixed[r] + at, sums[at / PANEL][r][0] / totals[r], size - at);
            store(mixed[r] + at + LANES, sums[at / PANEL][r][1] / totals[r], size - at - LANES);
        }
    }
}
