// Used words and fades. __init__.py gives the shapes and the constants.

#include "../numbers.h"

typedef struct {
    const uint64_t *by_token;
    const int64_t *hashes, *counts, *same;
    uint32_t *used;
    uint64_t *spellings;
    const int64_t *slots, *tokens;
    int64_t rows, size, width, half, threads;
} Words;

static void use(const Words *w, uint32_t *used, int64_t wanted) {
    int64_t first = 0;
    for (int64_t span = w->size; span > 1; span -= span / 2) first += w->hashes[first + span / 2 - 1] < wanted ? span / 2 : 0;
    if (w->hashes[first] != wanted) return;
    for (int64_t at = first; at < first + w->counts[first]; at++) used[w->same[at] >> 5] |= 1u << (w->same[at] & 31);
}

void use_words(const Words *w) {
    for (int64_t row = 0; row < w->rows; row++) {
        const uint64_t *entry = w->by_token + 4 * w->tokens[row];
        uint64_t *spelling = w->spellings + 2 * w->slots[row];
        spelling[0] = spelling[0] * entry[1] * (entry[2] & spelling[1]) + entry[0], spelling[1] = entry[3];
        use(w, w->used + w->slots[row] * w->width, entry[0]);
        if (spelling[0] != entry[0]) use(w, w->used + w->slots[row] * w->width, spelling[0]);
    }
}

typedef struct {
    const float *table;
    const int64_t *places;
    double *states;
    const float *strengths;
    float *scales;
    const int64_t *slots, *tokens;
    int64_t rows, terms, vocab, keeps_a_turn, turns, half, threads;
    double full_fade, floor, turned_tokens, turned_factor;
} Fades;

void fade(const Fades *f) {
    for (int64_t row = 0; row < f->rows; row++)
        for (int64_t at = f->slots[row] * f->terms; at < (f->slots[row] + 1) * f->terms; at++) {
            if (f->places[at] < 0) continue;
            const float *entry = f->table + 2 * (f->places[at] * f->vocab + f->tokens[row]);
            double *gained = f->states + 2 * at, *turned = gained + 1;
            *gained += *turned > 0 ? -entry[0] : entry[0];
            *turned = entry[1] == f->turns ? f->turned_tokens : entry[1] == f->keeps_a_turn && *turned > 0 ? *turned - 1 : 0;
            const double left = 1 - *gained / f->full_fade, factor = left < f->floor ? f->floor : left > 1 ? 1 : left;
            f->scales[at] = f->strengths[at] * (float)(*turned > 0 ? factor * f->turned_factor : factor);
        }
}
