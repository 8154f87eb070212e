// Paged flash attention for decode, prefill and draft tokens. It reads the cache in place.
//
// A task is a tile of one row's tokens, with all the query heads of some KV heads. Each chunk of keys gets a softmax of
// its own. The chunks of a segment are merged in order, and then the segments. So a token's result is the same in any
// tile, and whether or not a long row's segments are split among threads.

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "../cpu/amx.h"
#include "flash.h"

#define SEGMENT (4 * CHUNK)  // keys, starting at a multiple of this
#define TILE_ELEMENTS 16384  // of a tile's queries, which stay in the L2 cache with their states
#define TASKS_PER_THREAD 4   // at least, where the rows can be cut that finely
#define FEW_ROWS 48          // up to which a tile mostly waits for memory
#define MIN_PARALLEL_WORK 4096  // keys times rows. Less is quicker without other threads

typedef struct {
    int64_t token, count, kv_head, kv_heads;  // the first and the number of each. A KV head has `count` * group rows
    int64_t from, to;                         // the positions that any of its tokens reads
    float *parts;                             // if it is split: [segments, KV heads, rows, STATE_WIDTH]
} Tile;

typedef struct {
    const Tile *tile;
    int64_t from, to;  // positions: the tile's, or those of some of its segments
} Task;

typedef struct {
    const Task *tasks;
    int64_t count;
    _Atomic int64_t next;
} TaskQueue;

INLINE int64_t group_size(const Attention *a) { return a->heads / a->kv_heads; }
INLINE int64_t padded_dim(const Attention *a) { return cdiv(a->dim, ALIGNMENT) * ALIGNMENT; }
INLINE int64_t num_segments(const Tile *tile) { return tile->from < tile->to ? cdiv(tile->to, SEGMENT) - tile->from / SEGMENT : 0; }

static const Task *take_task(TaskQueue *queue) {
    const int64_t index = queue->next++;
    return index < queue->count ? queue->tasks + index : 0;
}

// Looks up the blocks of a tile's chunk, and returns its first KV head. Blocks that are not read get an offset of 0.
static Blocks find_blocks(const Attention *a, const Tile *tile, int64_t start, int64_t *offsets) {
    const int shift = __builtin_ctz(a->cache.block_size);
    const int64_t end = (min(tile->to - start, CHUNK) + a->cache.block_size - 1) >> shift;
    memset(offsets, 0, (CHUNK >> shift) * sizeof *offsets);
    for (int64_t i = max(tile->from - start, 0) >> shift; i < end; i++)
        offsets[i] = block_offset(a, tile->token, (start >> shift) + i, tile->kv_head) * a->cache.dtype;
    return (Blocks){a->cache.keys, a->cache.values, offsets};
}

VECTORISED static void pack_queries(const Attention *a, const Tile *tile, int64_t kv_head, int per_word, Word *queries) {
    const int64_t group = group_size(a), dim = a->dim, words = padded_dim(a) / per_word;
    const void *q = a->q;
    const bool bf16 = a->bf16;
    if (dim < padded_dim(a)) memset(queries, 0, tile->count * group * words * sizeof *queries);
    for (int64_t token = tile->token; token < tile->token + tile->count; token++)
        for (int64_t head = 0; head < group; head++, queries += words) {
            const int64_t start = token * a->q_stride + (kv_head * group + head) * dim;
            if (per_word == 2) memcpy(queries, (const uint16_t *)q + start, dim * sizeof(uint16_t));
            else SIMD_FOR(d, dim) ((float *)queries)[d] = load(q, start + d, bf16);
        }
}

static void clear_states(float *states, int64_t rows, int64_t dim) {
    memset(states, 0, rows * STATE_WIDTH(dim) * sizeof *states);
    for (int64_t row = 0; row < rows; row++) SIMD_FOR(i, MAX_LANES) states[row * STATE_WIDTH(dim) + dim + MAX_LANES + i] = -FLT_MAX;
}

