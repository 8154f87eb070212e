// The matmul with quantised weights. __init__.py gives the layout.
//
// The inputs are quantised too, with a scale for each block, so that a block's sum is of integers. Beside 8-bit weights
// they get 16 bits, which loses nearly nothing; beside 4-bit weights they get 8. A row's result depends on no other row.

#include "../numbers.h"
#include "../matmul/grouped.h"

#define BLOCK 32
#define PANEL 16
#define MAX_TILE_ROWS 8        // of a tile
#define CHUNK_BYTES (1 << 18)  // of quantised rows, which stay in the L2 cache while the panels pass
#define PREFETCH_BYTES 1536    // how far ahead a lone tile prefetches

typedef struct {
    union {
        int8_t bytes[BLOCK];
        int16_t pairs[BLOCK];
        int32_t words[BLOCK / 2];
    };
    float scale, sum;  // the sum of the quantised inputs, in the unit of a zero point
} InputBlock;

typedef struct {
    const void *x;
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    const void *bias;
    void *out;
    InputBlock *quantised_x;  // a buffer for all blocks. The rows of a tile lie side by side
    int64_t rows, inputs, outputs, gelu, out_f32, isa, bf16, threads;
} MatmulArgs;

typedef struct {
    const InputBlock *x;
    const char *values, *prefetch;
    const uint16_t *scales;
    const uint8_t *zero_points;
    int64_t rows, blocks, block_stride, prefetch_step;
} Tile;

static void sum_tile_plain(const Tile *t, float sums[][PANEL]) {
    memset(sums, 0, t->rows * sizeof *sums);
    for (int64_t block = 0; block < t->blocks; block++) {
        const uint8_t *values = (const uint8_t *)t->values + block * BLOCK * PANEL / (t->zero_points ? 2 : 1);
        for (int64_t row = 0; row < t->rows; row++) {
            const InputBlock *x = t->x + block * t->block_stride + row;
            int32_t dots[PANEL] = {0};
            if (t->zero_points)
                for (int i = 0; i < BLOCK / 2; i += 4) SIMD_FOR(o, PANEL) for (int k = 0; k < 4; k++) {
                    const uint8_t nibbles = values[i * PANEL + o * 4 + k];
                    dots[o] += (nibbles & 15) * x->bytes[i + k] + (nibbles >> 4) * x->bytes[i + k + BLOCK / 2];
                }
            else
                for (int i = 0; i < BLOCK; i += 2) SIMD_FOR(o, PANEL) for (int k = 0; k < 2; k++)
                    dots[o] += (int8_t)values[i * PANEL + o * 2 + k] * x->pairs[i + k];
            SIMD_FOR(o, PANEL) {
                const float zero_term = t->zero_points ? t->zero_points[block * PANEL + o] * x->sum : 0;
                sums[row][o] += load(t->scales, block * PANEL + o, true) * (dots[o] * x->scale - zero_term);
            }
        }
    }
}

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define X86
#include <immintrin.h>

// AVX2 and AVX-512 differ in these operations only by the prefix that MM adds.
#define BROADCAST MM(set1_epi32)
#define SHIFT_4(nibbles) MM(srli_epi16)(nibbles, 4)
#define TO_FLOATS MM(cvtepi32_ps)

#define MM(name) _mm256_##name
#define LANES 8
#define ROWS 4
#define Floats __m256
#define Ints __m256i
#define LOAD(i) _mm256_loadu_si256((const void *)(i))
#define LOAD_WIDENED(i) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(i)))
#define LOAD_SCALES(i) (Floats) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) TO_FLOATS(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(i))))

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define DOT_PAIRS(sum, w, x) _mm256_add_epi32(sum, _mm256_madd_epi16(w, x))
#define DOT_BYTES(sum, w, x) _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x))  // 16 products fit 16 bits
#define WIDEN_SUMS(sum) _mm256_madd_epi16(sum, _mm256_set1_epi16(1))
#include "tile.h"

#define NAMED(name) name##_avx_vnni
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define DOT_PAIRS _mm256_dpwssd_avx_epi32
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define WIDEN_SUMS(sum) sum
#include "tile.h"

#undef MM
#undef LANES
#undef ROWS
#undef Floats
#undef Ints
#undef LOAD
#undef LOAD_WIDENED
#undef LOAD_SCALES
#undef LOAD_ZERO_POINTS
#define MM(name) _mm512_##name
#define LANES 16
#define ROWS 8
#define Floats __m512
#define Ints __m512i
#define LOAD(i) _mm512_loadu_si512(i)
#define LOAD_WIDENED(i) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(i)))
#define LOAD_SCALES(i) (Floats) _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(i))), 16)
#define LOAD_ZERO_POINTS(i) TO_FLOATS(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(i))))

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define DOT_PAIRS(sum, w, x) _mm512_add_epi32(sum, _mm512_madd_epi16(w, x))
#define DOT_BYTES(sum, w, x) _mm512_add_epi16(sum, _mm512_maddubs_epi16(w, x))
#define WIDEN_SUMS(sum) _mm512_madd_epi16(sum, _mm512_set1_epi16(1))
#include "tile.h"

