// Paged flash attention for decode, prefill and draft tokens. It reads the cache in place.
//
// A task is a tile of one row's tokens, with all the query heads of one or all KV heads. Each chunk of keys gets a softmax of
// its own, and the chunks are merged in order. So a token's result is the same in any tile, and whether or not a long
// row's chunks are split among threads.

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "../cpu/amx.h"
#include "flash.h"

#define TILE_ELEMENTS 16384  // of a tile's queries, which stay in the L2 cache with their states
#define TASKS_PER_THREAD 4   // at least, where the rows can be cut that finely
#define FEW_ROWS 48          // up to which a tile mostly waits for memory
#define MIN_PARALLEL_WORK 4096  // keys times rows. Less is quicker without other threads

typedef struct {
    int64_t token, count, kv_head, kv_heads;  // the first and the number of each. A KV head has `count` * group rows
    int64_t from, to;                         // the positions that any of its tokens reads
    float *parts;                             // if it is split: [chunks, KV heads, rows, STATE_WIDTH]
} Tile;

typedef struct {
    const Tile *tile;
    int64_t first_chunk, end_chunk;
} Task;

INLINE int64_t group_size(const Attention *a) { return a->heads / a->kv_heads; }
INLINE int64_t padded_dim(const Attention *a) { return cdiv(a->dim, ALIGNMENT) * ALIGNMENT; }
INLINE int64_t num_chunks(const Tile *tile) { return tile->from < tile->to ? cdiv(tile->to, CHUNK) - tile->from / CHUNK : 0; }

// Looks up the blocks of a chunk, and returns their number. `offsets`, in bytes, is indexed as the whole chunk's blocks.
static int64_t find_blocks(const Attention *a, const Tile *tile, int64_t start, int64_t *offsets, int64_t *first) {
    const int shift = __builtin_ctz(a->cache.block_size);
    const int64_t end = (min(tile->to - start, CHUNK) + a->cache.block_size - 1) >> shift;
    *first = max(tile->from - start, 0) >> shift;
    for (int64_t i = *first; i < end; i++) offsets[i] = block_offset(a, tile->token, (start >> shift) + i, tile->kv_head) * a->cache.dtype;
    return end - *first;
}

static void start_prefetch(const Attention *a, const Tile *tile, int64_t start, Prefetcher *p) {
    int64_t offsets[CHUNK / 4], first;
    const int64_t count = tile ? find_blocks(a, tile, start, offsets, &first) : 0, dtype = a->cache.dtype;
    p->count = 2 * count, p->part = p->offset = 0, p->part_bytes = tile ? head_offset(&a->cache, 0, tile->kv_heads, a->dim) * dtype : 0;
    for (int64_t i = 0; i < count; i++) p->parts[2 * i] = a->cache.keys + offsets[first + i], p->parts[2 * i + 1] = a->cache.values + offsets[first + i];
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
    chunk->is_in_place ? kernels->gemm_in_place(&qk, chunk, KEYS) : kernels->gemm(&qk, chunk);
    for (int64_t i = 0; i < rows; i++) {
        const int64_t from = window_start(a, token) - start, to = cache_end(a, token) - start;
        kernels->softmax(a, chunk, scores[i], first, last, from, to, parts + i * STATE_WIDTH(dim) + dim);
        if (++head == group) head = 0, token++;
    }
    const Word *probs = (Word *)scores + (first >> shift), *values = chunk->values + (first >> shift) * dim;
    const Gemm pv = {probs, values, parts, CHUNK, dim, STATE_WIDTH(dim), rows, (last - first) >> shift, dim};
    chunk->is_in_place ? kernels->gemm_in_place(&pv, chunk, VALUES) : kernels->gemm(&pv, chunk);
}