// Adds a draft token's attention to itself and to the drafts before it, which are not in the cache.
INLINE void attend_drafts(const Attention *a, int64_t token, int64_t head, float *out, float *row_max, float *row_sum) {
    const int64_t dim = a->dim, position = a->positions[token], kv = head / group_size(a) * dim;
    const float cap = a->softcap;
    const bool bf16 = a->bf16;
    for (int64_t draft = token - position + max(window_start(a, token), cache_end(a, token)); draft <= token; draft++) {
        float score = 0, previous = *row_max;
        SIMD_SUM(score, d, dim) score += load(a->q, token * a->q_stride + head * dim + d, bf16) * load(a->k, draft * a->k_stride + kv + d, bf16);
        score = cap ? cap * softcap_tanh(score * a->scale, cap) : score * a->scale;
        *row_max = score > previous ? score : previous;
        const float rescale = fast_exp(previous - *row_max), weight = fast_exp(score - *row_max);
        *row_sum = *row_sum * rescale + weight;
        SIMD_FOR(d, dim) out[d] = out[d] * rescale + weight * load(a->v, draft * a->v_stride + kv + d, bf16);
    }
}

VECTORISED static void write_output(const Attention *args, const Tile *tile, float *state) {
    const Attention a = *args;  // a local copy, so that the compiler knows that no store aliases it
    const int64_t group = group_size(&a), dim = padded_dim(&a);
    for (int64_t i = 0; i < tile->kv_heads * tile->count; i++) {
        const int64_t kv_head = tile->kv_head + i / tile->count, token = tile->token + i % tile->count;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++, state += STATE_WIDTH(dim)) {
            float row_max = state[dim + MAX_LANES] * (a.softcap ? 1 : a.scale), row_sum = 0;
            SIMD_SUM(row_sum, i, MAX_LANES) row_sum += state[dim + i];
            if (a.draft_len) attend_drafts(&a, token, head, state, &row_max, &row_sum);
            if (a.sinks) row_sum += fast_exp(a.sinks[head] - row_max);
            const float inverse = a.positions[token] < 0 ? 0 : 1 / row_sum;
            SIMD_FOR(d, a.dim) store(a.out, (token * a.heads + head) * a.dim + d, state[d] * inverse, a.bf16);
        }
    }
}

// Computes the softmax states of the tile's rows [row, row + rows) over one packed chunk.
static void attend_strip(const Attention *a, const Tile *tile, Chunk *chunk, int64_t start, const Word *queries,
                         int64_t row, int64_t rows, float *parts) {
    const FlashKernels *kernels = FLASH_KERNELS + a->isa;
    const int64_t group = group_size(a), dim = chunk->padded_dim, shift = kernels->per_word - 1, words = dim >> shift;
    int64_t token = tile->token + row / group, head = row % group;
    const int64_t first = max(window_start(a, token) - start, chunk->from) & -ALIGNMENT;
    const int64_t end = min(cache_end(a, tile->token + (row + rows - 1) / group) - start, chunk->to);
    const int64_t last = max((end + ALIGNMENT - 1) & -ALIGNMENT, first);
    float scores[MAX_STRIP][CHUNK] __attribute__((aligned(CACHE_LINE)));
    const Gemm qk = {queries + row * words, chunk->keys + first, scores[0] + first, words, CHUNK, CHUNK, rows, words, last - first};
    chunk->is_in_place ? kernels->gemm_in_place(&qk, chunk, KEYS) : kernels->gemm(&qk);
    for (int64_t i = 0; i < rows; i++) {
        const int64_t from = window_start(a, token) - start, to = cache_end(a, token) - start;
        kernels->softmax(a, chunk, scores[i], first, last, from, to, parts + i * STATE_WIDTH(dim) + dim);
        if (++head == group) head = 0, token++;
    }
    const Word *probs = (Word *)scores + (first >> shift), *values = chunk->values + (first >> shift) * dim;
    const Gemm pv = {probs, values, parts, CHUNK, dim, STATE_WIDTH(dim), rows, (last - first) >> shift, dim};
    chunk->is_in_place ? kernels->gemm_in_place(&pv, chunk, VALUES) : kernels->gemm(&pv);
}

