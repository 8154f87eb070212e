// The repetition, presence and frequency penalties, in place. __init__.py gives the shapes.

#include "../numbers.h"

#define CHUNK 32  // tokens. Few have a count, so most chunks are skipped

typedef struct {
    float *logits;
    const int64_t *rows;
    const int32_t *counts;
    const float *penalties;
    const int64_t *slots;
    int64_t count, vocab, stride, bf16, threads;
} Penalties;

VECTORISED static void penalise_row(float *logits, const int32_t *counts, const float *penalties, int64_t vocab) {
    const float repetition = penalties[0], presence = penalties[1], frequency = penalties[2];
    for (int64_t first = 0; first < vocab; first += CHUNK) {
        const int64_t end = first + CHUNK < vocab ? first + CHUNK : vocab;
        int32_t any = 0;
        for (int64_t t = first; t < end; t++) any |= counts[t];
        if (!any) continue;
#pragma omp simd
        for (int64_t t = first; t < end; t++) {
            const int32_t repeats = counts[t] >> 1;
            const float scaled = logits[t] < 0 ? logits[t] * repetition : logits[t] / repetition;
            logits[t] = counts[t] ? scaled - ((repeats ? presence : 0) + frequency * repeats) : logits[t];
        }
    }
}

void penalise(const Penalties *p) {
#pragma omp parallel for num_threads(p->threads) if (p->count > 1)
    for (int64_t i = 0; i < p->count; i++) {
        const int64_t slot = p->slots[i];
        penalise_row(p->logits + p->rows[i] * p->stride, p->counts + slot * p->vocab, p->penalties + 3 * slot, p->vocab);
    }
}
