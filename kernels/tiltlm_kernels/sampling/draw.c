// The fused draw for a small top-k, in one pass over the logits. __init__.py and bias.py give the shapes.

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
    const uint32_t *used, *allowed;  // without `allowed`, every token is
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    int64_t *ids;
    int64_t rows, vocab, logits_stride, table_stride, slots, half, threads;
} Draw;

// Tokens that may be among the best k, in id order. They gather until there are three times as many, and are then pruned.
typedef struct {
    float scores[3 * MOST_K + 2 * WORD];
    int32_t ids[3 * MOST_K + 2 * WORD];
    int count, k;
} Best;

INLINE void score(const Draw *d, int64_t row, int64_t first, int count, float *scores, bool half) {
    const int64_t first_word = row * ((d->vocab + WORD - 1) / WORD) + first / WORD;
    const uint32_t *used = d->used + first_word;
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
    for (int word = 0; d->allowed && word * WORD < count; word++) {
        const uint32_t bits = d->allowed[first_word + word];
        float *own = scores + word * WORD;
#pragma omp simd
        for (int t = 0; t < WORD; t++) own[t] = bits >> t & 1 ? own[t] : -INFINITY;
    }
}

// Between a float's bits and an integer that sorts as the float does, either way.
INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE float unordered(int32_t key) {
    float value;
    key = ordered(key);
    return memcpy(&value, &key, sizeof value), value;
}

// Keeps the best k of more, and gives the score to beat. Ties go to the lower id, which came first.
INLINE float prune(Best *best) {
    int32_t least = INT32_MAX, most = INT32_MIN, bits;
    for (int at = 0; at < best->count; at++) {
        memcpy(&bits, best->scores + at, sizeof bits);
        least = ordered(bits) < least ? ordered(bits) : least, most = ordered(bits) > most ? ordered(bits) : most;
    }
    // Bisection by counting has no branch to mispredict: k or more reach `low`, and fewer reach `high`.
    int64_t low = least, high = (int64_t)most + 1;
    for (int reach = 0; reach != best->k && high - low > 1;) {
        const int64_t middle = low + (high - low) / 2;
        const float bar = unordered(middle);
        reach = 0;
        for (int at = 0; at < best->count; at++) reach += best->scores[at] >= bar;
        low = reach >= best->k ? middle : low, high = reach >= best->k ? high : middle;
    }
    const float floor = unordered(low);
    int64_t kept = 0;
    for (int64_t at = 0, count = best->count; at < count; at++) {
        const float score = best->scores[at];
        best->scores[kept] = score, best->ids[kept] = best->ids[at];
        kept += score >= floor;
    }
    for (int64_t at = kept - 1; kept > best->k; at--) {  // the last ties go
        if (best->scores[at] > floor) continue;
        memmove(best->scores + at, best->scores + at + 1, (--kept - at) * sizeof *best->scores);
        memmove(best->ids + at, best->ids + at + 1, (kept - at) * sizeof *best->ids);
    }
    best->count = kept;
    return floor;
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
            if (!beaten) continue;
            int64_t gathered = best->count;
            EACH(t, WORD) scores[start + t] = scores[start + t] > FLT_MAX ? FLT_MAX : scores[start + t];
#pragma GCC unroll 8
            for (int t = start; t < start + WORD; t++) {
                best->scores[gathered] = scores[t], best->ids[gathered] = first + t;
                gathered += scores[t] > floor;
            }
            best->count = gathered;
            if (gathered >= 3 * best->k + WORD / 2) floor = prune(best);
        }
    }
    if (best->count > best->k) prune(best);
}

// Sets the weights outside the top p to 0.
static void keep_top_p(const Best *best, float *weights, float top_p) {
    int order[MOST_K];  // best first
    double total = 0, mass = 0;
    for (int next = 0; next < best->count; next++) {
        int at = next;
        for (; at && best->scores[order[at - 1]] < best->scores[next]; at--) order[at] = order[at - 1];
        order[at] = next, total += weights[next];
    }
    for (int rank = 0; rank < best->count; rank++) {
        if (rank && (float)mass >= top_p * (float)total) weights[order[rank]] = 0;
        mass += weights[order[rank]];
    }
}

INLINE int64_t pick(const Best *best, float temperature, float top_p, float min_p, float uniform) {
    float weights[MOST_K], peak = -INFINITY;
    double mass = 0, passed = 0;
    int64_t last = -1;
    for (int at = 0; at < best->count; at++) peak = best->scores[at] > peak ? best->scores[at] : peak;
    for (int at = 0; at < best->count; at++) weights[at] = expf((best->scores[at] - peak) / temperature);
    if (top_p < 1) keep_top_p(best, weights, top_p);
    for (int at = 0; at < best->count; at++) mass += weights[at] = weights[at] < min_p ? 0 : weights[at];
    for (int at = 0; at < best->count && passed <= uniform * mass; at++)
        if (weights[at] > 0) passed += weights[at], last = best->ids[at];
    return last;
}

VECTORISED static int64_t draw_row(const Draw *given, int64_t row) {
    const Draw d = *given;
    Best best;
    best.count = 0, best.k = d.temperature[row] == 0 ? 1 : d.top_k[row];
    if (best.k < 1 || best.k > MOST_K) return NOT_DRAWN;
    d.half ? find_best(&d, row, &best, true) : find_best(&d, row, &best, false);
    return pick(&best, fminf(fmaxf(d.temperature[row], 1e-30f), 1e30f), d.top_p[row], d.min_p[row], d.uniform[row]);
}

void draw(const Draw *d) {
#pragma omp parallel for schedule(dynamic, 1 + d->rows / 32) num_threads(d->threads) if (d->rows > 1)
    for (int64_t row = 0; row < d->rows; row++) d->ids[row] = draw_row(d, row);
}