// Returns this thread's next task, if any. It takes that just before the end, so as to prefetch it.
static const Task *run_task(const Attention *a, const Task *task, TaskQueue *queue) {
    const FlashKernels *kernels = FLASH_KERNELS + a->isa;
    const Tile *tile = task->tile;
    const int64_t rows = tile->count * group_size(a), dim = padded_dim(a), words = dim / kernels->per_word, width = STATE_WIDTH(dim);
    const int64_t all_rows = tile->kv_heads * rows;
    Word queries[(all_rows + MAX_STRIP) * words] __attribute__((aligned(CACHE_LINE)));
    Word packed[2][CHUNK * words] __attribute__((aligned(CACHE_LINE)));
    _Alignas(CACHE_LINE) float states[all_rows * width], later_states[all_rows * width], parts[MAX_STRIP * width];
    Chunk chunk;
    chunk.keys = packed[0], chunk.values = packed[1], chunk.dim = a->dim, chunk.padded_dim = dim, chunk.dtype = a->cache.dtype;
    const bool can_read_in_place = kernels->gemm_in_place && rows <= kernels->strip && a->dim % 64 == 0 && a->cache.block_size == BLOCK_SIZE;
    if (a->dim < dim) memset(packed, 0, sizeof packed);
    for (int64_t i = 0; i < tile->kv_heads; i++) pack_queries(a, tile, tile->kv_head + i, kernels->per_word, queries + i * rows * words);
    if (!tile->parts) clear_states(states, all_rows, dim);

    int64_t offsets[2][CHUNK / 4];  // a block has 4 tokens or more
    const int64_t head_bytes = head_offset(&a->cache, 0, 1, a->dim) * chunk.dtype, first = task->from / CHUNK * CHUNK;
    const Task *next = task->from < task->to ? 0 : take_task(queue);
    chunk.next = find_blocks(a, tile, first, offsets[first / CHUNK % 2]);
    for (int64_t start = first; start < task->to && task->from < task->to; start += CHUNK) {
        const int64_t index = start / SEGMENT - tile->from / SEGMENT, is_last = start + CHUNK >= task->to;
        float *segment = tile->parts ? tile->parts + index * all_rows * width : index ? later_states : states;
        if (segment != states && (start == first || start % SEGMENT == 0)) clear_states(segment, all_rows, dim);
        chunk.from = max(tile->from - start, 0), chunk.to = min(tile->to - start, CHUNK);
        chunk.is_in_place = can_read_in_place && chunk.to - chunk.from == CHUNK;
        for (int64_t head = 0; head < tile->kv_heads; head++) {
            int64_t *next_offsets = offsets[(start / CHUNK + 1) % 2];
            chunk.blocks = chunk.next;
            if (head + 1 < tile->kv_heads) chunk.next.keys += head_bytes, chunk.next.values += head_bytes;
            else if (!is_last) chunk.next = find_blocks(a, tile, start + CHUNK, next_offsets);
            else if ((next = take_task(queue))) chunk.next = find_blocks(a, next->tile, next->from / CHUNK * CHUNK, next_offsets);
            kernels->pack(a, &chunk);
            for (int64_t row = 0; row < rows; row += kernels->strip) {
                const int64_t count = min(rows - row, kernels->strip);
                attend_strip(a, tile, &chunk, start, queries + head * rows * words, row, count, parts);
                kernels->merge(a, segment + (head * rows + row) * width, parts, count, dim);
            }
        }
        if (segment == later_states && (is_last || (start + CHUNK) % SEGMENT == 0)) kernels->merge(a, states, segment, all_rows, dim);
    }
    if (!tile->parts) write_output(a, tile, states);
    return next;
}

static void merge_split_tile(const Attention *a, const Tile *tile) {
    const int64_t rows = tile->kv_heads * tile->count * group_size(a), dim = padded_dim(a), size = rows * STATE_WIDTH(dim);
    float states[size] __attribute__((aligned(CACHE_LINE)));
    clear_states(states, rows, dim);
    for (int64_t i = 0; i < num_segments(tile); i++) FLASH_KERNELS[a->isa].merge(a, states, tile->parts + i * size, rows, dim);
    write_output(a, tile, states);
}

