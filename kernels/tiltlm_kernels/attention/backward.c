// The backward pass of paged attention for draft tokens, and PPLM's update of the cache.
// The cache's gradient is never formed: for each query head it is an outer product, of which the factors are kept.

#include <float.h>
#include <math.h>

#include "paged.h"

enum { STEP_SIZE, GAMMA, KEEPS_MAX_NORM, MASK_START, MASK_LENGTH, MASK_RISES, SETTINGS };  // see CacheUpdate

#define CHAINS 4  // independent accumulators, which hide the latency of an add

typedef struct {
    int dtype, block_size;
} Types;  // of the cache

// Calls function(..., types). They are constants in the usual cases, whose loops are then unrolled.
#define DISPATCH_FLOAT32(a, function, ...)                                                                 \
    ((a).cache.block_size == BLOCK_SIZE ? function(__VA_ARGS__, (Types){FLOAT32, BLOCK_SIZE})              \
                                        : function(__VA_ARGS__, (Types){FLOAT32, BLOCK_SIZE / 2}))
#define DISPATCH(a, function, ...)                                                                         \
    ((a).cache.dtype == BFLOAT16 ? function(__VA_ARGS__, (Types){BFLOAT16, BLOCK_SIZE}) : DISPATCH_FLOAT32(a, function, __VA_ARGS__))

INLINE bool is_usual(const LayerCache *cache) { return cache->dtype != INT8 && cache->block_size >= BLOCK_SIZE / 2; }

// One head of q, k or v, times `scale`.
VECTORISED static void load_head(const Attention *a, const void *x, int64_t start, float scale, float *restrict to) {
    if (a->bf16) SIMD_FOR(d, a->dim) to[d] = load(x, start + d, true) * scale;
    else SIMD_FOR(d, a->dim) to[d] = load(x, start + d, false) * scale;
}

INLINE float key_scale(const Attention *a, int64_t block, int t, Types types) {
    return types.dtype == INT8 ? load_scale(a->cache.keys + block + t, a->dim, types.block_size) : 1;
}

// query . key for each token of a block.
INLINE void block_scores(const Attention *a, const float *query, int64_t block, float *scores, Types types) {
    const int size = types.block_size;
    float sums[CHAINS * BLOCK_SIZE] = {0};
    for (int64_t d = 0; d < a->dim; d += CHAINS) {
        // The matmuls have evicted the cache. The next KV head's part follows this one, so it is prefetched now.
        const int64_t next = (block + (a->dim + d) * size) * types.dtype;
        for (int64_t byte = next; byte < next + CHAINS * size * types.dtype; byte += CACHE_LINE)
            __builtin_prefetch(a->cache.keys + byte), __builtin_prefetch(a->cache.values + byte);
        UNROLLED(chain, CHAINS) SIMD_FOR(t, size)
            sums[chain * size + t] += query[d + chain] * load_cached(a->cache.keys, block + (d + chain) * size + t, types.dtype);
    }
    SIMD_FOR(t, size) scores[t] = (sums[t] + sums[size + t] + sums[2 * size + t] + sums[3 * size + t]) * key_scale(a, block, t, types);
}

// grad . value for one token of a block.
INLINE float value_dot(const Attention *a, const float *grad, int64_t block, int t, Types types) {
    const char *value = a->cache.values + (block + t * stored_dim(a->dim, types.dtype)) * types.dtype;
    float sum = 0;
    SIMD_SUM(sum, d, a->dim) sum += grad[d] * load_cached(value, d, types.dtype);
    return types.dtype == INT8 ? sum * load_scale(value, a->dim, 1) : sum;
}

INLINE float dot(const float *x, const float *y, int64_t count) {
    float sum = 0;
    SIMD_SUM(sum, d, count) sum += x[d] * y[d];
    return sum;
}

