// The float32 matmul. in_c.py gives the shapes. Each sum runs over the inputs in order, whatever the batch size.

#include "../numbers.h"
#include "float32.h"
#include "grouped.h"

#define K_BLOCK 1024           // inputs at a time, so that many rows find their weights in a cache
#define CHUNK_BYTES (1 << 17)  // of rows, which stay in the L2 cache while the panels pass
#define PREFETCH_BYTES 1536    // how far ahead a lone tile prefetches

// Some rows times two vectors of outputs, over one block of the inputs.
typedef struct {
    const float *x, *weights;
    const char *prefetch;
    float *out;
    int64_t rows, count, x_stride, out_stride, prefetch_step;
    int64_t second_offset, second_out;  // from the first vector, in the weights and in the output
    bool accumulate;                    // the output holds the sums of the earlier input blocks
} Tile;

#define CASE(name, count, limit) case count: if (count <= limit) name##_rows(t, count); break;
#define SUM_TILE(name, target, Vector, limit)                                                                 \
    target INLINE void name##_rows(const Tile *args, int rows) {                                              \
        const Tile t = *args;                                                                                 \
        Vector first[8] = {0}, second[8] = {0};                                                               \
        if (t.accumulate) UNROLLED(row, rows) {                                                               \
            first[row] = *(Vector *)(t.out + row * t.out_stride);                                             \
            second[row] = *(Vector *)(t.out + row * t.out_stride + t.second_out);                             \
        }                                                                                                     \
        const char *prefetch = t.prefetch;                                                                    \
        for (int64_t k = 0; k < t.count; k++, prefetch += t.prefetch_step) {                                  \
            __builtin_prefetch(prefetch);                                                                     \
            if (sizeof(Vector) == CACHE_LINE) __builtin_prefetch(prefetch + t.second_offset * sizeof(float)); \
            const Vector w1 = *(Vector *)(t.weights + k * F32_PANEL);                                         \
            const Vector w2 = *(Vector *)(t.weights + k * F32_PANEL + t.second_offset);                       \
            UNROLLED(row, rows) {                                                                             \
                const float x = t.x[row * t.x_stride + k];                                                    \
                first[row] += x * w1, second[row] += x * w2;                                                  \
            }                                                                                                 \
        }                                                                                                     \
        UNROLLED(row, rows) {                                                                                 \
            *(Vector *)(t.out + row * t.out_stride) = first[row];                                             \
            *(Vector *)(t.out + row * t.out_stride + t.second_out) = second[row];                             \
        }                                                                                                     \
    }                                                                                                         \
    target static void name(const Tile *t) {                                                                  \
        switch (t->rows) {                                                                                    \
            CASE(name, 1, limit) CASE(name, 2, limit) CASE(name, 3, limit) CASE(name, 4, limit)               \
            CASE(name, 5, limit) CASE(name, 6, limit) CASE(name, 7, limit) CASE(name, 8, limit)               \
        }                                                                                                     \
    }

SUM_TILE(sum_plain, , Vec8, 2)
#ifdef __x86_64__
SUM_TILE(sum_avx2, __attribute__((target("avx2,fma"))), Vec8, 6)
SUM_TILE(sum_avx512, __attribute__((target("avx512f,fma"))), Vec16, 8)
#endif

// In the order of ISAS in in_c.py.
static const struct {
    void (*sum_tile)(const Tile *);
    int64_t rows, panels;
} MICROKERNELS[] = {
    {sum_plain, 2, 1},
#ifdef __x86_64__
    {sum_avx2, 6, 1}, {sum_avx512, 8, 2},
#endif
};

