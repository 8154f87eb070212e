// The matmul with quantised weights.
//
// The inputs are rounded to 8 bits too, with a scale for each group, so that a group's sum is of integers. A row's
// result depends on no other row.

#include "../cpu/amx.h"
#include "quantised.h"
#include "../matmul/grouped.h"

#define CHUNK_BYTES (5 << 16)  // of quantised rows, which stay in the L2 cache while the panels pass
#define SPAN 2048              // inputs that are quantised together
#define MAX_RANGES 4           // of tasks that one thread looks at
#define SHARES 4               // a thread takes this fraction of a range's remaining tasks
#define MAX_SERIAL_ROWS 4      // are quantised by one thread

typedef struct {
    const void *x;
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    const float *input_scales;
    const void *bias;
    void *out;
    int8_t *quantised_x;  // in tiles
    int64_t rows, inputs, outputs, bits, group_size, gelu, out_f32, isa, bf16, threads;
} MatmulArgs;

INLINE int64_t num_groups(const MatmulArgs *p) { return cdiv(p->inputs, p->group_size); }
INLINE int64_t num_lines(const MatmulArgs *p) { return cdiv(p->inputs, CACHE_LINE); }  // of a quantised row
INLINE int64_t row_bytes(const MatmulArgs *p) { return num_lines(p) * CACHE_LINE + num_groups(p) * sizeof(InputGroup); }

typedef struct {
    int8_t *bytes;
    InputGroup *groups;
    int64_t tile_rows;  // the stride of both, in lines and in groups
} QuantisedRow;

// Finds a row in tiles of `size` rows, of which the last may have fewer.
INLINE QuantisedRow find_row(const MatmulArgs *p, int64_t row, int64_t size) {
    const int64_t index = row % size, tile_rows = min(p->rows - (row - index), size);
    int8_t *tile = p->quantised_x + (row - index) * row_bytes(p);
    return (QuantisedRow){tile + index * CACHE_LINE, (InputGroup *)(tile + num_lines(p) * tile_rows * CACHE_LINE) + index, tile_rows};
}

// The fast Walsh-Hadamard transform: three stages within each vector, and the rest between vectors.
INLINE void hadamard(float *x, int size) {
    Vec8 v[MAX_GROUP_SIZE / 8];
    PRAGMA(GCC unroll 32) for (int i = 0; i < size / 8; i++) {
        Vec8 a = ((Vec8 *)x)[i];
        a = a * (Vec8){1, -1, 1, -1, 1, -1, 1, -1} + SHUFFLE(a, a, 1, 0, 3, 2, 5, 4, 7, 6);
        a = a * (Vec8){1, 1, -1, -1, 1, 1, -1, -1} + SHUFFLE(a, a, 2, 3, 0, 1, 6, 7, 4, 5);
        v[i] = a * (Vec8){1, 1, 1, 1, -1, -1, -1, -1} + SHUFFLE(a, a, 4, 5, 6, 7, 0, 1, 2, 3);
    }
    UNROLLED(stage, __builtin_ctz(size / 8)) UNROLLED(pair, size / 16) {
        const int span = 1 << stage, i = pair / span * 2 * span + pair % span;
        const Vec8 a = v[i], b = v[i + span];
        v[i] = a + b, v[i + span] = a - b;
    }
    PRAGMA(GCC unroll 32) for (int i = 0; i < size / 8; i++) ((Vec8 *)x)[i] = v[i];
}

// Quantises up to SPAN inputs. Each step is a long chain for one group, so it is done for all before the next begins.
INLINE void quantise_span(const MatmulArgs *p, int64_t row, int64_t first, QuantisedRow to, int size) {
    const int64_t count = min(p->inputs - first, SPAN), groups = cdiv(count, size), start = row * p->inputs + first;
    _Alignas(CACHE_LINE) float x[SPAN], largest[SPAN / BLOCK], inverses[SPAN / BLOCK];
    if (p->bf16) SIMD_FOR(k, count) x[k] = load(p->x, start + k, true);
    else SIMD_FOR(k, count) x[k] = load(p->x, start + k, false);
    for (int64_t k = count; k < groups * size; k++) x[k] = 0;
    if (p->input_scales) {
        SIMD_FOR(k, groups * size) x[k] *= p->input_scales[first + k];
        for (int64_t group = 0; group < groups; group++) hadamard(x + group * size, size);
    }
    for (int64_t group = 0; group < groups; group++) largest[group] = absmax(x + group * size, size);
    SIMD_FOR(group, groups) inverses[group] = largest[group] > 1e-30f ? 127 / largest[group] : 0;  // a NaN reaches the scale
    for (int64_t group = 0; group < groups; group++) {
        int32_t levels[MAX_GROUP_SIZE], sum = 0;
        SIMD_SUM(sum, k, size) sum += levels[k] = nearest_int(x[group * size + k] * inverses[group]);
        UNROLLED(block, size / BLOCK) {
            int8_t *bytes = to.bytes + input_offset((first + group * size) / BLOCK + block, to.tile_rows);
            SIMD_FOR(k, BLOCK) bytes[k] = levels[block * BLOCK + k];
        }
        InputGroup *header = to.groups + (first / size + group) * to.tile_rows;
        header->scale = largest[group] * (1 / 127.0f);
        if (p->bits < 8) header->sum = sum * header->scale / ZERO_POINT_STEPS(p->bits);
        else header->offset = -128u * sum;
    }
}

