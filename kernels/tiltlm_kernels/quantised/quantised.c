// Products with quantised weights. __init__.py gives the layout.
//
// The inputs are rounded too, with a scale for each block, so that a block's sum is of integers. Beside 8-bit weights
// they get 16 bits, which loses nearly nothing; beside 4-bit weights they get 8. A row's result depends on no other row.

#include "../numbers.h"

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#endif

#define BLOCK 32
#define PANEL 16
#define MOST_ROWS 8            // of a tile
#define CHUNK_BYTES (1 << 18)  // of rounded rows, which stay in the second cache while the panels pass
#define AHEAD 1536             // bytes by which a lone tile's fetching leads its reading

typedef struct {
    union {
        int8_t bytes[BLOCK];
        int16_t pairs[BLOCK];
        int32_t words[BLOCK / 2];
    };
    float scale, sum;  // the sum is of the inputs as they were rounded, in the unit of a weight's offset
} Block;

typedef struct {
    const void *x;
    const char *values;
    const uint16_t *scales;
    const uint8_t *offsets;
    const void *bias;
    void *out;
    Block *rounded;  // room for each block of each row. The rows of a tile lie side by side
    int64_t rows, inputs, outputs, gelu, wide, instructions, half, threads;
} Product;

typedef struct {
    const Block *x;
    const char *values, *fetch;
    const uint16_t *scales;
    const uint8_t *offsets;
    int64_t rows, blocks, block_stride, fetch_step;
} Tile;

static void sum_tile_plain(const Tile *t, float sums[][PANEL]) {
    memset(sums, 0, t->rows * sizeof *sums);
    for (int64_t block = 0; block < t->blocks; block++) {
        const uint8_t *values = (const uint8_t *)t->values + block * BLOCK * PANEL / (t->offsets ? 2 : 1);
        for (int64_t row = 0; row < t->rows; row++) {
            const Block *x = t->x + block * t->block_stride + row;
            int32_t dots[PANEL] = {0};
            if (t->offsets)
                for (int at = 0; at < BLOCK / 2; at += 4) EACH(o, PANEL) for (int k = 0; k < 4; k++) {
                    const uint8_t both = values[at * PANEL + o * 4 + k];
                    dots[o] += (both & 15) * x->bytes[at + k] + (both >> 4) * x->bytes[at + k + BLOCK / 2];
                }
            else
                for (int at = 0; at < BLOCK; at += 2) EACH(o, PANEL) for (int k = 0; k < 2; k++)
                    dots[o] += (int8_t)values[at * PANEL + o * 2 + k] * x->pairs[at + k];
            EACH(o, PANEL) {
                const float offset = t->offsets ? t->offsets[block * PANEL + o] * x->sum : 0;
                sums[row][o] += load(t->scales, block * PANEL + o, true) * (dots[o] * x->scale - offset);
            }
        }
    }
}

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define X86
#include <immintrin.h>

#define LANES 8
#define ROWS 4
#define Floats __m256
#define Wholes __m256i
#define SPREAD _mm256_set1_epi32
#define LOAD(at) _mm256_loadu_si256((const void *)(at))
#define LOAD_WIDENED(at) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(at)))
#define LOAD_SCALES(at) (Floats) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(at))), 16)
#define LOAD_OFFSETS(at) TO_FLOATS(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(at))))
#define SHIFT_4(both) _mm256_srli_epi16(both, 4)
#define TO_FLOATS _mm256_cvtepi32_ps

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define DOT_PAIRS(sum, w, x) _mm256_add_epi32(sum, _mm256_madd_epi16(w, x))
#define DOT_BYTES(sum, w, x) _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x))  // 16 products fit 16 bits
#define END_BYTES(sum) _mm256_madd_epi16(sum, _mm256_set1_epi16(1))
#include "tile.h"

#define NAMED(name) name##_avx_vnni
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define DOT_PAIRS _mm256_dpwssd_avx_epi32
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define END_BYTES(sum) sum
#include "tile.h"

