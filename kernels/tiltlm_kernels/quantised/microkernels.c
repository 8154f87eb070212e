// One tile of the quantised matmul, in each instruction set. On x86 they all give the same bits.

#include "../cpu/amx.h"
#include "quantised.h"

static void sum_tile_plain(const Tile *t, TileSums sums) {
    memset(sums, 0, t->rows * sizeof *sums);
    for (int panel = 0; panel < 2; panel++)
        for (int64_t i = 0, block = panel * t->second_panel; i < t->blocks; i++, block++) {
            const uint8_t *values = (const uint8_t *)t->values + block * BLOCK * PANEL / (t->zero_points ? 2 : 1);
            for (int64_t row = 0; row < t->rows; row++) {
                const InputBlock *x = t->x + i * t->rows + row;
                int32_t dots[PANEL] = {0};
                if (t->zero_points)
                    for (int quad = 0; quad < BLOCK / 2; quad += 4) SIMD_FOR(o, PANEL) for (int k = 0; k < 4; k++) {
                        const uint8_t nibbles = values[quad * PANEL + o * 4 + k];
                        dots[o] += (nibbles & 15) * x->bytes[quad + k] + (nibbles >> 4) * x->bytes[quad + k + BLOCK / 2];
                    }
                else
                    for (int quad = 0; quad < BLOCK; quad += 4) SIMD_FOR(o, PANEL) for (int k = 0; k < 4; k++)
                        dots[o] += (int8_t)values[quad * PANEL + o * 4 + k] * x->bytes[quad + k];
                SIMD_FOR(o, PANEL) {
                    const float zero_term = t->zero_points ? t->zero_points[block * PANEL + o] * x->sum : 0;
                    sums[row][panel * PANEL + o] += load(t->scales, block * PANEL + o, true) * (dots[o] * x->scale - zero_term);
                }
            }
        }
}

#ifdef X86
// AVX2 and AVX-512 differ in many operations only by the prefix that MM adds.
#define ADD_BLOCK(total, dot, x, scales, zero_points, is_int4) ({                                     \
    const Floats sum_ =   MM(cvtepi32_ps)(dot) * (x).scale;                                           \
    MM(fmadd_ps)(scales, is_int4 ? MM(fnmadd_ps)(zero_points, MM(set1_ps)((x).sum), sum_) : sum_, total); })

// Without VNNI, sums of two products have 16 bits. Those of |w| and x with w's sign fit, and so do 16 of nibbles.
#define ADD_PAIRS(sum, pairs) MM(add_epi32)(sum, MM(madd_epi16)(pairs, MM(set1_epi16)(1)))
#define SIGNED_DOT(sum, w, x) ADD_PAIRS(sum, MM(maddubs_epi16)(MM(abs_epi8)(w), COPY_SIGN(x, w)))
#define NIBBLE_DOT(sum, w, x) MM(add_epi16)(sum, MM(maddubs_epi16)(w, x))
#define UNSIGNED(w) ((w) ^ MM(set1_epi8)(-128))

#define MM(name) _mm256_##name
#define LANES 8
#define ROWS 4
#define Floats __m256
#define Ints __m256i
#define COPY_SIGN _mm256_sign_epi8
#define LOAD(i) _mm256_loadu_si256((const void *)(i))
#define LOAD_SCALES(i) (Floats) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(i))))

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define INT8_START(offset) (Ints){0}
#define INT8_DOT SIGNED_DOT
#define INT4_DOT NIBBLE_DOT
#define INT4_FINISH(sum) ADD_PAIRS((Ints){0}, sum)
#include "tile.h"

#define NAMED(name) name##_avx_vnni
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define INT8_START _mm256_set1_epi32
#define INT8_DOT(sum, w, x) _mm256_dpbusd_avx_epi32(sum, UNSIGNED(w), x)
#define INT4_DOT _mm256_dpbusd_avx_epi32
#define INT4_FINISH(sum) sum
#include "tile.h"

#undef MM
#undef LANES
#undef ROWS
#undef Floats
#undef Ints
#undef COPY_SIGN
#undef LOAD
#undef LOAD_SCALES
#undef LOAD_ZERO_POINTS
#define MM(name) _mm512_##name
#define LANES 16
#define ROWS 8
#define Floats __m512
#define Ints __m512i
#define COPY_SIGN(x, w) _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), (Ints){0}, x)
#define LOAD(i) _mm512_loadu_si512(i)
#define LOAD_SCALES(i) (Floats) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(i))))

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define INT8_START(offset) (Ints){0}
#define INT8_DOT SIGNED_DOT
#define INT4_DOT NIBBLE_DOT
#define INT4_FINISH(sum) ADD_PAIRS((Ints){0}, sum)
#include "tile.h"

#define NAMED(name) name##_avx512_vnni
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define INT8_START _mm512_set1_epi32
#define INT8_DOT(sum, w, x) _mm512_dpbusd_epi32(sum, UNSIGNED(w), x)
#define INT4_DOT _mm512_dpbusd_epi32
#define INT4_FINISH(sum) sum
#include "tile.h"

#include "amx_tile.h"
#endif

const Microkernel MICROKERNELS[] = {
    {sum_tile_plain, 4},
#ifdef X86
    {sum_tile_avx2, 4}, {sum_tile_avx_vnni, 4}, {sum_tile_avx512, 8}, {sum_tile_avx512_vnni, 8}, {sum_tile_amx, AMX_ROWS},
#endif
};
