// A projection of all of a batch's tokens: norm, product, adapter, and what follows the product.
#pragma once
#include "attention.h"
#include "checkpoint_formats.h"
#include "pool.h"
#include "quantised.h"

enum Ending { WRITE, ADD, GATED };

typedef struct {
    const Model *model;
    const Pool *pool;
    const uint8_t *gate;  // null where the adapter acts on no token
    float *normed, *low;
    Block *blocks;
    int tokens;
    const Projection *projection;
    const Projection *next;  // that of the job after this one
    const float *x;
    float *y;
    enum Ending ending;
} Product;

// One allocation for buffers of these sizes, in floats. It starts at the first of `buffers`.
static int allocate(const int64_t *sizes, int count, float **buffers) {
    int64_t starts[count + 1];
    starts[0] = 0;
    for (int n = 0; n < count; n++) starts[n + 1] = starts[n] + (sizes[n] + 15) / 16 * 16;
    float *memory = aligned_alloc(64, starts[count] * sizeof(float));
    for (int n = 0; memory && n < count; n++) buffers[n] = memory + starts[n];
    return memory != NULL;
}

INLINE int panels(const Matrix *m) { return parts(m->outputs, PANEL); }

INLINE int is_adapted(const Product *job, int first, int count) {
    return job->gate && job->projection->a.data && memchr(job->gate + first, 1, count);
}

// Tiles are of nearly one size. This is the first token of tile `n`.
INLINE int tile_start(const Product *job, int n) {
    return job->tokens * n / parts(job->tokens, TILE);
}

INLINE Block *blocks_of(const Product *job, int first) {
    return job->blocks + (int64_t)first * parts(job->projection->weights.inputs, BLOCK);
}

// For a tile of tokens: the norm, quantisation, and the adapter's narrow half.
static void prepare(const void *argument, int task, int thread) {
    const Product *job = argument;
    const Projection *p = job->projection;
    int first = tile_start(job, task), count = tile_start(job, task + 1) - first,
        rank = job->model->rank;
    int64_t size = p->weights.inputs;
    for (int token = first; p->norm && token < first + count; token++)
        normalise(job->x + token * size, p->norm, size, job->model->eps,
                  job->normed + token * size);
    const float *x = (p->norm ? job->normed : job->x) + first * size;
    for (int r = 0; is_quantised(p->weights.kind) && r < count; r++)
        quantise(p->weights.kind, x + r * size, size, blocks_of(job, first) + r, count);
    if (!job->gate || !p->a.data) return;
    float *low = job->low + first * rank;
    memset(low, 0, count * rank * sizeof(float));
    for (int panel = 0; panel < panels(&p->a) && is_adapted(job, first, count); panel++) {
        Sums sums = {0};
        Operands o = operands(&p->a, panel, x, size);
        o.ahead += 2048, o.ahead_step = o.weights_step;
        accumulate(p->a.kind, count, o, sums);
        for (int r = 0; r < count; r++) {
            size_t bytes = least(PANEL, rank - panel * PANEL) * sizeof(float);
            if (job->gate[first + r]) memcpy(low + r * rank + panel * PANEL, sums[r], bytes);
        }
    }
}

INLINE void finish(const Product *job, int token, int panel, floats *sums) {
    const Projection *p = job->projection;
    int outputs = p->weights.outputs, at = panel * PANEL;
    if (p->bias) sums[0] += load(p->bias + at), sums[1] += load(p->bias + at + LANES);
    if (job->ending == GATED) {
        int mlp = p->inner;
        floats x = sums[0], opening = x;
        // GELU's tanh form is x times the sigmoid of this cubic.
        if (job->model->gelu) opening = 1.59576912f * (x + 0.044715f * x * x * x);
        floats inner = x / (1 + exponential(-opening)) * sums[1];
        return store(job->y + (int64_t)token * mlp + at / 2, inner, mlp - at / 2);
    }
    for (int half = 0; half < 2; half++, at += LANES) {
        float *y = job->y + (int64_t)token * outputs + at;
        floats old = {0};
        if (job->ending == ADD && outputs - at >= LANES) old = load(y);
        else if (job->ending == ADD && outputs > at)
            memcpy(&old, y, (outputs - at) * sizeof(float));
        store(y, old + sums[half], outputs - at);
    }
}

// One panel, for every token. Meanwhile the panel `next` of `following` is fetched.
static void multiply_panel(const Product *job, int panel, const Matrix *following, int next) {
    const Projection *p = job->projection;
    const Matrix *w = &p->weights;
    int tiles = parts(job->tokens, TILE), rank = job->model->rank;
    Operands o = operands(w, panel, NULL, w->inputs);
    o.ahead = panel_of(following, next);
    o.ahead_step = parts(least(following->panel_bytes, w->panel_bytes), tiles * w->inputs);
    if (job->gate && p->b.data)
        for (int at = 0; at < p->b.panel_bytes; at += 64)
            __builtin_prefetch(panel_of(&p->b, panel) + at);
    for (int n = 0; n < tiles; n++, o.ahead += o.ahead_step * w->inputs) {
        int first = tile_start(job, n), count = tile_start(job, n + 1) - first;
        Sums sums;
        memset(sums, 0, sizeof sums);
        o.x = (p->norm ? job->normed : job->x) + first * o.x_step;
        if (is_quantised(w->kind))
            accumulate_quantised(w->kind, count, o, blocks_of(job, first), sums);
        else if (is_from_checkpoint(w->kind)) accumulate_codes(w, count, o, sums);
        else accumulate(w->kind, count, o, sums);
        if (is_adapted(job, first, count))
            accumulate(p->b.kind, count, operands(&p->b, panel, job->low + first * rank, rank),
                       sums);
        for (int r = 0; r < count; r++) finish(job, first + r, panel, sums[r]);
    }
}

static void multiply(const void *argument, int panel, int thread) {
    const Product *job = argument;
    const Matrix *w = &job->projection->weights, *following = w;
    int next = panel + 1;
    if (next >= share_start(job->pool, panels(w), thread + 1))
        following = &job->next->weights, next = share_start(job->pool, panels(following), thread);
    if (job->gate && job->next->a.data && !thread) {  // this thread will need that alone
        int64_t lines = parts(job->next->a.panel_bytes / 64, parts(panels(w), job->pool->threads));
        for (int64_t line = panel * lines; line < (panel + 1) * lines; line++)
            __builtin_prefetch(job->next->a.data + 64 * line, 0, 2);
    }
    multiply_panel(job, panel, following, next);
}

static void project(Pool *pool, Product job, const Projection *p, const Projection *next,
                    const float *x, float *y, enum Ending ending) {
    job.projection = p, job.next = next, job.x = x, job.y = y, job.ending = ending;
    if (p->norm || job.gate || is_quantised(p->weights.kind))
        run_all(pool, prepare, &job, parts(job.tokens, TILE));
    run_all(pool, multiply, &job, panels(&p->weights));
}
