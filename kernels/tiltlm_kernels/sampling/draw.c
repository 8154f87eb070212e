// The fused draw for a small top-k, in one pass over the logits. in_c.py gives the shapes.

#include <float.h>
#include <math.h>

#include "../numbers.h"

#define MOST_K 256
#define STRETCH 1024  // tokens that are scored together, and stay in the nearest cache
#define WORD 32       // tokens to a word of the used mask
#define NOT_DRAWN -2

typedef struct {
    const void *logits;
    const float *uniform, *table;
    const int32_t *slot_rows;
    const float *scale;
    const bool *once;
    const uint32_t *used;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p;
    int64_t *ids;
    int64_t rows, vocab, logits_stride, table_stride, slots, half, threads;
} Draw;

typedef struct {
    float scores[MOST_K];  // best first
    int32_t ids[MOST_K];
    int count, k;
} Best;

INLINE void score(const Draw *d, int64_t row, int64_t first, int count, float *scores, bool half) {
    const uint32_t *used = d->used + row * ((d->vocab + WORD - 1) / WORD) + first / WORD;
#pragma omp simd
    for (int t = 0; t < count; t++) scores[t] = load(d->logits, row * d->logits_stride + first + t, half);
    for (int t = count; t % WORD; t++) scores[t] = -INFINITY;
    for (int64_t slot = row * d->slots; slot < (row + 1) * d->slots; slot++) {
        const float scale = d->scale[slot];
        if (d->slot_rows[slot] < 0 || scale == 0) continue;
        const float *bias = d->table + d->slot_rows[slot] * d->table_stride + first;
        // Few tokens are used, so those that get no bonus are set aside and put back.
        int places[STRETCH], spared = 0;
        float kept[STRETCH];
        for (int word = 0; d->once[slot] && word * WORD < count; word++)
            for (uint32_t bits = used[word]; bits; bits &= bits - 1) {
                const int t = word * WORD + __builtin_ctz(bits);
                if (t < count && scale * bias[t] > 0) places[spared] = t, kept[spared++] = scores[t];
            }
#pragma omp simd
        for (int t = 0; t < count; t++) scores[t] += scale * bias[t];
        while (spared--) scores[places[spared]] = kept[spared];
    }
}

// Gives the score to beat. Tokens come in id order and must beat it strictly, so ties go to the lower id.
INLINE float admit(Best *best, float score, int32_t id) {
    int at = best->count < best->k ? best->count++ : best->k - 1;
    for (; at && best->scores[at - 1] < score; at--)
        best->scores[at] = best->scores[at - 1], best->ids[at] = best->ids[at - 1];
    best->scores[at] = score, best->ids[at] = id;
    return best->count < best->k ? -INFINITY : best->scores[best->k - 1];
}

INLINE void find_best(const Draw *d, int64_t row, Best *best, bool half) {
    float scores[STRETCH], floor = -INFINITY;  // neither -inf nor NaN ever beats it
    for (int64_t first = 0; first < d->vocab; first += STRETCH) {
        const int count = d->vocab - first < STRETCH ? d->vocab - first : STRETCH;
        score(d, row, first, count, scores, half);
        for (int start = 0; start < count; start += WORD) {
            int beaten = 0;
#pragma GCC unroll 1  // unrolled first, it would not be vectorised
            for (int t = 0; t < WORD; t++) beaten += scores[start + t] > floor;
            for (int t = start; beaten && t < start + WORD; t++) {
                const float finite = scores[t] > FLT_MAX ? FLT_MAX : scores[t];
                if (finite > floor) floor = admit(best, finite, first + t);
            }
        }
    }
}

static int64_t pick(const Best *best, float temperature, float top_p, float uniform) {
    float weights[MOST_K];
    int order[MOST_K], kept = 0;  // the survivors, by id
    double total = 0, mass = 0, passed = 0;
    for (int at = 0; at < best->count; at++)
        total += weights[at] = expf((best->scores[at] - best->scores[0]) / temperature);
    for (; kept < best->count && weights[kept] > 0; kept++) {
        if (kept && top_p < 1 && (float)mass >= top_p * (float)total) break;
        int at = kept;
        for (; at && best->ids[order[at - 1]] > best->ids[kept]; at--) order[at] = order[at - 1];
        order[at] = kept, mass += weights[kept];
    }
    for (int at = 0; at < kept; at++)
        if ((passed += weights[order[at]]) > uniform * mass || at == kept - 1) return best->ids[order[at]];
    return -1;
}

VECTORISED static int64_t draw_row(const Draw *given, int64_t row) {
    const Draw d = *given;
    Best best = {.k = d.temperature[row] == 0 ? 1 : d.top_k[row]};
    if (best.k < 1 || best.k > MOST_K) return NOT_DRAWN;
    d.half ? find_best(&d, row, &best, true) : find_best(&d, row, &best, false);
    return pick(&best, fminf(fmaxf(d.temperature[row], 1e-30f), 1e30f), d.top_p[row], d.uniform[row]);
}

void draw(const Draw *d) {
#pragma omp parallel for schedule(dynamic) num_threads(d->threads) if (d->rows > 1)
    for (int64_t row = 0; row < d->rows; row++) d->ids[row] = draw_row(d, row);
}
