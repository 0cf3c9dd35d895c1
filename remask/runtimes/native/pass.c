// One forward pass over a ragged batch, on a CPU. It computes what the ONNX graph does.
#include "attention.h"
#include "pool.h"

const int32_t lanes = LANES;

enum Ending { WRITE, ADD, SWIGLU };

typedef struct {
    const Model *model;
    const Pool *pool;
    const uint8_t *gate;  // null where the adapter acts on no token
    float *normed, *low;
    int tokens;
    const Projection *projection;
    const Projection *next;  // that of the job after this one
    const float *x;
    float *y;
    enum Ending ending;
} Product;

INLINE int panels(const Matrix *m) { return parts(m->outputs, PANEL); }

INLINE int is_adapted(const Product *job, int first, int count) {
    return job->gate && job->projection->a.data && memchr(job->gate + first, 1, count);
}

// For a tile of tokens: the norm, and the adapter's narrow half.
static void prepare(const void *argument, int task, int thread) {
    const Product *job = argument;
    const Projection *p = job->projection;
    int first = task * TILE, count = least(TILE, job->tokens - first), rank = job->model->rank;
    int64_t size = p->weights.inputs;
    for (int token = first; p->norm && token < first + count; token++)
        normalise(job->x + token * size, p->norm, size, job->model->eps,
                  job->normed + token * size);
    if (!job->gate || !p->a.data) return;
    float *low = job->low + first * rank;
    memset(low, 0, count * rank * sizeof(float));
    for (int panel = 0; panel < panels(&p->a) && is_adapted(job, first, count); panel++) {
        Sums sums = {0};
        Operands o = operands(&p->a, panel, (p->norm ? job->normed : job->x) + first * size, size);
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
    if (job->ending == SWIGLU) {
        int mlp = job->model->mlp;
        floats inner = sums[0] / (1 + exponential(-sums[0])) * sums[1];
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

// One panel, for every token. Meanwhile the thread's next panel is fetched.
static void multiply(const void *argument, int panel, int thread) {
    const Product *job = argument;
    const Projection *p = job->projection;
    const Matrix *w = &p->weights, *following = w;
    int next = panel + 1, tiles = parts(job->tokens, TILE), rank = job->model->rank;
    if (next >= share_start(job->pool, panels(w), thread + 1))
        following = &job->next->weights, next = share_start(job->pool, panels(following), thread);
    Operands o = operands(w, panel, NULL, w->inputs);
    o.ahead = panel_of(following, next);
    o.ahead_step = parts(least(following->panel_bytes, w->panel_bytes), tiles * w->inputs);
    if (job->gate && p->b.data)
        for (int at = 0; at < p->b.panel_bytes; at += 64)
            __builtin_prefetch(panel_of(&p->b, panel) + at);
    if (job->gate && job->next->a.data && !thread) {  // this thread will need that alone
        int64_t lines = parts(job->next->a.panel_bytes / 64, parts(panels(w), job->pool->threads));
        for (int64_t line = panel * lines; line < (panel + 1) * lines; line++)
            __builtin_prefetch(job->next->a.data + 64 * line, 0, 2);
    }
    for (int n = 0; n < tiles; n++, o.ahead += o.ahead_step * w->inputs) {
        int first = job->tokens * n / tiles, count = job->tokens * (n + 1) / tiles - first;
        Sums sums;
        memset(sums, 0, sizeof sums);
        o.x = (p->norm ? job->normed : job->x) + first * o.x_step;
        accumulate(w->kind, count, o, sums);
        if (is_adapted(job, first, count))
            accumulate(p->b.kind, count, operands(&p->b, panel, job->low + first * rank, rank),
                       sums);
        for (int r = 0; r < count; r++) finish(job, first + r, panel, sums[r]);
    }
}

static void project(Pool *pool, Product job, const Projection *p, const Projection *next,
                    const float *x, float *y, enum Ending ending) {
    job.projection = p, job.next = next, job.x = x, job.y = y, job.ending = ending;
    if (p->norm || job.gate) run_all(pool, prepare, &job, parts(job.tokens, TILE));
    run_all(pool, multiply, &job, panels(&p->weights));
}

// Returns 0, or 1 if it ran out of memory.
int run_pass(Pool *pool, const Model *m, const Batch *batch) {
    int64_t tokens = batch->starts[batch->sequences], hidden = m->hidden, longest = 0;
    int first_tasks[batch->sequences + 1], group = m->heads / m->kv_heads;
    first_tasks[0] = 0;
    for (int n = 0; n < batch->sequences; n++) {
        int count = batch->starts[n + 1] - batch->starts[n];
        first_tasks[n + 1] = first_tasks[n] + m->kv_heads * parts(count * group, TILE);
        longest = greatest(longest, batch->lengths[n]);
    }
    int64_t scratch = TILE * (m->head_size + longest + PANEL) + 32;
    int64_t most = greatest(tokens, batch->logit_rows);
    int64_t sizes[] = {
        tokens * hidden,
        most * hidden,
        tokens * m->layers->qkv.weights.outputs,
        tokens * m->heads * m->head_size,
        tokens * m->mlp,
        tokens * m->rank,
        pool->threads * scratch,
    };
    enum { X, NORMED, QKV, MIXED, INNER, LOW, SCRATCH, BUFFERS };
    int64_t starts[BUFFERS + 1] = {0};
    for (int n = 0; n < BUFFERS; n++) starts[n + 1] = starts[n] + (sizes[n] + 15) / 16 * 16;
    float *memory = aligned_alloc(64, starts[BUFFERS] * sizeof(float));
    if (!memory) return 1;
    float *x = memory + starts[X], *normed = memory + starts[NORMED],
          *inner = memory + starts[INNER];

    announce(pool, 1, 0);
    for (int token = 0; token < tokens; token++) {
        if (m->mask_embedding && batch->is_mask[token])
            memcpy(x + token * hidden, m->mask_embedding, hidden * sizeof(float));
        else unpack(&m->embedding, batch->input_ids[token], x + token * hidden);
    }
    const uint8_t *gate = memchr(batch->gate, 1, tokens) ? batch->gate : NULL;
    Product product = {m, pool, gate, normed, memory + starts[LOW], tokens};
    Attention attention = {m,
                           NULL,
                           batch,
                           first_tasks,
                           memory + starts[QKV],
                           memory + starts[MIXED],
                           memory + starts[SCRATCH],
                           scratch};
    for (const Layer *layer = m->layers; layer < m->layers + m->layer_count; layer++) {
        const Projection *next = layer + 1 < m->layers + m->layer_count ? &layer[1].qkv : &m->head;
        attention.layer = layer;
        project(pool, product, &layer->qkv, &layer->out, x, attention.qkv, WRITE);
        run_all(pool, write_cache, &attention, parts(tokens, TILE));
        run_all(pool, attend, &attention, first_tasks[batch->sequences]);
        project(pool, product, &layer->out, &layer->gate_up, attention.mixed, x, ADD);
        project(pool, product, &layer->gate_up, &layer->down, x, inner, SWIGLU);
        project(pool, product, &layer->down, next, inner, x, ADD);
    }
    for (int n = 0; n < batch->logit_rows; n++)
        memcpy(normed + n * hidden, x + batch->logit_indices[n] * hidden, hidden * sizeof(float));
    product.gate = NULL, product.tokens = batch->logit_rows;
    if (batch->logit_rows) project(pool, product, &m->head, &m->head, normed, batch->logits, WRITE);
    announce(pool, 0, 0);
    free(memory);
    return 0;
}
