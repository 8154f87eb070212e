// The matmul with quantised weights.
//
// The inputs are rounded to 8 bits too, with a scale for each block, so that a block's sum is of integers. A row's
// result depends on no other row.

#include "../cpu/amx.h"
#include "quantised.h"
#include "../matmul/grouped.h"

#define CHUNK_BYTES (1 << 18)  // of quantised rows, which stay in the L2 cache while the panels pass
#define PREFETCH_BYTES 1536    // how far ahead a lone tile prefetches
#define MAX_SERIAL_ROWS 4      // are quantised by one thread

typedef struct {
    const void *x;
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    const void *bias;
    void *out;
    InputBlock *quantised_x;  // [tiles, blocks, rows of the tile]
    int64_t rows, inputs, outputs, gelu, out_f32, isa, bf16, threads;
} MatmulArgs;

// Where a row's first block lies among `rows` rows in tiles of `size`. `stride` gets the distance to its next.
INLINE int64_t row_start(int64_t row, int64_t rows, int64_t size, int64_t blocks, int64_t *stride) {
    const int64_t first = row / size * size;
    *stride = min(rows - first, size);
    return first * blocks + row - first;
}

INLINE void quantise_block(const float *x, InputBlock *block, bool is_int4) {
    const float largest = absmax(x, BLOCK), inverse = largest > 1e-30f ? 127 / largest : 0;  // a NaN reaches the scale
    int32_t levels[BLOCK], sum = 0;
    SIMD_SUM(sum, k, BLOCK) sum += levels[k] = nearest_int(x[k] * inverse);
    SIMD_FOR(k, BLOCK) block->bytes[k] = levels[k];
    block->scale = largest * (1 / 127.0f);
    if (is_int4) block->sum = sum * block->scale / 16;
    else block->offset = -128u * sum;
}

VECTORISED static void quantise_row(const MatmulArgs *args, int64_t row, int64_t tile_rows) {
    const MatmulArgs p = *args;
    const int64_t blocks = cdiv(p.inputs, BLOCK);
    int64_t stride;
    InputBlock *to = p.quantised_x + row_start(row, p.rows, tile_rows, blocks, &stride);
    for (int64_t block = 0; block < blocks; block++, to += stride) {
        const int64_t start = row * p.inputs + block * BLOCK, left = p.inputs - block * BLOCK;
        float x[BLOCK];
        if (left < BLOCK) SIMD_FOR(k, BLOCK) x[k] = k < left ? load(p.x, start + k, p.bf16) : 0;
        else if (p.bf16) SIMD_FOR(k, BLOCK) x[k] = load(p.x, start + k, true);
        else SIMD_FOR(k, BLOCK) x[k] = load(p.x, start + k, false);
        quantise_block(x, to, p.zero_points);
    }
}

INLINE void epilogue(const MatmulArgs *p, float *sums, int64_t row, int64_t first, int64_t count, bool bf16) {
    const int64_t i = row * p->outputs + first;
    if (p->bias) SIMD_FOR(o, count) sums[o] += load(p->bias, first + o, bf16);
    if (p->gelu) SIMD_FOR(o, count) sums[o] *= gelu_gate(sums[o]);
    if (bf16 && !p->out_f32) SIMD_FOR(o, count) store(p->out, i + o, sums[o], true);
    else memcpy((float *)p->out + i, sums, count * sizeof *sums);
}

// Multiplies rows [from, to) by one or two panels. The next are prefetched meanwhile, so memory and arithmetic overlap.
VECTORISED static void multiply_tiles(const MatmulArgs *args, int64_t from, int64_t to, int64_t panel, int64_t panels) {
    const MatmulArgs p = *args;
    const int64_t blocks = cdiv(p.inputs, BLOCK), block_bytes = BLOCK * PANEL / (p.zero_points ? 2 : 1);
    const int64_t size = MICROKERNELS[p.isa].rows, tiles = cdiv(to - from, size), start = panel * blocks;
    const int64_t first = panel * PANEL, count = min(p.outputs - first, panels * PANEL);
    Tile t = {.values = p.values + start * block_bytes, .scales = p.scales + start * PANEL, .blocks = blocks};
    t.zero_points = p.zero_points ? p.zero_points + start * PANEL : 0, t.second_panel = (panels - 1) * blocks;
    t.prefetch_ahead = 2 * blocks * block_bytes, t.prefetch_step = cdiv(block_bytes, tiles);
    for (int64_t i = 2 * blocks * PANEL; i < 4 * blocks * PANEL; i += CACHE_LINE / 2) {
        __builtin_prefetch(t.scales + i);
        if (t.zero_points && i % CACHE_LINE == 0) __builtin_prefetch(t.zero_points + i);
    }
    for (int64_t row = from; row < to; row += size, t.prefetch_ahead += blocks * t.prefetch_step) {
        _Alignas(CACHE_LINE) TileSums sums;
        t.x = p.quantised_x + row * blocks, t.rows = min(to - row, size);
        MICROKERNELS[p.isa].sum_tile(&t, sums);
        for (int64_t i = 0; i < t.rows; i++) {
            if (count < TILE_OUTPUTS) epilogue(&p, sums[i], row + i, first, count, p.bf16);
            else if (p.bf16) epilogue(&p, sums[i], row + i, first, TILE_OUTPUTS, true);
            else epilogue(&p, sums[i], row + i, first, TILE_OUTPUTS, false);
        }
    }
}

