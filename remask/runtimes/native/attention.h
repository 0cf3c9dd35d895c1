// The Attention operator. It takes a tile of queries at a time, so its memory is linear in the
// context.
#pragma once
#include "kv_cache.h"
#include "step.h"

enum { SHORT_KEYS_BYTES = 160 << 10 };  // L2 holds this much several times over

typedef struct {
    const Step *step;
    const int *first_tasks;  // for each sequence, and then the number of all tasks
    float *scratch;
    int64_t scratch_step;  // from one thread's part to the next
} AttentionJob;

// A token's row of the input: its queries, keys and values.
INLINE const float *qkv_of(const Step *step, int64_t token) {
    const Attention *a = &step->op->attention;
    return step->x + token * (a->heads + (a->is_shared ? 0 : 2 * a->kv_heads)) * a->size;
}

static void norm_and_rotate(const Step *step, int64_t token, const float *head, const float *gains,
                            const float *cosines, const float *sines, float *restrict to) {
    const Attention *a = &step->op->attention;
    const int64_t *shifts = step->batch->rope_shifts;
    int half = a->size / 2;
    float shifted[2][half];
    cosines += step->batch->positions[token] * half, sines += step->batch->positions[token] * half;
    if (shifts && a->rope_axes) {
        for (int at = 0; at < half; at++) {
            int64_t from = shifts[3 * token + a->rope_axes[at]] * half + at;
            shifted[0][at] = cosines[from], shifted[1][at] = sines[from];
        }
        cosines = shifted[0], sines = shifted[1];
    }
    if (gains) normalise(head, gains, a->size, a->eps, to);
    else memcpy(to, head, a->size * sizeof(float));
    for (int at = 0; at < half; at++) {
        float one = to[at], other = to[at + half];
        to[at] = one * cosines[at] - other * sines[at];
        to[at + half] = other * cosines[at] + one * sines[at];
    }
}

// Writes one KV head's keys and values for a tile of tokens. Tasks go head by head, as `attend`'s
// do, so a thread mostly reads what it has written itself.
static void write_cache(const void *argument, int task, int thread) {
    const Step *step = argument;
    const Attention *a = &step->op->attention;
    const int64_t *slots = step->batch->slots + a->cache.group * step->rows;
    int size = a->size, tiles = parts(step->rows, TILE);
    int n = task / tiles, first = task % tiles * TILE;
    float head[size];
    for (int token = first; token < least(first + TILE, step->rows); token++) {
        const float *key = qkv_of(step, token) + (a->heads + n) * size;
        const float *value = key + a->kv_heads * size;
        char *keys = keys_of(a, n) + slots[token] / PAGE_SIZE * a->cache.page_bytes;
        norm_and_rotate(step, token, key, a->k_norm, a->k_cos, a->k_sin, head);
        store_key(a, head, keys, slots[token] % PAGE_SIZE);
        if (a->value_norm) normalise(value, NULL, size, a->eps, head), value = head;
        store_value(a, value, keys + a->cache.lane_bytes, slots[token] % PAGE_SIZE);
    }
}

// The numerators of a softmax, in place. Returns the peak, which is at least `sink`. Scores from an
// int8 cache are too coarse to need all of fp32's precision.
INLINE float exponentiate(float *scores, int count, float sink, int is_coarse) {
    floats most[2] = {splat(sink), splat(sink)};
    for (int at = 0; at < count; at += PANEL)
        for (int n = 0; n < 2; n++) most[n] = larger(load(scores + at + n * LANES), most[n]);
    floats both = larger(most[0], most[1]);
    float peak = sink;
    for (int lane = 0; lane < LANES; lane++) peak = both[lane] > peak ? both[lane] : peak;
    for (int at = 0; is_coarse && at < count; at += LANES)
        store(scores + at, coarse_exponential(load(scores + at) - peak), LANES);
    for (int at = 0; !is_coarse && at < count; at += LANES)
        store(scores + at, exponential(load(scores + at) - peak), LANES);
    return peak;
}

// The slots that a token attends to. None is outside [from, end).
typedef struct {
    int from, until, end, last;  // bit i stands for the slot `last` - i
    uint64_t bits;
} Visible;

