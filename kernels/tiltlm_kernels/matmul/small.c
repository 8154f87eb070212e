// Float32 products with a weight that stays in a core's cache. small_in_c.py gives the shapes.

#include "../numbers.h"

#define STRIP 16  // outputs
#define TILE 4    // rows

typedef struct {
    const float *x, *strips, *bias;
    float *out;
    int64_t rows, inputs, outputs, gelu, half, threads;
} SmallProduct;

// `rows` is a constant wherever this is inlined, so the sums stay in registers.
INLINE void multiply_rows(const SmallProduct *p, int64_t first, int rows) {
    const float *x = p->x + first * p->inputs;
    float *out = p->out + first * p->outputs;
    const Eight *weights = (const Eight *)p->strips;
    for (int64_t start = 0; start < p->outputs; start += STRIP) {
        Eight low[TILE] = {0}, high[TILE] = {0};
        for (int64_t at = 0; at < p->inputs; at++, weights += 2)
            for (int row = 0; row < rows; row++)
                low[row] += x[row * p->inputs + at] * weights[0], high[row] += x[row * p->inputs + at] * weights[1];
        for (int row = 0; row < rows; row++) {
            Eight *own = (Eight *)(out + row * p->outputs + start);
            own[0] = low[row], own[1] = high[row];
        }
    }
    for (int row = 0; p->bias && row < rows; row++) EACH(t, p->outputs) out[row * p->outputs + t] += p->bias[t];
    if (p->gelu) EACH(t, rows * p->outputs) out[t] *= gelu_gate(out[t]);
}

VECTORISED static void multiply_tile(const SmallProduct *given, int64_t first) {
    const SmallProduct p = *given;
    if (first + TILE <= p.rows) multiply_rows(&p, first, TILE);
    else for (int64_t row = first; row < p.rows; row++) multiply_rows(&p, row, 1);
}

void multiply_small(const SmallProduct *p) {
#pragma omp parallel for num_threads(p->threads) if (p->rows * p->inputs * p->outputs > 1 << 18)
    for (int64_t first = 0; first < p->rows; first += TILE) multiply_tile(p, first);
}
