// Rounds float32 weights as quantiser.py does in torch operations, a group of a panel at a time. The panel's
// outputs are the lanes of every loop.

#include <math.h>

#include "../numbers.h"
#include "layout.h"

#define REFITS 2
#define CLIPPED_STEPS 0.01f
#define SEARCH_STEPS 8
#define MIN_SCALE 1e-30f
#define GRID_TOLERANCE 0.03f
#define EACH_INPUT(i) for (int i = 0; i < size; i++)
#define EACH_LANE(j) SIMD_FOR(j, PANEL)

typedef struct {
    const float *rows;        // [panels * PANEL, groups * group_size]
    const float *importance;  // [groups, group_size]
    const bool *searched;     // [groups]: in 8 bits, those that try further scales
    uint8_t *values;
    uint16_t *scales;
    uint8_t *zero_points;  // NULL in 8 bits
    int64_t panels, groups, group_size, bits, rotates, has_levels, bf16, threads;
} Quantise;

typedef float Lanes[PANEL];

INLINE float clamp(float x, float low, float high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}

INLINE float nearest(float x) { return x + 12582912.0f - 12582912.0f; }  // ties to even, for |x| < 2^22

// The bfloat16 value that will be stored, and never 0.
INLINE float round_scale(float scale) {
    uint32_t bits;
    scale = scale > MIN_SCALE ? scale : MIN_SCALE;
    memcpy(&bits, &scale, sizeof bits);
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    memcpy(&scale, &bits, sizeof bits);
    return scale;
}

INLINE void fit_symmetric(const Lanes *w, int size, const float *importance, bool searched, const Lanes low, const Lanes high, Lanes scale) {
    Lanes absmax_scale, least;
    EACH_LANE(j) {
        scale[j] = absmax_scale[j] = round_scale((high[j] > -low[j] ? high[j] : -low[j]) / 127);
        least[j] = INFINITY;
    }
    for (int step = 0; searched && step < SEARCH_STEPS; step++) {
        Lanes trial, inverse, error = {0};
        EACH_LANE(j) inverse[j] = 1 / (trial[j] = round_scale(absmax_scale[j] * (1 + step / 64.0f)));
        EACH_INPUT(i) EACH_LANE(j) {
            const float miss = nearest(w[i][j] * inverse[j]) * trial[j] - w[i][j];
            error[j] += miss * miss * importance[i];
        }
        EACH_LANE(j) {
            scale[j] = error[j] < least[j] ? trial[j] : scale[j];
            least[j] = error[j] < least[j] ? error[j] : least[j];
        }
    }
}

// From min-max, alternates rounding and weighted least squares.
INLINE void fit_affine(const Lanes *w, int size, float top_level, const float *importance, const Lanes low, const Lanes high, Lanes scale, Lanes zero) {
    float weights[MAX_GROUP_SIZE], total = 0;
    Lanes mean = {0}, levels[MAX_GROUP_SIZE];
    EACH_INPUT(i) total += importance[i];
    EACH_INPUT(i) weights[i] = importance[i] / total;
    EACH_INPUT(i) EACH_LANE(j) mean[j] += w[i][j] * weights[i];
    EACH_LANE(j) {
        const float bottom = low[j] < 0 ? low[j] : 0, top = high[j] > 0 ? high[j] : 0;
        scale[j] = clamp((top - bottom) / (top_level + CLIPPED_STEPS * size), MIN_SCALE, INFINITY);
        zero[j] = top_level / 2 - (top + bottom) / (2 * scale[j]);
    }
    for (int refit = 0; refit < REFITS; refit++) {
        Lanes inverse, mean_level = {0}, covariance = {0}, variance = {0};
        EACH_LANE(j) inverse[j] = 1 / scale[j];
        EACH_INPUT(i) EACH_LANE(j) {
            levels[i][j] = nearest(clamp(zero[j] + w[i][j] * inverse[j], 0, top_level));
            mean_level[j] += levels[i][j] * weights[i];
        }
        EACH_INPUT(i) EACH_LANE(j) {
            const float centred = levels[i][j] - mean_level[j];
            covariance[j] += centred * weights[i] * (w[i][j] - mean[j]);
            variance[j] += centred * weights[i] * centred;
        }
        EACH_LANE(j) {
            const float new_scale = covariance[j] / variance[j], new_zero = mean_level[j] - mean[j] / new_scale;
            const bool better = (new_scale > MIN_SCALE) & (new_zero > 0) & (new_zero < top_level);
            scale[j] = better ? new_scale : scale[j];
            zero[j] = better ? new_zero : zero[j];
        }
    }
}

