// A value head's work before and after the delta rule. __init__.py gives the shapes, and in_torch.py fills the struct.
// In local buffers, each q, k and v is padded with zeros to whole panels, so that no loop over them has a remainder.

#include <math.h>

#include "../numbers.h"

#define PANEL 32          // floats: two vectors of AVX-512
#define MIN_DECAY 1e-18f  // a smaller one counts as 0, since its products would be denormal, which is slow
#define PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)
#define ALIGNED __attribute__((aligned(CACHE_LINE)))
#define PANELS(start, width) for (int64_t start = 0; start < (width); start += PANEL)

typedef float Vec4 __attribute__((vector_size(16), aligned(4), may_alias));

typedef struct {
    int64_t first, length, source, target;
} Segment;

typedef struct {
    const void *x;
    void *out;
    const float *conv_weight, *A_log, *dt_bias, *norm_weight;
    float *states;
    const int64_t *indices, *rows, *positions;
    const Segment *segments;  // null if the items are decode tokens
    int64_t num_items, x_stride, state_stride, index_stride, k_heads, v_heads, k_dim, v_dim, conv_width;
    int64_t updates_state, isa, bf16, threads;
    double eps, l2_eps;
} GatedDelta;

enum { Q, K, V, Z, B, A };  // the parts of x

typedef struct {
    int64_t index, width;          // the latter is of a padded q, k or v
    int64_t columns[6], sizes[6];  // of each part
} Head;

INLINE Head describe_head(const GatedDelta *p, int64_t index) {
    const int64_t q = index / (p->v_heads / p->k_heads) * p->k_dim, keys = p->k_heads * p->k_dim;
    const int64_t values = p->v_heads * p->v_dim, v = 2 * keys + index * p->v_dim, b = 2 * (keys + values) + index;
    const int64_t width = ((p->k_dim > p->v_dim ? p->k_dim : p->v_dim) + PANEL - 1) / PANEL * PANEL;
    return (Head){index, width, {q, keys + q, v, v + values, b, b + p->v_heads},
                  {p->k_dim, p->k_dim, p->v_dim, p->v_dim, 1, 1}};
}

// SiLU of a panel. As one loop, GCC does not vectorise it.
INLINE void silu(const float *x, float *out) {
    float powers[PANEL];
    SIMD_FOR(d, PANEL) powers[d] = fast_exp(-x[d]);
    SIMD_FOR(d, PANEL) out[d] = x[d] / (1 + powers[d]);
}

INLINE float flushed(float decay) { return decay < MIN_DECAY ? 0 : decay; }

// OpenMP's reduction would add the lanes one after another, which takes longer than all the products.
INLINE float dot(const float *a, const float *b, int64_t width) {
    float sums[PANEL] ALIGNED = {0};
    PANELS(start, width) SIMD_FOR(d, PANEL) sums[d] += a[start + d] * b[start + d];
    SIMD_FOR(d, 16) sums[d] += sums[16 + d];
    const Vec8 eight = ((Vec8 *)sums)[0] + ((Vec8 *)sums)[1];
    const Vec4 four = ((Vec4 *)&eight)[0] + ((Vec4 *)&eight)[1];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

// Copies `count` numbers, or none if `data` is null, and pads them to `width`.
INLINE void load_padded(const void *data, int64_t offset, int64_t count, bool bf16, float *padded, int64_t width) {
    if (!data) count = 0;
    else if (bf16) SIMD_FOR(d, count) padded[d] = load(data, offset + d, true);
    else memcpy(padded, (const float *)data + offset, count * sizeof(float));
    if (count < width) memset(padded + count, 0, (width - count) * sizeof(float));
}

// Copies the head's q, k and v from the row of `data` that starts at `offset`, to `padded` [3, width].
INLINE void load_qkv(const Head *h, const void *data, int64_t offset, bool bf16, float *padded) {
    for (int part = Q; part <= V; part++)
        load_padded(data, offset + h->columns[part], h->sizes[part], bf16, padded + part * h->width, h->width);
}

// Loads the convolution's `weights` [W, 3, width], and the first W - 1 rows of its `window` from a state, or zeros.
INLINE void load_convolution(const GatedDelta *p, const Head *h, const float *state, float *weights, float *window) {
    const int64_t channels = 2 * p->k_heads * p->k_dim + p->v_heads * p->v_dim;
    for (int64_t tap = 0; tap < p->conv_width; tap++)
        load_qkv(h, p->conv_weight, tap * channels, false, weights + tap * 3 * h->width);
    for (int64_t i = 0, offset = p->k_dim * p->v_dim; i < 3 * (p->conv_width - 1); offset += h->sizes[i++ % 3])
        load_padded(state, offset, h->sizes[i % 3], false, window + i * h->width, h->width);
}

INLINE void store_history(const GatedDelta *p, const Head *h, const float *window, float *state) {
    for (int64_t i = 0, offset = p->k_dim * p->v_dim; i < 3 * (p->conv_width - 1); offset += h->sizes[i++ % 3])
        memcpy(state + offset, window + i * h->width, h->sizes[i % 3] * sizeof(float));
}

// The convolution, SiLU and norms, for the last token of `window` [W, 3, width].
INLINE void compute_qkv(const GatedDelta *p, const Head *h, const float *weights, const float *window, float *qkv) {
    const int64_t width = h->width;
    PANELS(start, 3 * width) {
        float sums[PANEL] = {0};
        for (int64_t tap = start; tap < p->conv_width * 3 * width; tap += 3 * width)
            SIMD_FOR(d, PANEL) sums[d] += weights[tap + d] * window[tap + d];
        silu(sums, qkv + start);
    }
    for (float *x = qkv; x < qkv + V * width; x += width) {
        const float scale = 1 / sqrtf((dot(x, x, width) + (float)p->l2_eps) * (x == qkv ? p->k_dim : 1));
        PANELS(start, width) SIMD_FOR(d, PANEL) x[start + d] *= scale;
    }
}

INLINE float compute_beta(const GatedDelta *p, const Head *h, int64_t token) {
    return 1 / (1 + expf(-load(p->x, token * p->x_stride + h->columns[B], p->bf16)));
}

INLINE float compute_decay(const GatedDelta *p, const Head *h, int64_t token) {
    const float a = load(p->x, token * p->x_stride + h->columns[A], p->bf16) + p->dt_bias[h->index];
    return flushed(expf(-expf(p->A_log[h->index]) * (a > 20 ? a : log1pf(expf(a)))));
}

// Stores the gated RMSNorm of the delta rule's output `o`.
INLINE void store_output(const GatedDelta *p, const Head *h, int64_t token, const float *o) {
    const int64_t dim = p->v_dim, offset = (token * p->v_heads + h->index) * dim;
    const float rstd = 1 / sqrtf(dot(o, o, h->width) / dim + (float)p->eps);
    float z[h->width] ALIGNED;
    load_padded(p->x, token * p->x_stride + h->columns[Z], dim, p->bf16, z, h->width);
    PANELS(start, h->width) {
        silu(z + start, z + start);
        SIMD_FOR(d, PANEL) z[start + d] *= o[start + d] * rstd;
    }
    if (p->bf16) SIMD_FOR(d, dim) store(p->out, offset + d, z[d] * p->norm_weight[d], true);
    else SIMD_FOR(d, dim) store(p->out, offset + d, z[d] * p->norm_weight[d], false);
}
