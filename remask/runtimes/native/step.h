// What all operators share: their arguments, scratch memory, activations and RMSNorm.
#pragma once
#include <math.h>
#include <sys/mman.h>

#include "ops.h"
#include "pool.h"

enum { HUGE_PAGE = 1 << 21 };

// One operator, applied to one batch. It may write only to `out`, `scratch` and its cache.
typedef struct {
    Pool *pool;
    const Batch *batch;
    const uint8_t *gate;  // the batch's, or null if it is set for no row
    Arena *scratch;
    const Op *op;
    const float *x, *y;
    float *out;
    int rows;
    const uint8_t *loras;  // the batch's, or null if no row has one
} Step;

// Divides the arena into buffers of these sizes in bytes, and grows it if need be. Earlier buffers
// become invalid. Returns 0 if it ran out of memory.
static int allocate(Arena *arena, const int64_t *sizes, int count, void **buffers) {
    int64_t starts[count + 1];
    starts[0] = 0;
    for (int n = 0; n < count; n++) starts[n + 1] = starts[n] + (sizes[n] + 63) / 64 * 64;
    if (starts[count] > arena->size) {
        free(arena->memory);
        int64_t size = (starts[count] / HUGE_PAGE + 1) * HUGE_PAGE;
        arena->memory = aligned_alloc(HUGE_PAGE, size), arena->size = arena->memory ? size : 0;
        if (!arena->memory) return 0;
#ifdef MADV_HUGEPAGE
        madvise(arena->memory, size, MADV_HUGEPAGE);
#endif
    }
    for (int n = 0; n < count; n++) buffers[n] = arena->memory + starts[n];
    return 1;
}

// SiLU is x times the sigmoid of x. GELU's tanh form takes the sigmoid of a cubic.
INLINE floats activate(Activation kind, floats x) {
    floats z = x;
    if (kind == GELU) z = 1.59576912f * (x + 0.044715f * x * x * x);
    if (kind == SIGMOID) x = splat(1);
    return x / (1 + exponential(-z));
}

// The limit and the slope are CLAMP_LIMIT and CLAMP_SLOPE of remask/program/ops.py.
INLINE floats gated(Activation kind, floats gate, floats up) {
    if (kind != CLAMPED) return activate(kind, gate) * up;
    gate = choose(gate > 7.0f, splat(7), gate);
    up = choose(up > 7.0f, splat(7), choose(up < -7.0f, splat(-7), up));
    return gate / (1 + exponential(-1.702f * gate)) * (up + 1);
}

static void normalise(const float *x, const float *gains, int size, float eps, float *to) {
    floats squares = {0};
    float total = 0;
    int at = 0;
    for (; at + LANES <= size; at += LANES) squares += load(x + at) * load(x + at);
    for (; at < size; at++) total += x[at] * x[at];
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    float scale = 1 / sqrtf(total / size + eps);
    if (gains)
        for (at = 0; at < size; at++) to[at] = x[at] * scale * gains[at];
    else
        for (at = 0; at < size; at++) to[at] = x[at] * scale;
}
