// One matrix product as a program, so that an emulator can run it. Standard input has the kind, the
// sizes, the packed weights, the activations and any input scales. Standard output gets the result.
#include <stdio.h>

#include "pass.c"  // all of it, to see that it compiles for each processor

static void *take(size_t bytes) {
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(1);
    return memory;
}

int main(void) {
    struct {
        int32_t kind, inputs, outputs, panel_bytes, tokens, fp16_scales, run;
    } *given = take(sizeof *given);
    const char *weights = take(parts(given->outputs, PANEL) * given->panel_bytes);
    const float *x = take(given->tokens * given->inputs * sizeof(float));
    Matrix matrix = {weights, given->panel_bytes, given->kind, given->inputs, given->outputs};
    matrix.fp16_scales = given->fp16_scales, matrix.run = given->run;
    if (given->run) matrix.input_scales = take(given->inputs * sizeof(float));
    Op op = {.linear = {.weights = matrix, .width = given->outputs}};
    float *y = calloc(given->tokens * given->outputs, sizeof(float));
    Arena scratch = {0};
    Step step = {open_pool(1), NULL, NULL, &scratch, &op, x, NULL, y, given->tokens};
    if (!run_linear(&step, &op.linear, NULL)) return 1;
    fwrite(y, sizeof(float), given->tokens * given->outputs, stdout);
    return 0;
}
