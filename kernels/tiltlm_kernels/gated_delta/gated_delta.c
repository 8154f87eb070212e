// The gated delta rule: one step for a decode token, and the chunked form for a segment.

#include "head.h"

#define CHUNK 8         // tokens. Few, since the work within a chunk grows with their square
#define LINE_FLOATS 16  // in a cache line

// out [rows, PANEL] = scale * out + a [rows, depth] @ b [depth, PANEL]. With a scale of 0, `out` is not read.
typedef struct {
    const float *a, *b;
    float *out, scale;
    int64_t rows, depth, a_row_stride, a_depth_stride, stride;  // the last is of both b and out
} Product;

typedef void Multiply(const Product *);

// A tile is `height` rows of two vectors, which stay in registers. The rows are rounded up to whole tiles.
#define MULTIPLY(name, target, Vector, height)                                                       \
    target INLINE void name(const Product *m) {                                                      \
        for (int64_t column = 0; column < PANEL; column += 2 * sizeof(Vector) / sizeof(float))       \
            for (int64_t top = 0; top < m->rows; top += height) {                                    \
                Vector left[height] = {0}, right[height] = {0};                                      \
                float *out = m->out + top * m->stride + column;                                      \
                if (m->scale != 0) UNROLLED(row, height) {                                           \
                    left[row] = m->scale * ((Vector *)(out + row * m->stride))[0];                   \
                    right[row] = m->scale * ((Vector *)(out + row * m->stride))[1];                  \
                }                                                                                    \
                for (int64_t d = 0; d < m->depth; d++) {                                             \
                    const Vector *b = (const Vector *)(m->b + d * m->stride + column);               \
                    UNROLLED(row, height) {                                                          \
                        const float a = m->a[(top + row) * m->a_row_stride + d * m->a_depth_stride]; \
                        left[row] += a * b[0], right[row] += a * b[1];                               \
                    }                                                                                \
                }                                                                                    \
                UNROLLED(row, height) {                                                              \
                    ((Vector *)(out + row * m->stride))[0] = left[row];                              \
                    ((Vector *)(out + row * m->stride))[1] = right[row];                             \
                }                                                                                    \
            }                                                                                        \
    }

// Prefetches one line of each input and of the output. Tokens lie too far apart for the CPU to do so itself.
INLINE void prefetch_token(const GatedDelta *p, const Head *h, int64_t token, int64_t column) {
    const int64_t itemsize = p->bf16 ? 2 : 4;
    for (int part = Q; part <= A; part++)
        PREFETCH_L2((const char *)p->x + (token * p->x_stride + h->columns[part] + (part <= Z) * column) * itemsize);
    PREFETCH_L2((const char *)p->out + ((token * p->v_heads + h->index) * p->v_dim + column) * itemsize);
}

