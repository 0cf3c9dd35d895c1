// The most that one core can do, with the instructions that the kernels use.
#include "dots.h"

enum { CHAINS = 2 * TILE };

// Each returns a value that depends on all its work, and counts a multiply and an add as two.
int32_t integer_work(int64_t rounds, int64_t *operations) {
    ints sums[CHAINS] = {0};
    words x = splat_word(rounds);
    for (int64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int n = 0; n < CHAINS; n++) {
            sums[n] = dot_bytes(sums[n], x, x);
#ifdef __aarch64__
            __asm__ volatile("" : "+w"(sums[n]));
#else
            __asm__ volatile("" : "+v"(sums[n]));
#endif
        }
    }
    *operations = rounds * CHAINS * LANES * 8;
    return sums[0][0];
}

int32_t memory_work(const words *memory, int64_t bytes) {
    words total = {0};
    for (const words *at = memory; at < memory + bytes / sizeof(words); at++) {
        __builtin_prefetch((const char *)at + 8192, 0, 2);
        total ^= *at;
    }
    return total[0];
}