#define NAMED(name) name##_avx512_vnni
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define DOT_PAIRS _mm512_dpwssd_epi32
#define DOT_BYTES _mm512_dpbusd_epi32
#define WIDEN_SUMS(sum) sum
#include "tile.h"
#endif

// In the order of ISAS in in_c.py.
static const struct {
    void (*sum_tile)(const Tile *, float[][PANEL]);
    int64_t rows;
} MICROKERNELS[] = {
    {sum_tile_plain, 4},
#ifdef X86
    {sum_tile_avx2, 4}, {sum_tile_avx_vnni, 4}, {sum_tile_avx512, 8}, {sum_tile_avx512_vnni, 8},
#endif
};

// Returns a bit for each instruction set that this CPU can run.
int supported_isas(void) {
    int isas = 1;
#ifdef X86
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
    isas |= avx2 << 1 | avx512 << 3 | (avx512 && __builtin_cpu_supports("avx512vnni")) << 4;
#ifndef __clang__  // which cannot query it
    isas |= (avx2 && __builtin_cpu_supports("avxvnni")) << 2;
#endif
#endif
    return isas;
}

INLINE void quantise_block(const float *x, InputBlock *block, bool to_int8) {
    // As integers, magnitudes keep their order, and NaN is the largest. So a NaN reaches the scale.
    int32_t bits[BLOCK], max_bits = 0, sum = 0;
    memcpy(bits, x, sizeof bits);
    PRAGMA(omp simd reduction(max : max_bits))
    for (int k = 0; k < BLOCK; k++) max_bits = (bits[k] & INT32_MAX) > max_bits ? bits[k] & INT32_MAX : max_bits;
    float absmax;
    memcpy(&absmax, &max_bits, sizeof absmax);
    const float max_level = to_int8 ? 127 : 32767, inverse = absmax > 1e-30f ? max_level / absmax : 0;
    float shifted[BLOCK];
    SIMD_FOR(k, BLOCK) shifted[k] = x[k] * inverse + 12582912.0f;  // which leaves the rounded number in its low bits
    memcpy(bits, shifted, sizeof bits);
    if (to_int8) SIMD_SUM(sum, k, BLOCK) sum += block->bytes[k] = (int8_t)bits[k];
    else SIMD_FOR(k, BLOCK) block->pairs[k] = (int16_t)bits[k];
    block->scale = absmax / max_level, block->sum = sum * block->scale / 16;
}

// The rows of each `tile` are stored side by side.
VECTORISED static void quantise_row(const MatmulArgs *p, int64_t row, int64_t tile) {
    const int64_t inputs = p->inputs, blocks = (inputs + BLOCK - 1) / BLOCK;
    const int64_t first = row / tile * tile, stride = p->rows - first < tile ? p->rows - first : tile;
    for (int64_t block = 0; block < blocks; block++) {
        const int64_t start = row * inputs + block * BLOCK, left = inputs - block * BLOCK;
        float x[BLOCK];
        if (left < BLOCK) SIMD_FOR(k, BLOCK) x[k] = k < left ? load(p->x, start + k, p->bf16) : 0;
        else if (p->bf16) SIMD_FOR(k, BLOCK) x[k] = load(p->x, start + k, true);
        else SIMD_FOR(k, BLOCK) x[k] = load(p->x, start + k, false);
        InputBlock *to = p->quantised_x + first * blocks + block * stride + row - first;
        p->zero_points ? quantise_block(x, to, true) : quantise_block(x, to, false);
    }
}

INLINE void epilogue(const MatmulArgs *p, float *sums, int64_t row, int64_t first, int64_t count, bool bf16) {
    const int64_t i = row * p->outputs + first;
    if (p->bias) SIMD_FOR(o, count) sums[o] += load(p->bias, first + o, bf16);
    if (p->gelu) SIMD_FOR(o, count) sums[o] *= gelu_gate(sums[o]);
    if (bf16 && !p->out_f32) SIMD_FOR(o, count) store(p->out, i + o, sums[o], true);
    else memcpy((float *)p->out + i, sums, count * sizeof *sums);
}

