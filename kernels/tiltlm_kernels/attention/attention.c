// Decode attention over the paged cache. in_torch.py gives the shapes.

#include "../numbers.h"

#define PAGE 16
#define CHAINS 4  // independent sums, since each add waits for the one before it

typedef struct {
    const void *q, *k, *v;
    void *keys, *values, *out;
    const int64_t *table, *positions;
    int64_t rows, heads, kv_heads, dim, q_stride, k_stride, v_stride, table_width, window, keep, half, threads;
    double scale, cap;
} Attention;

INLINE void page_scores(const Attention *a, const float *query, int64_t block, float *scores, bool half) {
    float sums[CHAINS * PAGE] = {0};
    for (int64_t d = 0; d < a->dim; d += CHAINS) {
        // The products have emptied the caches. The next key head's block follows this one, so it is fetched now.
        const int64_t size = half ? 2 : 4, next = (block + (a->dim + d) * PAGE) * size;
        for (int64_t at = next; at < next + CHAINS * PAGE * size; at += LINE)
            __builtin_prefetch((const char *)a->keys + at), __builtin_prefetch((const char *)a->values + at);
#pragma GCC unroll 4
        for (int chain = 0; chain < CHAINS; chain++)
            EACH(t, PAGE)
                sums[chain * PAGE + t] += query[d + chain] * load(a->keys, block + (d + chain) * PAGE + t, half);
    }
    EACH(t, PAGE) scores[t] = sums[t] + sums[PAGE + t] + sums[2 * PAGE + t] + sums[3 * PAGE + t];
}

// Adds a page's weighted float32 values to `count` eights of the output: a constant, so the sums stay in registers.
INLINE void mix(const float *weights, int from, int to, const float *values, int64_t dim, float *out, int count) {
    Eight sums[4];
    for (int at = 0; at < count; at++) sums[at] = ((Eight *)out)[at];
    for (int t = from; t < to; t++)
        for (int at = 0; at < count; at++) sums[at] += weights[t] * ((const Eight *)(values + t * dim))[at];
    for (int at = 0; at < count; at++) ((Eight *)out)[at] = sums[at];
}

// A running softmax that starts from the token itself and takes in a page at a time.
INLINE void attend_head(const Attention *a, int64_t row, int64_t head, int64_t kv_head, bool half) {
    const int64_t dim = a->dim, position = a->positions[row], *pages = a->table + row * a->table_width;
    const int64_t first = a->window && position >= a->window ? position - a->window + 1 : 0;
    float query[dim], out[dim], peak = 0, total = 1, scale = a->scale, cap = a->cap;
#pragma omp simd reduction(+ : peak)
    for (int64_t d = 0; d < dim; d++) {
        query[d] = load(a->q, row * a->q_stride + head * dim + d, half) * scale;
        peak += query[d] * load(a->k, row * a->k_stride + kv_head * dim + d, half);
        out[d] = load(a->v, row * a->v_stride + kv_head * dim + d, half);
    }
    if (cap) peak = cap * share_of_cap(peak, cap);
    for (int64_t start = first - first % PAGE; start < position; start += PAGE) {
        const int64_t block = (pages[start / PAGE] * a->kv_heads + kv_head) * dim * PAGE;
        const int from = start < first ? first - start : 0, to = position - start < PAGE ? position - start : PAGE;
        float scores[PAGE], earlier = peak;
        page_scores(a, query, block, scores, half);
        if (cap) EACH(t, PAGE) scores[t] = cap * share_of_cap(scores[t], cap);
        for (int t = from; t < to; t++) peak = scores[t] > peak ? scores[t] : peak;
        const float shrink = exponential(earlier - peak);
        EACH(t, PAGE) scores[t] = exponential(scores[t] - peak);
        total *= shrink;
        for (int t = from; t < to; t++) total += scores[t];
        EACH(d, dim) out[d] *= shrink;
        if (half || dim % 8)
            for (int t = from; t < to; t++) EACH(d, dim) out[d] += scores[t] * load(a->values, block + t * dim + d, half);
        else if (dim % 32)
            for (int64_t d = 0; d < dim; d += 8) mix(scores, from, to, (float *)a->values + block + d, dim, out + d, 1);
        else
            for (int64_t d = 0; d < dim; d += 32) mix(scores, from, to, (float *)a->values + block + d, dim, out + d, 4);
    }
    EACH(d, dim) store(a->out, (row * a->heads + head) * dim + d, out[d] / total, half);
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
    const int64_t together = a->rows < a->threads * 2 ? (a->kv_heads + a->threads - 1) / a->threads : a->kv_heads;
    const int64_t chunk = together * (1 + a->rows / 64);  // few enough that handing them out costs little
#pragma omp parallel for schedule(dynamic, chunk) num_threads(a->threads)
    for (int64_t at = 0; at < a->rows * a->kv_heads; at++) attend_one(a, at / a->kv_heads, at % a->kv_heads);
}