#undef LANES
#undef ROWS
#undef Floats
#undef Wholes
#undef SPREAD
#undef LOAD
#undef LOAD_WIDENED
#undef LOAD_SCALES
#undef LOAD_OFFSETS
#undef SHIFT_4
#undef TO_FLOATS
#define LANES 16
#define ROWS 8
#define Floats __m512
#define Wholes __m512i
#define SPREAD _mm512_set1_epi32
#define LOAD(at) _mm512_loadu_si512(at)
#define LOAD_WIDENED(at) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(at)))
#define LOAD_SCALES(at) (Floats) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(at))), 16)
#define LOAD_OFFSETS(at) TO_FLOATS(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(at))))
#define SHIFT_4(both) _mm512_srli_epi16(both, 4)
#define TO_FLOATS _mm512_cvtepi32_ps

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define DOT_PAIRS(sum, w, x) _mm512_add_epi32(sum, _mm512_madd_epi16(w, x))
#define DOT_BYTES(sum, w, x) _mm512_add_epi16(sum, _mm512_maddubs_epi16(w, x))
#define END_BYTES(sum) _mm512_madd_epi16(sum, _mm512_set1_epi16(1))
#include "tile.h"

#define NAMED(name) name##_avx512_vnni
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define DOT_PAIRS _mm512_dpwssd_epi32
#define DOT_BYTES _mm512_dpbusd_epi32
#define END_BYTES(sum) sum
#include "tile.h"
#endif

// In the order of INSTRUCTIONS in in_c.py.
static const struct {
    void (*sum_tile)(const Tile *, float[][PANEL]);
    int64_t rows;
} FORMS[] = {
    {sum_tile_plain, 4},
#ifdef X86
    {sum_tile_avx2, 4}, {sum_tile_avx_vnni, 4}, {sum_tile_avx512, 8}, {sum_tile_avx512_vnni, 8},
#endif
};

// A bit for each form that this CPU can run.
int runnable_forms(void) {
    int forms = 1;
#ifdef X86
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
    forms |= avx2 << 1 | avx512 << 3 | (avx512 && __builtin_cpu_supports("avx512vnni")) << 4;
#ifndef __clang__  // which cannot ask for it
    forms |= (avx2 && __builtin_cpu_supports("avxvnni")) << 2;
#endif
#endif
    return forms;
}

INLINE void round_block(const float *x, Block *block, bool to_bytes) {
    // As integers, magnitudes keep their order, and NaN is the largest. So a NaN reaches the scale.
    int32_t bits[BLOCK], peak = 0, sum = 0;
    memcpy(bits, x, sizeof bits);
    PRAGMA(omp simd reduction(max : peak))
    for (int k = 0; k < BLOCK; k++) peak = (bits[k] & INT32_MAX) > peak ? bits[k] & INT32_MAX : peak;
    float largest;
    memcpy(&largest, &peak, sizeof largest);
    const float most = to_bytes ? 127 : 32767, inverse = largest > 1e-30f ? most / largest : 0;
    float shifted[BLOCK];
    EACH(k, BLOCK) shifted[k] = x[k] * inverse + 12582912.0f;  // which leaves the rounded number in its low bits
    memcpy(bits, shifted, sizeof bits);
    if (to_bytes) SUMMING(sum, k, BLOCK) sum += block->bytes[k] = (int8_t)bits[k];
    else EACH(k, BLOCK) block->pairs[k] = (int16_t)bits[k];
    block->scale = largest / most, block->sum = sum * block->scale / 16;
}

VECTORISED static void round_row(const Product *p, int64_t row) {
    const int64_t inputs = p->inputs, blocks = (inputs + BLOCK - 1) / BLOCK, tile = FORMS[p->instructions].rows;
    const int64_t first = row / tile * tile, stride = p->rows - first < tile ? p->rows - first : tile;
    for (int64_t block = 0; block < blocks; block++) {
        const int64_t start = row * inputs + block * BLOCK, left = inputs - block * BLOCK;
        float x[BLOCK];
        if (left < BLOCK) EACH(k, BLOCK) x[k] = k < left ? load(p->x, start + k, p->half) : 0;
        else if (p->half) EACH(k, BLOCK) x[k] = load(p->x, start + k, true);
        else EACH(k, BLOCK) x[k] = load(p->x, start + k, false);
        Block *to = p->rounded + first * blocks + block * stride + row - first;
        p->offsets ? round_block(x, to, true) : round_block(x, to, false);
    }
}

