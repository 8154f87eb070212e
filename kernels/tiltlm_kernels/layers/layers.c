// What a layer does between its products. in_torch.py gives the shapes.

#include <math.h>

#include "../numbers.h"

typedef struct {
    const void *x, *first, *second;  // a norm's weight and bias, or a rotation's cosines and sines
    const float *grad;  // or what is added to x, in x's type
    void *out;
    int64_t rows, width, x_stride, dim, half, threads;
    double eps;
} Rows;

// Defines `name`, which runs `name_row` on every row.
#define BY_ROW(name)                                                                                      \
    VECTORISED static void name##_one(const Rows *given, int64_t row) {                                   \
        const Rows r = *given;                                                                            \
        const int64_t in = row * r.x_stride, out = row * r.width;                                         \
        r.half ? name##_row(&r, row, in, out, true) : name##_row(&r, row, in, out, false);                \
    }                                                                                                     \
    void name(const Rows *r) {                                                                            \
        _Pragma("omp parallel for num_threads(r->threads) if (r->rows > 1 && r->rows * r->width > 8192)") \
        for (int64_t row = 0; row < r->rows; row++) name##_one(r, row);                                   \
    }

// A norm with a bias is a layer norm, and one without is an RMS norm. Gives the inverse of the row's size.
INLINE float to_unit(const Rows *r, int64_t in, float *unit, bool half) {
    float sum = 0, squares = 0;
    SUMMING(sum, t, r->width) sum += unit[t] = load(r->x, in + t, half);
    const float mean = r->second ? sum / r->width : 0;
    SUMMING(squares, t, r->width) unit[t] -= mean, squares += unit[t] * unit[t];
    const float inverse = isinf(squares) ? NAN : 1 / sqrtf(squares / r->width + r->eps);  // 0 would hide an overflow
    EACH(t, r->width) unit[t] *= inverse;
    return inverse;
}

INLINE void norm_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    float unit[r->width];
    to_unit(r, in, unit, half);
    EACH(t, r->width) unit[t] *= load(r->first, t, half);
    if (r->second) EACH(t, r->width) unit[t] += load(r->second, t, half);
    EACH(t, r->width) store(r->out, out + t, unit[t], half);
}
BY_ROW(norm)

INLINE void add_norm_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    EACH(t, r->width) store((void *)r->x, in + t, load(r->x, in + t, half) + load(r->grad, out + t, half), half);
    norm_row(r, row, in, out, half);
}
BY_ROW(add_norm)

typedef struct {
    float vector, strength, first, ablates;
} Term;

typedef struct {
    void *x;
    const void *weight, *bias, *added;
    void *out;
    const float *directions;
    const Term *terms;
    const int64_t *owners, *positions;
    int64_t rows, width, direction_stride, term_stride, count, half, threads;
    double eps;
} ShiftedRows;

INLINE void add_shift_row(const ShiftedRows *s, int64_t row, bool half) {
    const int64_t at = row * s->width;
    const Term *terms = s->terms + s->owners[row] * s->term_stride;
    float change[s->width];
    EACH(t, s->width) store(s->x, at + t, load(s->x, at + t, half) + load(s->added, at + t, half), half), change[t] = 0;
    for (const Term *term = terms; term < terms + s->count; term++) {
        if (!term->strength || s->positions[row] < term->first) continue;
        const float *direction = s->directions + (int64_t)term->vector * s->direction_stride;
        float along = 0;
        if (term->ablates) SUMMING(along, t, s->width) along += direction[t] * load(s->x, at + t, half);
        const float scale = term->ablates ? -term->strength * along : term->strength;
        EACH(t, s->width) change[t] += scale * direction[t];
    }
    EACH(t, s->width) store(s->x, at + t, load(s->x, at + t, half) + change[t], half);
}

VECTORISED static void add_shift_one(const ShiftedRows *given, int64_t row) {
    const ShiftedRows s = *given;
    s.half ? add_shift_row(&s, row, true) : add_shift_row(&s, row, false);
}

void add_shift_norm(const ShiftedRows *s) {
    const Rows r = {s->x, s->weight, s->bias, 0, s->out, s->rows, s->width, s->width, 0, s->half, 1, s->eps};
#pragma omp parallel for num_threads(s->threads) if (s->rows > 1 && s->rows * s->width > 8192)
    for (int64_t row = 0; row < s->rows; row++) add_shift_one(s, row), norm_one(&r, row);
}

INLINE void norm_back_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    float unit[r->width], *grad = (float *)r->out + out, sum = 0, along = 0;
    const float inverse = to_unit(r, in, unit, half);
    SUMMING(sum, t, r->width) sum += grad[t] = r->grad[out + t] * load(r->first, t, half);
    SUMMING(along, t, r->width) along += grad[t] * unit[t];
    const float mean = r->second ? sum / r->width : 0, share = along / r->width;
    EACH(t, r->width) grad[t] = (grad[t] - mean - unit[t] * share) * inverse;
}
BY_ROW(norm_back)

INLINE void gelu_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    EACH(t, r->width) {
        const float x = load(r->x, in + t, half);
        store(r->out, out + t, x * gelu_gate(x), half);
    }
}
BY_ROW(gelu)

INLINE void gelu_back_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    EACH(t, r->width) {
        const float x = load(r->x, in + t, half), gate = gelu_gate(x);
        store(r->out, out + t, r->grad[out + t] * gate * (1 + (1 - gate) * x * (GELU_A + 3 * GELU_B * x * x)), half);
    }
}
BY_ROW(gelu_back)

INLINE void gated_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    EACH(t, r->width) {
        const float gate = load(r->x, in + t, half), up = load(r->x, in + r->width + t, half);
        store(r->out, out + t, gate / (1 + exponential(-gate)) * up, half);
    }
}
BY_ROW(gated)

INLINE void gelu_gated_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    EACH(t, r->width) {
        const float gate = load(r->x, in + t, half), up = load(r->x, in + r->width + t, half);
        store(r->out, out + t, gate * gelu_gate(gate) * up, half);
    }
}
BY_ROW(gelu_gated)

INLINE void rotated_row(const Rows *r, int64_t row, int64_t in, int64_t out, bool half) {
    const int64_t apart = r->dim / 2;
    for (int64_t head = 0; head < r->width; head += r->dim) EACH(t, apart) {
        const float cosine = load(r->first, row * r->dim + t, half), sine = -load(r->second, row * r->dim + t, half);
        const float one = load(r->x, in + head + t, half), other = load(r->x, in + head + apart + t, half);
        store(r->out, out + head + t, one * cosine - other * sine, half);
        store(r->out, out + head + apart + t, other * cosine + one * sine, half);
    }
}
BY_ROW(rotated)