// Cuts the queries into tiles, and returns their number. Later tokens read more keys, so they come first.
// A tile of few rows takes `joined` KV heads, since they are adjacent in memory.
static int64_t make_tiles(const Attention *a, int64_t joined, Tile *tiles) {
    const int64_t run = max(a->draft_len, 1), decodes = a->num_decodes / run, group = group_size(a);
    const int64_t shared_out = max(cdiv(a->num_tokens * a->kv_heads, TASKS_PER_THREAD * a->threads), FEW_ROWS / group);
    const int64_t max_tokens = max(min(TILE_ELEMENTS / (group * padded_dim(a)), shared_out), 1);
    int64_t count = 0;
    for (int64_t i = decodes + a->num_tiles - 1; i >= 0; i--) {
        const int64_t first = i < decodes ? i * run : a->query_tiles[2 * (i - decodes)];
        const int64_t length = i < decodes ? run : a->query_tiles[2 * (i - decodes) + 1];
        for (int64_t offset = (cdiv(length, max_tokens) - 1) * max_tokens; offset >= 0; offset -= max_tokens) {
            const int64_t token = first + offset, tokens = min(length - offset, max_tokens);
            const bool is_small = tokens * group <= FEW_ROWS && tokens * a->heads * padded_dim(a) <= 2 * TILE_ELEMENTS;
            const int64_t kv_heads = is_small ? joined : 1;
            for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head += kv_heads)
                tiles[count++] = (Tile){token, tokens, kv_head, min(kv_heads, a->kv_heads - kv_head), window_start(a, token), cache_end(a, token + tokens - 1)};
        }
    }
    return count;
}

static int64_t tile_work(const Attention *a, const Tile *tile) {
    return (max(tile->to - tile->from, 0) + ALIGNMENT) * tile->count * tile->kv_heads * group_size(a);
}

static void *allocate(size_t bytes) {
    void *memory = aligned_alloc(CACHE_LINE, cdiv(bytes + 1, CACHE_LINE) * CACHE_LINE);
    if (!memory) abort();
    return memory;
}

void paged_attention(const Attention *a) {
    if (a->output.keys) write_kv(a);  // first, since a row may read a shared block that another fills in this pass
    const int64_t group = group_size(a), width = STATE_WIDTH(padded_dim(a));
    Tile *tiles = allocate(a->num_tokens * a->kv_heads * sizeof *tiles);
    int64_t num_tiles = make_tiles(a, a->kv_heads, tiles), work = 0, segments = 0, num_tasks = 0, num_split = 0;
    for (Tile *tile = tiles; tile < tiles + num_tiles; tile++) work += tile_work(a, tile), segments += num_segments(tile);
    const int64_t threads = work < MIN_PARALLEL_WORK ? 1 : a->threads;
    if (threads > 1 && segments < TASKS_PER_THREAD * threads)
        num_tiles = make_tiles(a, cdiv(a->kv_heads, cdiv(TASKS_PER_THREAD * threads, max(segments, 1))), tiles);

    // A tile is split if it would otherwise keep one thread busy while the others wait.
    const int64_t task_work = threads > 1 ? work / (TASKS_PER_THREAD * threads) + 1 : work + 1;
    Task *tasks = allocate((num_tiles + TASKS_PER_THREAD * threads) * sizeof *tasks);
    for (Tile *tile = tiles; tile < tiles + num_tiles; tile++) {
        const int64_t first = tile->from / SEGMENT, count = num_segments(tile), rows = tile->count * group;
        int64_t splits = rows <= FEW_ROWS ? min(cdiv(tile_work(a, tile), task_work), count) : 1;
        if (splits > 1) tile->parts = aligned_alloc(CACHE_LINE, count * tile->kv_heads * rows * width * sizeof(float));
        if (tile->parts) num_split++;
        else splits = 1;
        for (int64_t i = 0; i < splits; i++) {
            const int64_t from = (first + count * i / splits) * SEGMENT, to = (first + count * (i + 1) / splits) * SEGMENT;
            tasks[num_tasks++] = (Task){tile, max(from, tile->from), min(to, tile->to)};
        }
    }

    TaskQueue queue = {tasks, num_tasks, 0};
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
#ifdef X86
        static const TileConfig WHOLE_TILES = {1, .row_bytes = {[0 ... 7] = 4 * AMX_WORDS}, .rows = {[0 ... 7] = AMX_ROWS}};
        if (FLASH_KERNELS[a->isa].uses_amx) configure_tiles(&WHOLE_TILES);
#endif
        for (const Task *task = take_task(&queue); task;) task = run_task(a, task, &queue);
#ifdef X86
        if (FLASH_KERNELS[a->isa].uses_amx) release_tiles();
#endif
        if (num_split) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
            for (int64_t i = 0; i < num_tiles; i++)
                if (tiles[i].parts) merge_split_tile(a, tiles + i), free(tiles[i].parts);
        }
    }
    free(tasks), free(tiles);
}