// `next` is the task that this thread runs afterwards, if any.
static void run_task(const Attention *a, const Task *task, const Task *next) {
    const FlashKernels *kernels = FLASH_KERNELS + a->isa;
    const Tile *tile = task->tile;
    const int64_t rows = tile->count * group_size(a), dim = padded_dim(a), words = dim / kernels->per_word, width = STATE_WIDTH(dim);
    const int64_t all_rows = tile->kv_heads * rows;
    Word queries[(all_rows + MAX_STRIP) * words] __attribute__((aligned(CACHE_LINE)));
    Word packed[2][CHUNK * words] __attribute__((aligned(CACHE_LINE)));
    float states[all_rows * width] __attribute__((aligned(CACHE_LINE))), parts[MAX_STRIP * width] __attribute__((aligned(CACHE_LINE)));
    Chunk chunk;
    chunk.keys = packed[0], chunk.values = packed[1], chunk.dim = a->dim, chunk.padded_dim = dim, chunk.dtype = a->cache.dtype;
    const bool can_read_in_place = kernels->gemm_in_place && rows <= kernels->strip && a->dim % 64 == 0 && a->cache.block_size == BLOCK_SIZE;
    if (a->dim < dim) memset(packed, 0, sizeof packed);
    for (int64_t i = 0; i < tile->kv_heads; i++) pack_queries(a, tile, tile->kv_head + i, kernels->per_word, queries + i * rows * words);
    if (!tile->parts) clear_states(states, all_rows, dim);

    for (int64_t index = task->first_chunk; index < task->end_chunk; index++) {
        const int64_t start = index * CHUNK;
        int64_t first_block;
        chunk.from = max(tile->from - start, 0), chunk.to = min(tile->to - start, CHUNK);
        chunk.is_in_place = can_read_in_place && chunk.to - chunk.from == CHUNK;
        find_blocks(a, tile, start, chunk.offsets, &first_block);
        if (index + 1 < task->end_chunk) start_prefetch(a, tile, start + CHUNK, &chunk.next);
        else start_prefetch(a, next && next->first_chunk < next->end_chunk ? next->tile : 0, next ? next->first_chunk * CHUNK : 0, &chunk.next);
        for (int64_t head = 0; head < tile->kv_heads; head++) {
            const int64_t head_bytes = head_offset(&a->cache, 0, head, a->dim) * chunk.dtype;
            chunk.cached_keys = a->cache.keys + head_bytes, chunk.cached_values = a->cache.values + head_bytes;
            kernels->pack(a, &chunk);
            for (int64_t row = 0; row < rows; row += kernels->strip) {
                const int64_t count = min(rows - row, kernels->strip), state = (head * rows + row) * width;
                attend_strip(a, tile, &chunk, start, queries + head * rows * words, row, count, parts);
                if (tile->parts) memcpy(tile->parts + (index - tile->from / CHUNK) * all_rows * width + state, parts, count * width * sizeof *parts);
                else kernels->merge(a, states + state, parts, count, dim);
            }
        }
    }
    if (!tile->parts) write_output(a, tile, states);
}

static void merge_split_tile(const Attention *a, const Tile *tile) {
    const int64_t rows = tile->kv_heads * tile->count * group_size(a), dim = padded_dim(a), size = rows * STATE_WIDTH(dim);
    float states[size] __attribute__((aligned(CACHE_LINE)));
    clear_states(states, rows, dim);
    for (int64_t i = 0; i < num_chunks(tile); i++) FLASH_KERNELS[a->isa].merge(a, states, tile->parts + i * size, rows, dim);
    write_output(a, tile, states);
}

// Cuts the queries into tiles, and returns their number. Later tokens read more keys, so they come first.
// With `joins_heads`, a tile of few rows takes all KV heads, since they are adjacent in memory.
static int64_t make_tiles(const Attention *a, bool joins_heads, Tile *tiles) {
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
            const int64_t kv_heads = joins_heads && is_small ? a->kv_heads : 1;
            for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head += kv_heads)
                tiles[count++] = (Tile){token, tokens, kv_head, kv_heads, window_start(a, token), cache_end(a, token + tokens - 1)};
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
    int64_t num_tiles = make_tiles(a, true, tiles), work = 0, chunks = 0, num_tasks = 0, num_split = 0;
    for (Tile *tile = tiles; tile < tiles + num_tiles; tile++) work += tile_work(a, tile), chunks += num_chunks(tile);
    const int64_t threads = work < MIN_PARALLEL_WORK ? 1 : a->threads;
    if (threads > 1 && chunks < TASKS_PER_THREAD * threads) num_tiles = make_tiles(a, false, tiles);

    // A tile is split if it would otherwise keep one thread busy while the others wait.
    const int64_t task_work = threads > 1 ? work / (TASKS_PER_THREAD * threads) + 1 : work + 1;
    Task *tasks = allocate((num_tiles + TASKS_PER_THREAD * threads) * sizeof *tasks);
    for (Tile *tile = tiles; tile < tiles + num_tiles; tile++) {
        const int64_t first = tile->from / CHUNK, count = num_chunks(tile), rows = tile->count * group;
        int64_t splits = rows <= FEW_ROWS ? min(cdiv(tile_work(a, tile), task_work), count) : 1;
        if (splits > 1) tile->parts = malloc(count * tile->kv_heads * rows * width * sizeof(float));
        if (tile->parts) num_split++;
        else splits = 1;
        for (int64_t i = 0; i < splits; i++) tasks[num_tasks++] = (Task){tile, first + count * i / splits, first + count * (i + 1) / splits};
    }

    _Atomic int64_t queue = threads;
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
#ifdef X86
        static const TileConfig WHOLE_TILES = {1, .row_bytes = {[0 ... 7] = 4 * AMX_WORDS}, .rows = {[0 ... 7] = AMX_ROWS}};
        if (FLASH_KERNELS[a->isa].uses_amx) configure_tiles(&WHOLE_TILES);
#endif
        // A thread takes its next task before it runs this one, so as to prefetch it.
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < threads; first++)
            for (int64_t i = first, next; i < num_tasks; i = next)
                next = queue++, run_task(a, tasks + i, next < num_tasks ? tasks + next : 0);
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