VECTORISED static void quantise_row(const MatmulArgs *args, int64_t row, int64_t tile_rows) {
    const MatmulArgs p = *args;
    const QuantisedRow to = find_row(&p, row, tile_rows);
    for (int64_t first = 0; first < p.inputs; first += SPAN) switch (p.group_size) {
#define CASE(size) case size: quantise_span(&p, row, first, to, size); break;
        CASE(32) CASE(64) CASE(128) CASE(256)
    }
}

INLINE void epilogue(const MatmulArgs *p, float *sums, int64_t row, int64_t first, int64_t count, bool bf16) {
    const int64_t i = row * p->outputs + first;
    if (p->bias) SIMD_FOR(o, count) sums[o] += load(p->bias, first + o, bf16);
    if (p->gelu) SIMD_FOR(o, count) sums[o] *= gelu_gate(sums[o]);
    if (bf16 && !p->out_f32) SIMD_FOR(o, count) store(p->out, i + o, sums[o], true);
    else memcpy((float *)p->out + i, sums, count * sizeof *sums);
}

// Multiplies rows [from, to) by a panel. The next is prefetched meanwhile, so memory and arithmetic overlap.
VECTORISED static void multiply_tiles(const MatmulArgs *args, int64_t from, int64_t to, int64_t panel) {
    const MatmulArgs p = *args;
    const int64_t groups = num_groups(&p), blocks = cdiv(p.inputs, BLOCK), block_bytes = BLOCK_BYTES(p.bits);
    const int64_t size = MICROKERNELS[p.isa].rows, tiles = cdiv(to - from, size), start = panel * groups * PANEL;
    const int64_t first = panel * PANEL, count = min(p.outputs - first, PANEL), x_stride = row_bytes(&p);
    Tile t = {.values = p.values + panel * blocks * block_bytes, .scales = p.scales + start, .bits = p.bits};
    t.zero_points = p.zero_points ? p.zero_points + start : 0;
    t.groups = groups, t.group_blocks = p.group_size / BLOCK;
    t.prefetch = t.values + blocks * block_bytes, t.prefetch_step = cdiv(block_bytes, tiles);
    for (int64_t i = groups * PANEL; i < 2 * groups * PANEL; i += CACHE_LINE / 2) {
        __builtin_prefetch(t.scales + i);
        if (t.zero_points && i % CACHE_LINE == 0) __builtin_prefetch(t.zero_points + i);
    }
    for (int64_t row = from; row < to; row += size, t.prefetch += blocks * t.prefetch_step) {
        _Alignas(CACHE_LINE) TileSums sums;
        t.x = p.quantised_x + row * x_stride, t.rows = min(to - row, size);
        t.x_groups = (const InputGroup *)(t.x + num_lines(&p) * t.rows * CACHE_LINE);
        MICROKERNELS[p.isa].sum_tile(&t, sums);
        for (int64_t i = 0; i < t.rows; i++) {
            if (count < PANEL) epilogue(&p, sums[i], row + i, first, count, p.bf16);
            else if (p.bf16) epilogue(&p, sums[i], row + i, first, PANEL, true);
            else epilogue(&p, sums[i], row + i, first, PANEL, false);
        }
    }
}

static void start_tiles(const MatmulArgs *p) {
#ifdef X86
    if (p->isa != AMX || p->rows < MIN_AMX_ROWS) return;
    const int depth = amx_blocks(p->group_size / BLOCK) * BLOCK;
    // Two each of sums, inputs and weights.
    configure_tiles(&(TileConfig){1, .row_bytes = {64, 64, depth, depth, 64, 64}, .rows = {16, 16, 16, 16, depth / 4, depth / 4}});
#endif
}

static void end_tiles(const MatmulArgs *p) {
#ifdef X86
    if (p->isa == AMX && p->rows >= MIN_AMX_ROWS) release_tiles();
#endif
}

// A task is a chunk of rows times a panel. Each thread has a range of them, which it reads as one stream.
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t range;  // its next task, and above that its end
} TaskRange;

typedef struct {
    const MatmulArgs *args;
    TaskRange *ranges;
    int64_t panels, chunk_rows;
} Matmul;

