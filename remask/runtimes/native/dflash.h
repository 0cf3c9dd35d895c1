// A DFlash head's context: the target's hidden states, as keys and values in the head's cache.
#pragma once
#include "projection.h"

// Copy the residual stream after `layer` to its columns of the batch's features, if it is tapped.
static void tap(const Model *m, const Batch *batch, int layer) {
    int64_t tokens = batch->starts[batch->sequences], hidden = m->hidden;
    for (int n = 0; n < batch->tap_count; n++)
        for (int64_t token = 0; batch->taps[n] == layer && token < tokens; token++)
            memcpy(batch->features + (token * batch->tap_count + n) * hidden,
                   batch->x + token * hidden, hidden * sizeof(float));
}

// `m` is the head, and the batch's `x` holds the target's features. The first projection is fc.
// The second has hidden_norm, and gives every layer's keys and values.
// Returns 0, or 1 if it ran out of memory.
int write_context(Pool *pool, const Model *m, const Batch *batch, const Projection *projections) {
    const Projection *fc = projections, *kv = projections + 1;
    int64_t tokens = batch->starts[batch->sequences];
    int64_t sizes[] = {
        tokens * parts(fc->weights.inputs, BLOCK) * sizeof(Block) / sizeof(float),
        tokens * m->hidden,
        tokens * m->hidden,
        tokens * kv->weights.outputs,
    };
    enum { BLOCKS, JOINED, NORMED, STACKED, BUFFERS };
    float *at[BUFFERS];
    if (!allocate(sizes, BUFFERS, at)) return 1;
    float *joined = at[JOINED], *stacked = at[STACKED];

    announce(pool, 1, 0);
    Product product = {.model = m,
                       .pool = pool,
                       .normed = at[NORMED],
                       .blocks = (Block *)at[BLOCKS],
                       .tokens = tokens};
    project(pool, product, fc, kv, batch->x, joined, WRITE);
    project(pool, product, kv, kv, joined, stacked, WRITE);
    // To `write_cache`, each layer's columns of `stacked` are a QKV projection with no queries.
    Model keys_only = *m;
    keys_only.heads = 0;
    for (int n = 0; n < m->layer_count; n++) {
        Layer layer = m->layers[n];
        layer.qkv = *kv;
        float *own = stacked + n * 2 * m->kv_heads * m->head_size;
        Attention job = {.model = &keys_only, .layer = &layer, .batch = batch, .qkv = own};
        run_all(pool, write_cache, &job, parts(tokens, TILE));
    }
    announce(pool, 0, 0);
    free(at[0]);
    return 0;
}
