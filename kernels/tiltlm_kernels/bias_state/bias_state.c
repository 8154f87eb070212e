// Last tokens, used-word masks and bias decay. __init__.py gives the shapes and the constants.

#include "../numbers.h"

typedef struct {
    int64_t *last_tokens;
    const int64_t *slots, *tokens;
    int64_t *valid, rows, bf16, threads;
} StoreArgs;

void store_tokens(const StoreArgs *s) {
    for (int64_t row = 0; row < s->rows; row++) s->last_tokens[s->slots[row]] = s->valid[row] = max(s->tokens[row], 0);
}

typedef struct {
    const uint64_t *by_token;
    const int64_t *hashes, *counts, *word_tokens;
    uint32_t *used;
    uint64_t *current_words;
    const int64_t *slots, *tokens;
    int64_t rows, size, width, bf16, threads;
} WordArgs;

// Finds the hash by binary search, and sets the bits of all tokens that have it.
static void mark_word(const WordArgs *w, uint32_t *used, int64_t hash) {
    int64_t first = 0;
    for (int64_t span = w->size; span > 1; span -= span / 2) first += w->hashes[first + span / 2 - 1] < hash ? span / 2 : 0;
    if (w->hashes[first] != hash) return;
    for (int64_t i = first; i < first + w->counts[first]; i++) used[w->word_tokens[i] >> 5] |= 1u << (w->word_tokens[i] & 31);
}

void mark_used_words(const WordArgs *w) {
    for (int64_t row = 0; row < w->rows; row++) {
        const uint64_t *entry = w->by_token + 4 * w->tokens[row];
        uint64_t *current = w->current_words + 2 * w->slots[row];
        current[0] = current[0] * entry[1] * (entry[2] & current[1]) + entry[0], current[1] = entry[3];
        mark_word(w, w->used + w->slots[row] * w->width, entry[0]);
        if (current[0] != entry[0]) mark_word(w, w->used + w->slots[row] * w->width, current[0]);
    }
}

typedef struct {
    const float *table;
    const int64_t *rule_ids;
    double *states;
    const float *strengths;
    float *scales;
    const int64_t *slots, *tokens;
    int64_t rows, terms, vocab, keeps_negation, starts_negation, bf16, threads;
    double full_decay, min_factor, negation_tokens, negation_factor;
} DecayArgs;

void decay(const DecayArgs *d) {
    for (int64_t row = 0; row < d->rows; row++)
        for (int64_t i = d->slots[row] * d->terms; i < (d->slots[row] + 1) * d->terms; i++) {
            if (d->rule_ids[i] < 0) continue;
            const float *entry = d->table + 2 * (d->rule_ids[i] * d->vocab + d->tokens[row]);
            double *total_gain = d->states + 2 * i, *negated = total_gain + 1;
            *total_gain += *negated > 0 ? -entry[0] : entry[0];
            const bool continues = entry[1] == d->keeps_negation && *negated > 0;
            *negated = entry[1] == d->starts_negation ? d->negation_tokens : continues ? *negated - 1 : 0;
            const double left = 1 - *total_gain / d->full_decay;
            const double factor = left < d->min_factor ? d->min_factor : left > 1 ? 1 : left;
            d->scales[i] = d->strengths[i] * (float)(*negated > 0 ? factor * d->negation_factor : factor);
        }
}
