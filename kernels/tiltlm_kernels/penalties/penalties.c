// The penalties, in place. __init__.py gives the shapes.

#include "../numbers.h"

#define STRETCH 32  // few tokens have a count, so most stretches are passed over at once

typedef struct {
    float *logits;
    const int64_t *rows;
    const int32_t *counts;
    const float *penalties;
    const int64_t *slots;
    int64_t count, vocab, stride, half, threads;
} Penalties;

VECTORISED static void penalise_row(float *logits, const int32_t *counts, const float *penalties, int64_t vocab) {
    const float repetition = penalties[0], presence = penalties[1], frequency = penalties[2];
    for (int64_t first = 0; first < vocab; first += STRETCH) {
        const int64_t end = first + STRETCH < vocab ? first + STRETCH : vocab;
        int32_t any = 0;
        for (int64_t t = first; t < end; t++) any |= counts[t];
        if (!any) continue;
#pragma omp simd
        for (int64_t t = first; t < end; t++) {
            const int32_t uses = counts[t] >> 1;
            const float scaled = logits[t] < 0 ? logits[t] * repetition : logits[t] / repetition;
            logits[t] = counts[t] ? scaled - ((uses ? presence : 0) + frequency * uses) : logits[t];
        }
    }
}

void penalise(const Penalties *p) {
#pragma omp parallel for num_threads(p->threads) if (p->count > 1)
    for (int64_t at = 0; at < p->count; at++) {
        const int64_t slot = p->slots[at];
        penalise_row(p->logits + p->rows[at] * p->stride, p->counts + slot * p->vocab, p->penalties + 3 * slot, p->vocab);
    }
}