// Takes the first tasks of a thread's own range, or the last of another's. Returns their number, which is 0 at the end.
// The atomic operation stalls the stream of weights, so a thread takes a share of what is left.
INLINE int64_t take_share(TaskRange *tasks, bool is_own, int64_t *first) {
    for (uint64_t range = tasks->range, left; (left = (range >> 32) - (uint32_t)range);) {
        const uint64_t count = cdiv(left, SHARES);
        if (!atomic_compare_exchange_weak(&tasks->range, &range, is_own ? range + count : range - (count << 32))) continue;
        *first = is_own ? (uint32_t)range : (range >> 32) - count;
        return count;
    }
    return 0;
}

// A thread that has finished helps the next ones, since cores do not get equal shares of the bandwidth.
static void multiply_tasks(void *matmul, size_t thread) {
    const Matmul m = *(Matmul *)matmul;
    const int64_t threads = m.args->threads;
    start_tiles(m.args);
    for (int64_t i = 0, task, count; i < min(threads, MAX_RANGES); i++)
        while ((count = take_share(m.ranges + (thread + i) % threads, i == 0, &task)))
            for (; count--; task++) {
                const int64_t from = task / m.panels * m.chunk_rows;
                multiply_tiles(m.args, from, min(from + m.chunk_rows, m.args->rows), task % m.panels);
            }
    end_tiles(m.args);
}

void matmul_quantised(const MatmulArgs *p) {
    if (!p->rows) return;
    const int64_t size = MICROKERNELS[p->isa].rows, bytes = p->rows * row_bytes(p);
    PARALLEL_FOR(row, p->rows, p->rows > MAX_SERIAL_ROWS ? p->threads : 1, quantise_row(p, row, size));
    TaskRange ranges[p->threads];
    Matmul m = {p, ranges, cdiv(p->outputs, PANEL), cdiv(cdiv(p->rows, size), cdiv(bytes, CHUNK_BYTES)) * size};
    const int64_t tasks = cdiv(p->rows, m.chunk_rows) * m.panels;
    for (int64_t i = 0; i < p->threads; i++) atomic_init(&ranges[i].range, tasks * i / p->threads | tasks * (i + 1) / p->threads << 32);
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(p->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), &m, multiply_tasks);
#else
    PARALLEL_FOR(thread, p->threads, p->threads, multiply_tasks(&m, thread));
#endif
}

static MatmulArgs grouped_inputs(const GroupedArgs *g) {
    return (MatmulArgs){
        .x = g->x, .input_scales = g->input_scales, .quantised_x = g->quantised_x, .rows = g->x_rows, .inputs = g->inputs,
        .outputs = g->outputs, .bits = g->bits, .group_size = g->group_size, .isa = g->isa, .bf16 = g->bf16,
    };
}

// Copies an expert's quantised rows into tiles, a chunk at a time, and multiplies them by the task's panels.
static void multiply_expert(const GroupedArgs *g, Task t) {
    const int64_t size = g->bf16 ? 2 : 4, chunks = cdiv(t.rows, g->chunk_rows);
    const MatmulArgs inputs = grouped_inputs(g);
    const int64_t groups = num_groups(&inputs), first_scale = t.expert * g->outputs * groups;
    MatmulArgs p = inputs;
    p.values = g->values + first_scale * g->group_size * g->bits / 8, p.scales = g->scales + first_scale;
    p.zero_points = g->zero_points ? g->zero_points + first_scale : 0;
    p.bias = g->bias ? g->bias + t.expert * g->outputs * size : 0;
    p.quantised_x = (int8_t *)g->buffers + t.thread * g->chunk_rows * row_bytes(&p);
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const int64_t start = t.start + t.rows * chunk / chunks;
        p.rows = t.start + t.rows * (chunk + 1) / chunks - start, p.out = g->out + start * g->outputs * size;
        for (int64_t row = 0; row < p.rows; row++) {
            const QuantisedRow from = find_row(&inputs, g->tokens ? g->tokens[start + row] : start + row, 1);
            const QuantisedRow to = find_row(&p, row, MICROKERNELS[g->isa].rows);
            for (int64_t i = 0; i < num_lines(&p) * CACHE_LINE; i += CACHE_LINE) memcpy(to.bytes + i * to.tile_rows, from.bytes + i, CACHE_LINE);
            for (int64_t group = 0; group < groups; group++) to.groups[group * to.tile_rows] = from.groups[group];
        }
        start_tiles(&p);
        for (int64_t panel = t.first_panel; panel < t.last_panel; panel++) multiply_tiles(&p, 0, p.rows, panel);
        end_tiles(&p);
    }
}

// Each row of x is quantised once, however many experts read it.
void grouped_matmul_quantised(const GroupedArgs *g) {
    const MatmulArgs p = grouped_inputs(g);
    PARALLEL_FOR(row, p.rows, p.rows > MAX_SERIAL_ROWS ? g->threads : 1, quantise_row(&p, row, 1));
    run_tasks(g, g->outputs / PANEL, multiply_expert);
}
