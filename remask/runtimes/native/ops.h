// The library's interface: the operators of remask/program/ops.py, which defines what they compute.
// Python reads these declarations with cffi, so they can't use macros or other headers' types.
#pragma once
#include <stdint.h>

// How a matrix is stored, by the file that multiplies it.
enum {
    FP32,
    BF16,
    FP16,  // products.h
    INT8,
    INT4,
    BF16_PAIRS,  // quantised.h
    FP8_CODES,
    NIBBLE_CODES,
    MXFP4_CODES,  // checkpoint_formats.h
    INT8_RUNS,
    INT4_RUNS  // rotated.h
};

// Outputs go in panels of PANEL, and a panel has them side by side for each input in turn.
// In bf16 a word holds outputs i and i + LANES.
typedef struct {
    const char *data;  // null where the operator has no such matrix
    int64_t panel_bytes;
    int32_t kind, inputs, outputs;
    int32_t group_count;    // scales for each output, in a quantised checkpoint's own format
    const int32_t *groups;  // which of those scales each input takes
    int32_t fp16_scales;    // in INT8 and INT4 from a GGUF file. Others have bf16 scales
    // Unless it is null, the inputs are multiplied by this, and each `run` of them is rotated.
    const float *input_scales;
    int32_t run;
} Matrix;

typedef enum { NO_ACTIVATION, SILU, GELU, SIGMOID, CLAMPED } Activation;

// The outputs of one vector take only `count` of a LowRank's columns, from `first` on. So a fused
// matrix's b is stored without the zeros between its parts.
typedef struct {
    int32_t first, count, start;  // `start` counts the vectors of b before it
    float scale;
} Band;

// Adds b a x. For each 8 of its rows, a has their first vectors, then their second, and so on.
typedef struct {
    const int16_t *a, *b;
    const Band *bands;
    int32_t rank;  // a rank of 0 adds nothing
} LowRank;

typedef struct {
    Matrix weights;
    // Null, or the adapter's and then each LoRA's. Their a x fit `low_width` values together.
    const LowRank *low_ranks;
    int32_t low_width;
    const float *norm, *bias;  // either may be null
    Activation activation;     // with one, a panel has LANES gates and then their ups
    int32_t width;             // of the output
    float eps;
} Linear;

// One layer's part of the paged cache.
typedef struct {
    char *data;  // its first lane in page 0
    int64_t page_bytes, lane_bytes;
    int32_t kind;    // FP32, FP16 or INT8
    int32_t group;   // selects the block table
    int32_t window;  // 0 for the whole context
} Cache;

typedef struct {
    Cache cache;
    const float *q_cos, *q_sin, *k_cos, *k_sin, *q_norm, *k_norm, *sinks;
    const uint8_t *rope_axes;  // null, except with M-RoPE
    int32_t heads, kv_heads, size, value_norm;
    int32_t is_shared;  // the input has only queries, and nothing is written
    int32_t is_causal, skips_first;
    float divisor;  // of the scores: usually the square root of `size`
    float eps;
} Attention;

typedef struct {
    Cache cache;
    const float *taps;  // [window, channels]
} Conv;

typedef struct {
    const float *base;  // [taps, channels]
    int32_t taps, groups;
} BlockConv;

typedef struct {
    // This layer's part of state 0, and the floats from one state to the next. A head's matrix is
    // packed as a Matrix is, with the keys as its inputs.
    float *matrices, *log;
    int64_t matrices_step, log_step;
    const float *weights;  // of the convolution: [taps, channels]
    const float *rates, *bias;
    int32_t key_heads, heads, key_size, value_size, taps;
} GatedDelta;

typedef struct {
    const Linear *mlps;         // each expert's gate_up and down
    const float *bias, *gains;  // either may be null
    int32_t count, chosen, width, groups, chosen_groups, sigmoid, normalise;
    float scale;
} Experts;

// Copies `count` columns of the input, from column `source` on, to the output's from `target` on.
typedef struct {
    int32_t input_width, source, target, count;
} Columns;

typedef struct {
    enum {
        LINEAR,
        ATTENTION,
        CONV,
        BLOCK_CONV,
        GATED_DELTA,
        EXPERTS,
        COLUMNS,
        LOGIT_ROWS,
        NORM,
        ADD,
        MUL,
        GATED,
        SCALE,
        SOFTCAP,
        SELECT,
        GATE_GAINS
    } kind;
    int32_t out, x, y;  // indices of buffers. Buffer 0 is null, for an absent `y`
    int32_t width;      // of the output
    int32_t per_row;    // it has a row for each row of logits, instead of each token
    int32_t prefetch;   // in a LINEAR, the index of the LINEAR whose weights are fetched meanwhile
    union {
        Linear linear;
        Attention attention;
        Conv conv;
        BlockConv block_conv;
        GatedDelta delta;
        Experts experts;
        Columns columns;
        struct {
            const float *gains;
            float constant;  // in a NORM, its eps
            int32_t size;    // in a NORM, of each run of columns. In a GATED, the width of y
            Activation activation;
        } pointwise;
    };
} Op;

typedef struct {
    const Op *ops;
    const int32_t *widths;  // of the temporary buffers, which follow the caller's
    int32_t op_count, given_buffers, temporary_buffers;
    // Null, except for a benchmark or a calibration. A pass adds to each operator's entry its time,
    // and for a LINEAR, the square of each of its inputs after the norm.
    double *seconds;
    float **input_squares;
} Program;

typedef struct {
    int64_t source, start, target, fold;
} StateUpdate;

// The fields of ForwardBatch (remask/forward.py), which explains them, and their sizes.
typedef struct {
    const int64_t *positions, *window_ends, *slots, *sequence, *visible_until;
    const uint64_t *visible_bits;
    const uint8_t *gate, *loras;
    const int64_t *starts, *lengths, *block_tables, *logit_indices;
    const StateUpdate *state_updates;  // null if the model has no recurrent state
    const int64_t *rope_shifts;        // null if the batch has no images
    int32_t tokens, sequences, table_width, logit_rows;
} Batch;

extern int32_t lanes, has_bf16_dot;

struct Pool *open_pool(int threads);
void close_pool(struct Pool *pool);

// `buffers` has an entry for every buffer, and the caller fills in its own.
// Returns 0 if it ran out of memory.
int run_pass(struct Pool *pool, const Program *program, const Batch *batch, void **buffers);
