// What the C attention kernels share. __init__.py gives the shapes, and in_c.py fills the struct.

#include "../numbers.h"

#define BLOCK_SIZE 16
#define SCALE_BYTES 2

enum { INT8 = 1, BFLOAT16 = 2, FLOAT32 = 4 };  // a cache's dtype, by its size

typedef struct {
    char *keys, *values;
    int64_t dtype, block_size, block_stride;  // the stride is in elements
} LayerCache;

typedef struct {
    const void *q, *k, *v;
    void *out;
    const float *sinks;
    LayerCache cache, output;
    const int64_t *block_tables, *rows, *positions, *slot_mapping, *query_tiles;
    int64_t max_blocks, num_decodes, num_tiles, draft_len, isa;  // `draft_len` is 0 unless the tokens are drafts
    int64_t num_tokens, heads, dim, kv_heads, q_stride, k_stride, v_stride, window;
    // The backward pass alone reads the next seven.
    const float *grad;
    float *probs, *score_grads;  // [T, heads, scratch_width], indexed by position
    double *squares;             // [T, kv heads + 1]: each head's part of the squared norm, and the norm's floor
    const float *settings;
    float *norms;
    int64_t scratch_width, bf16, threads;
    double scale, softcap, norm_eps;
} Attention;

// A token attends to the cache's positions [window_start, cache_end).
INLINE int64_t window_start(const Attention *a, int64_t token) {
    return a->window ? max(a->positions[token] - a->window + 1, 0) : 0;
}

INLINE int64_t cache_end(const Attention *a, int64_t token) {
    return a->draft_len ? a->positions[token] - token % a->draft_len : a->positions[token] + 1;
}

// The elements that a cache stores for one head of one token's K or V.
INLINE int64_t stored_dim(int64_t dim, int dtype) { return dtype == INT8 ? dim + SCALE_BYTES : dim; }

// The offset, in elements, of one KV head's part of a block.
INLINE int64_t head_offset(const LayerCache *cache, int64_t block, int64_t kv_head, int64_t dim) {
    return block * cache->block_stride + kv_head * stored_dim(dim, cache->dtype) * cache->block_size;
}

// The same for block `index` of a token's row.
INLINE int64_t block_offset(const Attention *a, int64_t token, int64_t index, int64_t kv_head) {
    return head_offset(&a->cache, a->block_tables[a->rows[token] * a->max_blocks + index], kv_head, a->dim);
}

INLINE float load_cached(const char *data, int64_t index, int dtype) {
    return dtype == INT8 ? ((const int8_t *)data)[index] : load(data, index, dtype == BFLOAT16);
}

// The scale of an int8 K or V, whose elements lie `stride` apart.
INLINE float load_scale(const char *vector, int64_t dim, int64_t stride) {
    const uint16_t bits = (uint8_t)vector[dim * stride] | (uint8_t)vector[(dim + 1) * stride] << 8;
    return load(&bits, 0, true);
}

void write_kv(const Attention *a);
