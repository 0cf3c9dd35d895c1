// The GatedDelta operator. One routine takes both the logged positions and the new ones, a position
// at a time, so no result depends on how a text was cut into passes.
#pragma once
#include "attention.h"

typedef struct {
    const Step *step;
    float *scratch;
    int64_t scratch_step;  // from one thread's part to the next
} DeltaJob;

// One sequence's positions, from the source's start to the pass's end. They count from that start.
typedef struct {
    const Step *step;
    const GatedDelta *d;
    int first_token, replayed, fold, count, channels;
    const float *old_log;
    float *new_log;
} Span;

// Copies `width` columns of the span's inputs, and of the positions before it that the convolution
// reads, to `to` and to the new log. `column` is their place in a row of the log.
static void gather_inputs(const Span *s, int column, int width, float *to) {
    int before = s->d->taps - 1, gates = 2 * s->d->heads, is_gate = column >= s->channels;
    int64_t log_step = s->channels + gates, step = is_gate ? gates : s->channels;
    const float *given = is_gate ? s->step->y + column - s->channels : s->step->x + column;
    for (int row = 0; row < before + s->count; row++, to += padded(width)) {
        int token = row - before - s->replayed;
        const float *from = token < 0 ? s->old_log + row * log_step + column
                                      : given + (s->first_token + token) * step;
        memcpy(to, from, width * sizeof(float));
        memset(to + width, 0, (padded(width) - width) * sizeof(float));
        if (row >= s->fold)
            memcpy(s->new_log + (row - s->fold) * log_step + column, from, width * sizeof(float));
    }
}

// Leaves a row in `rows` for each position: its convolution and SiLU, scaled to `length` unless
// that is 0.
static void prepare_head(const Span *s, int column, int width, float length, float *rows) {
    gather_inputs(s, column, width, rows);
    int step = padded(width);
    for (int n = 0; n < s->count; n++, rows += step) {
        floats squares = {0};
        for (int at = 0; at < width; at += LANES) {
            floats sum = {0};
            for (int tap = 0; tap < s->d->taps; tap++)
                sum += load(rows + tap * step + at) *
                       load(s->d->weights + tap * s->channels + column + at);
            sum = activate(SILU, sum), squares += sum * sum;
            store(rows + at, sum, LANES);
        }
        if (!length) continue;
        float total = 0;
        for (int lane = 0; lane < LANES; lane++) total += squares[lane];
        float scale = length / sqrtf(total + 1e-6f);
        for (int at = 0; at < width; at++) rows[at] *= scale;
    }
}

typedef struct {
    const float *queries, *keys, *values, *alphas, *betas;
    float *out;  // the head's columns in the row of the first new position
} Head;

// Takes one panel of a head's matrix through the span. The panel stays in the first-level cache, as
// `own`. Each sweep over it also multiplies it by the next position's key.
static void step_panel(const Span *s, const Head *h, int column, const float *from, float *target,
                       float *own) {
    int size = s->d->key_size, key_step = padded(size), left = s->d->value_size - column;
    floats known[2] = {0};
    for (int at = 0; at < size; at++)
        for (int n = 0; n < 2; n++) {
            floats x = load(from + at * PANEL + n * LANES);
            known[n] = add_product(known[n], x, splat(h->keys[at]));
        }
    if (!s->fold) memcpy(target, from, size * PANEL * sizeof(float));
    for (int place = 0; place < s->count; place++) {
        const float *q = h->queries + place * key_step, *k = h->keys + place * key_step;
        const float *next = place + 1 < s->count ? k + key_step : k;
        const float *v = h->values + place * padded(s->d->value_size) + column;
        float *to = place + 1 == s->fold ? target : own;
        floats alpha = splat(h->alphas[place]), change[2], output[2] = {0};
        for (int n = 0; n < 2; n++) {
            change[n] = h->betas[place] * add_product(load(v + n * LANES), -alpha, known[n]);
            known[n] = splat(0);
        }
        for (int at = 0; at < size; at++) {
            floats key = splat(k[at]), query = splat(q[at]), next_key = splat(next[at]);
            for (int n = 0; n < 2; n++) {
                floats x = add_product(load(from + at * PANEL + n * LANES) * alpha, key, change[n]);
                store(to + at * PANEL + n * LANES, x, LANES);
                output[n] = add_product(output[n], x, query);
                known[n] = add_product(known[n], x, next_key);
            }
        }
        from = to;
        if (place < s->replayed) continue;
        float *out = h->out + (int64_t)(place - s->replayed) * s->step->op->width + column;
        for (int n = 0; n < 2; n++) store(out + n * LANES, output[n], left - n * LANES);
    }
}