// `out` is [T, all heads, D] and starts at zero, since dk and dv are sums over the queries.
INLINE void backward_head(const Attention *a, int64_t token, int64_t head, int64_t kv_head, Types types) {
    const int64_t dim = a->dim, size = types.block_size, position = a->positions[token];
    const int64_t first = window_start(a, token), end = cache_end(a, token);
    const int64_t first_draft = first > end ? first : end, all_heads = a->heads + 2 * a->kv_heads;
    const float *grad = a->grad + (token * a->heads + head) * dim, scale = a->scale, cap = a->softcap;
    float *probs = a->probs + (token * a->heads + head) * a->scratch_width;
    float *score_grads = a->score_grads + (token * a->heads + head) * a->scratch_width;
    float query[dim], key[dim], value[dim], sums[dim * BLOCK_SIZE], *dq = (float *)a->out + (token * all_heads + head) * dim;
    load_head(a, a->q, token * a->q_stride + head * dim, scale, query);

    // The scores are recomputed into `probs`, and the probabilities' gradients go into `score_grads`.
    for (int64_t start = first - first % size; start < end && first < end; start += size) {
        const int64_t block = block_offset(a, token, start / size, kv_head);
        block_scores(a, query, block, probs + start, types);
        for (int t = 0; t < size && start + t < end; t++)
            score_grads[start + t] = value_dot(a, grad, block, t, types);
    }
    for (int64_t t = first_draft, draft = token - position + t; t <= position; t++, draft++) {
        load_head(a, a->k, draft * a->k_stride + kv_head * dim, 1, key);
        load_head(a, a->v, draft * a->v_stride + kv_head * dim, 1, value);
        probs[t] = dot(query, key, dim), score_grads[t] = dot(grad, value, dim);
    }

    const int64_t count = position + 1 - first;
    float *p = probs + first, *g = score_grads + first, row_max = -INFINITY, total = 0, mean = 0;
    if (cap) SIMD_FOR(t, count) p[t] = cap * softcap_tanh(p[t], cap);
#pragma omp simd reduction(max : row_max)
    for (int64_t t = 0; t < count; t++) row_max = p[t] > row_max ? p[t] : row_max;
#pragma omp simd reduction(+ : total, mean)
    for (int64_t t = 0; t < count; t++) {
        const float weight = fast_exp(p[t] - row_max);
        total += weight, mean += weight * g[t];
    }
    if (a->sinks) total += fast_exp(a->sinks[head] - row_max);
    const float inverse_total = 1 / total, inverse_cap = cap ? 1 / cap : 0;
    SIMD_FOR(t, count) {
        const float capped = p[t] * inverse_cap;
        p[t] = fast_exp(p[t] - row_max) * inverse_total;
        g[t] = p[t] * (g[t] - mean * inverse_total) * (1 - capped * capped);
    }

    SIMD_FOR(i, dim * size) sums[i] = 0;
    for (int64_t start = first - first % size; start < end && first < end; start += size) {
        const int64_t block = block_offset(a, token, start / size, kv_head);
        const int from = start < first ? first - start : 0, to = end - start < size ? end - start : size;
        float weights[BLOCK_SIZE];
        for (int t = 0; t < size; t++) weights[t] = t >= from && t < to ? score_grads[start + t] * key_scale(a, block, t, types) : 0;
        for (int64_t d = 0; d < dim; d++)
            SIMD_FOR(t, size) {  // selected, since a block may hold NaN past `end`
                const float term = weights[t] * load_cached(a->cache.keys, block + d * size + t, types.dtype);
                sums[d * size + t] += weights[t] == 0 ? 0 : term;
            }
    }
    for (int t = 0; t < size; t++) SIMD_FOR(d, dim) dq[d] += sums[d * size + t];
    for (int64_t t = first_draft, draft = token - position + t; t <= position; t++, draft++) {
        float *dk = (float *)a->out + (draft * all_heads + a->heads + kv_head) * dim, *dv = dk + a->kv_heads * dim;
        load_head(a, a->k, draft * a->k_stride + kv_head * dim, 1, key);
        SIMD_FOR(d, dim) dq[d] += score_grads[t] * key[d], dk[d] += score_grads[t] * query[d], dv[d] += probs[t] * grad[d];
    }
    SIMD_FOR(d, dim) dq[d] *= scale;
}

// The positions that the update moves.
typedef struct {
    int64_t start, end;
} Range;

INLINE Range updated_range(const Attention *a, int64_t token) {
    const float *settings = a->settings + token * SETTINGS;
    const int64_t position = a->positions[token], first = window_start(a, token);
    const int64_t start = settings[MASK_START], end = start + (int64_t)settings[MASK_LENGTH];
    return (Range){start > first ? start : first, end < position ? end : position};
}

// Masks the factors in place. |P.T @ X|^2 is the sum over queries i and j of (p_i . p_j)(x_i . x_j).
VECTORISED static double squared_norm(const Attention *a, int64_t token, int64_t kv_head) {
    const float *settings = a->settings + token * SETTINGS;
    const Range range = updated_range(a, token);
    const int64_t group = a->heads / a->kv_heads, first = token * a->heads + kv_head * group, dim = a->dim;
    const int64_t count = range.end - range.start, width = a->scratch_width;
    float *probs = a->probs + first * width + range.start, *score_grads = a->score_grads + first * width + range.start;
    for (int64_t i = 0; i < group && settings[MASK_RISES]; i++)
        for (int64_t t = 0; t < count; t++) {
            const float weight = (range.start + t + 1 - settings[MASK_START]) / settings[MASK_LENGTH];
            probs[i * width + t] *= weight, score_grads[i * width + t] *= weight;
        }
    float queries[group][dim];
    for (int64_t i = 0; i < group; i++) load_head(a, a->q, token * a->q_stride + (kv_head * group + i) * dim, a->scale, queries[i]);
    double total = 0;
    for (int64_t i = 0; i < group; i++)
        for (int64_t j = 0; j < group; j++)
            total += (double)dot(score_grads + i * width, score_grads + j * width, count) * dot(queries[i], queries[j], dim) +
                     (double)dot(probs + i * width, probs + j * width, count) * dot(a->grad + (first + i) * dim, a->grad + (first + j) * dim, dim);
    return total < 0 ? 0 : total;
}

