// Norms, activations and RoPE, forward and backward. in_torch.py gives the shapes.

#include <math.h>

#include "../numbers.h"

typedef struct {
    const void *x, *first, *second;  // a norm's weight and bias, or RoPE's cos and sin
    const float *grad;               // or the branch to add to x, in x's type
    void *out;
    int64_t rows, width, x_stride, dim, bf16, threads;
    double eps;
} RowArgs;

// Defines `name`, which runs `name_row` on every row.
#define ROW_KERNEL(name)                                                                                  \
    VECTORISED static void name##_one(const RowArgs *args, int64_t row) {                                 \
        const RowArgs r = *args;                                                                          \
        const int64_t in = row * r.x_stride, out = row * r.width;                                         \
        r.bf16 ? name##_row(&r, row, in, out, true) : name##_row(&r, row, in, out, false);                \
    }                                                                                                     \
    void name(const RowArgs *r) {                                                                         \
        _Pragma("omp parallel for num_threads(r->threads) if (r->rows > 1 && r->rows * r->width > 8192)") \
        for (int64_t row = 0; row < r->rows; row++) name##_one(r, row);                                   \
    }

// Writes the normalised row to `x_hat`, and returns rstd. It is LayerNorm if there is a bias, and otherwise RMSNorm.
INLINE float normalise(const RowArgs *r, int64_t in, float *x_hat, bool bf16) {
    float sum = 0, squares = 0;
    SIMD_SUM(sum, t, r->width) sum += x_hat[t] = load(r->x, in + t, bf16);
    const float mean = r->second ? sum / r->width : 0;
    SIMD_SUM(squares, t, r->width) x_hat[t] -= mean, squares += x_hat[t] * x_hat[t];
    const float rstd = isinf(squares) ? NAN : 1 / sqrtf(squares / r->width + r->eps);  // 0 would hide an overflow
    SIMD_FOR(t, r->width) x_hat[t] *= rstd;
    return rstd;
}

INLINE void norm_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    float x_hat[r->width];
    normalise(r, in, x_hat, bf16);
    SIMD_FOR(t, r->width) x_hat[t] *= load(r->first, t, bf16);
    if (r->second) SIMD_FOR(t, r->width) x_hat[t] += load(r->second, t, bf16);
    SIMD_FOR(t, r->width) store(r->out, out + t, x_hat[t], bf16);
}
ROW_KERNEL(norm)

INLINE void add_norm_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    SIMD_FOR(t, r->width) store((void *)r->x, in + t, load(r->x, in + t, bf16) + load(r->grad, out + t, bf16), bf16);
    norm_row(r, row, in, out, bf16);
}
ROW_KERNEL(add_norm)

typedef struct {
    float vector, strength, first, ablates;
} Term;

typedef struct {
    float end, probe, layer, read_from, pool_start, pool_end, above, below;
} Condition;

#define READING_SCALE 1048576.0f

typedef struct {
    void *x;
    const void *weight, *bias, *branch;
    void *out;
    const float *directions;
    const Term *terms;
    const int64_t *slots, *positions;
    const Condition *conditions;  // this and the next two are null if no term has one
    int64_t *sums;
    float *readings;
    int64_t rows, width, direction_stride, term_stride, num_terms, layer, bf16, threads;
    double eps;
} SteerArgs;

// Takes the reading of a term's probe if it is at this layer. Returns whether the term's condition holds.
INLINE bool condition_holds(const SteerArgs *s, int64_t row, int64_t term, bool bf16) {
    const Condition c = s->conditions[term];
    const int64_t position = s->positions[row];
    if (c.layer < 0) return position < c.end;
    int64_t *sums = s->sums + 2 * term;
    float *readings = s->readings + 2 * term, reading = 0;
    const bool is_pooled = position >= c.pool_start && position < c.pool_end, pools = c.pool_end > c.pool_start;
    const bool reads = c.layer == s->layer && (is_pooled || position >= c.read_from);
    if (reads) {
        const float *direction = s->directions + (int64_t)c.probe * s->direction_stride;
        SIMD_SUM(reading, t, s->width) reading += direction[t] * load(s->x, row * s->width + t, bf16);
    }
    if (reads && is_pooled) {  // other threads have the prompt's other tokens
        __atomic_fetch_add(sums, llrintf(reading * READING_SCALE), __ATOMIC_RELAXED);
        __atomic_fetch_add(sums + 1, 1, __ATOMIC_RELAXED);
    }
    if (position < c.read_from) return false;
    const float value = pools ? sums[0] / READING_SCALE / sums[1] : reads ? reading : readings[1];
    if (reads) readings[0] = reading, readings[1] = value;
    return position < c.end && value > c.above && value < c.below;
}

INLINE void add_steer_row(const SteerArgs *s, int64_t row, bool bf16) {
    const int64_t start = row * s->width;
    const Term *terms = s->terms + s->slots[row] * s->term_stride;
    float change[s->width];
    SIMD_FOR(t, s->width) store(s->x, start + t, load(s->x, start + t, bf16) + load(s->branch, start + t, bf16), bf16), change[t] = 0;
    for (const Term *term = terms; term < terms + s->num_terms; term++) {
        const bool holds = !s->conditions || condition_holds(s, row, term - s->terms, bf16);
        if (!holds || !term->strength || s->positions[row] < term->first) continue;
        const float *direction = s->directions + (int64_t)term->vector * s->direction_stride;
        float dot = 0;
        if (term->ablates) SIMD_SUM(dot, t, s->width) dot += direction[t] * load(s->x, start + t, bf16);
        const float scale = term->ablates ? -term->strength * dot : term->strength;
        SIMD_FOR(t, s->width) change[t] += scale * direction[t];
    }
    SIMD_FOR(t, s->width) store(s->x, start + t, load(s->x, start + t, bf16) + change[t], bf16);
}

