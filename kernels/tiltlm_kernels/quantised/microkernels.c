// One tile of the quantised matmul, in each instruction set. On x86 they all give the same bits.

#include "../cpu/amx.h"
#include "quantised.h"

typedef int32_t __attribute__((may_alias)) InputWord;

INLINE void sum_rows_plain(const Tile *t, TileSums sums, int bits) {
    const int64_t size = t->group_blocks;
    for (int64_t group = 0; group < t->groups; group++) {
        int32_t dots[MAX_TILE_ROWS][PANEL];
        memset(dots, 0, t->rows * sizeof *dots);
        for (int64_t block = group * size; block < (group + 1) * size; block++) {
            const uint32_t *stored = (const uint32_t *)(t->values + block * BLOCK_BYTES(bits));
            union { uint32_t words[BLOCK / 4][PANEL]; int8_t bytes[BLOCK / 4][PANEL][4]; } w;
#define STORED(i) stored[(i) * PANEL + o]
            UNROLLED(word, BLOCK / 4) SIMD_FOR(o, PANEL) w.words[word][o] = UNPACK(STORED, word, bits);
#undef STORED
            for (int64_t row = 0; row < t->rows; row++) {
                const int8_t *x = t->x + input_offset(block, t->rows) + row * CACHE_LINE;
                for (int word = 0; word < BLOCK / 4; word++) SIMD_FOR(o, PANEL) for (int k = 0; k < 4; k++)
                    dots[row][o] += w.bytes[word][o][k] * x[4 * word + k];
            }
        }
        for (int64_t row = 0, index = group * PANEL; row < t->rows; row++) {
            const InputGroup x = t->x_groups[group * t->rows + row];
            SIMD_FOR(o, PANEL) {
                const float zero_term = bits < 8 ? t->zero_points[index + o] * x.sum : 0;
                sums[row][o] += load(t->scales, index + o, true) * (dots[row][o] * x.scale - zero_term);
            }
        }
    }
}

static void sum_tile_plain(const Tile *t, TileSums sums) {
    memset(sums, 0, t->rows * sizeof *sums);
    WITH_BITS(t->bits, sum_rows_plain(t, sums, bits))
}

#ifdef X86
// AVX2 and AVX-512 differ in many operations only by the prefix that MM adds.
#define ADD_GROUP(total, dot, x, scales, zero_points, bits) ({ \
    const Floats sum_ = MM(cvtepi32_ps)(dot) * (x).scale;      \
    MM(fmadd_ps)(scales, bits < 8 ? MM(fnmadd_ps)(zero_points, MM(set1_ps)((x).sum), sum_) : sum_, total); })

// Without VNNI, sums of two products have 16 bits. Those of |w| and x with w's sign fit, and so do a block's of nibbles.
#define ADD_PAIRS(sum, pairs) MM(add_epi32)(sum, MM(madd_epi16)(pairs, MM(set1_epi16)(1)))
#define SIGNED_DOT(sum, w, x) ADD_PAIRS(sum, MM(maddubs_epi16)(MM(abs_epi8)(w), COPY_SIGN(x, w)))
#define UNSIGNED_DOT(sum, w, x) ADD_PAIRS(sum, MM(maddubs_epi16)(w, x))
#define NIBBLE_DOT(sum, w, x) MM(add_epi16)(sum, MM(maddubs_epi16)(w, x))
#define UNSIGNED(w) ((w) ^ MM(set1_epi8)(-128))

#define MM(name) _mm256_##name
#define LANES 8
#define ROWS 4
#define Floats __m256
#define Ints __m256i
#define Words __v8su
#define COPY_SIGN _mm256_sign_epi8
#define LOAD(i) _mm256_loadu_si256((const void *)(i))
#define LOAD_SCALES(i) (Floats) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(i))))

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define INT8_START(offset) (Ints){0}
#define INT8_DOT SIGNED_DOT
#define INT6_DOT UNSIGNED_DOT
#define INT4_START(dot) (Ints){0}
#define INT4_DOT NIBBLE_DOT
#define INT4_FINISH ADD_PAIRS
#include "tile.h"

#define NAMED(name) name##_avx_vnni
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define INT8_START _mm256_set1_epi32
#define INT8_DOT(sum, w, x) _mm256_dpbusd_avx_epi32(sum, UNSIGNED(w), x)
#define INT6_DOT _mm256_dpbusd_avx_epi32
#define INT4_START(dot) dot
#define INT4_DOT _mm256_dpbusd_avx_epi32
#define INT4_FINISH(dot, sum) sum
#include "tile.h"

#undef MM
#undef LANES
#undef ROWS
#undef Floats
#undef Ints
#undef Words
#undef COPY_SIGN
#undef LOAD
#undef LOAD_SCALES
#undef LOAD_ZERO_POINTS
#define MM(name) _mm512_##name
#define LANES 16
#define ROWS 8
#define Floats __m512
#define Ints __m512i
#define Words __v16su
#define COPY_SIGN(x, w) _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), (Ints){0}, x)
#define LOAD(i) _mm512_loadu_si512(i)
#define LOAD_SCALES(i) (Floats) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(i))))

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define INT8_START(offset) (Ints){0}
#define INT8_DOT SIGNED_DOT
#define INT6_DOT UNSIGNED_DOT
#define INT4_START(dot) (Ints){0}
#define INT4_DOT NIBBLE_DOT
#define INT4_FINISH ADD_PAIRS
#include "tile.h"

#define NAMED(name) name##_avx512_vnni
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define INT8_START _mm512_set1_epi32
#define INT8_DOT(sum, w, x) _mm512_dpbusd_epi32(sum, UNSIGNED(w), x)
#define INT6_DOT _mm512_dpbusd_epi32
#define INT4_START(dot) dot
#define INT4_DOT _mm512_dpbusd_epi32
#define INT4_FINISH(dot, sum) sum
#include "tile.h"

#include "amx_tile.h"
#endif

const Microkernel MICROKERNELS[] = {
    {sum_tile_plain, 4},
#ifdef X86
    {sum_tile_avx2, 4}, {sum_tile_avx_vnni, 4}, {sum_tile_avx512, 8}, {sum_tile_avx512_vnni, 8}, {sum_tile_amx, AMX_ROWS},
#endif
};
