// The experts' products from the other side, grad @ weight, in float32 and for every packed format.
//
// The formats keep an input's outputs together, and this product needs the reverse. So a thread transposes the weights
// of a block of inputs at a time into its own buffer, which stays in the L2 cache, and runs the float32 matmul on that.

#include "../numbers.h"
#include "../matmul/float32.h"
#include "../matmul/grouped.h"
#include "../quantised/layout.h"

#define PREFETCH_PANELS 4  // how far ahead, since one block of each panel is read

typedef enum { FLOAT32, BFLOAT16, QUANTISED } Format;

// Both have rows of F32_PANEL floats.
INLINE void transpose_8x8(const float *from, float *to) {
    Vec8 pairs[8], quads[8];
    UNROLLED(i, 4) {
        const Vec8 a = *(Vec8 *)(from + 2 * i * F32_PANEL), b = *(Vec8 *)(from + (2 * i + 1) * F32_PANEL);
        pairs[2 * i] = SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13), pairs[2 * i + 1] = SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED(i, 4) {
        const Vec8 a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
        quads[2 * i] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13), quads[2 * i + 1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED(i, 4) {
        *(Vec8 *)(to + i * F32_PANEL) = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(Vec8 *)(to + (i + 4) * F32_PANEL) = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch((const char *)start + line);
}

// A quantised panel is twice as wide as `panel`.
INLINE void dequantise_tile(const GroupedArgs *g, int64_t panel, int64_t block, int bits, float tile[restrict BLOCK][F32_PANEL]) {
    const int64_t blocks = cdiv(g->inputs, BLOCK), index = panel / 2 * blocks + block, first = panel % 2 * F32_PANEL;
    const int64_t shift = __builtin_ctz(g->group_size / BLOCK), first_scale = (index >> shift) * PANEL + first;
    const uint32_t *stored = (const uint32_t *)(g->values + index * BLOCK_BYTES(bits)) + first;
    if (first) {
        const int64_t ahead = index + PREFETCH_PANELS / 2 * blocks;
        prefetch(g->values + ahead * BLOCK_BYTES(bits), BLOCK_BYTES(bits)), prefetch(g->scales + (ahead >> shift) * PANEL, 1);
        if (bits < 8) prefetch(g->zero_points + (ahead >> shift) * PANEL, 1);
    }
    float scales[F32_PANEL], zeros[F32_PANEL];
    SIMD_FOR(o, F32_PANEL) scales[o] = load(g->scales, first_scale + o, true);
    SIMD_FOR(o, F32_PANEL) zeros[o] = bits < 8 ? g->zero_points[first_scale + o] / (float)ZERO_POINT_STEPS(bits) : 0;
#define STORED(i) stored[(i) * PANEL + o]
    UNROLLED(word, BLOCK / 4) UNROLLED(byte, 4) SIMD_FOR(o, F32_PANEL)  // a word is little-endian
        tile[4 * word + byte][o] = (((int32_t)(UNPACK(STORED, word, bits) << (24 - 8 * byte)) >> 24) - zeros[o]) * scales[o];
}

// Reads the weights of one block of inputs for one panel of all experts' outputs. Past the last input they are 0.
INLINE void load_tile(const GroupedArgs *g, int64_t panel, int64_t block, Format format, float tile[restrict BLOCK][F32_PANEL]) {
    const int64_t left = g->inputs - block * BLOCK, count = left < BLOCK ? left : BLOCK;
    if (count < BLOCK) memset(tile, 0, BLOCK * sizeof *tile);
    if (format == FLOAT32) {
        const float *values = (const float *)g->values + (panel * g->inputs + block * BLOCK) * F32_PANEL;
        prefetch(values + PREFETCH_PANELS * g->inputs * F32_PANEL, BLOCK * F32_PANEL * sizeof *values);
        for (int64_t i = 0; i < count; i++) SIMD_FOR(o, F32_PANEL) tile[i][o] = values[i * F32_PANEL + o];
    } else if (format == BFLOAT16) {  // whose panels are twice as wide, and hold pairs of inputs
        const uint16_t *values = (const uint16_t *)g->values + (panel / 2 * g->inputs + block * BLOCK + panel % 2) * 2 * F32_PANEL;
        if (panel % 2) prefetch(values + PREFETCH_PANELS * g->inputs * F32_PANEL - 2 * F32_PANEL, BLOCK * 2 * F32_PANEL * sizeof *values);
        for (int64_t i = 0; i < count; i += 2) SIMD_FOR(o, F32_PANEL) {
            tile[i][o] = load(values, i * 2 * F32_PANEL + 2 * o, true);
            tile[i + 1][o] = load(values, i * 2 * F32_PANEL + 2 * o + 1, true);
        }
    } else {
        WITH_BITS(g->bits, dequantise_tile(g, panel, block, bits, tile))
    }
}

// Writes one block of an expert's inputs as the two panels [2, outputs, F32_PANEL] of a transposed weight.
VECTORISED static void transpose_block(const GroupedArgs *g, int64_t expert, int64_t block, Format format, float *to) {
    const int64_t panels = g->outputs / F32_PANEL;
    for (int64_t panel = 0; panel < panels; panel++) {
        _Alignas(CACHE_LINE) float tile[BLOCK][F32_PANEL];
        load_tile(g, expert * panels + panel, block, format, tile);
        for (int i = 0; i < BLOCK; i += 8)
            for (int o = 0; o < F32_PANEL; o += 8)
                transpose_8x8(&tile[i][o], to + (i / F32_PANEL * g->outputs + panel * F32_PANEL + o) * F32_PANEL + i % F32_PANEL);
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
        multiply_f32_slice(&p, 0, BLOCK / F32_PANEL);
    }
}

#define BACKWARD(name, format)                                                                    \
    static void multiply_##name(const GroupedArgs *g, Task t) { multiply_expert(g, t, format); } \
    void grouped_backward_##name(const GroupedArgs *g) { run_tasks(g, (g->inputs + BLOCK - 1) / BLOCK, multiply_##name); }

BACKWARD(f32, FLOAT32)
BACKWARD(bf16, BFLOAT16)
BACKWARD(quantised, QUANTISED)
