// One forward pass over a ragged batch, on a CPU. It computes what the ONNX graph does.
#include "dflash.h"
#include "experts.h"

const int32_t lanes = LANES;
#ifdef HAS_BF16_DOT
const int32_t has_bf16_dot = 1;
#else
const int32_t has_bf16_dot = 0;
#endif

// A model as one layer's attention sees it: with that layer's heads and rope.
static Model with_heads_of(const Model *m, const Layer *layer) {
    Model own = *m;
    if (layer->head_size) {
        own.kv_heads = layer->kv_heads, own.head_size = layer->head_size;
        own.q_cos = own.k_cos = layer->cos, own.q_sin = own.k_sin = layer->sin;
    }
    return own;
}

static void run_attention(Pool *pool, Attention job) {
    const Model m = with_heads_of(job.model, job.layer);
    const Batch *batch = job.batch;
    int first_tasks[batch->sequences + 1];
    first_tasks[0] = 0;
    for (int n = 0; n < batch->sequences; n++) {
        int queries = (batch->starts[n + 1] - batch->starts[n]) * (m.heads / m.kv_heads);
        first_tasks[n + 1] = first_tasks[n] + m.kv_heads * parts(queries, TILE);
    }
    job.model = &m, job.first_tasks = first_tasks;
    run_all(pool, write_cache, &job, parts(batch->starts[batch->sequences], TILE));
    run_all(pool, attend, &job, first_tasks[batch->sequences]);
}

// A block's output, which a layer norms before it joins the residual stream.
typedef struct {
    const Model *model;
    const float *gains;
    float *output, *x;
} NormedOutput;

static void add_normed(const void *argument, int token, int thread) {
    const NormedOutput *job = argument;
    const Model *m = job->model;
    float *y = job->output + (int64_t)token * m->hidden, *x = job->x + (int64_t)token * m->hidden;
    normalise(y, job->gains, m->hidden, m->eps, y);
    for (int at = 0; at < m->hidden; at++) x[at] += y[at];
}

// Add a projection of `input` to the residual stream, normed by `gains` if there are any.
static void add_output(Pool *pool, const Mixture *job, const Projection *p, const Projection *next,
                       const float *input, const float *gains) {
    project(pool, job->product, p, next, input, gains ? job->shared : job->x, gains ? WRITE : ADD);
    NormedOutput normed = {job->product.model, gains, job->shared, job->x};
    if (gains) run_all(pool, add_normed, &normed, job->product.tokens);
}

// Self-conditioning: a denoising token's embedding gets an MLP of the last pass's, and is normed.
static void condition(Pool *pool, Mixture *job, const Batch *batch) {
    const Model *m = job->product.model;
    int64_t hidden = m->hidden;
    project(pool, job->product, &m->conditioning[0], &m->conditioning[1], batch->conditioning,
            job->inner, GATED);
    project(pool, job->product, &m->conditioning[1], &m->layers->qkv, job->inner, job->shared,
            WRITE);
    for (int token = 0; token < job->product.tokens; token++) {
        float *x = job->x + token * hidden;
        for (int at = 0; batch->gate[token] && at < hidden; at++)
            x[at] += job->shared[token * hidden + at];
        if (batch->gate[token]) normalise(x, NULL, hidden, m->eps, x);
    }
}

// Returns 0, or 1 if it ran out of memory.
int run_pass(Pool *pool, const Model *m, const Batch *batch) {
    int64_t tokens = batch->starts[batch->sequences], hidden = m->hidden, longest = 0;
    for (int n = 0; n < batch->sequences; n++) longest = greatest(longest, batch->lengths[n]);
    int head_size = m->head_size, qkv = 0;
    for (const Layer *layer = m->layers; layer < m->layers + m->layer_count; layer++)
        head_size = greatest(head_size, layer->head_size),
        qkv = greatest(qkv, layer->qkv.weights.outputs);
    const Router *r = &m->router;
    int64_t scratch = TILE * (head_size + longest + PANEL) + 32, picks = tokens * r->chosen;
    int64_t most = greatest(tokens, batch->logit_rows);
    int widest = greatest(greatest(hidden, m->mlp), m->heads * head_size);
    int64_t blocks = most * parts(widest, BLOCK) + picks * parts(greatest(hidden, r->width), BLOCK);
    enum {
        BLOCKS,
        NORMED,
        QKV,
        MIXED,
        INNER,
        LOW,
        SCRATCH,
        SCORES,
        PICKS,
        INPUTS,
        OUTPUTS,
        SHARED,
        ROUTED,
        BUFFERS
    };
    int64_t sizes[BUFFERS] = {
        [BLOCKS] = blocks * sizeof(Block) / sizeof(float),
        [NORMED] = most * hidden,
        [QKV] = tokens * qkv,
        [MIXED] = tokens * m->heads * head_size,
        [INNER] = tokens * greatest(m->mlp, r->chosen * r->width),
        [LOW] = tokens * m->rank,
        [SCRATCH] = pool->threads * scratch,
        [SCORES] = tokens * r->experts,
        [PICKS] = 3 * picks,
        [INPUTS] = picks * hidden,
        [OUTPUTS] = picks * hidden,
        [SHARED] = tokens * hidden,
        [ROUTED] = picks ? tokens * hidden : 0,
    };
    float *at[BUFFERS], *x = batch->x;
    if (!allocate(sizes, BUFFERS, at)) return 1;

    announce(pool, 1, 0);
    const uint8_t *gate = memchr(batch->gate, 1, tokens) ? batch->gate : NULL;
    Product product = {m, pool, gate, at[NORMED], at[LOW], (Block *)at[BLOCKS], tokens};
    Attention attention = {m, NULL, batch, NULL, at[QKV], at[MIXED], at[SCRATCH], scratch};
    Product jobs[r->experts + 1];
    Mixture mixture = {
        .product = product,
        .x = x,
        .scores = at[SCORES],
        .shares = at[PICKS],
        .ids = (int32_t *)at[PICKS] + picks,
        .rows = (int32_t *)at[PICKS] + 2 * picks,
        .inputs = at[INPUTS],
        .inner = at[INNER],
        .outputs = at[OUTPUTS],
        .shared = at[SHARED],
        .routed = at[ROUTED],
        .jobs = jobs,
    };
    if (gate && batch->conditioning) condition(pool, &mixture, batch);
    for (const Layer *layer = m->layers; layer < m->layers + m->layer_count; layer++) {
        const Projection *next = layer + 1 < m->layers + m->layer_count ? &layer[1].qkv : &m->head;
        const Projection *after_out = layer->experts ? &layer->router : &layer->gate_up;
        attention.layer = mixture.layer = layer;
        project(pool, product, &layer->qkv, &layer->out, x, attention.qkv, WRITE);
        run_attention(pool, attention);
        add_output(pool, &mixture, &layer->out, after_out, attention.mixed, layer->attended_norm);
        if (layer->experts) {
            mix_experts(pool, &mixture);
        } else {
            project(pool, product, &layer->gate_up, &layer->down, x, at[INNER], GATED);
            add_output(pool, &mixture, &layer->down, next, at[INNER], layer->sum_norm);
        }
        tap(m, batch, layer - m->layers);
    }
    for (int n = 0; n < batch->logit_rows; n++)
        memcpy(at[NORMED] + n * hidden, x + batch->logit_indices[n] * hidden,
               hidden * sizeof(float));
    product.gate = NULL, product.tokens = batch->logit_rows;
    if (batch->logit_rows)
        project(pool, product, &m->head, &m->head, at[NORMED], batch->logits, WRITE);
    announce(pool, 0, 0);
    free(at[0]);
    return 0;
}
