// The bfloat16 matmul for AVX-512. in_c.py gives the shapes.
//
// A decode step reads each weight once, from memory. The next panel is prefetched while this one is multiplied, so the
// step takes as long as the slower of the two, and not their sum.

#include "../numbers.h"

#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 9)
#include <immintrin.h>

#include "grouped.h"

#define PANEL 32               // outputs: two vectors
#define TILE 8                 // rows, whose sums fill half the registers
#define PAIR_BYTES 128         // a panel's weights for two inputs
#define BLOCK_BYTES (1 << 19)  // of rows, which stay in the L2 cache while the panels pass
#define BFLOAT16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

typedef struct {
    const uint32_t *x;  // two inputs a word
    const char *panels;
    const void *bias;
    void *out;
    int64_t rows, pairs, outputs, gelu, out_f32, bf16, threads;
} MatmulArgs;

typedef struct {
    const char *address;
    int64_t step;
} Prefetch;

BFLOAT16 INLINE void sum_tile(const MatmulArgs *p, const uint32_t *x, const char *panel, Prefetch prefetch, int rows,
                              float sums[TILE][PANEL]) {
    __m512 low[TILE], high[TILE];
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) low[row] = high[row] = _mm512_setzero_ps();
    for (int64_t pair = 0, pairs = p->pairs; pair < pairs; pair++, panel += PAIR_BYTES, prefetch.address += prefetch.step) {
        __builtin_prefetch(prefetch.address);
        __builtin_prefetch(prefetch.address + prefetch.step / 2);
        const __m512bh first = (__m512bh)_mm512_loadu_si512(panel), second = (__m512bh)_mm512_loadu_si512(panel + 64);
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            const __m512bh inputs = (__m512bh)_mm512_set1_epi32(x[row * pairs + pair]);
            low[row] = _mm512_dpbf16_ps(low[row], inputs, first);
            high[row] = _mm512_dpbf16_ps(high[row], inputs, second);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++)
        _mm512_storeu_ps(sums[row], low[row]), _mm512_storeu_ps(sums[row] + 16, high[row]);
}

BFLOAT16 INLINE void epilogue(const MatmulArgs *p, float *sums, int64_t row, int64_t first) {
    void *const out = p->out;
    const int64_t offset = row * p->outputs + first;
    if (p->bias) SIMD_FOR(t, PANEL) sums[t] += load(p->bias, first + t, true);
    if (p->gelu) SIMD_FOR(t, PANEL) sums[t] *= gelu_gate(sums[t]);
    if (p->out_f32) memcpy((float *)out + offset, sums, PANEL * sizeof *sums);
    else SIMD_FOR(t, PANEL) store(out, offset + t, sums[t], true);
}

BFLOAT16 static void multiply_panel(const MatmulArgs *p, int64_t from, int64_t to, int64_t panel_index) {
    const int64_t bytes = p->pairs * PAIR_BYTES, tiles = (to - from + TILE - 1) / TILE;
    const char *panel = p->panels + panel_index * bytes;
    // The tiles share the prefetch of the next panel. A lone tile prefetches just ahead of itself.
    Prefetch prefetch = {panel + (tiles > 1 ? bytes : 4096), (PAIR_BYTES + tiles - 1) / tiles};
    for (int64_t row = from; row < to; row += TILE, prefetch.address += bytes / tiles) {
        const int rows = to - row < TILE ? to - row : TILE;
        float sums[TILE][PANEL];
#define ROWS(count) case count: sum_tile(p, p->x + row * p->pairs, panel, prefetch, count, sums); break;
        switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) }
        for (int i = 0; i < rows; i++) epilogue(p, sums[i], row + i, panel_index * PANEL);
    }
}

// Computes panels [first, last) of the output, for all rows.
static void multiply_slice(const MatmulArgs *p, int64_t first, int64_t last) {
    const int64_t tiles = (p->rows + TILE - 1) / TILE, blocks = 1 + p->rows * p->pairs * 4 / BLOCK_BYTES;
    const int64_t block = (tiles + blocks - 1) / blocks * TILE;
    for (int64_t from = 0; from < p->rows; from += block)
        for (int64_t panel_index = first; panel_index < last; panel_index++)
            multiply_panel(p, from, from + block < p->rows ? from + block : p->rows, panel_index);
}

void matmul_bf16(const MatmulArgs *p) {
    const int64_t panels = p->outputs / PANEL;
#pragma omp parallel for num_threads(p->threads)
    for (int64_t thread = 0; thread < p->threads; thread++)
        multiply_slice(p, panels * thread / p->threads, panels * (thread + 1) / p->threads);
}

static void multiply_expert(const GroupedArgs *g, Task t) {
    const MatmulArgs p = {
        .x = (const uint32_t *)g->x + t.start * g->inputs / 2,
        .panels = g->values + t.expert * g->outputs * g->inputs * sizeof(uint16_t),
        .bias = g->bias ? (const uint16_t *)g->bias + t.expert * g->outputs : 0,
        .out = (uint16_t *)g->out + t.start * g->outputs,
        .rows = t.rows, .pairs = g->inputs / 2, .outputs = g->outputs,
    };
    multiply_slice(&p, t.first_panel, t.last_panel);
}

void grouped_matmul_bf16(const GroupedArgs *g) { run_tasks(g, g->outputs / PANEL, multiply_expert); }
#endif