// Replaces the scale and zero point of each group that already lies on 16 even levels.
INLINE void keep_levels(const Lanes *w, int size, const Lanes low, const Lanes high, Lanes scale, Lanes zero) {
    int32_t found[PANEL] = {0}, all_found = 0;
    for (int count = 15; count > 0 && !all_found; count--) {  // of the steps between the least and greatest weight
        Lanes inverse, worst = {0};
        EACH_LANE(j) inverse[j] = count / (high[j] - low[j]);
        EACH_INPUT(i) EACH_LANE(j) {
            const float level = (w[i][j] - low[j]) * inverse[j], miss = fabsf(level - nearest(level));
            worst[j] = miss < worst[j] ? worst[j] : miss;
        }
        EACH_LANE(j) {
            const float new_zero = -low[j] * inverse[j];
            const float shift = nearest(clamp(0.5f - new_zero - GRID_TOLERANCE, 0, 16));  // the least weight's level
            const bool is_new = !found[j] & (worst[j] < GRID_TOLERANCE) & (shift + count <= 15) & (new_zero < 255.5f / ZERO_POINT_STEPS(4));
            scale[j] = is_new ? 1 / inverse[j] : scale[j];
            zero[j] = is_new ? new_zero + shift : zero[j];
            found[j] |= is_new;
        }
        all_found = 1;
        for (int j = 0; j < PANEL; j++) all_found &= found[j];
    }
}

// The fast Walsh-Hadamard transform along the inputs, divided by their number.
INLINE void inverse_hadamard(Lanes *w, int size) {
    for (int span = 1; span < size; span *= 2)
        for (int first = 0; first < size; first += 2 * span)
            for (int i = first; i < first + span; i++) EACH_LANE(j) {
                const float a = w[i][j] / 2, b = w[i + span][j] / 2;
                w[i][j] = a + b, w[i + span][j] = a - b;
            }
}

// The reverse of UNPACK.
INLINE void pack_block(const Lanes *levels, int bits, uint32_t stored[][PANEL]) {
    uint32_t words[BLOCK / 4][PANEL] = {0};
    UNROLLED(word, BLOCK / 4) UNROLLED(byte, 4) EACH_LANE(j) words[word][j] |= (uint32_t)((int32_t)levels[4 * word + byte][j] & 255) << 8 * byte;
    const int spare = 8 - bits;
    UNROLLED(word, bits) EACH_LANE(j) {
        const uint32_t piece = spare ? words[bits + word / PIECES(bits)][j] >> word % PIECES(bits) * spare : 0;
        stored[word][j] = words[word][j] | (piece & 0x01010101 * ((1 << spare) - 1)) << bits;
    }
}

VECTORISED static void quantise_group(const Quantise *p, int64_t index) {
    const int size = p->group_size;
    const int64_t group = index % p->groups, stride = p->groups * size;
    const float *rows = p->rows + index / p->groups * PANEL * stride + group * size, *importance = p->importance + group * size;
    Lanes w[MAX_GROUP_SIZE], low, high, scale, zero, inverse, poison = {0};  // `poison` is NaN if a weight is not finite
    for (int j = 0; j < PANEL; j++) EACH_INPUT(i) w[i][j] = rows[j * stride + i];
    if (p->rotates) inverse_hadamard(w, size);
    EACH_LANE(j) low[j] = INFINITY, high[j] = -INFINITY;
    EACH_INPUT(i) EACH_LANE(j) {
        low[j] = w[i][j] < low[j] ? w[i][j] : low[j];
        high[j] = w[i][j] > high[j] ? w[i][j] : high[j];
        poison[j] += 0 * w[i][j];
    }
    if (p->bits < 8) {
        const float top_level = (1 << p->bits) - 1, steps = ZERO_POINT_STEPS(p->bits), step = 1 / steps;
        fit_affine(w, size, top_level, importance, low, high, scale, zero);
        if (p->has_levels) keep_levels(w, size, low, high, scale, zero);
        EACH_LANE(j) {
            inverse[j] = 1 / (scale[j] = round_scale(scale[j]));
            zero[j] = nearest(clamp(zero[j] * steps, 0, 255));
        }
        EACH_INPUT(i) EACH_LANE(j) w[i][j] = nearest(clamp(zero[j] * step + w[i][j] * inverse[j], 0, top_level));
        for (int j = 0; j < PANEL; j++) p->zero_points[index * PANEL + j] = (int32_t)zero[j];
    } else {
        fit_symmetric(w, size, importance, p->searched[group], low, high, scale);
        EACH_LANE(j) inverse[j] = 1 / scale[j];
        EACH_INPUT(i) EACH_LANE(j) w[i][j] = nearest(clamp(w[i][j] * inverse[j], -127, 127));
    }
    for (int i = 0; i < size; i += BLOCK) {
        WITH_BITS(p->bits, pack_block(w + i, bits, (void *)(p->values + (index * size + i) / BLOCK * BLOCK_BYTES(bits))))
    }
    EACH_LANE(j) store(p->scales, index * PANEL + j, scale[j] + poison[j], true);
}

void quantise(const Quantise *p) {
#pragma omp parallel for num_threads(p->threads) if (p->panels * p->groups > 64)
    for (int64_t index = 0; index < p->panels * p->groups; index++) quantise_group(p, index);
}
