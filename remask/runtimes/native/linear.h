// The Linear operator: norm, matrix product, low-rank changes, bias, activation and addition.
#pragma once
#include "checkpoint_formats.h"
#include "low_rank.h"
#include "rotated.h"

enum { LEAD_BYTES = 9 << 10 };  // enough to hide the memory's latency, and a small part of L1

typedef struct {
    const Pool *pool;
    const Linear *linear, *next;  // the weights of `next` are prefetched
    const float *x, *add;
    float *y;
    int tokens;
    float *normed, *low;  // `low` is the input times each token's a
    Block *blocks;        // the quantised input, in blocks or in spans
    Segment *segments;    // tile by tile
    int segment_count;
} Product;

INLINE int panels(const Matrix *m) { return parts(m->outputs, PANEL); }

// The first token of tile `n`. Tokens are spread evenly over the tiles.
INLINE int tile_start(const Product *job, int n) {
    return job->tokens * n / parts(job->tokens, TILE);
}

// The blocks that have room for a token's inputs in either form.
INLINE int64_t blocks_for(int inputs) { return 2 * parts(inputs, BLOCK); }

INLINE void *blocks_of(const Product *job, int first) {
    const Matrix *w = &job->linear->weights;
    if (!takes_blocks(w))
        return (Codes *)job->blocks + (int64_t)first * (w->inputs / span_of(w->run));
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
    Codes *span = (Codes *)to + token - first;
    for (int at = 0; at < size; at += w->run) {
        if (takes_blocks(w)) {
            float rotated[LONGEST_RUN];
            Block *blocks = (Block *)to + at / BLOCK * count + token - first;
            rotate_run(x + at, w->input_scales + at, w->run, rotated);
            quantise(INT4, rotated, w->run, blocks, count);
        } else {
            span = prepare_run(x + at, w->input_scales + at, w->run, span, count);
        }
    }
}

// A segment's tokens times some rows of its a.
static void prepare_low_rank(const void *argument, int task, int thread) {
    const Product *job = argument;
    int each = job->linear->low_width / RANKS_AT_ONCE, row = task % each * RANKS_AT_ONCE;
    const Segment *segment = job->segments + task / each;
    if (row < segment->factors->rank)
        reduce_segment(job->linear, segment, row, job->linear->norm ? job->normed : job->x,
                       job->low);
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
    int tiles = parts(job->tokens, TILE);
    int outputs = p->activation ? LANES : PANEL;
    Operands o = operands(w, panel, NULL, w->inputs);
    o.ahead = panel_of(following, next);
    o.ahead_step = parts(least(following->panel_bytes, w->panel_bytes), tiles * w->inputs);
    // Weights in a checkpoint's format are expanded first, and not read in place.
    o.lead = is_from_checkpoint(w->kind) || w->kind == MXFP4_CODES ? 0 : LEAD_BYTES;
    // One tile is bound by memory, and there a second stream only competes with the first.
    if (o.lead && tiles == 1)
        o.ahead_step = o.ahead == o.weights + w->panel_bytes ? 0 : parts(o.lead, w->inputs);
    const Segment *segment = job->segments, *end = segment + job->segment_count;
    for (const Segment *each = segment; each < end; each++)
        if (each == segment || each->factors != each[-1].factors)
            prefetch_band(each->factors, panel);
    for (int n = 0; n < tiles; n++, o.ahead += o.ahead_step * w->inputs) {
        int first = tile_start(job, n), count = tile_start(job, n + 1) - first;
        Sums sums;
        clear(sums);
        o.x = (p->norm ? job->normed : job->x) + first * o.x_step;
        for (int r = 0; r < count; r++) {  // logits and a prefill's outputs are not in the cache
            int64_t start = (int64_t)(first + r) * p->width + panel * outputs;
            for (int64_t at = start; at < start + outputs; at += 16) {
                __builtin_prefetch(job->y + at, 1, 2);
                if (job->add) __builtin_prefetch(job->add + at, 0, 2);
            }
        }
        if (!takes_blocks(w))
            accumulate_runs(w->kind, count, w->run, o, blocks_of(job, first), sums);
        else if (w->kind == INT4_RUNS)
            accumulate_nibbles(count, w->run, o, blocks_of(job, first), sums);
        else if (is_quantised(w->kind))
            accumulate_quantised(w->kind, count, o, blocks_of(job, first), sums);
        else if (is_from_checkpoint(w->kind)) accumulate_codes(w, count, o, sums);
        else if (w->kind == MXFP4_CODES) accumulate_mxfp4(w, count, o, sums);
        else accumulate(w->kind, count, o, sums);
        for (; segment < end && segment->tokens[0] < first + count; segment++)
            expand_segment(p, segment, panel, job->low, first, sums);
        for (int r = 0; r < count; r++) finish(job, first + r, panel, sums[r]);
    }
}

static void multiply(const void *argument, int panel, int thread) {
    const Product *job = argument;
    const Matrix *w = &job->linear->weights, *following = w;
    int next = panel + 1;
    if (next >= share_start(job->pool, panels(w), thread + 1))
        following = &job->next->weights, next = share_start(job->pool, panels(following), thread);
    multiply_panel(job, panel, following, next);
}

// `squares` is null, or gets the sum of the squares of each input.
static int run_linear(const Step *step, const Linear *next, float *squares) {
    const Linear *p = &step->op->linear;
    int64_t rows = step->rows;
    int64_t sizes[] = {
        p->norm ? rows * p->weights.inputs * sizeof(float) : 0,
        rows * p->low_width * sizeof(float),
        rows * blocks_for(p->weights.inputs) * sizeof(Block),
        2 * rows * sizeof(Segment),
    };
    void *at[4];
    if (!allocate(step->scratch, sizes, 4, at)) return 0;
    Product job = {step->pool, p, next, step->x, step->y, step->out, rows};
    job.normed = at[0], job.low = at[1], job.blocks = at[2], job.segments = at[3];
    Segment *end = job.segments;
    for (int n = 0; p->low_ranks && n < parts(rows, TILE); n++)
        end = find_segments(step, tile_start(&job, n), tile_start(&job, n + 1), end);
    job.segment_count = end - job.segments;
    if (p->norm || is_quantised(p->weights.kind)) run_all(step->pool, prepare, &job, rows);
    if (job.segment_count)
        run_all(step->pool, prepare_low_rank, &job,
                job.segment_count * (p->low_width / RANKS_AT_ONCE));
    const float *x = p->norm ? job.normed : job.x;
    for (int row = 0; squares && row < rows; row++, x += p->weights.inputs)
        for (int at = 0; at < p->weights.inputs; at++) squares[at] += x[at] * x[at];
    run_all(step->pool, multiply, &job, panels(&p->weights));
    return 1;
}