// Runs `length` tokens from the state `source`, or zeros if it is null, and writes the last state to `target`, if any.
INLINE void run_segment(const GatedDelta *p, const Head *h, int64_t first, int64_t length, const float *source,
                        float *target, Multiply multiply) {
    // One more line in each row spreads a panel of the state over all the sets of the L1 cache.
    const int64_t width = h->width, stride = width + LINE_FLOATS, history = p->conv_width - 1;
    float state[width][stride] ALIGNED, deltas[CHUNK][stride] ALIGNED, o[CHUNK][stride] ALIGNED;
    float weights[history + 1][3 * width] ALIGNED, window[history + CHUNK][3 * width] ALIGNED;
    float qkv[CHUNK][3][width] ALIGNED;
    for (int64_t row = 0; row < width; row++)
        load_padded(row < p->k_dim ? source : NULL, row * p->v_dim, p->v_dim, false, state[row], width);
    load_convolution(p, h, source, weights[0], window[0]);
    memset(qkv, 0, sizeof qkv);  // a tile reads the rows past a short chunk

    for (int64_t start = first, end = first + length; start < end; start += CHUNK) {
        const int64_t count = end - start < CHUNK ? end - start : CHUNK;
        for (int64_t t = 0; t < count; t++) {
            load_qkv(h, p->x, (start + t) * p->x_stride, p->bf16, window[history + t]);
            compute_qkv(p, h, weights[0], window[t], qkv[t][Q]);
        }
        memmove(window, window[count], history * sizeof *window);

        // kk[t][j] is k_t . k_j times the decay from token j to token t, and qk is the same for q_t.
        float beta[CHUNK], from_start[CHUNK], from_token[CHUNK], kk[CHUNK][CHUNK], qk[CHUNK][CHUNK];
        for (int64_t t = 0; t < count; t++) {
            const float decay = compute_decay(p, h, start + t);
            beta[t] = compute_beta(p, h, start + t), from_start[t] = t ? flushed(from_start[t - 1] * decay) : decay;
            for (int64_t j = 0; j < t; j++) {
                from_token[j] = flushed(from_token[j] * decay);
                kk[t][j] = from_token[j] * dot(qkv[t][K], qkv[j][K], width);
                qk[t][j] = from_token[j] * dot(qkv[t][Q], qkv[j][K], width);
            }
            from_token[t] = 1, qk[t][t] = dot(qkv[t][Q], qkv[t][K], width);
        }
        // The state's columns are independent, so a panel is read and updated while it is in the L1 cache.
        PANELS(column, width) {
            float *panel = state[0] + column;
            multiply(&(Product){qkv[0][K], panel, deltas[0] + column, 0, count, width, 3 * width, 1, stride});
            multiply(&(Product){qkv[0][Q], panel, o[0] + column, 0, count, width, 3 * width, 1, stride});
            for (int64_t t = 0; t < count; t++) {  // forward substitution adds what the chunk's earlier tokens wrote
                float error[PANEL], sums[PANEL];
                SIMD_FOR(d, PANEL) error[d] = qkv[t][V][column + d] - from_start[t] * deltas[t][column + d];
                SIMD_FOR(d, PANEL) sums[d] = from_start[t] * o[t][column + d];
                for (int64_t j = 0; j < t; j++) {
                    SIMD_FOR(d, PANEL) error[d] -= kk[t][j] * deltas[j][column + d];
                    SIMD_FOR(d, PANEL) sums[d] += qk[t][j] * deltas[j][column + d];
                }
                SIMD_FOR(d, PANEL) deltas[t][column + d] = beta[t] * error[d];
                SIMD_FOR(d, PANEL) o[t][column + d] = sums[d] + qk[t][t] * deltas[t][column + d];
            }
            for (int64_t t = 0; t < count; t++) SIMD_FOR(d, PANEL) deltas[t][column + d] *= from_token[t];
            const float decay = from_start[count - 1];
            for (int64_t tile = 0; tile < width / CHUNK; tile++) {
                // The next chunk is prefetched a little with each tile, since a burst would stall.
                prefetch_token(p, h, start + CHUNK + tile % CHUNK, column + tile / CHUNK * LINE_FLOATS);
                float *k = qkv[0][K] + tile * CHUNK, *rows = state[tile * CHUNK] + column;
                multiply(&(Product){k, deltas[0] + column, rows, decay, CHUNK, count, 1, 3 * width, stride});
            }
        }
        for (int64_t t = 0; t < count; t++) store_output(p, h, start + t, o[t]);
    }
    if (!target) return;
    for (int64_t row = 0; row < p->k_dim; row++) memcpy(target + row * p->v_dim, state[row], p->v_dim * sizeof(float));
    store_history(p, h, window[0], target);
}

