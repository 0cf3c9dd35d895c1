// The operators that make each row of their output from one row of each input.
#pragma once
#include "step.h"

static void run_row(const void *argument, int row, int thread) {
    const Step *step = argument;
    const Op *op = step->op;
    int64_t width = op->width, bytes = width * sizeof(float);
    float *out = step->out + row * width;
    if (op->kind == COLUMNS) {
        const Columns *c = &op->columns;
        const float *source = step->x + (int64_t)row * c->input_width + c->source;
        memcpy(out + c->target, source, c->count * sizeof(float));
        return;
    }
    int source_row = op->kind == LOGIT_ROWS ? step->batch->logit_indices[row] : row;
    const float *x = step->x + source_row * width, *y = step->y ? step->y + row * width : NULL;
    const float *gains = op->pointwise.gains, constant = op->pointwise.constant;
    int is_gated = step->gate && step->gate[row], size = op->pointwise.size;
    switch (op->kind) {
        case NORM: {
            float normed[y ? width : 1];  // since `out` may be `y`
            for (int at = 0; at < width; at += size)
                normalise(x + at, gains, size, constant, (y ? normed : out) + at);
            for (int at = 0; y && at < width; at++) out[at] = y[at] + normed[at];
            break;
        }
        case GATED:
            for (int at = 0; at < width; at += LANES) {
                floats gate = size > 1 ? load_some(y + at, width - at) : splat(step->y[row]);
                floats opened = activate(op->pointwise.activation, gate);
                store(out + at, load_some(x + at, width - at) * opened, width - at);
            }
            break;
        case ADD:
            for (int at = 0; at < width; at++) out[at] = x[at] + y[at];
            break;
        case MUL:
            for (int at = 0; at < width; at++) out[at] = x[at] * y[at];
            break;
        case SCALE:
        case GATE_GAINS:
            for (int at = 0; at < width; at++)
                out[at] = x[at] * (gains ? gains[is_gated] : constant);
            break;
        case SOFTCAP:
            for (int at = 0; at < width; at += LANES) {
                floats e = exponential(load_some(x + at, width - at) * (2 / constant));
                store(out + at, (e - 1) / (e + 1) * constant, width - at);
            }
            break;
        default:  // SELECT and LOGIT_ROWS
            memcpy(out, op->kind == SELECT && !is_gated ? y : x, bytes);
    }
}