// Multiplies rows [from, to) by one panel. The next is prefetched meanwhile, so memory and arithmetic overlap.
VECTORISED static void multiply_panel(const MatmulArgs *args, int64_t from, int64_t to, int64_t panel) {
    const MatmulArgs p = *args;
    const int64_t blocks = (p.inputs + BLOCK - 1) / BLOCK, block_bytes = BLOCK * PANEL / (p.zero_points ? 2 : 1);
    const int64_t size = MICROKERNELS[p.isa].rows, tiles = (to - from + size - 1) / size, start = panel * blocks;
    const int64_t first = panel * PANEL, count = p.outputs - first;
    Tile t = {.values = p.values + start * block_bytes, .scales = p.scales + start * PANEL, .blocks = blocks};
    t.zero_points = p.zero_points ? p.zero_points + start * PANEL : 0;
    t.prefetch = t.values + (tiles > 1 ? blocks * block_bytes : PREFETCH_BYTES);
    t.prefetch_step = (block_bytes + tiles - 1) / tiles;
    for (int64_t i = blocks * PANEL; i < 2 * blocks * PANEL; i += CACHE_LINE / 2) {
        __builtin_prefetch(t.scales + i);
        if (t.zero_points && i % CACHE_LINE == 0) __builtin_prefetch(t.zero_points + i);
    }
    for (int64_t row = from; row < to; row += size, t.prefetch += blocks * t.prefetch_step) {
        float sums[MAX_TILE_ROWS][PANEL];
        t.x = p.quantised_x + row * blocks, t.block_stride = t.rows = to - row < size ? to - row : size;
        MICROKERNELS[p.isa].sum_tile(&t, sums);
        for (int64_t i = 0; i < t.rows; i++) {
            if (count < PANEL) epilogue(&p, sums[i], row + i, first, count, p.bf16);
            else if (p.bf16) epilogue(&p, sums[i], row + i, first, PANEL, true);
            else epilogue(&p, sums[i], row + i, first, PANEL, false);
        }
    }
}

// Multiplies all rows by one thread's slice of the panels.
static void multiply_slice(void *args, size_t thread) {
    const MatmulArgs *p = args;
    const int64_t panels = (p->outputs + PANEL - 1) / PANEL, row_bytes = (p->inputs + BLOCK - 1) / BLOCK * sizeof(InputBlock);
    const int64_t tiles = (p->rows + MAX_TILE_ROWS - 1) / MAX_TILE_ROWS, chunks = 1 + p->rows * row_bytes / CHUNK_BYTES;
    const int64_t chunk = (tiles + chunks - 1) / chunks * MAX_TILE_ROWS, last = panels * (thread + 1) / p->threads;
    for (int64_t from = 0; from < p->rows; from += chunk)
        for (int64_t panel = panels * thread / p->threads; panel < last; panel++)
            multiply_panel(p, from, from + chunk < p->rows ? from + chunk : p->rows, panel);
}

void matmul_quantised(MatmulArgs *p) {
#pragma omp parallel for num_threads(p->threads) if (p->rows > 4)
    for (int64_t row = 0; row < p->rows; row++) quantise_row(p, row, MICROKERNELS[p->isa].rows);
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(p->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), p, multiply_slice);
#else
#pragma omp parallel for num_threads(p->threads)
    for (int64_t thread = 0; thread < p->threads; thread++) multiply_slice(p, thread);
#endif
}

// Copies an expert's quantised rows into tiles, a chunk at a time, and multiplies them by the task's panels.
static void multiply_expert(const GroupedArgs *g, Task t) {
    const int64_t blocks = (g->inputs + BLOCK - 1) / BLOCK, tile = MICROKERNELS[g->isa].rows, size = g->bf16 ? 2 : 4;
    const int64_t first_scale = t.expert * g->outputs * blocks, chunks = (t.rows + g->chunk_rows - 1) / g->chunk_rows;
    MatmulArgs p = {
        .values = g->values + first_scale * BLOCK / (g->zero_points ? 2 : 1),
        .scales = g->scales + first_scale,
        .zero_points = g->zero_points ? g->zero_points + first_scale : 0,
        .bias = g->bias ? g->bias + t.expert * g->outputs * size : 0,
        .quantised_x = (InputBlock *)g->buffers + t.thread * g->chunk_rows * blocks,
        .inputs = g->inputs, .outputs = g->outputs, .isa = g->isa, .bf16 = g->bf16,
    };
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const int64_t start = t.start + t.rows * chunk / chunks;
        p.rows = t.start + t.rows * (chunk + 1) / chunks - start, p.out = g->out + start * g->outputs * size;
        for (int64_t row = 0; row < p.rows; row++) {
            const int64_t first = row / tile * tile, stride = p.rows - first < tile ? p.rows - first : tile;
            const InputBlock *from = (InputBlock *)g->quantised_x + (g->tokens ? g->tokens[start + row] : start + row) * blocks;
            for (int64_t block = 0; block < blocks; block++) p.quantised_x[first * blocks + block * stride + row - first] = from[block];
        }
        for (int64_t panel = t.first_panel; panel < t.last_panel; panel++) multiply_panel(&p, 0, p.rows, panel);
    }
}

// Each row of x is quantised once, however many experts read it.
void grouped_matmul_quantised(const GroupedArgs *g) {
    const MatmulArgs p = {
        .x = g->x, .zero_points = g->zero_points, .quantised_x = g->quantised_x, .rows = g->x_rows, .inputs = g->inputs, .bf16 = g->bf16,
    };
#pragma omp parallel for num_threads(g->threads) if (p.rows > 8)
    for (int64_t row = 0; row < p.rows; row++) quantise_row(&p, row, 1);
    run_tasks(g, g->outputs / PANEL, multiply_expert);
}
