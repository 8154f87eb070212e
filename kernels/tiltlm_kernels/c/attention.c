// Decode attention over the paged cache. native_attention.py gives the shapes.

#include <math.h>

#include "numbers.h"

#define PAGE 16
#define CHAINS 4  // independent sums, since each add waits for the one before it

typedef struct {
    const void *q, *k, *v;
    void *keys, *values, *out;
    const int64_t *table, *positions;
    int64_t rows, heads, kv_heads, dim, q_stride, k_stride, v_stride, table_width, window, keep, half, threads;
    double scale;
} Attention;

INLINE void page_scores(const Attention *a, const float *query, int64_t block, float *scores, bool half) {
    float sums[CHAINS * PAGE] = {0};
    for (int64_t d = 0; d < a->dim; d += CHAINS)
#pragma GCC unroll 4
        for (int chain = 0; chain < CHAINS; chain++)
#pragma omp simd
            for (int t = 0; t < PAGE; t++)
                sums[chain * PAGE + t] += query[d + chain] * load(a->keys, block + (d + chain) * PAGE + t, half);
#pragma omp simd
    for (int t = 0; t < PAGE; t++) scores[t] = sums[t] + sums[PAGE + t] + sums[2 * PAGE + t] + sums[3 * PAGE + t];
}

// A running softmax that starts from the token itself and takes in a page at a time.
INLINE void attend_head(const Attention *a, int64_t row, int64_t head, int64_t kv_head, bool half) {
    const int64_t dim = a->dim, position = a->positions[row], *pages = a->table + row * a->table_width;
    const int64_t first = a->window && position >= a->window ? position - a->window + 1 : 0;
    float query[dim], out[dim], peak = 0, total = 1, scale = a->scale;
#pragma omp simd reduction(+ : peak)
    for (int64_t d = 0; d < dim; d++) {
        query[d] = load(a->q, row * a->q_stride + head * dim + d, half) * scale;
        peak += query[d] * load(a->k, row * a->k_stride + kv_head * dim + d, half);
        out[d] = load(a->v, row * a->v_stride + kv_head * dim + d, half);
    }
    for (int64_t start = first - first % PAGE; start < position; start += PAGE) {
        const int64_t block = (pages[start / PAGE] * a->kv_heads + kv_head) * dim * PAGE;
        const int from = start < first ? first - start : 0, to = position - start < PAGE ? position - start : PAGE;
        float scores[PAGE], earlier = peak;
        page_scores(a, query, block, scores, half);
        for (int t = from; t < to; t++) peak = scores[t] > peak ? scores[t] : peak;
        const float shrink = expf(earlier - peak);
        total *= shrink;
        for (int t = from; t < to; t++) total += scores[t] = expf(scores[t] - peak);
#pragma omp simd
        for (int64_t d = 0; d < dim; d++) out[d] *= shrink;
        for (int t = from; t < to; t++)
#pragma omp simd
            for (int64_t d = 0; d < dim; d++) out[d] += scores[t] * load(a->values, block + t * dim + d, half);
    }
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) store(a->out, (row * a->heads + head) * dim + d, out[d] / total, half);
}

INLINE void attend_group(const Attention *a, int64_t row, int64_t kv_head, bool half) {
    const int64_t dim = a->dim, group = a->heads / a->kv_heads, position = a->positions[row], size = half ? 2 : 4;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) attend_head(a, row, head, kv_head, half);
    if (!a->keep) return;
    const int64_t block = (a->table[row * a->table_width + position / PAGE] * a->kv_heads + kv_head) * dim * PAGE;
    const char *k = (const char *)a->k + (row * a->k_stride + kv_head * dim) * size;
    const char *v = (const char *)a->v + (row * a->v_stride + kv_head * dim) * size;
    for (int64_t d = 0; d < dim; d++)
        memcpy((char *)a->keys + (block + d * PAGE + position % PAGE) * size, k + d * size, size);
    memcpy((char *)a->values + (block + position % PAGE * dim) * size, v, dim * size);
}

VECTORISED static void attend_one(const Attention *given, int64_t row, int64_t kv_head) {
    const Attention a = *given;  // a copy, which no store can be suspected of changing
    a.half ? attend_group(&a, row, kv_head, true) : attend_group(&a, row, kv_head, false);
}

void attend(const Attention *a) {
#pragma omp parallel for schedule(dynamic, 4) num_threads(a->threads)
    for (int64_t at = 0; at < a->rows * a->kv_heads; at++) attend_one(a, at / a->kv_heads, at % a->kv_heads);
}
