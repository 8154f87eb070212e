// Routing, the experts' activation and the weighted sum. __init__.py gives the shapes, and matmul/grouped.h the products.

#include <math.h>

#include "../numbers.h"

#define PARALLEL_ELEMENTS 8192  // fewer are not worth waking the other threads

typedef struct {
    const void *logits;
    const float *scales;
    float *weights;
    int32_t *experts, *rows, *tokens, *starts;
    int64_t num_tokens, stride, num_experts, top_k, renormalise, bf16, threads;
} RouteArgs;

VECTORISED static void route_token(const RouteArgs *args, int64_t token) {
    const RouteArgs r = *args;
    float logits[r.num_experts], *weights = r.weights + token * r.top_k, total = 0, kept = 0;
    int32_t *best = r.experts + token * r.top_k;
    if (r.bf16) SIMD_FOR(e, r.num_experts) logits[e] = load(r.logits, token * r.stride + e, true);
    else SIMD_FOR(e, r.num_experts) logits[e] = load(r.logits, token * r.stride + e, false);
    // An insertion sort. The first k experts fill it, so it holds k different ones even if they are NaN.
    for (int64_t e = 0; e < r.num_experts; e++) {
        if (e >= r.top_k && !(logits[e] > logits[best[r.top_k - 1]])) continue;
        int64_t k = e < r.top_k ? e : r.top_k - 1;
        for (; k > 0 && logits[e] > logits[best[k - 1]]; k--) best[k] = best[k - 1];
        best[k] = e;
    }
    const float max = logits[best[0]];
    SIMD_SUM(total, e, r.num_experts) total += logits[e] = fast_exp(logits[e] - max);
    for (int64_t k = 0; k < r.top_k; k++) kept += weights[k] = logits[best[k]] / total;
    for (int64_t k = 0; k < r.top_k; k++) weights[k] = weights[k] / (r.renormalise ? kept : 1) * (r.scales ? r.scales[best[k]] : 1);
}

void moe_route(const RouteArgs *r) {
#pragma omp parallel for num_threads(r->threads) if (r->num_tokens * r->num_experts > PARALLEL_ELEMENTS)
    for (int64_t token = 0; token < r->num_tokens; token++) route_token(r, token);
    // A counting sort. Each expert's entry is first its end, and moves back to its start as its rows are placed.
    const int64_t rows = r->num_tokens * r->top_k;
    memset(r->starts, 0, (r->num_experts + 1) * sizeof *r->starts);
    for (int64_t i = 0; i < rows; i++) r->starts[r->experts[i]]++;
    for (int64_t e = 0; e < r->num_experts; e++) r->starts[e + 1] += r->starts[e];
    for (int64_t i = rows - 1; i >= 0; i--) r->tokens[r->rows[i] = --r->starts[r->experts[i]]] = i / r->top_k;
}

typedef struct {
    const char *x;
    const int32_t *tokens;
    char *out;
    int64_t rows, row_bytes, bf16, threads;
} GatherArgs;

void moe_gather(const GatherArgs *g) {
#pragma omp parallel for num_threads(g->threads) if (g->rows * g->row_bytes > 16 * PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < g->rows; row++) memcpy(g->out + row * g->row_bytes, g->x + g->tokens[row] * g->row_bytes, g->row_bytes);
}

typedef struct {
    const void *gate_up;
    void *out;
    int64_t rows, width, gelu, bf16, threads;
    double alpha, limit;
} ActivateArgs;

INLINE void activate_row(const ActivateArgs *a, int64_t row, bool bf16) {
    // Each activation is gate * sigmoid(linear * gate + cubic * gate^3).
    const float linear = a->gelu ? GELU_A : a->alpha, cubic = a->gelu ? GELU_B : 0;
    const float limit = a->limit ? a->limit : INFINITY, offset = a->limit ? 1 : 0;
    SIMD_FOR(t, a->width) {
        float gate = load(a->gate_up, 2 * row * a->width + t, bf16), up = load(a->gate_up, (2 * row + 1) * a->width + t, bf16);
        gate = gate > limit ? limit : gate, up = up > limit ? limit : up, up = up < -limit ? -limit : up;
        store(a->out, row * a->width + t, gate / (1 + fast_exp(-gate * (linear + cubic * gate * gate))) * (up + offset), bf16);
    }
}

VECTORISED static void activate_one(const ActivateArgs *args, int64_t row) {
    const ActivateArgs a = *args;
    a.bf16 ? activate_row(&a, row, true) : activate_row(&a, row, false);
}

void moe_activate(const ActivateArgs *a) {
#pragma omp parallel for num_threads(a->threads) if (a->rows * a->width > PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < a->rows; row++) activate_one(a, row);
}

typedef struct {
    const void *y;
    const float *weights;
    const int32_t *rows;
    const void *shared, *gates;
    void *out;
    int64_t num_tokens, top_k, width, y_stride, gate_stride, bf16, threads;
} SumArgs;

INLINE void sum_token(const SumArgs *s, int64_t token, bool bf16) {
    float sums[s->width];
    SIMD_FOR(t, s->width) sums[t] = 0;
    for (int64_t i = token * s->top_k; i < (token + 1) * s->top_k; i++) {
        const int64_t start = s->rows[i] * s->y_stride;
        const float weight = s->weights[i];
        SIMD_FOR(t, s->width) sums[t] += weight * load(s->y, start + t, bf16);
    }
    if (s->shared) {
        const float gate = 1 / (1 + fast_exp(-load(s->gates, token * s->gate_stride, bf16)));
        SIMD_FOR(t, s->width) sums[t] += gate * load(s->shared, token * s->width + t, bf16);
    }
    SIMD_FOR(t, s->width) store(s->out, token * s->width + t, sums[t], bf16);
}

VECTORISED static void sum_one(const SumArgs *args, int64_t token) {
    const SumArgs s = *args;
    s.bf16 ? sum_token(&s, token, true) : sum_token(&s, token, false);
}

void moe_weighted_sum(const SumArgs *s) {
#pragma omp parallel for num_threads(s->threads) if (s->num_tokens > 1 && s->num_tokens * s->top_k * s->width > PARALLEL_ELEMENTS)
    for (int64_t token = 0; token < s->num_tokens; token++) sum_one(s, token);
}
