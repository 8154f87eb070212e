// The backward pass of paged attention for draft tokens, and PPLM's update of the cache.
// The cache's gradient is never formed: for each query head it is an outer product, of which the factors are kept.

#include <float.h>
#include <math.h>

#include "paged.h"

enum { STEP_SIZE, GAMMA, KEEPS_MAX_NORM, MASK_START, MASK_LENGTH, MASK_RISES, SETTINGS };  // see CacheUpdate

INLINE float dot(const float *x, const void *y, int64_t offset, int64_t count, bool bf16) {
    float sum = 0;
    SIMD_SUM(sum, d, count) sum += x[d] * load(y, offset + d, bf16);
    return sum;
}

// `out` is [T, all heads, D] and starts at zero, since dk and dv are sums over the queries.
INLINE void backward_head(const Attention *a, int64_t token, int64_t head, int64_t kv_head, Types types) {
    const int64_t dim = a->dim, size = types.block_size, position = a->positions[token];
    const int64_t first = window_start(a, position), end = position - token % a->draft_len;
    const int64_t first_draft = first > end ? first : end, all_heads = a->heads + 2 * a->kv_heads;
    const float *grad = a->grad + (token * a->heads + head) * dim, scale = a->scale, cap = a->softcap;
    float *probs = a->probs + (token * a->heads + head) * a->scratch_width;
    float *score_grads = a->score_grads + (token * a->heads + head) * a->scratch_width;
    float query[dim], sums[dim * BLOCK_SIZE], *dq = (float *)a->out + (token * all_heads + head) * dim;
    SIMD_FOR(d, dim) query[d] = load(a->q, token * a->q_stride + head * dim + d, types.bf16) * scale;

    // The scores are recomputed into `probs`, and the probabilities' gradients go into `score_grads`.
    for (int64_t start = first - first % size; start < end && first < end; start += size) {
        const int64_t block = block_offset(a, token, start, kv_head, size);
        block_scores(a, query, block, probs + start, types);
        for (int t = 0; t < size && start + t < end; t++)
            score_grads[start + t] = dot(grad, a->value_cache, block + t * dim, dim, types.bf16_cache);
    }
    for (int64_t t = first_draft, draft = token - position + t; t <= position; t++, draft++) {
        probs[t] = dot(query, a->k, draft * a->k_stride + kv_head * dim, dim, types.bf16);
        score_grads[t] = dot(grad, a->v, draft * a->v_stride + kv_head * dim, dim, types.bf16);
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
        const int64_t block = block_offset(a, token, start, kv_head, size);
        const int from = start < first ? first - start : 0, to = end - start < size ? end - start : size;
        float weights[BLOCK_SIZE];
        for (int t = 0; t < size; t++) weights[t] = t >= from && t < to ? score_grads[start + t] : 0;
        for (int64_t d = 0; d < dim; d++)
            SIMD_FOR(t, size) {  // selected, since a block may hold NaN past `end`
                const float term = weights[t] * load(a->key_cache, block + d * size + t, types.bf16_cache);
                sums[d * size + t] += weights[t] == 0 ? 0 : term;
            }
    }
    for (int t = 0; t < size; t++) SIMD_FOR(d, dim) dq[d] += sums[d * size + t];
    for (int64_t t = first_draft, draft = token - position + t; t <= position; t++, draft++) {
        float *dk = (float *)a->out + (draft * all_heads + a->heads + kv_head) * dim, *dv = dk + a->kv_heads * dim;
        SIMD_FOR(d, dim) {
            dq[d] += score_grads[t] * load(a->k, draft * a->k_stride + kv_head * dim + d, types.bf16);
            dk[d] += score_grads[t] * query[d], dv[d] += probs[t] * grad[d];
        }
    }
    SIMD_FOR(d, dim) dq[d] *= scale;
}

// The positions that the update moves.
typedef struct {
    int64_t start, end;
} Range;

INLINE Range updated_range(const Attention *a, int64_t token) {
    const float *settings = a->settings + token * SETTINGS;
    const int64_t position = a->positions[token], first = window_start(a, position);
    const int64_t start = settings[MASK_START], end = start + (int64_t)settings[MASK_LENGTH];
    return (Range){start > first ? start : first, end < position ? end : position};
}

// Masks the factors in place. |P.T @ X|^2 is the sum over queries i and j of (p_i . p_j)(x_i . x_j).
INLINE double squared_norm(const Attention *a, int64_t token, int64_t kv_head, bool bf16) {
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
    double total = 0;
    for (int64_t i = 0; i < group; i++) {
        const int64_t queries = token * a->q_stride + kv_head * group * dim;
        float query[dim];
        SIMD_FOR(d, dim) query[d] = load(a->q, queries + i * dim + d, bf16) * (float)(a->scale * a->scale);
        for (int64_t j = 0; j < group; j++)
            total += (double)dot(score_grads + i * width, score_grads, j * width, count, false) *
                         dot(query, a->q, queries + j * dim, dim, bf16) +
                     (double)dot(probs + i * width, probs, j * width, count, false) *
                         dot(a->grad + (first + i) * dim, a->grad, (first + j) * dim, dim, false);
    }
    return total < 0 ? 0 : total;
}

INLINE void backward_run(const Attention *a, int64_t first, int64_t kv_head, Types types) {
    const int64_t group = a->heads / a->kv_heads;
    for (int64_t token = first; token < first + a->draft_len; token++)
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
            backward_head(a, token, head, kv_head, types);
    if (!a->settings) return;
    double *squares = a->squares + first * (a->kv_heads + 1);
    squares[kv_head] = squared_norm(a, first, kv_head, types.bf16);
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
    for (int64_t start = range.start - range.start % size; start < range.end && range.start < range.end; start += size) {
        const int64_t block = block_offset(a, token, start, kv_head, size);
        const int from = start < range.start ? range.start - start : 0;
        const int to = range.end - start < size ? range.end - start : size;
        float *keys = (float *)a->key_cache + block, *values = (float *)a->value_cache + block;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const int64_t scratch = (token * a->heads + head) * a->scratch_width + start;
            const float *grad = a->grad + (token * a->heads + head) * dim;
            float weights[BLOCK_SIZE];
            for (int t = 0; t < size; t++) weights[t] = t >= from && t < to ? a->score_grads[scratch + t] * step : 0;
            for (int64_t d = 0; d < dim; d++) {
                const float query = load(a->q, token * a->q_stride + head * dim + d, types.bf16) * (float)a->scale;
                SIMD_FOR(t, size) keys[d * size + t] -= weights[t] * query;
            }
            for (int t = from; t < to; t++) {
                const float weight = a->probs[scratch + t] * step;
                SIMD_FOR(d, dim) values[t * dim + d] -= weight * grad[d];
            }
        }
    }
}

VECTORISED static void backward_one(const Attention *args, int64_t first, int64_t kv_head) {
    Attention a = *args;
    if (a.dim == 64) a.dim = 64, DISPATCH(a, backward_run, &a, first, kv_head);  // the usual size, unrolled
    else DISPATCH(a, backward_run, &a, first, kv_head);
}

VECTORISED static void update_one(const Attention *args, int64_t token, int64_t kv_head) {
    Attention a = *args;
    if (a.dim == 64) a.dim = 64, DISPATCH(a, update_head, &a, token, kv_head);
    else DISPATCH(a, update_head, &a, token, kv_head);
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
