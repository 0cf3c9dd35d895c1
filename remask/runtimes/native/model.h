// What Python hands over. layout.py declares the same structures.
#pragma once
#include "products.h"

enum { PAGE_SIZE = 32 };  // slots; a whole number of panels

typedef struct {
    Matrix weights, a, b;      // y = W x, and where the adapter acts, + b a x
    const float *norm, *bias;  // of the input, and of the output; either may be null
    int64_t inner;             // in a gate_up, the number of gates
} Projection;

// The vectors have the graph's names, and are null where a model lacks them.
typedef struct {
    Projection qkv, out, gate_up, down;  // a panel of gate_up has LANES gates, and then their ups
    Projection router;
    const Projection *experts;  // each one's gate_up and down. Null in a dense layer
    const float *q_norm, *k_norm, *router_bias, *router_gains, *experts_norm;
    const float *attended_norm, *shared_norm, *routed_norm, *sum_norm, *output_gains;
    // This layer's part of page 0: [KV heads, PAGE_SIZE, head size rounded up to a panel].
    // Keys are packed as a Matrix is, with a slot for each output.
    char *keys, *values;
    const float *cos, *sin;       // with the last two fields: where they are not the model's
    int64_t window;               // the sliding window, or 0
    int64_t kv_heads, head_size;  // or 0
} Layer;

// As `Experts` in remask_export describes it.
typedef struct {
    int32_t experts, chosen, width, groups, chosen_groups, sigmoid, normalise;
    float scale;
} Router;

typedef struct {
    const Layer *layers;
    Projection head;
    const float *q_cos, *q_sin, *k_cos, *k_sin;
    int64_t page_bytes;  // from one page of the KV cache to the next
    int32_t layer_count, hidden, heads, kv_heads, head_size, mlp, rank;
    int32_t cache_kind;          // FP32 or FP16
    float eps, attention_scale;  // the second is 0 for the usual one
    int32_t gelu, value_norm;
    Router router;
    Projection conditioning[2];  // the gate_up and down of self-conditioning
} Model;

// Mostly the fields of ForwardBatch (remask/forward.py), which explains them.
typedef struct {
    float *x;  // the embeddings; the pass uses them as its residual stream
    const int64_t *positions, *window_ends, *slots, *sequence, *visible_until;
    const uint64_t *visible_bits;
    const uint8_t *gate;
    const int64_t *starts, *lengths, *block_tables, *logit_indices;
    float *logits;
    int32_t sequences, table_width, logit_rows;
    // For a draft head: the layers whose outputs are joined, a row for each token, in `features`.
    int32_t tap_count;
    const int64_t *taps;
    float *features;
    const float *conditioning;  // scaled as the embeddings are, or null
} Batch;