// Multiplies all rows by panels [first, last).
static void multiply_panels(const MatmulArgs *p, int64_t first, int64_t last) {
    const int64_t size = MICROKERNELS[p->isa].rows, row_bytes = cdiv(p->inputs, BLOCK) * sizeof(InputBlock);
    const int64_t chunk = cdiv(cdiv(p->rows, size), 1 + p->rows * row_bytes / CHUNK_BYTES) * size;
#ifdef X86
    // Two each of sums, inputs and weights.
    static const TileConfig TILES = {1, .row_bytes = {64, 64, BLOCK, BLOCK, 64, 64}, .rows = {16, 16, 16, 16, BLOCK / 4, BLOCK / 4}};
    const bool uses_amx = p->isa == AMX && p->rows >= MIN_AMX_ROWS;
    if (uses_amx) configure_tiles(&TILES);
#endif
    for (int64_t from = 0; from < p->rows; from += chunk)
        for (int64_t panel = first; panel < last; panel += 2) multiply_tiles(p, from, min(from + chunk, p->rows), panel, min(last - panel, 2));
#ifdef X86
    if (uses_amx) release_tiles();
#endif
}

static void multiply_slice(void *args, size_t thread) {
    const MatmulArgs *p = args;
    const int64_t panels = cdiv(p->outputs, PANEL), pairs = cdiv(panels, 2);
    multiply_panels(p, pairs * thread / p->threads * 2, min(pairs * (thread + 1) / p->threads * 2, panels));
}

void matmul_quantised(MatmulArgs *p) {
    PARALLEL_FOR(row, p->rows, p->rows > MAX_SERIAL_ROWS ? p->threads : 1, quantise_row(p, row, MICROKERNELS[p->isa].rows));
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(p->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), p, multiply_slice);
#else
    PARALLEL_FOR(thread, p->threads, p->threads, multiply_slice(p, thread));
#endif
}

// Copies an expert's quantised rows into tiles, a chunk at a time, and multiplies them by the task's panels.
static void multiply_expert(const GroupedArgs *g, Task t) {
    const int64_t blocks = cdiv(g->inputs, BLOCK), size = g->bf16 ? 2 : 4;
    const int64_t first_scale = t.expert * g->outputs * blocks, chunks = cdiv(t.rows, g->chunk_rows);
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
        for (int64_t row = 0, stride; row < p.rows; row++) {
            const InputBlock *from = (InputBlock *)g->quantised_x + (g->tokens ? g->tokens[start + row] : start + row) * blocks;
            InputBlock *to = p.quantised_x + row_start(row, p.rows, MICROKERNELS[g->isa].rows, blocks, &stride);
            for (int64_t block = 0; block < blocks; block++) to[block * stride] = from[block];
        }
        multiply_panels(&p, 2 * t.first_panel, 2 * t.last_panel);
    }
}

// Each row of x is quantised once, however many experts read it. A task's panels are pairs here.
void grouped_matmul_quantised(const GroupedArgs *g) {
    const MatmulArgs p = {
        .x = g->x, .zero_points = g->zero_points, .quantised_x = g->quantised_x, .rows = g->x_rows, .inputs = g->inputs, .bf16 = g->bf16,
    };
    PARALLEL_FOR(row, p.rows, p.rows > MAX_SERIAL_ROWS ? g->threads : 1, quantise_row(&p, row, 1));
    run_tasks(g, g->outputs / TILE_OUTPUTS, multiply_expert);
}
