// Attention, forward and backward, over PPLM's working caches. in_torch.py gives the shapes.

#include <math.h>

#include "../numbers.h"

typedef struct {
    const void *q, *k, *v;
    void *keys, *values;
    const bool *hidden;
    float *queries, *weights;  // written on the way forward, and read on the way back
    void *out;
    const float *grad;  // this and the next two only on the way back
    float *out_grad, *score_grad;
    int64_t rows, kv_heads, columns, dim, group, tried, row_stride, head_stride, strides[3], half_cache, half, threads;
    double scale, cap;
} Attention;

typedef struct {
    int64_t row, kv_head, start;  // start is in the caches
} Head;

INLINE void score(const Attention *p, Head h, const bool *hidden, const float *vector, const void *cache,
                  const void *next, float absent, float *scores, bool half) {
    const int64_t size = half ? 2 : 4;
    for (int64_t t = 0, at = h.start; t < p->columns; t++, at += p->dim) {
        scores[t] = absent;
        if (hidden[t]) continue;
        // Fetch the cache that is mixed next, and this one for the next head.
        for (int64_t byte = at * size; byte < (at + p->dim) * size; byte += LINE)
            __builtin_prefetch((char *)next + byte), __builtin_prefetch((char *)cache + p->head_stride * size + byte);
        float sum = 0;
        SUMMING(sum, d, p->dim) sum += vector[d] * load(cache, at + d, half);
        scores[t] = sum;
    }
}

INLINE void mix(const Attention *p, Head h, const bool *hidden, const float *shares, const void *cache, float *out,
                bool half) {
    EACH(d, p->dim) out[d] = 0;
    for (int64_t t = 0; t < p->columns; t++)
        if (!hidden[t]) EACH(d, p->dim) out[d] += shares[t] * load(cache, h.start + t * p->dim + d, half);
}

INLINE void softmax(float *shares, int64_t count) {
    float peak = -INFINITY, total = 0;
    for (int64_t t = 0; t < count; t++) peak = shares[t] > peak ? shares[t] : peak;
    SUMMING(total, t, count) total += shares[t] = exponential(shares[t] - peak);
    EACH(t, count) shares[t] /= total;
}

INLINE void forward(const Attention *p, Head h, bool half, bool half_cache) {
    const int64_t dim = p->dim, queries = p->tried * p->group;
    for (int64_t query = 0; query < queries; query++) {
        const int64_t tried = query / p->group, token = h.row * p->tried + tried, own = h.kv_head * dim;
        const int64_t head = h.kv_head * p->group + query % p->group, at = (h.row * p->kv_heads + h.kv_head) * queries;
        const int64_t scratch = h.start + (p->columns - p->tried + tried) * dim;
        float *vector = p->queries + (at + query) * dim, *weights = p->weights + (at + query) * p->columns, out[dim];
        EACH(d, dim) store(p->keys, scratch + d, load(p->k, token * p->strides[1] + own + d, half), half_cache);
        EACH(d, dim) store(p->values, scratch + d, load(p->v, token * p->strides[2] + own + d, half), half_cache);
        EACH(d, dim) vector[d] = load(p->q, token * p->strides[0] + head * dim + d, half) * (float)p->scale;
        const bool *hidden = p->hidden + token * p->columns;
        score(p, h, hidden, vector, p->keys, p->values, -INFINITY, weights, half_cache);
        const float cap = p->cap;
        if (cap) EACH(t, p->columns) weights[t] = hidden[t] ? -INFINITY : cap * share_of_cap(weights[t], cap);
        softmax(weights, p->columns);
        mix(p, h, hidden, weights, p->values, out, half_cache);
        EACH(d, dim) store(p->out, (token * p->kv_heads * p->group + head) * dim + d, out[d], half);
    }
}

// A token's gradients lie as its q, k and v do. Those of k and v sum over the queries, so `out` starts at zero.
INLINE void backward(const Attention *p, Head h, bool half_cache) {
    const int64_t dim = p->dim, queries = p->tried * p->group, heads = p->kv_heads * p->group;
    const int64_t width = (heads + 2 * p->kv_heads) * dim;
    for (int64_t query = 0; query < queries; query++) {
        const int64_t token = h.row * p->tried + query / p->group, head = h.kv_head * p->group + query % p->group;
        const int64_t at = (h.row * p->kv_heads + h.kv_head) * queries + query;
        const float *weights = p->weights + at * p->columns, *vector = p->queries + at * dim;
        const bool *hidden = p->hidden + token * p->columns;
        float *grad = p->out_grad + at * dim, *slopes = p->score_grad + at * p->columns, mean = 0, mixed[dim];
        EACH(d, dim) grad[d] = p->grad[(token * heads + head) * dim + d];
        score(p, h, hidden, grad, p->values, p->keys, 0, slopes, half_cache);
        SUMMING(mean, t, p->columns) mean += slopes[t] * weights[t];
        EACH(t, p->columns) slopes[t] = (slopes[t] - mean) * weights[t];
        if (p->cap) {
            float scores[p->columns];
            score(p, h, hidden, vector, p->keys, p->keys, 0, scores, half_cache);
            EACH(t, p->columns) {
                const float share = share_of_cap(scores[t], p->cap);
                slopes[t] *= 1 - share * share;
            }
        }
        mix(p, h, hidden, slopes, p->keys, mixed, half_cache);
        EACH(d, dim) ((float *)p->out)[token * width + head * dim + d] = mixed[d] * (float)p->scale;
        for (int64_t tried = 0, t = p->columns - p->tried; tried < p->tried; tried++, t++) {
            float *k_grad = (float *)p->out + (h.row * p->tried + tried) * width + (heads + h.kv_head) * dim;
            EACH(d, dim) k_grad[d] += slopes[t] * vector[d], k_grad[p->kv_heads * dim + d] += weights[t] * grad[d];
        }
    }
}

INLINE void either_way(const Attention *p, int64_t row, int64_t kv_head) {
    const Head h = {row, kv_head, row * p->row_stride + kv_head * p->head_stride};
    if (p->grad) p->half_cache ? backward(p, h, true) : backward(p, h, false);
    else if (p->half_cache) forward(p, h, true, true);
    else p->half ? forward(p, h, true, false) : forward(p, h, false, false);
}

VECTORISED static void attend_head(const Attention *given, int64_t row, int64_t kv_head) {
    Attention p = *given;
    if (p.dim == 64) p.dim = 64, either_way(&p, row, kv_head);  // the usual size, whose loops are unrolled
    else either_way(&p, row, kv_head);
}

void traced_attention(const Attention *p) {
#pragma omp parallel for schedule(static) num_threads(p->threads)
    for (int64_t at = 0; at < p->rows * p->kv_heads; at++) attend_head(p, at / p->kv_heads, at % p->kv_heads);
}
