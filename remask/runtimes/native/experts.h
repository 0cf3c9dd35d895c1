// A layer's experts. Tokens are grouped by expert, so each chosen one is read once, and no other.
#pragma once
#include "projection.h"

// A pick is one of a token's chosen experts, and has a row among the experts' inputs and outputs.
typedef struct {
    Product product;  // for the whole batch
    const Layer *layer;
    float *x, *scores, *shares;
    int32_t *ids, *rows;              // by pick
    float *inputs, *inner, *outputs;  // by row
    float *shared, *routed;           // by token
    Product *jobs;                    // for each expert that has a row
    int job_count;
} Mixture;

// The largest, and of equals the first.
static int best_of(const float *values, int count) {
    int best = 0;
    for (int n = 1; n < count; n++) best = values[n] > values[best] ? n : best;
    return best;
}

static void keep_best_groups(const Router *r, float *ranks) {
    int size = r->experts / r->groups;
    float sums[r->groups];
    for (int group = 0; group < r->groups; group++) {
        float *own = ranks + group * size;
        int best = best_of(own, size);
        float first = own[best];
        own[best] = -INFINITY;
        sums[group] = first + own[best_of(own, size)];
        own[best] = first;
    }
    for (int n = 0; n < r->chosen_groups; n++) sums[best_of(sums, r->groups)] = -INFINITY;
    for (int n = 0; n < r->experts; n++) ranks[n] = sums[n / size] > -INFINITY ? -1e30f : ranks[n];
}

static void route(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    const Router *r = &job->product.model->router;
    const Layer *layer = job->layer;
    float *scores = job->scores + (int64_t)token * r->experts, ranks[r->experts], total = 0;
    float peak = scores[best_of(scores, r->experts)];
    for (int n = 0; n < r->experts; n++)
        total += scores[n] = r->sigmoid ? 1 / (1 + expf(-scores[n])) : expf(scores[n] - peak);
    for (int n = 0; n < r->experts; n++) {
        scores[n] /= r->sigmoid ? 1 : total;
        ranks[n] = scores[n] + (layer->router_bias ? layer->router_bias[n] : 0);
    }
    if (r->groups > 1) keep_best_groups(r, ranks);
    int32_t *ids = job->ids + token * r->chosen;
    total = 1e-20f;
    for (int n = 0; n < r->chosen; n++) {
        ids[n] = best_of(ranks, r->experts);
        ranks[ids[n]] = -INFINITY, total += scores[ids[n]];
    }
    for (int n = 0; n < r->chosen; n++)
        job->shares[token * r->chosen + n] =
            scores[ids[n]] / (r->normalise ? total : 1) * r->scale *
            (layer->router_gains ? layer->router_gains[ids[n]] : 1);
}

// Give each pick its row, and each expert with rows a job for its gate_up.
static void group_by_expert(Mixture *job) {
    const Model *m = job->product.model;
    const Router *r = &m->router;
    int picks = job->product.tokens * r->chosen, next[r->experts], row = 0;
    memset(next, 0, sizeof next);
    for (int pick = 0; pick < picks; pick++) next[job->ids[pick]]++;
    job->job_count = 0;
    for (int n = 0; n < r->experts; n++) {
        int count = next[n];
        next[n] = row;
        if (!count) continue;
        job->jobs[job->job_count++] = (Product){
            .model = m,
            .blocks =
                job->product.blocks + (int64_t)row * parts(greatest(m->hidden, r->width), BLOCK),
            .tokens = count,
            .projection = &job->layer->experts[2 * n],
            .x = job->inputs + (int64_t)row * m->hidden,
            .y = job->inner + (int64_t)row * r->width,
            .ending = GATED,
        };
        row += count;
    }
    for (int pick = 0; pick < picks; pick++) job->rows[pick] = next[job->ids[pick]]++;
}