static Visible visible_to(const Batch *batch, int64_t token, const Attention *a) {
    int64_t position = batch->window_ends[token], window = a->cache.window;
    Visible v = {.until = batch->visible_until[token], .bits = batch->visible_bits[token]};
    v.from = window && position >= window ? position + 1 - window : 0;
    if (a->skips_first) v.from = least(position, 1);
    if (a->is_causal) v.until = least(v.until, position + 1);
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

// A softmax's denominator. Each lane sums every LANES-th visible slot, so a node of a draft tree
// gets the same total to the bit as it would in plain text, whichever slots its ancestors have.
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

// A task is a tile of one sequence's queries that share a KV head, token by token.
static void attend(const void *argument, int task, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = &job->step->op->attention;
    const Batch *batch = job->step->batch;
    int sequence = 0;
    while (task >= job->first_tasks[sequence + 1]) sequence++;
    task -= job->first_tasks[sequence];
    int size = a->size, width = padded(size), group = a->heads / a->kv_heads;
    int tokens = batch->starts[sequence + 1] - batch->starts[sequence];
    int tiles = parts(tokens * group, TILE), kv_head = task / tiles, first = task % tiles * TILE;
    int count = least(TILE, tokens * group - first), begin = INT32_MAX, end = 0;

    float *queries = job->scratch + thread * job->scratch_step, *scores = queries + TILE * size;
    float *mixed[TILE], totals[TILE], scale = 1 / a->divisor;
    int is_int8 = a->cache.kind == INT8, run = run_of(size);
    Codes spans[is_int8 ? size / run * TILE : 1];
    Visible visible[TILE];
    for (int r = 0; r < count; r++) {
        int head = kv_head * group + (first + r) % group;
        int64_t token = batch->starts[sequence] + (first + r) / group;
        norm_and_rotate(job->step, token, qkv_of(job->step, token) + head * size, a->q_norm,
                        a->q_cos, a->q_sin, queries + r * size);
        for (int at = 0; at < size; at++) queries[r * size + at] *= scale;
        for (int at = 0; is_int8 && at < size; at += run)
            prepare_run(queries + r * size + at, KEY_SIGNS, run, spans + at / run * count + r, 1);
        mixed[r] = job->step->out + (token * a->heads + head) * size;
        visible[r] = visible_to(batch, token, a);
        begin = least(begin, visible[r].from), end = greatest(end, visible[r].end);
    }
    begin = least(begin, end) / PAGE_SIZE * PAGE_SIZE;
    int step = parts(end - begin, PAGE_SIZE) * PAGE_SIZE, last_page = (end - 1) / PAGE_SIZE;
    const int64_t *table = block_table(&a->cache, batch, sequence);
    const char *keys = keys_of(a, kv_head), *values = keys + a->cache.lane_bytes;
    int64_t page_bytes = a->cache.page_bytes;
    int line = value_bytes(&a->cache) * PANEL;

    // Pages lie anywhere in the pool, so each is fetched while the one before it is used. In a
    // short context there is room to fetch further ahead: the values, and then the next head's
    // keys.
    int is_short = (end - begin) * slot_bytes(a) <= SHORT_KEYS_BYTES;
    const char *next_keys = keys_of(a, least(kv_head + 1, a->kv_heads - 1));
    for (int slot = begin; slot < end; slot += PANEL) {
        int page = slot / PAGE_SIZE, within = slot % PAGE_SIZE * slot_bytes(a);
        const char *panel = keys + table[page] * page_bytes + within;
        const char *next = is_short           ? values + table[page] * page_bytes
                           : page < last_page ? keys + table[page + 1] * page_bytes
                                              : values + table[begin / PAGE_SIZE] * page_bytes;
        Operands o = {queries, size, panel, line, size, next + within, line};
        Sums sums;
        clear(sums);
        if (is_int8) accumulate_runs(INT8_RUNS, count, run, o, spans, sums);
        else accumulate(a->cache.kind, count, o, sums);
        for (int r = 0; r < count; r++)
            for (int n = 0; n < 2; n++)
                store(scores + r * step + slot - begin + n * LANES, sums[r][n], LANES);
    }
    for (int r = 0; r < count; r++) {
        mask_scores(scores + r * step, begin, begin + step, visible[r]);
        float sink = a->sinks ? a->sinks[kv_head * group + (first + r) % group] : -INFINITY;
        float peak = exponentiate(scores + r * step, step, sink, is_int8);
        totals[r] = total_weight(scores + r * step, begin, visible[r]);
        if (a->sinks) totals[r] += expf(sink - peak);
    }
    Sums sums[width / PANEL];
    memset(sums, 0, sizeof sums);
    for (int slot = begin; slot < end; slot += PAGE_SIZE) {
        const char *page = values + table[slot / PAGE_SIZE] * page_bytes;
        const char *next =
            is_short ? next_keys + (page - values)
                     : values + table[least(slot / PAGE_SIZE + 1, last_page)] * page_bytes;
        int slots = least(PAGE_SIZE, end - slot);
        mix_values(a, page, next, slots, scores + slot - begin, step, count, sums);
    }
    for (int at = 0; at < size; at += PANEL) {
        for (int r = 0; r < count; r++) {
            store(mixed[r] + at, sums[at / PANEL][r][0] / totals[r], size - at);
            store(mixed[r] + at + LANES, sums[at / PANEL][r][1] / totals[r], size - at - LANES);
        }
    }
}

static int run_attention(const Step *step) {
    const Attention *a = &step->op->attention;
    const Batch *batch = step->batch;
    if (!a->is_shared)
        run_all(step->pool, write_cache, step, a->kv_heads * parts(step->rows, TILE));
    if (!a->heads) return 1;
    int first_tasks[batch->sequences + 1], longest = 0;
    first_tasks[0] = 0;
    for (int n = 0; n < batch->sequences; n++) {
        int queries = (batch->starts[n + 1] - batch->starts[n]) * (a->heads / a->kv_heads);
        first_tasks[n + 1] = first_tasks[n] + a->kv_heads * parts(queries, TILE);
        longest = greatest(longest, batch->lengths[n]);
    }
    int64_t each = TILE * (a->size + longest + PAGE_SIZE) + 32;  // a tile's queries and scores
    int64_t size = step->pool->threads * each * sizeof(float);
    void *scratch;
    if (!allocate(step->scratch, &size, 1, &scratch)) return 0;
    AttentionJob job = {step, first_tasks, scratch, each};
    run_all(step->pool, attend, &job, first_tasks[batch->sequences]);
    return 1;
}
