// Paged attention for decode and draft tokens, and the write to the KV cache.

#include "paged.h"

// out += weights @ values, for `count` vectors of eight floats. It is a constant, so the sums stay in registers.
INLINE void accumulate(const float *weights, int from, int to, const float *values, int64_t dim, float *out, int count) {
    Vec8 sums[4];
    for (int i = 0; i < count; i++) sums[i] = ((Vec8 *)out)[i];
    for (int t = from; t < to; t++)
        for (int i = 0; i < count; i++) sums[i] += weights[t] * ((const Vec8 *)(values + t * dim))[i];
    for (int i = 0; i < count; i++) ((Vec8 *)out)[i] = sums[i];
}

// An online softmax over the token itself, the draft tokens before it, and then the cache a block at a time.
INLINE void attend_head(const Attention *a, int64_t token, int64_t head, int64_t kv_head, Types types) {
    const int64_t dim = a->dim, position = a->positions[token], size = types.block_size;
    const int64_t first = window_start(a, position), end = position - token % a->draft_len;
    float query[dim], out[dim], row_max = 0, row_sum = 1, scale = a->scale, cap = a->softcap;
#pragma omp simd reduction(+ : row_max)
    for (int64_t d = 0; d < dim; d++) {
        query[d] = load(a->q, token * a->q_stride + head * dim + d, types.bf16) * scale;
        row_max += query[d] * load(a->k, token * a->k_stride + kv_head * dim + d, types.bf16);
        out[d] = load(a->v, token * a->v_stride + kv_head * dim + d, types.bf16);
    }
    if (cap) row_max = cap * softcap_tanh(row_max, cap);
    for (int64_t earlier = position - 1, draft = token - 1; earlier >= end && earlier >= first; earlier--, draft--) {
        float score = 0, previous = row_max;
        SIMD_SUM(score, d, dim) score += query[d] * load(a->k, draft * a->k_stride + kv_head * dim + d, types.bf16);
        if (cap) score = cap * softcap_tanh(score, cap);
        row_max = score > row_max ? score : row_max;
        const float rescale = fast_exp(previous - row_max), weight = fast_exp(score - row_max);
        row_sum = row_sum * rescale + weight;
        SIMD_FOR(d, dim) out[d] = out[d] * rescale + weight * load(a->v, draft * a->v_stride + kv_head * dim + d, types.bf16);
    }
    for (int64_t start = first - first % size; start < end && first < end; start += size) {
        const int64_t block = block_offset(a, token, start, kv_head, size);
        const int from = start < first ? first - start : 0, to = end - start < size ? end - start : size;
        float scores[BLOCK_SIZE], previous = row_max;
        block_scores(a, query, block, scores, types);
        if (cap) SIMD_FOR(t, size) scores[t] = cap * softcap_tanh(scores[t], cap);
        for (int t = from; t < to; t++) row_max = scores[t] > row_max ? scores[t] : row_max;
        const float rescale = fast_exp(previous - row_max), *values = (float *)a->value_cache + block;
        SIMD_FOR(t, size) scores[t] = fast_exp(scores[t] - row_max);
        row_sum *= rescale;
        for (int t = from; t < to; t++) row_sum += scores[t];
        SIMD_FOR(d, dim) out[d] *= rescale;
        if (types.bf16_cache || dim % 8)
            for (int t = from; t < to; t++)
                SIMD_FOR(d, dim) out[d] += scores[t] * load(a->value_cache, block + t * dim + d, types.bf16_cache);
        else if (dim % 32)
            for (int64_t d = 0; d < dim; d += 8) accumulate(scores, from, to, values + d, dim, out + d, 1);
        else
            for (int64_t d = 0; d < dim; d += 32) accumulate(scores, from, to, values + d, dim, out + d, 4);
    }
    if (a->sinks) row_sum += fast_exp(a->sinks[head] - row_max);
    SIMD_FOR(d, dim) store(a->out, (token * a->heads + head) * dim + d, out[d] / row_sum, types.bf16);
}

INLINE void write_head(const Attention *a, int64_t token, int64_t kv_head, bool bf16) {
    const int64_t dim = a->dim, size = a->output_block_size, slot = a->slot_mapping[token], itemsize = bf16 ? 2 : 4;
    const int64_t block = slot / size * a->output_stride + kv_head * dim * size, offset = slot % size;
    const char *k = (const char *)a->k + (token * a->k_stride + kv_head * dim) * itemsize;
    const char *v = (const char *)a->v + (token * a->v_stride + kv_head * dim) * itemsize;
    if (a->output_itemsize == itemsize) {
        for (int64_t d = 0; d < dim; d++)
            memcpy((char *)a->key_output + (block + d * size + offset) * itemsize, k + d * itemsize, itemsize);
        memcpy((char *)a->value_output + (block + offset * dim) * itemsize, v, dim * itemsize);
        return;
    }
    for (int64_t d = 0; d < dim; d++) ((float *)a->key_output)[block + d * size + offset] = load(k, d, bf16);
    SIMD_FOR(d, dim) ((float *)a->value_output)[block + offset * dim + d] = load(v, d, bf16);
}

INLINE void attend_group(const Attention *a, int64_t token, int64_t kv_head, Types types) {
    const int64_t group = a->heads / a->kv_heads;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) attend_head(a, token, head, kv_head, types);
    if (a->key_output) write_head(a, token, kv_head, types.bf16);  // now, while the last block is in the CPU's cache
}

VECTORISED static void attend_one(const Attention *args, int64_t token, int64_t kv_head) {
    const Attention a = *args;  // a local copy, so that the compiler knows that no store aliases it
    DISPATCH(a, attend_group, &a, token, kv_head);
}

void paged_attention(const Attention *a) {
    const int64_t chunk = chunk_size(a, a->num_tokens);
#pragma omp parallel for schedule(dynamic, chunk) num_threads(a->threads)
    for (int64_t i = 0; i < a->num_tokens * a->kv_heads; i++) attend_one(a, i / a->kv_heads, i % a->kv_heads);
}

void write_kv(const Attention *args) {
    const Attention a = *args;
#pragma omp parallel for schedule(static) num_threads(a.threads)
    for (int64_t i = 0; i < a.num_tokens * a.kv_heads; i++)  // by head first, since a block's tokens share its lines
        a.bf16 ? write_head(&a, i % a.num_tokens, i / a.num_tokens, true)
               : write_head(&a, i % a.num_tokens, i / a.num_tokens, false);
}