// Multiplies rows [from, to) by panels [first, last), and prefetches the next weights meanwhile.
static void multiply_panels(const MatmulArgs *p, int64_t from, int64_t to, int64_t first, int64_t last) {
    const int64_t size = MICROKERNELS[p->isa].rows, panels = MICROKERNELS[p->isa].panels;
    const int64_t tiles = (to - from + size - 1) / size, panel_size = p->inputs * F32_PANEL;
    const int64_t k_blocks = tiles > 1 ? (p->inputs + K_BLOCK - 1) / K_BLOCK : 1;
    const int64_t k_block = (p->inputs + k_blocks - 1) / k_blocks;
    Tile t = {.x_stride = p->inputs, .out_stride = p->outputs, .prefetch_step = (CACHE_LINE + tiles - 1) / tiles};
    for (int64_t start = 0; start < p->inputs; start += k_block)
        for (int64_t panel = first; panel < last; panel += panels) {
            const bool paired = panel + 1 < last;  // an odd last panel is computed twice
            t.second_offset = panels == 1 ? F32_PANEL / 2 : paired * panel_size;
            t.second_out = panels == 1 ? F32_PANEL / 2 : paired * F32_PANEL;
            t.count = p->inputs - start < k_block ? p->inputs - start : k_block, t.accumulate = start > 0;
            t.weights = p->panels + panel * panel_size + start * F32_PANEL;
            t.prefetch = tiles > 1 ? (const char *)(t.weights + panels * panel_size) : (const char *)t.weights + PREFETCH_BYTES;
            for (int64_t tile = 0; tile < tiles; tile++, t.prefetch += t.count * t.prefetch_step) {
                const int64_t row = from + (to - from) * tile / tiles;  // equal tiles, since a small one is slow
                t.rows = from + (to - from) * (tile + 1) / tiles - row;
                t.x = p->x + row * p->inputs + start, t.out = p->out + row * p->outputs + panel * F32_PANEL;
                MICROKERNELS[p->isa].sum_tile(&t);
            }
        }
}

VECTORISED static void epilogue(const MatmulArgs *args, int64_t from, int64_t to, int64_t first, int64_t count) {
    const MatmulArgs p = *args;
    for (int64_t row = from; row < to; row++) {
        float *out = p.out + row * p.outputs + first;
        if (p.bias) SIMD_FOR(t, count) out[t] += p.bias[first + t];
        if (p.gelu) SIMD_FOR(t, count) out[t] *= gelu_gate(out[t]);
    }
}

void multiply_f32_slice(const MatmulArgs *p, int64_t first, int64_t last) {
    const int64_t chunks = 1 + p->rows * (p->inputs < K_BLOCK ? p->inputs : K_BLOCK) * sizeof(float) / CHUNK_BYTES;
    for (int64_t chunk = 0; chunk < chunks && p->rows; chunk++) {
        const int64_t from = p->rows * chunk / chunks, to = p->rows * (chunk + 1) / chunks;
        multiply_panels(p, from, to, first, last);
        epilogue(p, from, to, first * F32_PANEL, (last - first) * F32_PANEL);
    }
}

void matmul_f32(const MatmulArgs *p) {
    const int64_t threads = p->rows * p->inputs * p->outputs > 1 << 18 ? p->threads : 1, panels = p->outputs / F32_PANEL;
#pragma omp parallel for num_threads(p->threads) if (threads > 1)
    for (int64_t thread = 0; thread < threads; thread++)
        multiply_f32_slice(p, panels * thread / threads, panels * (thread + 1) / threads);
}

static void multiply_expert(const GroupedArgs *g, Task t) {
    const MatmulArgs p = {
        .x = (const float *)g->x + t.start * g->inputs,
        .panels = (const float *)g->values + t.expert * g->outputs * g->inputs,
        .bias = g->bias ? (const float *)g->bias + t.expert * g->outputs : 0,
        .out = (float *)g->out + t.start * g->outputs,
        .rows = t.rows, .inputs = g->inputs, .outputs = g->outputs, .isa = g->isa,
    };
    multiply_f32_slice(&p, 2 * t.first_panel, 2 * t.last_panel);
}

// A task has whole pairs of panels, since AVX-512 multiplies two at a time.
void grouped_matmul_f32(const GroupedArgs *g) { run_tasks(g, g->outputs / (2 * F32_PANEL), multiply_expert); }
