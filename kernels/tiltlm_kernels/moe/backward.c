// The experts' products from the other side, grad @ weight, in float32 and for every packed format.
//
// The formats keep an input's outputs together, and this product needs the reverse. So a thread transposes the weights
// of 32 inputs at a time into its own buffer, which stays in the L2 cache, and runs the float32 matmul on that.

#include "../numbers.h"
#include "../matmul/float32.h"
#include "../matmul/grouped.h"

#define BLOCK 32           // inputs: a quantised block, and two panels of the transposed weight
#define PREFETCH_PANELS 4  // how far ahead, since one block of each panel is read

typedef enum { FLOAT32, BFLOAT16, INT8, INT4 } Format;

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t Indices __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#endif

// Both have rows of PANEL floats.
INLINE void transpose_8x8(const float *from, float *to) {
    Vec8 pairs[8], quads[8];
    UNROLLED(i, 4) {
        const Vec8 a = *(Vec8 *)(from + 2 * i * PANEL), b = *(Vec8 *)(from + (2 * i + 1) * PANEL);
        pairs[2 * i] = SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13), pairs[2 * i + 1] = SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED(i, 4) {
        const Vec8 a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
        quads[2 * i] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13), quads[2 * i + 1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED(i, 4) {
        *(Vec8 *)(to + i * PANEL) = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(Vec8 *)(to + (i + 4) * PANEL) = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch((const char *)start + line);
}

// Reads the weights of one block of inputs for one panel of all experts' outputs. Past the last input they are 0.
INLINE void load_tile(const GroupedArgs *g, int64_t panel, int64_t block, Format format, float tile[restrict BLOCK][PANEL]) {
    const int64_t blocks = (g->inputs + BLOCK - 1) / BLOCK, left = g->inputs - block * BLOCK, count = left < BLOCK ? left : BLOCK;
    if (count < BLOCK) memset(tile, 0, BLOCK * sizeof *tile);
    if (format == FLOAT32) {
        const float *values = (const float *)g->values + (panel * g->inputs + block * BLOCK) * PANEL;
        prefetch(values + PREFETCH_PANELS * g->inputs * PANEL, BLOCK * PANEL * sizeof *values);
        for (int64_t i = 0; i < count; i++) SIMD_FOR(o, PANEL) tile[i][o] = values[i * PANEL + o];
    } else if (format == BFLOAT16) {  // whose panels are twice as wide, and hold pairs of inputs
        const uint16_t *values = (const uint16_t *)g->values + (panel / 2 * g->inputs + block * BLOCK + panel % 2) * 2 * PANEL;
        if (panel % 2) prefetch(values + PREFETCH_PANELS * g->inputs * PANEL - 2 * PANEL, BLOCK * 2 * PANEL * sizeof *values);
        for (int64_t i = 0; i < count; i += 2) SIMD_FOR(o, PANEL) {
            tile[i][o] = load(values, i * 2 * PANEL + 2 * o, true);
            tile[i + 1][o] = load(values, i * 2 * PANEL + 2 * o + 1, true);
        }
    } else {
        const int64_t index = panel * blocks + block, ahead = PREFETCH_PANELS * blocks, bytes = BLOCK * PANEL / (format == INT4 ? 2 : 1);
        float scales[PANEL], zeros[PANEL];
        prefetch(g->values + (index + ahead) * bytes, bytes), prefetch(g->scales + (index + ahead) * PANEL, 1);
        SIMD_FOR(o, PANEL) scales[o] = load(g->scales, index * PANEL + o, true);
        // An output's values for consecutive inputs share a little-endian word.
        if (format == INT8) UNROLLED(quad, BLOCK / 4) UNROLLED(byte, 4) {
            const uint32_t *words = (const uint32_t *)(g->values + index * bytes) + quad * PANEL;
            SIMD_FOR(o, PANEL) tile[4 * quad + byte][o] = ((int32_t)(words[o] << (24 - 8 * byte)) >> 24) * scales[o];
        } else {
            prefetch(g->zero_points + (index + ahead) * PANEL, 1);
            SIMD_FOR(o, PANEL) zeros[o] = g->zero_points[index * PANEL + o] / 16.0f;
            UNROLLED(quad, 4) UNROLLED(nibble, 8) {
                const int32_t *words = (const int32_t *)(g->values + index * bytes) + quad * PANEL;
                SIMD_FOR(o, PANEL) tile[nibble % 2 * 16 + quad * 4 + nibble / 2][o] = ((words[o] >> 4 * nibble & 15) - zeros[o]) * scales[o];
            }
        }
    }
}

// Writes one block of an expert's inputs as the two panels [2, outputs, PANEL] of a transposed weight.
VECTORISED static void transpose_block(const GroupedArgs *g, int64_t expert, int64_t block, Format format, float *to) {
    const int64_t panels = g->outputs / PANEL;
    for (int64_t panel = 0; panel < panels; panel++) {
        _Alignas(CACHE_LINE) float tile[BLOCK][PANEL];
        load_tile(g, expert * panels + panel, block, format, tile);
        for (int i = 0; i < BLOCK; i += 8)
            for (int o = 0; o < PANEL; o += 8)
                transpose_8x8(&tile[i][o], to + (i / PANEL * g->outputs + panel * PANEL + o) * PANEL + i % PANEL);
    }
}

// A task's panels are blocks of inputs here. The output has whole blocks.
static void multiply_expert(const GroupedArgs *g, Task t, Format format) {
    const int64_t width = (g->inputs + BLOCK - 1) / BLOCK * BLOCK;
    float *transposed = (float *)g->buffers + t.thread * g->outputs * BLOCK;
    MatmulArgs p = {
        .x = (const float *)g->x + t.start * g->outputs, .panels = transposed,
        .rows = t.rows, .inputs = g->outputs, .outputs = width, .isa = g->isa,
    };
    for (int64_t block = t.first_panel; block < t.last_panel; block++) {
        transpose_block(g, t.expert, block, format, transposed);
        p.out = (float *)g->out + t.start * width + block * BLOCK;
        multiply_f32_slice(&p, 0, BLOCK / PANEL);
    }
}

#define BACKWARD(name, format)                                                                    \
    static void multiply_##name(const GroupedArgs *g, Task t) { multiply_expert(g, t, format); } \
    void grouped_backward_##name(const GroupedArgs *g) { run_tasks(g, (g->inputs + BLOCK - 1) / BLOCK, multiply_##name); }

BACKWARD(f32, FLOAT32)
BACKWARD(bf16, BFLOAT16)
BACKWARD(quantised, g->zero_points ? INT4 : INT8)
