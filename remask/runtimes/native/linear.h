// The Linear operator: norm, matrix product, adapter, bias, activation and addition.
#pragma once
#include "checkpoint_formats.h"
#include "rotated.h"
#include "step.h"

typedef struct {
    const Pool *pool;
    const Linear *linear, *next;  // the weights of `next` are prefetched
    const uint8_t *gate;          // null where the adapter acts on no token
    const float *x, *add;
    float *y;
    int tokens;
    float *normed, *low;  // `low` is the input times the adapter's a
    Block *blocks;        // the quantised input, in blocks or in runs
} Product;

INLINE int panels(const Matrix *m) { return parts(m->outputs, PANEL); }

INLINE int is_adapted(const Product *job, int first, int count) {
    return job->gate && job->linear->a.data && memchr(job->gate + first, 1, count);
}

// The first token of tile `n`. Tokens are spread evenly over the tiles.
INLINE int tile_start(const Product *job, int n) {
    return job->tokens * n / parts(job->tokens, TILE);
}

// The blocks that have room for a token's inputs in either form.
INLINE int64_t blocks_for(int inputs) { return 2 * parts(inputs, BLOCK); }

INLINE void *blocks_of(const Product *job, int first) {
    const Matrix *w = &job->linear->weights;
    if (w->input_scales) return (Run *)job->blocks + (int64_t)first * (w->inputs / w->run);
    return job->blocks + (int64_t)first * parts(w->inputs, BLOCK);
}

// One token's norm, rotation and quantisation.
static void prepare(const void *argument, int token, int thread) {
    const Product *job = argument;
    const Linear *p = job->linear;
    const Matrix *w = &p->weights;
    int64_t size = w->inputs;
    const float *x = job->x + token * size;
    if (p->norm) {
        normalise(x, p->norm, size, p->eps, job->normed + token * size);
        x = job->normed + token * size;
    }
    if (!is_quantised(w->kind)) return;
    int tile = ((token + 1) * parts(job->tokens, TILE) - 1) / job->tokens;
    int first = tile_start(job, tile), count = tile_start(job, tile + 1) - first;
    void *to = blocks_of(job, first);
    if (!w->input_scales) return quantise(w->kind, x, size, (Block *)to + token - first, count);
    Run *run = (Run *)to + token - first;
    for (int at = 0; at < size; at += w->run, run += count)
        prepare_run(x + at, w->input_scales + at, w->run, run);
}

// A tile of tokens times the adapter's a.
static void prepare_adapter(const void *argument, int task, int thread) {
    const Product *job = argument;
    const Linear *p = job->linear;
    int first = tile_start(job, task), count = tile_start(job, task + 1) - first;
    int64_t size = p->weights.inputs, rank = p->a.outputs;
    const float *x = (p->norm ? job->normed : job->x) + first * size;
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

INLINE void store_outputs(const Product *job, int token, int column, floats outputs) {
    int64_t width = job->linear->width, at = token * width + column;
    floats addend = job->add ? load_some(job->add + at, width - column) : (floats){0};
    store(job->y + at, addend + outputs, width - column);
}

INLINE void finish(const Product *job, int token, int panel, floats *sums) {
    const Linear *p = job->linear;
    int at = panel * PANEL;
    if (p->bias) sums[0] += load(p->bias + at), sums[1] += load(p->bias + at + LANES);
    if (p->activation)
        return store_outputs(job, token, at / 2, gated(p->activation, sums[0], sums[1]));
    store_outputs(job, token, at, sums[0]);
    store_outputs(job, token, at + LANES, sums[1]);
}

// Multiplies every token by one panel, while it prefetches the panel `next` of `following`.
static void multiply_panel(const Product *job, int panel, const Matrix *following, int next) {
    const Linear *p = job->linear;
    const Matrix *w = &p->weights;
    int tiles = parts(job->tokens, TILE), rank = p->a.outputs;
    int outputs = p->activation ? LANES : PANEL;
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
        for (int r = 0; tiles > 1 && r < count; r++) {  // a prefill's outputs are not in the cache
            float *y = job->y + (int64_t)(first + r) * p->width + panel * outputs;
            for (int at = 0; at < outputs; at += 16) __builtin_prefetch(y + at, 1, 2);
        }
        if (w->input_scales)
            accumulate_runs(w->kind, count, w->run, o, blocks_of(job, first), sums);
        else if (is_quantised(w->kind))
            accumulate_quantised(w->kind, count, o, blocks_of(job, first), sums);
        else if (is_from_checkpoint(w->kind)) accumulate_codes(w, count, o, sums);
        else if (w->kind == MXFP4_CODES) accumulate_mxfp4(w, count, o, sums);
        else accumulate(w->kind, count, o, sums);
        if (is_adapted(job, first, count))
            accumulate(p->b.kind, count, operands(&p->b, panel, job->low + first * rank, rank),
                       sums);
        for (int r = 0; r < count; r++) finish(job, first + r, panel, sums[r]);
    }
}

static void multiply(const void *argument, int panel, int thread) {
    const Product *job = argument;
    const Matrix *w = &job->linear->weights, *following = w;
    int next = panel + 1;
    if (next >= share_start(job->pool, panels(w), thread + 1))
        following = &job->next->weights, next = share_start(job->pool, panels(following), thread);
    if (job->gate && job->next->a.data && !thread) {  // thread 0 will prepare the first tile
        int64_t lines = parts(job->next->a.panel_bytes / 64, parts(panels(w), job->pool->threads));
        for (int64_t line = panel * lines; line < (panel + 1) * lines; line++)
            __builtin_prefetch(job->next->a.data + 64 * line, 0, 2);
    }
    multiply_panel(job, panel, following, next);
}

// `squares` is null, or gets the sum of the squares of each input.
static int run_linear(const Step *step, const Linear *next, float *squares) {
    const Linear *p = &step->op->linear;
    int64_t rows = step->rows;
    int64_t sizes[] = {
        p->norm ? rows * p->weights.inputs * sizeof(float) : 0,
        rows * p->a.outputs * sizeof(float),
        rows * blocks_for(p->weights.inputs) * sizeof(Block),
    };
    void *at[3];
    if (!allocate(step->scratch, sizes, 3, at)) return 0;
    Product job = {step->pool, p, next, step->gate, step->x, step->y, step->out, rows};
    job.normed = at[0], job.low = at[1], job.blocks = at[2];
    if (p->norm || is_quantised(p->weights.kind)) run_all(step->pool, prepare, &job, rows);
    if (job.gate && p->a.data) run_all(step->pool, prepare_adapter, &job, parts(rows, TILE));
    const float *x = p->norm ? job.normed : job.x;
    for (int row = 0; squares && row < rows; row++, x += p->weights.inputs)
        for (int at = 0; at < p->weights.inputs; at++) squares[at] += x[at] * x[at];
    run_all(step->pool, multiply, &job, panels(&p->weights));
    return 1;
}
