// PPLM's masked, normalised step on its float32 steered cache. in_torch.py gives the shapes.

#include <float.h>
#include <math.h>

#include "../numbers.h"

typedef struct {
    float *cache;
    const float *weights, *vectors;
} Descent;

typedef struct {
    Descent parts[2];
    const float *mask, *step_size, *gamma, *keeps_largest;
    float *norms;
    int64_t rows, heads, queries, columns, dim, strides[2][2], half, threads;
    double smallest_norm;
} Update;

INLINE float dot(const float *one, const float *other, int64_t count) {
    float sum = 0;
    SUMMING(sum, t, count) sum += one[t] * other[t];
    return sum;
}

// Of weights.T @ vectors: the sum over queries i and j of (w_i . w_j)(v_i . v_j).
INLINE double squared_norm(const Update *u, Descent part, int64_t first, const float *mask) {
    double total = 0;
    for (int64_t i = first; i < first + u->queries; i++)
        for (int64_t j = first; j < first + u->queries; j++) {
            const float *one = part.weights + i * u->columns, *other = part.weights + j * u->columns;
            float shared = 0;
            SUMMING(shared, t, u->columns) shared += one[t] * mask[t] * (other[t] * mask[t]);
            total += shared * dot(part.vectors + i * u->dim, part.vectors + j * u->dim, u->dim);
        }
    return total < 0 ? 0 : total;
}

VECTORISED static void update_row(const Update *given, int64_t row) {
    const Update u = *given;
    const float *mask = u.mask + row * u.columns;
    double squares = 0;
    for (int side = 0; side < 2; side++)
        for (int64_t head = 0; head < u.heads; head++)
            squares += squared_norm(&u, u.parts[side], (row * u.heads + head) * u.queries, mask);
    const float norm = sqrt(squares) + u.smallest_norm, kept = u.norms[row] * u.keeps_largest[row];
    u.norms[row] = kept > norm ? kept : norm;
    const float step = u.step_size[row] / powf(u.norms[row], u.gamma[row]), scale = step > FLT_MAX ? FLT_MAX : step;
    for (int side = 0; side < 2; side++)
        for (int64_t at = 0; at < u.heads * u.queries; at++) {
            const Descent part = u.parts[side];
            const float *weights = part.weights + (row * u.heads * u.queries + at) * u.columns;
            const float *vector = part.vectors + (row * u.heads * u.queries + at) * u.dim;
            float *cache = part.cache + row * u.strides[side][0] + at / u.queries * u.strides[side][1];
            for (int64_t t = 0; t < u.columns; t++) {
                const float weight = weights[t] * mask[t] * scale;
                if (weight != 0) EACH(d, u.dim) cache[t * u.dim + d] -= weight * vector[d];
            }
        }
}

void update(const Update *u) {
#pragma omp parallel for schedule(static) num_threads(u->threads)
    for (int64_t row = 0; row < u->rows; row++) update_row(u, row);
}
