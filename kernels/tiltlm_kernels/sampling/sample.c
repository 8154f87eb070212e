// Fused sampling. A small top-k takes one pass over the logits. __init__.py and bias.py give the shapes.

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "../numbers.h"

#define MAX_K 256
#define CHUNK 1024  // tokens that are scored together, and stay in the L1 cache
#define WORD 32     // tokens to a word of the used mask

typedef struct {
    const void *logits;
    const float *uniform, *table;
    const int32_t *slot_rows;
    const float *scale;
    const bool *once;
    const uint32_t *used, *allowed;  // `allowed` may be null
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    int64_t *ids;
    int64_t rows, vocab, logits_stride, table_stride, slots, bf16, threads;
} SampleArgs;

// Tokens that may be among the best k, in id order. They gather until there are three times as many, and are then pruned.
typedef struct {
    float scores[3 * MAX_K + 2 * WORD];
    int32_t ids[3 * MAX_K + 2 * WORD];
    int count, k;
} TopK;

INLINE void biased_scores(const SampleArgs *a, int64_t row, int64_t first, int count, float *scores, bool bf16) {
    const int64_t first_word = row * ((a->vocab + WORD - 1) / WORD) + first / WORD;
    const uint32_t *used = a->used + first_word;
#pragma omp simd
    for (int t = 0; t < count; t++) scores[t] = load(a->logits, row * a->logits_stride + first + t, bf16);
    for (int t = count; t % WORD; t++) scores[t] = -INFINITY;
    for (int64_t slot = row * a->slots; slot < (row + 1) * a->slots; slot++) {
        const float scale = a->scale[slot];
        if (a->slot_rows[slot] < 0 || scale == 0) continue;
        const float *bias = a->table + a->slot_rows[slot] * a->table_stride + first;
        // Few tokens are used, so the scores of those that get no bonus are saved and then restored.
        int used_tokens[CHUNK], num_saved = 0;
        float saved[CHUNK];
        for (int word = 0; a->once[slot] && word * WORD < count; word++)
            for (uint32_t bits = used[word]; bits; bits &= bits - 1) {
                const int t = word * WORD + __builtin_ctz(bits);
                if (t < count && scale * bias[t] > 0) used_tokens[num_saved] = t, saved[num_saved++] = scores[t];
            }
#pragma omp simd
        for (int t = 0; t < count; t++) scores[t] += scale * bias[t];
        while (num_saved--) scores[used_tokens[num_saved]] = saved[num_saved];
    }
    for (int word = 0; a->allowed && word * WORD < count; word++) {
        const uint32_t bits = a->allowed[first_word + word];
        float *word_scores = scores + word * WORD;
#pragma omp simd
        for (int t = 0; t < WORD; t++) word_scores[t] = bits >> t & 1 ? word_scores[t] : -INFINITY;
    }
}

// Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
INLINE int32_t sort_key(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE float key_to_float(int32_t key) {
    float value;
    key = sort_key(key);
    return memcpy(&value, &key, sizeof value), value;
}

// Keeps the best k, and returns the score to beat. Ties go to the lower id, which came first.
INLINE float prune(TopK *top) {
    int32_t min_key = INT32_MAX, max_key = INT32_MIN, bits;
    for (int i = 0; i < top->count; i++) {
        memcpy(&bits, top->scores + i, sizeof bits);
        min_key = sort_key(bits) < min_key ? sort_key(bits) : min_key;
        max_key = sort_key(bits) > max_key ? sort_key(bits) : max_key;
    }
    // Bisection by counting has no branch to mispredict: k or more reach `low`, and fewer reach `high`.
    int64_t low = min_key, high = (int64_t)max_key + 1;
    for (int count_above = 0; count_above != top->k && high - low > 1;) {
        const int64_t middle = low + (high - low) / 2;
        const float pivot = key_to_float(middle);
        count_above = 0;
        for (int i = 0; i < top->count; i++) count_above += top->scores[i] >= pivot;
        low = count_above >= top->k ? middle : low, high = count_above >= top->k ? high : middle;
    }
    const float threshold = key_to_float(low);
    int64_t kept = 0;
    for (int64_t i = 0, count = top->count; i < count; i++) {
        const float score = top->scores[i];
        top->scores[kept] = score, top->ids[kept] = top->ids[i];
        kept += score >= threshold;
    }
    for (int64_t i = kept - 1; kept > top->k; i--) {  // drops the last ties
        if (top->scores[i] > threshold) continue;
        memmove(top->scores + i, top->scores + i + 1, (--kept - i) * sizeof *top->scores);
        memmove(top->ids + i, top->ids + i + 1, (kept - i) * sizeof *top->ids);
    }
    top->count = kept;
    return threshold;
}

INLINE void find_top_k(const SampleArgs *a, int64_t row, TopK *top, bool bf16) {
    float scores[CHUNK], threshold = -INFINITY;  // neither -inf nor NaN ever beats it
    for (int64_t first = 0; first < a->vocab; first += CHUNK) {
        const int count = a->vocab - first < CHUNK ? a->vocab - first : CHUNK;
        biased_scores(a, row, first, count, scores, bf16);
        for (int start = 0; start < count; start += WORD) {
            int num_above = 0;
#pragma GCC unroll 1  // unrolled first, it would not be vectorised
            for (int t = 0; t < WORD; t++) num_above += scores[start + t] > threshold;
            if (!num_above) continue;
            int64_t gathered = top->count;
            SIMD_FOR(t, WORD) scores[start + t] = scores[start + t] > FLT_MAX ? FLT_MAX : scores[start + t];
#pragma GCC unroll 8
            for (int t = start; t < start + WORD; t++) {
                top->scores[gathered] = scores[t], top->ids[gathered] = first + t;
                gathered += scores[t] > threshold;
            }
            top->count = gathered;
            if (gathered >= 3 * top->k + WORD / 2) threshold = prune(top);
        }
    }
    if (top->count > top->k) prune(top);
}

// Sets the weights outside the top p to 0.
static void keep_top_p(const TopK *top, float *weights, float top_p) {
    int order[MAX_K];  // best first
    double total = 0, mass = 0;
    for (int next = 0; next < top->count; next++) {
        int i = next;
        for (; i && top->scores[order[i - 1]] < top->scores[next]; i--) order[i] = order[i - 1];
        order[i] = next, total += weights[next];
    }
    for (int rank = 0; rank < top->count; rank++) {
        if (rank && (float)mass >= top_p * (float)total) weights[order[rank]] = 0;
        mass += weights[order[rank]];
    }
}

INLINE int64_t sample_top_k(const TopK *top, float temperature, float top_p, float min_p, float uniform) {
    float weights[MAX_K], row_max = -INFINITY;
    double mass = 0, cumulative = 0;
    int64_t last = -1;
    for (int i = 0; i < top->count; i++) row_max = top->scores[i] > row_max ? top->scores[i] : row_max;
    for (int i = 0; i < top->count; i++) weights[i] = expf((top->scores[i] - row_max) / temperature);
    if (top_p < 1) keep_top_p(top, weights, top_p);
    for (int i = 0; i < top->count; i++) mass += weights[i] = weights[i] < min_p ? 0 : weights[i];
    for (int i = 0; i < top->count && cumulative <= uniform * mass; i++)
        if (weights[i] > 0) cumulative += weights[i], last = top->ids[i];
    return last;
}

// Sets to 0 the weights of all but the best tokens: the fewest that reach `target`, in mass or else in number.
// Ties go to the lower id. A token whose score is -inf counts for nothing.
INLINE void keep_best(const float *scores, float *weights, int64_t width, float row_max, double target, bool by_mass) {
    int32_t bits;
    memcpy(&bits, &row_max, sizeof bits);
    // Bisection over the floats: the tokens that reach `low` meet the target, and those that reach `high` do not.
    int64_t low = sort_key(0xFF7FFFFF), high = (int64_t)sort_key(bits) + 1, num_low = width, num_high = 0;  // -FLT_MAX
    double reached = 0;
    while (high - low > 1 && num_low - num_high > 1) {
        const int64_t middle = low + (high - low) / 2;
        const float pivot = key_to_float(middle);
        double mass = 0;
        int count = 0;
        for (int64_t first = 0; first < width; first += CHUNK) {
            float sum = 0;
#pragma omp simd reduction(+ : sum, count)
            for (int64_t t = first; t < first + CHUNK; t++) {
                const float weight = weights[t];
                sum += scores[t] >= pivot ? weight : 0, count += scores[t] >= pivot;
            }
            mass += sum;
        }
        const double amount = by_mass ? mass : count;
        if (count && amount >= target) low = middle, num_low = count;
        else high = middle, num_high = count, reached = amount;
    }
    const float lowest = key_to_float(low), above = key_to_float(high);
    SIMD_FOR(t, width) weights[t] = scores[t] >= lowest ? weights[t] : 0;
    if (num_low - num_high <= 1) return;
    for (int64_t t = 0; t < width; t++) {
        if (scores[t] < lowest || scores[t] >= above) continue;
        if (num_high++ && reached >= target) weights[t] = 0;
        reached += by_mass ? weights[t] : 1;
    }
}

INLINE double total_mass(const float *weights, int64_t width) {
    double mass = 0;
    SIMD_SUM(mass, t, width) mass += weights[t];
    return mass;
}

// Samples a row that has no top-k, or one above MAX_K. `scores` has room for its scores and its weights, `width` each.
INLINE int64_t sample_whole_row(const SampleArgs *a, int64_t row, float temperature, float *scores, int64_t width, bool bf16) {
    float *weights = scores + width, row_max = -INFINITY;
    for (int64_t first = 0; first < a->vocab; first += CHUNK)
        biased_scores(a, row, first, a->vocab - first < CHUNK ? a->vocab - first : CHUNK, scores + first, bf16);
    for (int64_t t = a->vocab; t < width; t++) scores[t] = -INFINITY;
#pragma omp simd reduction(max : row_max)
    for (int64_t t = 0; t < width; t++) {
        const float score = scores[t] > FLT_MAX ? FLT_MAX : scores[t] == scores[t] ? scores[t] + 0.0f : -INFINITY;
        scores[t] = score, row_max = score > row_max ? score : row_max;
    }
    if (row_max == -INFINITY) return -1;
    SIMD_FOR(t, width) weights[t] = fast_exp((scores[t] - row_max) / temperature);
    const float top_p = a->top_p[row], min_p = a->min_p[row];
    if (a->top_k[row] > 0 && a->top_k[row] < a->vocab) keep_best(scores, weights, width, row_max, a->top_k[row], false);
    if (top_p < 1) keep_best(scores, weights, width, row_max, top_p * total_mass(weights, width), true);
    if (min_p > 0) SIMD_FOR(t, width) weights[t] = weights[t] < min_p ? 0 : weights[t];

    // The inverse CDF, in id order: first the chunk, and then the token.
    const double target = a->uniform[row] * total_mass(weights, width);
    double cumulative = 0, before = 0;
    int64_t chunk = 0, last = -1;
    for (int64_t first = 0; first < width && cumulative <= target; first += CHUNK) {
        const double mass = total_mass(weights + first, CHUNK);
        if (mass > 0) chunk = first, before = cumulative, cumulative += mass;
    }
    for (int64_t t = chunk; t < chunk + CHUNK && before <= target; t++)
        if (weights[t] > 0) before += weights[t], last = t;
    return last;
}

VECTORISED static int64_t sample_row(const SampleArgs *args, int64_t row) {
    const SampleArgs a = *args;
    const float temperature = fminf(fmaxf(a.temperature[row], 1e-30f), 1e30f);
    TopK top;
    top.count = 0, top.k = a.temperature[row] == 0 ? 1 : a.top_k[row];
    if (top.k < 1 || top.k > MAX_K) {
        const int64_t width = (a.vocab + CHUNK - 1) / CHUNK * CHUNK;
        float *scores = malloc(2 * width * sizeof *scores);
        if (!scores) return -1;
        const int64_t id = a.bf16 ? sample_whole_row(&a, row, temperature, scores, width, true)
                                  : sample_whole_row(&a, row, temperature, scores, width, false);
        return free(scores), id;
    }
    a.bf16 ? find_top_k(&a, row, &top, true) : find_top_k(&a, row, &top, false);
    return sample_top_k(&top, temperature, a.top_p[row], a.min_p[row], a.uniform[row]);
}

void sample(const SampleArgs *a) {
#pragma omp parallel for schedule(dynamic, 1 + a->rows / 32) num_threads(a->threads) if (a->rows > 1)
    for (int64_t row = 0; row < a->rows; row++) a->ids[row] = sample_row(a, row);
}