INLINE void finish_row(const Product *p, float *sums, int64_t row, int64_t first, int64_t count, bool half) {
    const int64_t at = row * p->outputs + first;
    if (p->bias) EACH(o, count) sums[o] += load(p->bias, first + o, half);
    if (p->gelu) EACH(o, count) sums[o] *= gelu_gate(sums[o]);
    if (half && !p->wide) EACH(o, count) store(p->out, at + o, sums[o], true);
    else memcpy((float *)p->out + at, sums, count * sizeof *sums);
}

// The next weights are fetched while these are multiplied, so a step takes the longer of the two times, not their sum.
VECTORISED static void multiply_panel(const Product *given, int64_t from, int64_t to, int64_t number) {
    const Product p = *given;
    const int64_t blocks = (p.inputs + BLOCK - 1) / BLOCK, block_bytes = BLOCK * PANEL / (p.offsets ? 2 : 1);
    const int64_t size = FORMS[p.instructions].rows, tiles = (to - from + size - 1) / size, start = number * blocks;
    const int64_t first = number * PANEL, count = p.outputs - first;
    Tile t = {.values = p.values + start * block_bytes, .scales = p.scales + start * PANEL, .blocks = blocks};
    t.offsets = p.offsets ? p.offsets + start * PANEL : 0;
    t.fetch = t.values + (tiles > 1 ? blocks * block_bytes : AHEAD), t.fetch_step = (block_bytes + tiles - 1) / tiles;
    for (int64_t at = blocks * PANEL; at < 2 * blocks * PANEL; at += LINE / 2) {
        __builtin_prefetch(t.scales + at);
        if (t.offsets && at % LINE == 0) __builtin_prefetch(t.offsets + at);
    }
    for (int64_t row = from; row < to; row += size, t.fetch += blocks * t.fetch_step) {
        float sums[MOST_ROWS][PANEL];
        t.x = p.rounded + row * blocks, t.block_stride = t.rows = to - row < size ? to - row : size;
        FORMS[p.instructions].sum_tile(&t, sums);
        for (int64_t at = 0; at < t.rows; at++) {
            if (count < PANEL) finish_row(&p, sums[at], row + at, first, count, p.half);
            else if (p.half) finish_row(&p, sums[at], row + at, first, PANEL, true);
            else finish_row(&p, sums[at], row + at, first, PANEL, false);
        }
    }
}

static void multiply_share(void *given, size_t thread) {
    const Product *p = given;
    const int64_t panels = (p->outputs + PANEL - 1) / PANEL, row_bytes = (p->inputs + BLOCK - 1) / BLOCK * sizeof(Block);
    const int64_t tiles = (p->rows + MOST_ROWS - 1) / MOST_ROWS, chunks = 1 + p->rows * row_bytes / CHUNK_BYTES;
    const int64_t chunk = (tiles + chunks - 1) / chunks * MOST_ROWS, last = panels * (thread + 1) / p->threads;
    for (int64_t from = 0; from < p->rows; from += chunk)
        for (int64_t number = panels * thread / p->threads; number < last; number++)
            multiply_panel(p, from, from + chunk < p->rows ? from + chunk : p->rows, number);
}

void multiply_quantised(Product *p) {
#pragma omp parallel for num_threads(p->threads) if (p->rows > 4)
    for (int64_t row = 0; row < p->rows; row++) round_row(p, row);
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(p->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), p, multiply_share);
#else
#pragma omp parallel for num_threads(p->threads)
    for (int64_t thread = 0; thread < p->threads; thread++) multiply_share(p, thread);
#endif
}
