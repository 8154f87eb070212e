// Compiles flash_template.h for each instruction set.

#include <float.h>
#include <math.h>

#include "../cpu/amx.h"
#include "flash.h"

#define TILE_ROWS 6
#define TILE_VECTORS 2
#define PER_WORD 1
#define DOT(sum, left, right) ((sum) + (left) * (right))
#define STORE_PROBS(to, low, high) AT(to) = low, AT((to) + LANES) = high

typedef int8_t Bytes4 __attribute__((vector_size(4), aligned(1), may_alias));
typedef uint16_t Halves4 __attribute__((vector_size(8), aligned(1), may_alias));
#define NAMED(name) name##_plain
#define TARGET
#define LANES 4
#define WIDEN_INT8(from) __builtin_convertvector(*(const Bytes4 *)(from), Floats)
#define WIDEN_BF16(from) (Floats)(__builtin_convertvector(*(const Halves4 *)(from), Ints) << 16)
#define MAX(a, b) ({ const Floats x_ = a, y_ = b; const Ints is_x = x_ > y_; (Floats)(((Ints)x_ & is_x) | ((Ints)y_ & ~is_x)); })
#include "flash_template.h"

#ifdef X86
#undef LANES
#undef WIDEN_INT8
#undef WIDEN_BF16
#undef MAX
#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define WIDEN_INT8(from) _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(from))))
#define WIDEN_BF16(from) (Floats)((Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(from))) << 16)
#define MAX _mm256_max_ps
#include "flash_template.h"

#undef LANES
#undef WIDEN_INT8
#undef WIDEN_BF16
#undef MAX
#undef TILE_VECTORS
#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define TILE_VECTORS 4
#define WIDEN_INT8(from) _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(from))))
#define WIDEN_BF16(from) (Floats)((Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from))) << 16)
#define MAX _mm512_max_ps
#include "flash_template.h"

#undef PER_WORD
#undef DOT
#undef STORE_PROBS
#define NAMED(name) name##_avx512_bf16
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#define PER_WORD 2
// Indices of 16-bit elements: lane i gets `first + i * step`, and above it the same element of the second operand.
#define PAIR_INDICES(first, step, second) (__m512i)(((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * step + first) * 0x10001 + (second << 16))
#define LOAD_HALF(from) _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(from)))
#define INTERLEAVE_BF16(even, odd) (Floats) _mm512_permutex2var_epi16(LOAD_HALF(even), PAIR_INDICES(0, 1, 32), LOAD_HALF(odd))
#define INTERLEAVE_FLOATS(even, odd) /* which are exact in bfloat16 */ \
    (Floats) _mm512_permutex2var_epi16((__m512i)(even), PAIR_INDICES(1, 2, 32), (__m512i)(odd))
#define DOT(sum, left, right) _mm512_dpbf16_ps(sum, (__m512bh)(left), (__m512bh)(right))
#define STORE_PROBS(to, low, high) AT(to) = (Floats)_mm512_cvtne2ps_pbh(high, low)
#include "flash_template.h"

// Two tiles of columns by one or two of rows. The buffers have room for whole tiles, whose further rows go unused.
static void gemm_amx(const Gemm *g) {
    const int64_t a_bytes = g->a_stride * sizeof(Word), b_bytes = g->b_stride * sizeof(Word), c_bytes = g->c_stride * sizeof(float);
    const bool has_two = g->rows > AMX_ROWS;
    for (int64_t column = 0; column < g->columns; column += 2 * AMX_WORDS) {
        TILE_ZERO(0), TILE_ZERO(1), TILE_ZERO(2), TILE_ZERO(3);
        for (int64_t k = 0; k < g->depth; k += AMX_WORDS) {
            const Word *b = g->b + k * g->b_stride + column;
            TILE_LOAD(4, g->a + k, a_bytes), TILE_LOAD(6, b, b_bytes), TILE_DOT(tdpbf16ps, 0, 4, 6);
            TILE_LOAD(7, b + AMX_WORDS, b_bytes), TILE_DOT(tdpbf16ps, 1, 4, 7);
            if (!has_two) continue;
            TILE_LOAD(5, g->a + AMX_ROWS * g->a_stride + k, a_bytes), TILE_DOT(tdpbf16ps, 2, 5, 6), TILE_DOT(tdpbf16ps, 3, 5, 7);
        }
        float *top = g->c + column, *bottom = top + AMX_ROWS * g->c_stride;
        TILE_STORE(0, top, c_bytes), TILE_STORE(1, top + AMX_WORDS, c_bytes);
        if (has_two) TILE_STORE(2, bottom, c_bytes), TILE_STORE(3, bottom + AMX_WORDS, c_bytes);
    }
}
#endif

const FlashKernels FLASH_KERNELS[] = {
    {pack_plain, gemm_plain, 0, softmax_plain, merge_plain, 1, 12},
#ifdef X86
    {pack_avx2, gemm_avx2, gemm_in_place_avx2, softmax_avx2, merge_avx2, 1, 12},
    {pack_avx512, gemm_avx512, gemm_in_place_avx512, softmax_avx512, merge_avx512, 1, 12},
    {pack_avx512_bf16, gemm_avx512_bf16, gemm_in_place_avx512_bf16, softmax_avx512_bf16, merge_avx512_bf16, 2, 12},
    {pack_avx512_bf16, gemm_amx, 0, softmax_avx512_bf16, merge_avx512_bf16, 2, 2 * AMX_ROWS, .uses_amx = true},
#endif
};
