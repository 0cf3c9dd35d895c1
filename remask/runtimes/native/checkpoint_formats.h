// Products with a quantised checkpoint's own weights, in FP8 or in 4 bits. They are expanded a few
// inputs at a time and multiplied in fp32, so the result is that of the dequantised matrix.
//
// A panel has PANEL scales for each group, for 4 bits as many zero points, and then each input's
// codes. In 4 bits a byte holds outputs i and i + LANES. MXFP4's scales are a byte each.
#pragma once
#include "products.h"

typedef uint8_t code_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint16_t code_shorts __attribute__((vector_size(2 * LANES)));

INLINE int is_from_checkpoint(int kind) { return kind == FP8_CODES || kind == NIBBLE_CODES; }

// In two steps, since GCC has no vector code for one.
INLINE ints load_codes(const char *from) {
    return __builtin_convertvector(__builtin_convertvector(*(const code_bytes *)from, code_shorts),
                                   ints);
}

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE floats from_fp8(ints codes) {
    ints size = codes & 127;
    floats normal = (floats)((size << 20) + (120 << 23)), subnormal = to_floats(size) / 512;
    return (floats)((words)choose(size < 8, subnormal, normal) | (words)(codes & 128) << 24);
}

static void accumulate_codes(const Matrix *m, int rows, Operands o, Sums sums) {
    enum { AT_ONCE = 64 };
    _Alignas(64) floats expanded[AT_ONCE][2];
    int is_fp8 = m->kind == FP8_CODES, step = is_fp8 ? PANEL : LANES;
    const float *scales = (const float *)o.weights, *zeros = scales + m->group_count * PANEL;
    const char *codes = (const char *)(zeros + (is_fp8 ? 0 : m->group_count * PANEL));
    o.weights = (const char *)expanded, o.weights_step = sizeof expanded[0];
    for (int first = 0; first < m->inputs; first += AT_ONCE) {
        o.inputs = least(AT_ONCE, m->inputs - first);
        for (int k = 0; k < o.inputs; k++, codes += step) {
            int at = m->groups[first + k] * PANEL;
            ints own = load_codes(codes);
            floats low, high;
            if (is_fp8) {
                low = from_fp8(own), high = from_fp8(load_codes(codes + LANES));
            } else {
                low = to_floats(own & 15) - load(zeros + at);
                high = to_floats(own >> 4) - load(zeros + at + LANES);
            }
            expanded[k][0] = low * load(scales + at);
            expanded[k][1] = high * load(scales + at + LANES);
        }
        accumulate(FP32, rows, o, sums);
        o.x += AT_ONCE, o.ahead += AT_ONCE * o.ahead_step;
    }
}

// The value of the E2M1 code in each lane's lowest four bits.
INLINE floats from_fp4(ints codes) {
#if defined(__AVX512F__) && !defined(PORTABLE)
    const floats values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, values);
#else
#if defined(__AVX2__) && !defined(PORTABLE)
    floats size = _mm256_permutevar8x32_ps((floats){0, 0.5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
    ints low = codes & 7;
    floats size = choose(low < 2, to_floats(low) / 2, (floats)((low << 22) + (126 << 23)));
#endif
    return (floats)((words)size | (words)codes >> 3 << 31);
#endif
}

static void accumulate_mxfp4(const Matrix *m, int rows, Operands o, Sums sums) {
    enum { GROUP = 32 };
    _Alignas(64) floats expanded[GROUP][2];
    const char *scales = o.weights, *codes = scales + m->group_count * PANEL;
    o.weights = (const char *)expanded, o.weights_step = sizeof expanded[0], o.inputs = GROUP;
    for (int group = 0; group < m->group_count; group++, scales += PANEL) {
        floats low = (floats)(load_codes(scales) << 23);
        floats high = (floats)(load_codes(scales + LANES) << 23);
        for (int k = 0; k < GROUP; k++, codes += LANES) {
            ints own = load_codes(codes);
            expanded[k][0] = from_fp4(own) * low, expanded[k][1] = from_fp4(own >> 4) * high;
        }
        accumulate(FP32, rows, o, sums);
        o.x += GROUP, o.ahead += GROUP * o.ahead_step;
    }
}