INLINE void backward_run(const Attention *a, int64_t first, int64_t kv_head, Types types) {
    const int64_t group = a->heads / a->kv_heads;
    for (int64_t token = first; token < first + a->draft_len; token++)
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
            backward_head(a, token, head, kv_head, types);
    if (!a->settings) return;
    double *squares = a->squares + first * (a->kv_heads + 1);
    squares[kv_head] = squared_norm(a, first, kv_head);
    // Copied now, since the update overwrites `norms` while other threads run.
    if (!kv_head) squares[a->kv_heads] = a->norms[a->rows[first]] * a->settings[first * SETTINGS + KEEPS_MAX_NORM];
}

INLINE void update_head(const Attention *a, int64_t token, int64_t kv_head, Types types) {
    const float *settings = a->settings + token * SETTINGS;
    const double *squares = a->squares + token * (a->kv_heads + 1);
    double total = 0;
    for (int64_t head = 0; head < a->kv_heads; head++) total += squares[head];
    const float grad_norm = sqrt(total) + a->norm_eps, floor = squares[a->kv_heads];
    const float norm = floor > grad_norm ? floor : grad_norm;
    if (!kv_head) a->norms[a->rows[token]] = norm;
    // Kept finite, so that a gradient of zero moves nothing.
    const float unbounded = settings[STEP_SIZE] / powf(norm, settings[GAMMA]), step = unbounded > FLT_MAX ? FLT_MAX : unbounded;

    const Range range = updated_range(a, token);
    const int64_t dim = a->dim, size = types.block_size, group = a->heads / a->kv_heads;
    float queries[group][dim];
    for (int64_t i = 0; i < group; i++) load_head(a, a->q, token * a->q_stride + (kv_head * group + i) * dim, a->scale, queries[i]);
    for (int64_t start = range.start - range.start % size; start < range.end && range.start < range.end; start += size) {
        const int64_t block = block_offset(a, token, start / size, kv_head);
        const int from = start < range.start ? range.start - start : 0;
        const int to = range.end - start < size ? range.end - start : size;
        float *keys = (float *)a->cache.keys + block, *values = (float *)a->cache.values + block;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const int64_t scratch = (token * a->heads + head) * a->scratch_width + start;
            const float *grad = a->grad + (token * a->heads + head) * dim;
            const float *query = queries[head - kv_head * group];
            float weights[BLOCK_SIZE];
            for (int t = 0; t < size; t++) weights[t] = t >= from && t < to ? a->score_grads[scratch + t] * step : 0;
            for (int64_t d = 0; d < dim; d++) SIMD_FOR(t, size) keys[d * size + t] -= weights[t] * query[d];
            for (int t = from; t < to; t++) {
                const float weight = a->probs[scratch + t] * step;
                SIMD_FOR(d, dim) values[t * dim + d] -= weight * grad[d];
            }
        }
    }
}

VECTORISED static void backward_one(const Attention *args, int64_t first, int64_t kv_head) {
    Attention a = *args;
    if (!is_usual(&a.cache)) backward_run(&a, first, kv_head, (Types){a.cache.dtype, a.cache.block_size});
    else if (a.dim == 64) a.dim = 64, DISPATCH(a, backward_run, &a, first, kv_head);  // the usual size, unrolled
    else DISPATCH(a, backward_run, &a, first, kv_head);
}

VECTORISED static void update_one(const Attention *args, int64_t token, int64_t kv_head) {
    Attention a = *args;
    if (!is_usual(&a.cache)) update_head(&a, token, kv_head, (Types){FLOAT32, a.cache.block_size});
    else if (a.dim == 64) a.dim = 64, DISPATCH_FLOAT32(a, update_head, &a, token, kv_head);
    else DISPATCH_FLOAT32(a, update_head, &a, token, kv_head);
}

void paged_attention_backward(const Attention *a) {
    const int64_t count = a->num_tokens / a->draft_len * a->kv_heads;
#pragma omp parallel num_threads(a->threads)
    {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < count; i++) backward_one(a, i / a->kv_heads * a->draft_len, i % a->kv_heads);
        if (a->settings)
#pragma omp for schedule(static) nowait
            for (int64_t i = 0; i < count; i++) update_one(a, i / a->kv_heads, i % a->kv_heads);
    }
}
