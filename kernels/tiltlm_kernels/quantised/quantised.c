// The matmul with quantised weights.
//
// The inputs are rounded to 8 bits too, with a scale for each block, so that a block's sum is of integers. A row's
// result depends on no other row.

#include "../cpu/amx.h"
#include "quantised.h"
#include "../matmul/grouped.h"

#define CHUNK_BYTES (1 << 18)  // of quantised rows, which stay in the L2 cache while the panels pass
#define MAX_RANGES 4           // of tasks that one thread looks at
#define MAX_SERIAL_ROWS 4      // are quantised by one thread

typedef struct {
    const void *x;
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    const float *input_scales;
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
        if (p.input_scales && left < BLOCK) SIMD_FOR(k, left) x[k] *= p.input_scales[block * BLOCK + k];
        else if (p.input_scales) SIMD_FOR(k, BLOCK) x[k] *= p.input_scales[block * BLOCK + k];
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
    t.prefetch = t.values + 2 * blocks * block_bytes, t.prefetch_step = cdiv(2 * block_bytes, tiles);
    for (int64_t i = 2 * blocks * PANEL; i < 4 * blocks * PANEL; i += CACHE_LINE / 2) {
        __builtin_prefetch(t.scales + i);
        if (t.zero_points && i % CACHE_LINE == 0) __builtin_prefetch(t.zero_points + i);
    }
    for (int64_t row = from; row < to; row += size, t.prefetch += blocks * t.prefetch_step) {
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

static void start_tiles(const MatmulArgs *p) {
#ifdef X86
    // Two each of sums, inputs and weights.
    static const TileConfig TILES = {1, .row_bytes = {64, 64, BLOCK, BLOCK, 64, 64}, .rows = {16, 16, 16, 16, BLOCK / 4, BLOCK / 4}};
    if (p->isa == AMX && p->rows >= MIN_AMX_ROWS) configure_tiles(&TILES);
#endif
}

static void end_tiles(const MatmulArgs *p) {
#ifdef X86
    if (p->isa == AMX && p->rows >= MIN_AMX_ROWS) release_tiles();
#endif
}

// A task is a chunk of rows times two panels. Each thread has a range of them, which it reads as one stream.
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t range;  // its next task, and above that its end
} TaskRange;

typedef struct {
    const MatmulArgs *args;
    TaskRange *ranges;
    int64_t panels, chunk_rows;
} Matmul;

// Takes the first task of a thread's own range, or the last of another's. Returns -1 if none is left.
INLINE int64_t take_task(TaskRange *tasks, bool is_own) {
    for (uint64_t range = tasks->range; (uint32_t)range < range >> 32;)
        if (atomic_compare_exchange_weak(&tasks->range, &range, is_own ? range + 1 : range - (1ull << 32)))
            return is_own ? (uint32_t)range : (range >> 32) - 1;
    return -1;
}

// A thread that has finished helps the next ones, since cores do not get equal shares of the bandwidth.
static void multiply_tasks(void *matmul, size_t thread) {
    const Matmul m = *(Matmul *)matmul;
    const int64_t pairs = cdiv(m.panels, 2), threads = m.args->threads;
    start_tiles(m.args);
    for (int64_t i = 0, task; i < min(threads, MAX_RANGES); i++)
        while ((task = take_task(m.ranges + (thread + i) % threads, i == 0)) >= 0) {
            const int64_t from = task / pairs * m.chunk_rows, panel = task % pairs * 2;
            multiply_tiles(m.args, from, min(from + m.chunk_rows, m.args->rows), panel, min(m.panels - panel, 2));
        }
    end_tiles(m.args);
}

void matmul_quantised(const MatmulArgs *p) {
    if (!p->rows) return;
    const int64_t size = MICROKERNELS[p->isa].rows, bytes = p->rows * cdiv(p->inputs, BLOCK) * sizeof(InputBlock);
    PARALLEL_FOR(row, p->rows, p->rows > MAX_SERIAL_ROWS ? p->threads : 1, quantise_row(p, row, size));
    TaskRange ranges[p->threads];
    Matmul m = {p, ranges, cdiv(p->outputs, PANEL), cdiv(cdiv(p->rows, size), cdiv(bytes, CHUNK_BYTES)) * size};
    const int64_t tasks = cdiv(p->rows, m.chunk_rows) * cdiv(m.panels, 2);
    for (int64_t i = 0; i < p->threads; i++) atomic_init(&ranges[i].range, tasks * i / p->threads | tasks * (i + 1) / p->threads << 32);
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(p->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), &m, multiply_tasks);
#else
    PARALLEL_FOR(thread, p->threads, p->threads, multiply_tasks(&m, thread));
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
        start_tiles(&p);
        for (int64_t pair = t.first_panel; pair < t.last_panel; pair++) multiply_tiles(&p, 0, p.rows, 2 * pair, 2);
        end_tiles(&p);
    }
}

// Each row of x is quantised once, however many experts read it. A task's panels are pairs here.
void grouped_matmul_quantised(const GroupedArgs *g) {
    const MatmulArgs p = {
        .x = g->x, .zero_points = g->zero_points, .input_scales = g->input_scales, .quantised_x = g->quantised_x,
        .rows = g->x_rows, .inputs = g->inputs, .bf16 = g->bf16,
    };
    PARALLEL_FOR(row, p.rows, p.rows > MAX_SERIAL_ROWS ? g->threads : 1, quantise_row(&p, row, 1));
    run_tasks(g, g->outputs / TILE_OUTPUTS, multiply_expert);
}