static void gather(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    const Model *m = job->product.model;
    int64_t hidden = m->hidden;
    const int32_t *rows = job->rows + token * m->router.chosen;
    float *first = job->inputs + rows[0] * hidden;
    normalise(job->x + token * hidden, job->layer->experts_norm, hidden, m->eps, first);
    for (int n = 1; n < m->router.chosen; n++)
        memcpy(job->inputs + rows[n] * hidden, first, hidden * sizeof(float));
}

static void prepare_expert(const void *argument, int task, int thread) {
    const Product *own = ((const Mixture *)argument)->jobs + task;
    for (int tile = 0; tile < parts(own->tokens, TILE); tile++) prepare(own, tile, thread);
}

// The tasks are all experts' panels in turn, so a thread fetches ahead from one into the next.
static void multiply_expert(const void *argument, int task, int thread) {
    const Mixture *job = argument;
    int each = panels(&job->jobs->projection->weights);
    int next = least(task + 1, job->job_count * each - 1);
    multiply_panel(job->jobs + task / each, task % each,
                   &job->jobs[next / each].projection->weights, next % each);
}

static void run_jobs(Pool *pool, const Mixture *job) {
    int is_any_quantised = 0;
    for (int n = 0; n < job->job_count; n++)
        is_any_quantised |= is_quantised(job->jobs[n].projection->weights.kind);
    if (is_any_quantised) run_all(pool, prepare_expert, job, job->job_count);
    run_all(pool, multiply_expert, job, job->job_count * panels(&job->jobs->projection->weights));
}

// A token's picks are added in the order of their rank, so the sum does not depend on the batch.
static void combine(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    const Model *m = job->product.model;
    const Layer *layer = job->layer;
    int64_t hidden = m->hidden, pick = (int64_t)token * m->router.chosen;
    float *restrict y = job->routed + token * hidden, *shared = job->shared + token * hidden;
    memset(y, 0, hidden * sizeof(float));
    for (int n = 0; n < m->router.chosen; n++) {
        const float *output = job->outputs + job->rows[pick + n] * hidden;
        for (int at = 0; at < hidden; at++) y[at] += job->shares[pick + n] * output[at];
    }
    if (layer->routed_norm) normalise(y, layer->routed_norm, hidden, m->eps, y);
    if (layer->shared_norm) normalise(shared, layer->shared_norm, hidden, m->eps, shared);
    for (int at = 0; layer->down.weights.data && at < hidden; at++) y[at] += shared[at];
    if (layer->sum_norm) normalise(y, layer->sum_norm, hidden, m->eps, y);
    const uint8_t *gate = job->product.gate;
    float gain = layer->output_gains ? layer->output_gains[gate && gate[token]] : 1;
    float *x = job->x + token * hidden;
    for (int at = 0; at < hidden; at++) x[at] = (x[at] + y[at]) * gain;
}

// Add the layer's experts, and its shared one if it has one, to the residual stream.
static void mix_experts(Pool *pool, Mixture *job) {
    const Layer *layer = job->layer;
    int tokens = job->product.tokens, has_shared = layer->down.weights.data != NULL;
    project(pool, job->product, &layer->router, has_shared ? &layer->gate_up : &layer->router,
            job->x, job->scores, WRITE);
    run_all(pool, route, job, tokens);
    group_by_expert(job);
    if (has_shared) {
        project(pool, job->product, &layer->gate_up, &layer->down, job->x, job->inner, GATED);
        project(pool, job->product, &layer->down, job->jobs->projection, job->inner, job->shared,
                WRITE);
    }
    run_all(pool, gather, job, tokens);
    run_jobs(pool, job);
    for (Product *own = job->jobs; own < job->jobs + job->job_count; own++) {
        float *outputs = job->outputs + (own->x - job->inputs);
        own->projection++, own->x = own->y, own->y = outputs, own->ending = WRITE;
    }
    run_jobs(pool, job);
    run_all(pool, combine, job, tokens);
}
