// What the C attention kernels share. __init__.py gives the shapes, and in_c.py fills the struct.

#include "../numbers.h"

#define BLOCK_SIZE 16
#define CHAINS 4  // independent accumulators, which hide the latency of an add

typedef struct {
    const void *q, *k, *v;
    void *key_cache, *value_cache, *key_output, *value_output, *out;
    const float *sinks;
    const int64_t *block_tables, *rows, *positions, *slot_mapping;
    int64_t max_blocks, draft_len, num_tokens, heads, dim, kv_heads, q_stride, k_stride, v_stride, window;
    int64_t block_size, block_stride, output_block_size, output_stride, output_itemsize;
    // The backward pass alone reads the next seven.
    const float *grad;
    float *probs, *score_grads;  // [T, heads, scratch_width], indexed by position
    double *squares;             // [T, kv heads + 1]: each head's part of the squared norm, and the norm's floor
    const float *settings;
    float *norms;
    int64_t scratch_width, bf16, threads;
    double scale, softcap, norm_eps;
} Attention;

// The types of one call. They are constants wherever a loop is inlined.
typedef struct {
    bool bf16, bf16_cache;
    int block_size;
} Types;

// Calls function(..., types). A float32 cache beside bfloat16 activations has half as many tokens in a block.
#define DISPATCH(a, function, ...)                                                             \
    (!(a).bf16                      ? function(__VA_ARGS__, (Types){false, false, BLOCK_SIZE}) \
     : (a).block_size == BLOCK_SIZE ? function(__VA_ARGS__, (Types){true, true, BLOCK_SIZE})   \
                                    : function(__VA_ARGS__, (Types){true, false, BLOCK_SIZE / 2}))

INLINE int64_t window_start(const Attention *a, int64_t position) {
    return a->window && position >= a->window ? position - a->window + 1 : 0;
}

// The offset in the cache of one KV head's part of the block that holds `position`.
INLINE int64_t block_offset(const Attention *a, int64_t token, int64_t position, int64_t kv_head, int size) {
    const int64_t block = a->block_tables[a->rows[token] * a->max_blocks + position / size];
    return block * a->block_stride + kv_head * a->dim * size;
}

// query . key for each token of a block.
INLINE void block_scores(const Attention *a, const float *query, int64_t block, float *scores, Types types) {
    const int size = types.block_size, itemsize = types.bf16_cache ? 2 : 4;
    float sums[CHAINS * BLOCK_SIZE] = {0};
    for (int64_t d = 0; d < a->dim; d += CHAINS) {
        // The matmuls have evicted the cache. The next KV head's part follows this one, so it is prefetched now.
        const int64_t next = (block + (a->dim + d) * size) * itemsize;
        for (int64_t byte = next; byte < next + CHAINS * size * itemsize; byte += CACHE_LINE)
            __builtin_prefetch((char *)a->key_cache + byte), __builtin_prefetch((char *)a->value_cache + byte);
#pragma GCC unroll 4
        for (int chain = 0; chain < CHAINS; chain++)
            SIMD_FOR(t, size)
                sums[chain * size + t] +=
                    query[d + chain] * load(a->key_cache, block + (d + chain) * size + t, types.bf16_cache);
    }
    SIMD_FOR(t, size) scores[t] = sums[t] + sums[size + t] + sums[2 * size + t] + sums[3 * size + t];
}

// Enough (token, KV head) pairs that scheduling costs little, and few enough that every thread gets some.
INLINE int64_t chunk_size(const Attention *a, int64_t count) {
    const int64_t heads = count < a->threads * 2 ? (a->kv_heads + a->threads - 1) / a->threads : a->kv_heads;
    return heads * (1 + count / 64);
}
