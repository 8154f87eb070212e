// Float32 products. in_c.py gives the shapes. Each sum runs through the inputs in order, whatever the rows.

#include "../numbers.h"

#define STRIP 16               // outputs
#define STRETCH 1024           // inputs at a time, so that many rows find their weights in a cache
#define CHUNK_BYTES (1 << 17)  // of rows, which stay in the second cache while the strips pass
#define AHEAD 1536             // bytes by which a lone tile's fetching leads its reading

typedef float Sixteen __attribute__((vector_size(64), aligned(4), may_alias));

typedef struct {
    const float *x, *strips, *bias;
    float *out;
    int64_t rows, inputs, outputs, gelu, instructions, half, threads;
} Product;

// Some rows times two vectors of outputs, over a stretch of the inputs.
typedef struct {
    const float *x, *weights;
    const char *fetch;
    float *out;
    int64_t rows, count, x_stride, out_stride, fetch_step;
    int64_t to_second, to_second_out;  // from the first vector, in the weights and in the output
    bool resumes;                      // the output holds the sums of the earlier stretches
} Tile;

#define UNROLLED(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)
#define CASE(name, count, most) case count: if (count <= most) name##_rows(t, count); break;
#define SUM_TILE(name, target, Vector, most)                                                             \
    target INLINE void name##_rows(const Tile *given, int rows) {                                        \
        const Tile t = *given;                                                                           \
        Vector first[8] = {0}, second[8] = {0};                                                          \
        if (t.resumes) UNROLLED(row, rows) {                                                             \
            first[row] = *(Vector *)(t.out + row * t.out_stride);                                        \
            second[row] = *(Vector *)(t.out + row * t.out_stride + t.to_second_out);                     \
        }                                                                                                \
        const char *fetch = t.fetch;                                                                     \
        for (int64_t at = 0; at < t.count; at++, fetch += t.fetch_step) {                                \
            __builtin_prefetch(fetch);                                                                   \
            if (sizeof(Vector) == LINE) __builtin_prefetch(fetch + t.to_second * sizeof(float));         \
            const Vector one = *(Vector *)(t.weights + at * STRIP);                                      \
            const Vector other = *(Vector *)(t.weights + at * STRIP + t.to_second);                      \
            UNROLLED(row, rows) {                                                                        \
                const float x = t.x[row * t.x_stride + at];                                              \
                first[row] += x * one, second[row] += x * other;                                         \
            }                                                                                            \
        }                                                                                                \
        UNROLLED(row, rows) {                                                                            \
            *(Vector *)(t.out + row * t.out_stride) = first[row];                                        \
            *(Vector *)(t.out + row * t.out_stride + t.to_second_out) = second[row];                     \
        }                                                                                                \
    }                                                                                                    \
    target static void name(const Tile *t) {                                                             \
        switch (t->rows) {                                                                               \
            CASE(name, 1, most) CASE(name, 2, most) CASE(name, 3, most) CASE(name, 4, most)              \
            CASE(name, 5, most) CASE(name, 6, most) CASE(name, 7, most) CASE(name, 8, most)              \
        }                                                                                                \
    }

SUM_TILE(sum_plain, , Eight, 2)
#ifdef __x86_64__
SUM_TILE(sum_avx2, __attribute__((target("avx2,fma"))), Eight, 6)
SUM_TILE(sum_avx512, __attribute__((target("avx512f,fma"))), Sixteen, 8)
#endif

// In the order of INSTRUCTIONS in in_c.py.
static const struct {
    void (*sum_tile)(const Tile *);
    int64_t rows, strips;
} FORMS[] = {
    {sum_plain, 2, 1},
#ifdef __x86_64__
    {sum_avx2, 6, 1}, {sum_avx512, 8, 2},
#endif
};

// The next weights are fetched while these are multiplied.
static void multiply_strips(const Product *p, int64_t from, int64_t to, int64_t first, int64_t last) {
    const int64_t size = FORMS[p->instructions].rows, strips = FORMS[p->instructions].strips;
    const int64_t tiles = (to - from + size - 1) / size, strip = p->inputs * STRIP;
    const int64_t stretches = tiles > 1 ? (p->inputs + STRETCH - 1) / STRETCH : 1;
    const int64_t stretch = (p->inputs + stretches - 1) / stretches;
    Tile t = {.x_stride = p->inputs, .out_stride = p->outputs, .fetch_step = (LINE + tiles - 1) / tiles};
    for (int64_t start = 0; start < p->inputs; start += stretch)
        for (int64_t number = first; number < last; number += strips) {
            const bool paired = number + 1 < last;  // an odd strip at the end is done twice over
            t.to_second = strips == 1 ? STRIP / 2 : paired * strip;
            t.to_second_out = strips == 1 ? STRIP / 2 : paired * STRIP;
            t.count = p->inputs - start < stretch ? p->inputs - start : stretch, t.resumes = start > 0;
            t.weights = p->strips + number * strip + start * STRIP;
            t.fetch = tiles > 1 ? (const char *)(t.weights + strips * strip) : (const char *)t.weights + AHEAD;
            for (int64_t tile = 0; tile < tiles; tile++, t.fetch += t.count * t.fetch_step) {
                const int64_t row = from + (to - from) * tile / tiles;  // of even sizes, since a small one is slow
                t.rows = from + (to - from) * (tile + 1) / tiles - row;
                t.x = p->x + row * p->inputs + start, t.out = p->out + row * p->outputs + number * STRIP;
                FORMS[p->instructions].sum_tile(&t);
            }
        }
}

VECTORISED static void finish(const Product *given, int64_t from, int64_t to, int64_t first, int64_t count) {
    const Product p = *given;
    for (int64_t row = from; row < to; row++) {
        float *out = p.out + row * p.outputs + first;
        if (p.bias) EACH(t, count) out[t] += p.bias[first + t];
        if (p.gelu) EACH(t, count) out[t] *= gelu_gate(out[t]);
    }
}

void multiply_float(const Product *p) {
    const int64_t threads = p->rows * p->inputs * p->outputs > 1 << 18 ? p->threads : 1, strips = p->outputs / STRIP;
    const int64_t chunks = 1 + p->rows * (p->inputs < STRETCH ? p->inputs : STRETCH) * sizeof(float) / CHUNK_BYTES;
#pragma omp parallel for num_threads(p->threads) if (threads > 1)
    for (int64_t thread = 0; thread < threads; thread++)
        for (int64_t chunk = 0; chunk < chunks && p->rows; chunk++) {
            const int64_t from = p->rows * chunk / chunks, to = p->rows * (chunk + 1) / chunks;
            const int64_t first = strips * thread / threads, last = strips * (thread + 1) / threads;
            multiply_strips(p, from, to, first, last);
            finish(p, from, to, first * STRIP, (last - first) * STRIP);
        }
}
