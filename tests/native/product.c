// One projection as a program, so that an emulator can run it. Standard input has the kind, the
// sizes, the packed weights and the activations, and standard output gets the result.
#include <stdio.h>

#include "projection.h"

static void *take(size_t bytes) {
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(1);
    return memory;
}

int main(void) {
    struct {
        int32_t kind, inputs, outputs, panel_bytes, tokens;
    } *given = take(sizeof *given);
    const char *weights = take(parts(given->outputs, PANEL) * given->panel_bytes);
    const float *x = take(given->tokens * given->inputs * sizeof(float));
    Projection p = {{weights, given->panel_bytes, given->kind, given->inputs, given->outputs}};
    Model model = {0};
    Pool *pool = open_pool(1);
    Product job = {.model = &model, .pool = pool, .tokens = given->tokens};
    job.blocks = calloc(given->tokens * parts(given->inputs, BLOCK), sizeof(Block));
    float *y = calloc(given->tokens * given->outputs, sizeof(float));
    project(pool, job, &p, &p, x, y, WRITE);
    fwrite(y, sizeof(float), given->tokens * given->outputs, stdout);
    return 0;
}
