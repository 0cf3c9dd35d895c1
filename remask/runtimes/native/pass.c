// One forward pass over a ragged batch, on a CPU. It computes what the ONNX graph does.
#include "dflash.h"
#include "projection.h"

const int32_t lanes = LANES;
#ifdef HAS_BF16_DOT
const int32_t has_bf16_dot = 1;
#else
const int32_t has_bf16_dot = 0;
#endif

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
    int widest = greatest(greatest(hidden, m->mlp), m->heads * m->head_size);
    int64_t sizes[] = {
        most * parts(widest, BLOCK) * sizeof(Block) / sizeof(float),
        most * hidden,
        tokens * m->layers->qkv.weights.outputs,
        tokens * m->heads * m->head_size,
        tokens * m->mlp,
        tokens * m->rank,
        pool->threads * scratch,
    };
    enum { BLOCKS, NORMED, QKV, MIXED, INNER, LOW, SCRATCH, BUFFERS };
    int64_t starts[BUFFERS + 1] = {0};
    for (int n = 0; n < BUFFERS; n++) starts[n + 1] = starts[n] + (sizes[n] + 15) / 16 * 16;
    float *memory = aligned_alloc(64, starts[BUFFERS] * sizeof(float));
    if (!memory) return 1;
    float *x = batch->x, *normed = memory + starts[NORMED], *inner = memory + starts[INNER];

    announce(pool, 1, 0);
    const uint8_t *gate = memchr(batch->gate, 1, tokens) ? batch->gate : NULL;
    Product product = {
        m, pool, gate, normed, memory + starts[LOW], (Block *)(memory + starts[BLOCKS]), tokens};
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
        tap(m, batch, layer - m->layers);
    }
    for (int n = 0; n < batch->logit_rows; n++)
        memcpy(normed + n * hidden, x + batch->logit_indices[n] * hidden, hidden * sizeof(float));
    product.gate = NULL, product.tokens = batch->logit_rows;
    if (batch->logit_rows) project(pool, product, &m->head, &m->head, normed, batch->logits, WRITE);
    announce(pool, 0, 0);
    free(memory);
    return 0;
}
