// What Python hands over. layout.py declares the same structures.
#pragma once
#include "products.h"

enum { PAGE_SIZE = 32 };  // slots; a whole number of panels

typedef struct {
    Matrix weights, a, b;      // y = W x, and where the adapter acts, + b a x
    const float *norm, *bias;  // of the input, and of the output; either may be null
} Projection;

typedef struct {
    Projection qkv, out, gate_up, down;  // a panel of gate_up has LANES gates, and then their ups
    const float *q_norm, *k_norm;
    // This layer's part of page 0: [KV heads, PAGE_SIZE, head size rounded up to a panel].
    // Keys are packed as a Matrix is, with a slot for each output.
    float *keys, *values;
    int64_t window;  // the sliding window, or 0
} Layer;

typedef struct {
    const Layer *layers;
    Matrix embedding;
    Projection head;
    const float *mask_embedding, *q_cos, *q_sin, *k_cos, *k_sin;
    int64_t page_floats;  // from one page of the KV cache to the next
    int32_t layer_count, hidden, heads, kv_heads, head_size, mlp, rank;
    float eps;
} Model;

// The fields of ForwardBatch (remask/forward.py), which explains them.
typedef struct {
    const int64_t *input_ids, *positions, *slots, *sequence, *visible_until;
    const uint64_t *visible_bits;
    const uint8_t *is_mask, *gate;
    const int64_t *starts, *lengths, *block_tables, *logit_indices;
    float *logits;
    int32_t sequences, table_width, logit_rows;
} Batch;
