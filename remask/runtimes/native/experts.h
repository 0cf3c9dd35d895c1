// The Experts operator. Tokens are grouped by expert, so only chosen experts are read, each once.
#pragma once
#include "linear.h"

// A pick is one of a token's chosen experts, and has a row among the experts' inputs and outputs.
typedef struct {
    const Step *step;
    Block *blocks;
    float *shares;                    // by pick
    int32_t *ids, *rows;              // by pick
    float *inputs, *inner, *outputs;  // by row
    Product *jobs;                    // for each expert that has a row
    int job_count;
} Mixture;

// The index of the largest value. The first wins a tie.
static int best_of(const float *values, int count) {
    int best = 0;
    for (int n = 1; n < count; n++) best = values[n] > values[best] ? n : best;
    return best;
}

static void keep_best_groups(const Experts *r, float *ranks) {
    int size = r->count / r->groups;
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
    for (int n = 0; n < r->count; n++) ranks[n] = sums[n / size] > -INFINITY ? -1e30f : ranks[n];
}

static void route(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    const Experts *r = &job->step->op->experts;
    const float *logits = job->step->y + (int64_t)token * r->count;
    float scores[r->count], ranks[r->count], peak = logits[best_of(logits, r->count)], total = 0;
    for (int n = 0; n < r->count; n++)
        total += scores[n] = r->sigmoid ? 1 / (1 + expf(-logits[n])) : expf(logits[n] - peak);
    for (int n = 0; n < r->count; n++) {
        scores[n] /= r->sigmoid ? 1 : total;
        ranks[n] = scores[n] + (r->bias ? r->bias[n] : 0);
    }
    if (r->groups > 1) keep_best_groups(r, ranks);
    int32_t *ids = job->ids + token * r->chosen;
    total = 1e-20f;
    for (int n = 0; n < r->chosen; n++) {
        ids[n] = best_of(ranks, r->count);
        ranks[ids[n]] = -INFINITY, total += scores[ids[n]];
    }
    for (int n = 0; n < r->chosen; n++)
        job->shares[token * r->chosen + n] = scores[ids[n]] / (r->normalise ? total : 1) *
                                             r->scale * (r->gains ? r->gains[ids[n]] : 1);
}

// Give each pick its row, and each expert with rows a job for its gate_up.
static void group_by_expert(Mixture *job) {
    const Experts *r = &job->step->op->experts;
    int picks = job->step->rows * r->chosen, next[r->count];
    int64_t hidden = job->step->op->width, row = 0;
    memset(next, 0, sizeof next);
    for (int pick = 0; pick < picks; pick++) next[job->ids[pick]]++;
    job->job_count = 0;
    for (int n = 0; n < r->count; n++) {
        int count = next[n];
        next[n] = row;
        if (!count) continue;
        job->jobs[job->job_count++] = (Product){
            .linear = &r->mlps[2 * n],
            .x = job->inputs + row * hidden,
            .y = job->inner + row * r->width,
            .tokens = count,
            .blocks = job->blocks + row * blocks_for(greatest(hidden, r->width)),
        };
        row += count;
    }
    for (int pick = 0; pick < picks; pick++) job->rows[pick] = next[job->ids[pick]]++;
}

static void gather(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    int64_t hidden = job->step->op->width, chosen = job->step->op->experts.chosen;
    const float *x = job->step->x + token * hidden;
    for (int pick = token * chosen; pick < (token + 1) * chosen; pick++)
        memcpy(job->inputs + job->rows[pick] * hidden, x, hidden * sizeof(float));
}

static void prepare_expert(const void *argument, int task, int thread) {
    const Product *own = ((const Mixture *)argument)->jobs + task;
    for (int token = 0; token < own->tokens; token++) prepare(own, token, thread);
}

// The tasks are all experts' panels in turn, so a thread fetches ahead from one into the next.
static void multiply_expert(const void *argument, int task, int thread) {
    const Mixture *job = argument;
    int each = panels(&job->jobs->linear->weights);
    int next = least(task + 1, job->job_count * each - 1);
    multiply_panel(job->jobs + task / each, task % each,
                   &job->jobs[next / each].linear->weights, next % each);
}

static void run_jobs(Pool *pool, const Mixture *job) {
    int is_any_quantised = 0;
    for (int n = 0; n < job->job_count; n++)
        is_any_quantised |= is_quantised(job->jobs[n].linear->weights.kind);
    if (is_any_quantised) run_all(pool, prepare_expert, job, job->job_count);
    run_all(pool, multiply_expert, job, job->job_count * panels(&job->jobs->linear->weights));
}

// A token's picks are added in the order of their rank, so the sum does not depend on the batch.
static void combine(const void *argument, int token, int thread) {
    const Mixture *job = argument;
    int64_t hidden = job->step->op->width, chosen = job->step->op->experts.chosen;
    float *restrict y = job->step->out + token * hidden;
    memset(y, 0, hidden * sizeof(float));
    for (int pick = token * chosen; pick < (token + 1) * chosen; pick++) {
        const float *output = job->outputs + job->rows[pick] * hidden;
        for (int at = 0; at < hidden; at++) y[at] += job->shares[pick] * output[at];
    }
}

static int run_experts(const Step *step) {
    const Experts *r = &step->op->experts;
    int64_t hidden = step->op->width, picks = step->rows * r->chosen;
    int64_t sizes[] = {
        picks * blocks_for(greatest(hidden, r->width)) * sizeof(Block),
        picks * sizeof(float),
        picks * sizeof(int32_t),
        picks * sizeof(int32_t),
        picks * hidden * sizeof(float),
        picks * r->width * sizeof(float),
        picks * hidden * sizeof(float),
    };
    void *at[7];  // in the order of Mixture's fields
    if (!allocate(step->scratch, sizes, 7, at)) return 0;
    Product jobs[r->count];
    Mixture job = {step, at[0], at[1], at[2], at[3], at[4], at[5], at[6], jobs};
    run_all(step->pool, route, &job, step->rows);
    group_by_expert(&job);
    run_all(step->pool, gather, &job, step->rows);
    run_jobs(step->pool, &job);
    for (Product *own = jobs; own < jobs + job.job_count; own++) {  // from gate_up to down
        float *outputs = job.outputs + (own->x - job.inputs);
        own->linear++, own->x = own->y, own->y = outputs;
    }
    run_jobs(step->pool, &job);
    run_all(step->pool, combine, &job, step->rows);
    return 1;
}
