// Runs a program's operators over a ragged batch, on a CPU.
#include <time.h>

#include "attention.h"
#include "conv.h"
#include "delta.h"
#include "experts.h"
#include "pointwise.h"

enum { MOST_KEPT_BYTES = 128 << 20 };

int32_t lanes = LANES;
#ifdef HAS_BF16_DOT
int32_t has_bf16_dot = 1;
#else
int32_t has_bf16_dot = 0;
#endif

// Returns 0 if it ran out of memory.
static int run_step(const Step *step, const Program *program) {
    float **squares = program->input_squares;
    switch (step->op->kind) {
        case LINEAR:
            return run_linear(step, &program->ops[step->op->prefetch].linear,
                              squares ? squares[step->op - program->ops] : NULL);
        case ATTENTION:
            return run_attention(step);
        case EXPERTS:
            return run_experts(step);
        case GATED_DELTA:
            return run_gated_delta(step);
        case CONV:
            run_all(step->pool, write_conv_input, step, step->rows);
            run_all(step->pool, convolve, step, step->rows);
            return 1;
        case BLOCK_CONV:
            run_all(step->pool, convolve_block, step, step->rows);
            return 1;
        default:
            run_all(step->pool, run_row, step, step->rows);
            return 1;
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int run_pass(Pool *pool, const Program *program, const Batch *batch, void **buffers) {
    int count = program->temporary_buffers;
    int64_t most_rows = greatest(batch->tokens, batch->logit_rows), sizes[count];
    for (int n = 0; n < count; n++) sizes[n] = most_rows * program->widths[n] * sizeof(float);
    int ok = allocate(&pool->temporaries, sizes, count, buffers + program->given_buffers);
    uint8_t row_gates[batch->logit_rows + 1], row_loras[batch->logit_rows + 1], has_loras = 0;
    for (int n = 0; n < batch->logit_rows; n++) {
        row_gates[n] = batch->gate[batch->logit_indices[n]];
        row_loras[n] = batch->loras[batch->logit_indices[n]];
    }
    for (int n = 0; n < batch->tokens; n++) has_loras |= batch->loras[n];
    int is_gated = memchr(batch->gate, 1, batch->tokens) != NULL;

    announce(pool, 1, 0);
    for (const Op *op = program->ops; ok && op < program->ops + program->op_count; op++) {
        Step step = {
            .pool = pool,
            .batch = batch,
            .gate = !is_gated     ? NULL
                    : op->per_row ? row_gates
                                  : batch->gate,
            .scratch = &pool->scratch,
            .op = op,
            .x = buffers[op->x],
            .y = buffers[op->y],
            .out = buffers[op->out],
            .rows = op->per_row ? batch->logit_rows : batch->tokens,
            .loras = !has_loras    ? NULL
                     : op->per_row ? row_loras
                                   : batch->loras,
        };
        double began = program->seconds ? now() : 0;
        if (step.rows) ok = run_step(&step, program);
        if (program->seconds) program->seconds[op - program->ops] += now() - began;
    }
    announce(pool, 0, 0);
    if (pool->temporaries.size + pool->scratch.size > MOST_KEPT_BYTES) {
        free(pool->temporaries.memory), free(pool->scratch.memory);
        pool->temporaries = pool->scratch = (Arena){0};
    }
    return ok;
}
