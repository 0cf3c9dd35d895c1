// The most that one core can do, with the instructions that the kernels use.
#include "dots.h"

#ifdef __aarch64__
#define IN_A_REGISTER "+w"
#else
#define IN_A_REGISTER "+v"
#endif

// Each returns a value that depends on all its work, and counts a multiply and an add as two.
int32_t integer_work(int64_t rounds, int64_t *operations) {
    ints sums[TILE][2] = {0};
    uint32_t input = rounds;
    words x = splat_word(rounds);
    for (int64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 12
        for (int r = 0; r < TILE; r++) {
            dot_run(sums[r], x, x, &input);
            __asm__ volatile("" : IN_A_REGISTER(sums[r][0]), IN_A_REGISTER(sums[r][1]));
        }
    }
    *operations = rounds * TILE * PANEL * 8;
    return sums[0][0][0];
}

int32_t memory_work(const words *memory, int64_t bytes) {
    words total = {0};
    for (const words *at = memory; at < memory + bytes / sizeof(words); at++) {
        __builtin_prefetch((const char *)at + 8192, 0, 2);
        total ^= *at;
    }
    return total[0];
}