// One step, in place, on a state whose rows need no padding. Memory bounds it, so it prefetches the `next` state.
INLINE void run_step(const GatedDelta *p, const Head *h, int64_t token, float *state, const float *next) {
    const int64_t width = h->width, history = p->conv_width - 1, size = p->k_dim * width;
    float weights[history + 1][3 * width] ALIGNED, window[history + 1][3 * width] ALIGNED, qkv[3][width] ALIGNED;
    float delta[width] ALIGNED, o[width] ALIGNED;
    load_convolution(p, h, state, weights[0], window[0]);
    load_qkv(h, p->x, token * p->x_stride, p->bf16, window[history]);
    compute_qkv(p, h, weights[0], window[0], qkv[Q]);
    const float *q = qkv[Q], *k = qkv[K], *v = qkv[V], qk = dot(q, k, width);
    const float beta = compute_beta(p, h, token), decay = compute_decay(p, h, token);
    for (int64_t d = 0; d < history * (2 * p->k_dim + width); d += LINE_FLOATS) PREFETCH_L2(next + size + d);

    // Each of the two passes over a panel prefetches half a panel. Without the second, the first does it all.
    PANELS(column, width) {
        float *panel = state + column, k_sums[PANEL] = {0}, q_sums[PANEL] = {0};
        for (int64_t row = 0; row < p->k_dim; row++, next += LINE_FLOATS) {
            PREFETCH_L2(next);
            if (!p->updates_state) PREFETCH_L2(next += LINE_FLOATS);
            SIMD_FOR(d, PANEL) k_sums[d] += k[row] * panel[row * width + d];
            SIMD_FOR(d, PANEL) q_sums[d] += q[row] * panel[row * width + d];
        }
        SIMD_FOR(d, PANEL) delta[column + d] = beta * (v[column + d] - decay * k_sums[d]);
        SIMD_FOR(d, PANEL) o[column + d] = decay * q_sums[d] + qk * delta[column + d];
        for (int64_t row = p->k_dim - 1; row >= 0 && p->updates_state; row--, next += LINE_FLOATS) {
            PREFETCH_L2(next);
            SIMD_FOR(d, PANEL) panel[row * width + d] = decay * panel[row * width + d] + k[row] * delta[column + d];
        }
    }
    store_output(p, h, token, o);
    if (p->updates_state) store_history(p, h, window[1], state);
}

INLINE float *find_state(const GatedDelta *p, int64_t row, int64_t head) {
    return row < 0 ? NULL : p->states + p->indices[row * p->index_stride + head] * p->state_stride;
}

INLINE Segment as_segment(const GatedDelta *p, int64_t token) {
    return (Segment){token, 1, p->positions[token] > 0 ? p->rows[token] : -1, p->updates_state ? p->rows[token] : -1};
}

// Runs pair `i` of (segment or decode token, value head).
INLINE void run_pair(const GatedDelta *args, int64_t i, Multiply multiply) {
    const GatedDelta p = *args;  // a local copy, so that the compiler knows that no store aliases it
    const int64_t item = i / p.v_heads, head = i % p.v_heads;
    const Head h = describe_head(&p, head);
    const Segment s = p.segments ? p.segments[item] : as_segment(&p, item);
    float *source = find_state(&p, s.source, head), *target = find_state(&p, s.target, head);
    if (p.segments || !source || h.width != p.v_dim) run_segment(&p, &h, s.first, s.length, source, target, multiply);
    else {
        const int64_t next = i + 1 < p.num_items * p.v_heads ? i + 1 : i;
        run_step(&p, &h, item, source, find_state(&p, p.rows[next / p.v_heads], next % p.v_heads));
    }
}

#define KERNEL(isa, target, Vector, height)          \
    MULTIPLY(multiply_##isa, target, Vector, height) \
    target static void run_##isa(const GatedDelta *p, int64_t i) { run_pair(p, i, multiply_##isa); }

KERNEL(plain, , Vec4, 4)
#ifdef __x86_64__
KERNEL(avx2, __attribute__((target("avx2,fma"))), Vec8, 4)
KERNEL(avx512, __attribute__((target("avx512f,fma"))), Vec16, 8)
#endif

// In the order of ISAS in matmul/in_c.py.
static void (*const KERNELS[])(const GatedDelta *, int64_t) = {
    run_plain,
#ifdef __x86_64__
    run_avx2, run_avx512,
#endif
};

void gated_delta(const GatedDelta *p) {
    const int64_t count = p->num_items * p->v_heads;
    // A thread takes adjacent decode pairs, since each prefetches the next one's state. Segments differ in length.
    const int64_t chunk = p->segments ? 1 : (count + p->threads - 1) / p->threads;
#pragma omp parallel for schedule(dynamic, chunk) num_threads(p->threads)
    for (int64_t i = 0; i < count; i++) KERNELS[p->isa](p, i);
}
