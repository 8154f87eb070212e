// Rounds float32 weights as quantiser.py does in torch operations, a tile at a time. The 16 outputs of a panel are
// the lanes of every loop. __init__.py gives the layout.

#include <math.h>

#include "../numbers.h"

#define BLOCK 32
#define PANEL 16
#define ZERO_POINT_STEPS 16
#define REFITS 2
#define SEARCH_STEPS 8
#define MIN_SCALE 1e-30f
#define GRID_TOLERANCE 0.03f
#define EACH_INPUT(i) for (int i = 0; i < BLOCK; i++)
#define EACH_LANE(j) SIMD_FOR(j, PANEL)

typedef struct {
    const float *rows;        // [panels * PANEL, blocks * BLOCK]
    const float *importance;  // [blocks, BLOCK]
    const bool *searched;     // [blocks]: in 8 bits, those that try further scales
    uint8_t *values;
    uint16_t *scales;
    uint8_t *zero_points;  // NULL in 8 bits
    int64_t panels, blocks, has_levels, bf16, threads;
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

INLINE void fit_int8(const Lanes *w, const float *importance, bool searched, const Lanes low, const Lanes high, Lanes scale) {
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
INLINE void fit_int4(const Lanes *w, const float *importance, const Lanes low, const Lanes high, Lanes scale, Lanes zero) {
    float weights[BLOCK], total = 0;
    Lanes mean = {0}, levels[BLOCK];
    EACH_INPUT(i) total += importance[i];
    EACH_INPUT(i) weights[i] = importance[i] / total;
    EACH_INPUT(i) EACH_LANE(j) mean[j] += w[i][j] * weights[i];
    EACH_LANE(j) {
        const float bottom = low[j] < 0 ? low[j] : 0, top = high[j] > 0 ? high[j] : 0;
        scale[j] = clamp((top - bottom) / 15.3f, MIN_SCALE, INFINITY);
        zero[j] = 7.5f - (top + bottom) / (2 * scale[j]);
    }
    for (int refit = 0; refit < REFITS; refit++) {
        Lanes inverse, mean_level = {0}, covariance = {0}, variance = {0};
        EACH_LANE(j) inverse[j] = 1 / scale[j];
        EACH_INPUT(i) EACH_LANE(j) {
            levels[i][j] = nearest(clamp(zero[j] + w[i][j] * inverse[j], 0, 15));
            mean_level[j] += levels[i][j] * weights[i];
        }
        EACH_INPUT(i) EACH_LANE(j) {
            const float centred = levels[i][j] - mean_level[j];
            covariance[j] += centred * weights[i] * (w[i][j] - mean[j]);
            variance[j] += centred * weights[i] * centred;
        }
        EACH_LANE(j) {
            const float new_scale = covariance[j] / variance[j], new_zero = mean_level[j] - mean[j] / new_scale;
            const bool better = (new_scale > MIN_SCALE) & (new_zero > 0) & (new_zero < 15);
            scale[j] = better ? new_scale : scale[j];
            zero[j] = better ? new_zero : zero[j];
        }
    }
}

// Replaces the scale and zero point of each block that already lies on 16 even levels.
INLINE void keep_levels(const Lanes *w, const Lanes low, const Lanes high, Lanes scale, Lanes zero) {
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
            const bool is_new = !found[j] & (worst[j] < GRID_TOLERANCE) & (shift + count <= 15) & (new_zero < 255.5f / ZERO_POINT_STEPS);
            scale[j] = is_new ? 1 / inverse[j] : scale[j];
            zero[j] = is_new ? new_zero + shift : zero[j];
            found[j] |= is_new;
        }
        all_found = 1;
        for (int j = 0; j < PANEL; j++) all_found &= found[j];
    }
}

VECTORISED static void quantise_tile(const Quantise *p, int64_t tile) {
    const int64_t block = tile % p->blocks, stride = p->blocks * BLOCK;
    const float *rows = p->rows + tile / p->blocks * PANEL * stride + block * BLOCK, *importance = p->importance + block * BLOCK;
    Lanes w[BLOCK], low, high, scale, zero, inverse, poison = {0};  // `poison` is NaN if a weight is not finite
    for (int j = 0; j < PANEL; j++) EACH_INPUT(i) w[i][j] = rows[j * stride + i];
    EACH_LANE(j) low[j] = high[j] = w[0][j];
    EACH_INPUT(i) EACH_LANE(j) {
        low[j] = w[i][j] < low[j] ? w[i][j] : low[j];
        high[j] = w[i][j] > high[j] ? w[i][j] : high[j];
        poison[j] += 0 * w[i][j];
    }
    if (p->zero_points) {
        fit_int4(w, importance, low, high, scale, zero);
        if (p->has_levels) keep_levels(w, low, high, scale, zero);
        uint32_t words[4][PANEL] = {0};  // an output's four bytes for four inputs, and for those 16 further on
        EACH_LANE(j) {
            inverse[j] = 1 / (scale[j] = round_scale(scale[j]));
            zero[j] = nearest(clamp(zero[j] * ZERO_POINT_STEPS, 0, 255));
        }
        EACH_INPUT(i) EACH_LANE(j) w[i][j] = nearest(clamp(zero[j] / ZERO_POINT_STEPS + w[i][j] * inverse[j], 0, 15));
        for (int word = 0; word < 4; word++) for (int byte = 0; byte < 4; byte++) EACH_LANE(j) {
            const int32_t nibbles = w[4 * word + byte][j] + 16 * w[4 * word + byte + 16][j];
            words[word][j] |= (uint32_t)nibbles << 8 * byte;
        }
        memcpy(p->values + tile * sizeof words, words, sizeof words);
        for (int j = 0; j < PANEL; j++) p->zero_points[tile * PANEL + j] = (int32_t)zero[j];
    } else {
        fit_int8(w, importance, p->searched[block], low, high, scale);
        uint32_t words[BLOCK / 4][PANEL] = {0};  // an output's four bytes for four inputs
        EACH_LANE(j) inverse[j] = 1 / scale[j];
        EACH_INPUT(i) EACH_LANE(j) {
            const int32_t level = nearest(clamp(w[i][j] * inverse[j], -127, 127));
            words[i / 4][j] |= (uint32_t)(level & 255) << 8 * (i % 4);
        }
        memcpy(p->values + tile * sizeof words, words, sizeof words);
    }
    EACH_LANE(j) store(p->scales, tile * PANEL + j, scale[j] + poison[j], true);
}

void quantise(const Quantise *p) {
#pragma omp parallel for num_threads(p->threads) if (p->panels * p->blocks > 64)
    for (int64_t tile = 0; tile < p->panels * p->blocks; tile++) quantise_tile(p, tile);
}
