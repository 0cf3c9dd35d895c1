// What Python hands over. layout.py declares the same structures.
#pragma once
#include "products.h"

typedef struct {
    Matrix weights, a, b;      // y = W x, and where the adapter acts, + b a x
    const float *norm, *bias;  // of the input, and of the output; either may be null
} Projection;

typedef struct {
    Projection qkv, out, gate_up, down;  // a panel of gate_up has LANES gates, and then their ups
    const float *q_norm, *k_norm;
    // [rows, KV heads, capacity, head size rounded up to a panel]. Keys are packed as a Matrix is.
    float *keys, *values;
} Layer;

typedef struct {
    const Layer *layers;
    Matrix embedding;
    Projection head;
    const float *mask_embedding, *q_cos, *q_sin, *k_cos, *k_sin;
    int32_t layer_count, hidden, heads, kv_heads, head_size, mlp, rank, capacity;
    float eps;
} Model;

// The graph's inputs, with the padding left out of all but the pattern.
typedef struct {
    const int64_t *ids, *positions, *read;
    const int64_t *firsts;  // [rows + 1]: where each row's tokens start among all
    const int64_t *write_index;
    const uint8_t *pattern, *is_mask, *gate;
    float *logits;
    int32_t first_row, rows, width, reads;
} Batch;
