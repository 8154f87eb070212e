// Stores a pass's K and V in the cache, in the cache's dtype.

#include "paged.h"

#define MIN_PARALLEL_ELEMENTS 4096

// Rounds to int8 with an absmax scale, which is stored after the levels.
INLINE void quantise_vector(const float *x, int64_t dim, char *to, int64_t stride) {
    const float largest = absmax(x, dim);
    uint16_t bits;
    store(&bits, 0, largest / 127, true);
    const float inverse = largest > 1e-30f ? 1 / load(&bits, 0, true) : 0;
    char levels[dim];
    SIMD_FOR(d, dim) levels[d] = nearest_int(x[d] * inverse);  // the scale's rounding leaves them under 127.5
    for (int64_t d = 0; d < dim; d++) to[d * stride] = levels[d];
    to[dim * stride] = bits & 255, to[(dim + 1) * stride] = bits >> 8;
}

// Copies x[start : start + dim] to `to`, with its elements `stride` apart.
INLINE void write_vector(const Attention *a, const void *x, int64_t start, char *to, int64_t stride) {
    const int64_t dim = a->dim;
    float floats[dim];
    uint16_t halves[dim];
    SIMD_FOR(d, dim) floats[d] = load(x, start + d, a->bf16);
    if (a->output.dtype == INT8) {
        quantise_vector(floats, dim, to, stride);
    } else if (a->output.dtype == BFLOAT16) {
        SIMD_FOR(d, dim) store(halves, d, floats[d], true);
        for (int64_t d = 0; d < dim; d++) ((uint16_t *)to)[d * stride] = halves[d];
    } else {
        for (int64_t d = 0; d < dim; d++) ((float *)to)[d * stride] = floats[d];
    }
}

VECTORISED static void write_head(const Attention *args, int64_t token, int64_t kv_head) {
    const Attention a = *args;  // a local copy, so that the compiler knows that no store aliases it
    const int64_t slot = a.slot_mapping[token], size = a.output.block_size, dtype = a.output.dtype;
    if (slot < 0) return;
    const int64_t head = head_offset(&a.output, slot / size, kv_head, a.dim), offset = slot % size;
    write_vector(&a, a.k, token * a.k_stride + kv_head * a.dim, a.output.keys + (head + offset) * dtype, size);
    write_vector(&a, a.v, token * a.v_stride + kv_head * a.dim, a.output.values + (head + offset * stored_dim(a.dim, dtype)) * dtype, 1);
}

void write_kv(const Attention *a) {
    const int64_t count = a->num_tokens * a->kv_heads;
    // By head first, since a block's tokens share its cache lines.
    PARALLEL_FOR(i, count, count * a->dim >= MIN_PARALLEL_ELEMENTS ? a->threads : 1,
                 write_head(a, i % a->num_tokens, i / a->num_tokens));
}