VECTORISED static void add_steer_one(const SteerArgs *args, int64_t row) {
    const SteerArgs s = *args;
    s.bf16 ? add_steer_row(&s, row, true) : add_steer_row(&s, row, false);
}

void add_steer_norm(const SteerArgs *s) {
    const RowArgs r = {s->x, s->weight, s->bias, 0, s->out, s->rows, s->width, s->width, 0, s->bf16, 1, s->eps};
#pragma omp parallel for num_threads(s->threads) if (s->rows > 1 && s->rows * s->width > 8192)
    for (int64_t row = 0; row < s->rows; row++) add_steer_one(s, row), norm_one(&r, row);
}

INLINE void norm_backward_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    float x_hat[r->width], *grad = (float *)r->out + out, sum = 0, dot = 0;
    const float rstd = normalise(r, in, x_hat, bf16);
    SIMD_SUM(sum, t, r->width) sum += grad[t] = r->grad[out + t] * load(r->first, t, bf16);
    SIMD_SUM(dot, t, r->width) dot += grad[t] * x_hat[t];
    const float mean = r->second ? sum / r->width : 0, projection = dot / r->width;
    SIMD_FOR(t, r->width) grad[t] = (grad[t] - mean - x_hat[t] * projection) * rstd;
}
ROW_KERNEL(norm_backward)

INLINE void gelu_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    SIMD_FOR(t, r->width) {
        const float x = load(r->x, in + t, bf16);
        store(r->out, out + t, x * gelu_gate(x), bf16);
    }
}
ROW_KERNEL(gelu)

INLINE void gelu_backward_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    SIMD_FOR(t, r->width) {
        const float x = load(r->x, in + t, bf16), gate = gelu_gate(x);
        store(r->out, out + t, r->grad[out + t] * gate * (1 + (1 - gate) * x * (GELU_A + 3 * GELU_B * x * x)), bf16);
    }
}
ROW_KERNEL(gelu_backward)

INLINE void silu_and_mul_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    SIMD_FOR(t, r->width) {
        const float gate = load(r->x, in + t, bf16), up = load(r->x, in + r->width + t, bf16);
        store(r->out, out + t, gate / (1 + fast_exp(-gate)) * up, bf16);
    }
}
ROW_KERNEL(silu_and_mul)

INLINE void gelu_and_mul_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    SIMD_FOR(t, r->width) {
        const float gate = load(r->x, in + t, bf16), up = load(r->x, in + r->width + t, bf16);
        store(r->out, out + t, gate * gelu_gate(gate) * up, bf16);
    }
}
ROW_KERNEL(gelu_and_mul)

INLINE void rope_row(const RowArgs *r, int64_t row, int64_t in, int64_t out, bool bf16) {
    const int64_t half_dim = r->dim / 2;
    for (int64_t head = 0; head < r->width; head += r->dim) SIMD_FOR(t, half_dim) {
        const float cosine = load(r->first, row * r->dim + t, bf16), sine = -load(r->second, row * r->dim + t, bf16);
        const float x1 = load(r->x, in + head + t, bf16), x2 = load(r->x, in + head + half_dim + t, bf16);
        store(r->out, out + head + t, x1 * cosine - x2 * sine, bf16);
        store(r->out, out + head + half_dim + t, x2 * cosine + x1 * sine, bf16);
    }
}
ROW_KERNEL(rope)

typedef struct {
    float *angles;
    const int64_t *positions;
    const float *inv_freq;
    int64_t rows, half_dim, bf16, threads;
} AngleArgs;

void rope_angles(const AngleArgs *r) {
    for (int64_t row = 0; row < r->rows; row++) SIMD_FOR(t, r->half_dim) r->angles[row * r->half_dim + t] = r->positions[row] * r->inv_freq[t];
}

typedef struct {
    void *cos, *sin;
    const float *angles, *scale;
    int64_t rows, half_dim, bf16, threads;
} CosSinArgs;

static void cos_sin_row(const CosSinArgs *r, int64_t row) {
    for (int64_t t = 0, i = 2 * row * r->half_dim; t < r->half_dim; t++, i++) {
        const float angle = r->angles[row * r->half_dim + t], scale = r->scale ? r->scale[t] : 1;
        const float cosine = cosf(angle) * scale, sine = sinf(angle) * scale;
        store(r->cos, i, cosine, r->bf16), store(r->cos, i + r->half_dim, cosine, r->bf16);
        store(r->sin, i, -sine, r->bf16), store(r->sin, i + r->half_dim, sine, r->bf16);
    }
}

void rope_cos_sin(const CosSinArgs *r) { PARALLEL_FOR(row, r->rows, r->rows > 8 ? r->threads : 1, cos_sin_row(r, row)); }