// A task is one key head of one sequence, with the value heads that share it.
static void run_key_head(const void *argument, int task, int thread) {
    const DeltaJob *job = argument;
    const Step *step = job->step;
    const GatedDelta *d = &step->op->delta;
    int sequence = task / d->key_heads, key_head = task % d->key_heads;
    const StateUpdate *update = step->batch->state_updates + sequence;
    int first = step->batch->starts[sequence], tokens = step->batch->starts[sequence + 1] - first;
    int count = step->batch->lengths[sequence] - update->start, rows = count + d->taps - 1;
    int size = d->key_size, keys_width = d->key_heads * size, group = d->heads / d->key_heads;
    Span s = {step, d, first, count - tokens, update->fold - update->start, count};
    s.channels = 2 * keys_width + step->op->width;
    s.old_log = d->log + update->source * d->log_step;
    s.new_log = d->log + update->target * d->log_step;

    float *own = job->scratch + thread * job->scratch_step, *queries = own + size * PANEL;
    float *keys = queries + rows * padded(size), *values = keys + rows * padded(size);
    float *gates = values + rows * padded(d->value_size);
    float *alphas = gates + rows * PANEL, *betas = alphas + rows;
    prepare_head(&s, key_head * size, size, 1 / sqrtf(size), queries);
    prepare_head(&s, keys_width + key_head * size, size, 1, keys);
    for (int head = key_head * group; head < (key_head + 1) * group; head++) {
        const float *gate = gates + (d->taps - 1) * PANEL;
        gather_inputs(&s, s.channels + head, 1, gates);
        for (int n = 0; n < count; n++) betas[n] = 1 / (1 + expf(-gate[n * PANEL]));
        gather_inputs(&s, s.channels + d->heads + head, 1, gates);
        for (int n = 0; n < count; n++) {
            float a = gate[n * PANEL] + d->bias[head];
            float exponent = expf(d->rates[head]) * (a > 20 ? a : log1pf(expf(a)));
            alphas[n] = exponent > 40 ? 0 : expf(-exponent);  // subnormal numbers are slow
        }
        prepare_head(&s, 2 * keys_width + head * d->value_size, d->value_size, 0, values);
        float *out = step->out + (int64_t)first * step->op->width + head * d->value_size;
        Head h = {queries, keys, values, alphas, betas, out};
        for (int column = 0; column < d->value_size; column += PANEL) {
            float *panel = d->matrices + (head * padded(d->value_size) + column) * size;
            step_panel(&s, &h, column, panel + update->source * d->matrices_step,
                       panel + update->target * d->matrices_step, own);
        }
    }
}

static int run_gated_delta(const Step *step) {
    const GatedDelta *d = &step->op->delta;
    const Batch *batch = step->batch;
    int rows = 0;
    for (int n = 0; n < batch->sequences; n++)
        rows = greatest(rows, batch->lengths[n] - batch->state_updates[n].start + d->taps - 1);
    int64_t a_row = 2 * padded(d->key_size) + padded(d->value_size) + 2 * PANEL;
    int64_t each = d->key_size * PANEL + rows * a_row;
    int64_t size = step->pool->threads * each * sizeof(float);
    void *scratch;
    if (!allocate(step->scratch, &size, 1, &scratch)) return 0;
    DeltaJob job = {step, scratch, each};
    run_all(step->pool, run_key_head, &job, batch->sequences * d->key_heads);
    return 1;
}
