// flash.c includes this once for each instruction set, having defined its name, its target and its vector operations.

#define Floats NAMED(Floats)
#define Ints NAMED(Ints)
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Floats *)(pointer))
#define SPLAT(x) ((x) - (Floats){0})

// Loads `count` elements, or a whole vector if that is less. An int8 is not scaled.
TARGET INLINE Floats NAMED(load_lanes)(const char *from, int64_t count, int dtype) {
    char padded[4 * LANES] = {0};
    if (count < LANES) from = memcpy(padded, from, count * dtype);
    if (dtype == INT8) return WIDEN_INT8(from);
    if (dtype == BFLOAT16) return WIDEN_BF16(from);
    return AT(from);
}

TARGET INLINE void NAMED(pack_keys)(const char *keys, Word *to, int64_t dim, int size, int dtype) {
    for (int64_t d = 0; d < dim; d += PER_WORD, keys += PER_WORD * size * dtype, to += CHUNK) {
        if (size < LANES) memcpy(to, keys, size * dtype);  // only a float32 cache has such small blocks
        else UNROLLED(part, size / LANES) {
            const char *even = keys + part * LANES * dtype, *odd = even + size * dtype;
            AT(to + part * LANES) = TO_WORDS(NAMED(load_lanes)(even, LANES, dtype), NAMED(load_lanes)(odd, LANES, dtype));
        }
    }
}

TARGET INLINE void NAMED(pack_values)(const char *values, Word *to, int64_t dim, int64_t padded_dim, int size, int dtype) {
    const int64_t stride = stored_dim(dim, dtype) * dtype;
    for (int t = 0; t < size; t += PER_WORD, values += PER_WORD * stride, to += padded_dim) {
        const char *even = values, *odd = values + stride;
        int64_t d = 0;
        for (; d + LANES <= dim; d += LANES, even += LANES * dtype, odd += LANES * dtype)
            AT(to + d) = TO_WORDS(NAMED(load_lanes)(even, LANES, dtype), NAMED(load_lanes)(odd, LANES, dtype));
        if (d < dim) AT(to + d) = TO_WORDS(NAMED(load_lanes)(even, dim - d, dtype), NAMED(load_lanes)(odd, dim - d, dtype));
    }
}

TARGET INLINE void NAMED(pack_blocks)(const Attention *a, Chunk *chunk, int size, int dtype) {
    const int64_t dim = a->dim, padded_dim = chunk->padded_dim, piece = chunk->next.part_bytes / 2;
    for (int64_t start = chunk->from / size * size; start < chunk->to; start += size) {
        const char *keys = a->cache.keys + chunk->offsets[start / size] * dtype;
        const char *values = a->cache.values + chunk->offsets[start / size] * dtype;
        prefetch_piece(&chunk->next, piece);
        NAMED(pack_keys)(keys, chunk->keys + start, dim, size, dtype);
        prefetch_piece(&chunk->next, piece);
        NAMED(pack_values)(values, chunk->values + start / PER_WORD * padded_dim, dim, padded_dim, size, dtype);
        if (dtype != INT8) continue;
        SIMD_FOR(t, size) chunk->key_scales[start + t] = load_scale(keys + t, dim, size);
        for (int t = 0; t < size; t++) chunk->value_scales[start + t] = load_scale(values + t * (dim + SCALE_BYTES), dim, 1);
    }
}

// Zeroes the values of keys [from, to). They get no weight, but may hold NaN.
TARGET INLINE void NAMED(clear_values)(Chunk *chunk, int64_t from, int64_t to) {
    for (int64_t t = from; t < to; t++) {
        const int32_t kept = PER_WORD == 1 ? 0 : t % 2 ? 0xFFFF : ~0xFFFF;
        Word *row = chunk->values + t / PER_WORD * chunk->padded_dim;
        for (int64_t d = 0; d < chunk->padded_dim; d += LANES) *(Ints *)(row + d) &= kept;
        chunk->value_scales[t] = 0;
    }
}

TARGET static void NAMED(pack)(const Attention *a, Chunk *chunk) {
    if (a->cache.dtype == INT8) NAMED(pack_blocks)(a, chunk, BLOCK_SIZE, INT8);
    else if (a->cache.dtype == BFLOAT16) NAMED(pack_blocks)(a, chunk, BLOCK_SIZE, BFLOAT16);
#if PER_WORD == 1
    else if (a->cache.block_size == BLOCK_SIZE) NAMED(pack_blocks)(a, chunk, BLOCK_SIZE, FLOAT32);
    else if (a->cache.block_size == BLOCK_SIZE / 2) NAMED(pack_blocks)(a, chunk, BLOCK_SIZE / 2, FLOAT32);
    else NAMED(pack_blocks)(a, chunk, BLOCK_SIZE / 4, FLOAT32);
#endif
    NAMED(clear_values)(chunk, chunk->from & -ALIGNMENT, chunk->from);
    NAMED(clear_values)(chunk, chunk->to, (chunk->to + ALIGNMENT - 1) & -ALIGNMENT);
}

TARGET INLINE void NAMED(gemm_tile)(const Gemm *g, Prefetcher *next, int64_t row, int64_t column, int rows, int vectors) {
    const int64_t a_stride = g->a_stride, b_stride = g->b_stride, c_stride = g->c_stride;
    const Word *a = g->a + row * a_stride, *b = g->b + column;
    Floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED(i, rows) UNROLLED(j, vectors) sums[i][j] = (Floats){0};
    for (int64_t left = g->depth; left > 0; left -= 16) {
        prefetch_piece(next, 8 * vectors * LANES * sizeof(Word) / 2 * PER_WORD);
        PRAGMA(GCC unroll 2) for (int step = 0; step < 16; step++, a++, b += b_stride) {
            Floats right[TILE_VECTORS];
            UNROLLED(j, vectors) right[j] = AT(b + j * LANES);
            UNROLLED(i, rows) {
                const Floats left = (Floats)((int32_t)a[i * a_stride] + (Ints){0});
                UNROLLED(j, vectors) sums[i][j] = DOT(sums[i][j], left, right[j]);
            }
        }
    }
    float *c = g->c + row * c_stride + column;
    UNROLLED(i, rows) UNROLLED(j, vectors) AT(c + i * c_stride + j * LANES) = sums[i][j];
}

TARGET INLINE void NAMED(gemm_columns)(const Gemm *g, Prefetcher *next, int64_t column, int vectors) {
    for (int64_t row = 0; row < g->rows; row += TILE_ROWS) switch (min(g->rows - row, TILE_ROWS)) {
#define CASE(rows) case rows: NAMED(gemm_tile)(g, next, row, column, rows, vectors); break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
    }
}

TARGET static void NAMED(gemm)(const Gemm *g, Prefetcher *next) {
    int64_t column = 0;
    for (; column + TILE_VECTORS * LANES <= g->columns; column += TILE_VECTORS * LANES)
        NAMED(gemm_columns)(g, next, column, TILE_VECTORS);
    if (TILE_VECTORS * LANES > ALIGNMENT && column < g->columns) NAMED(gemm_columns)(g, next, column, ALIGNMENT / LANES);
}

// 2^x for x <= 0. It is exactly 1 at 0 and 0 below -127, and keeps a NaN. `rough` is within 1e-4, for bfloat16.
TARGET INLINE Floats NAMED(exp2)(Floats x, bool rough) {
    const float magic = 12582912.0f + 127;  // adding it leaves the result's exponent field in the low bits
    const Floats bounded = MAX(SPLAT(-127.0f), x), shifted = bounded + magic, r = bounded - (shifted - magic);
    const Floats series = rough ? (0.0550089f * r + 0.2422110f) * r + 0.6932829f
                                : ((((1.5353e-4f * r + 1.339887e-3f) * r + 9.618437e-3f) * r + 0.05550332f) * r + 0.24022648f) * r + 0.69314718f;
    return (series * r + 1) * (Floats)((Ints)shifted << 23);
}

// From the scores' unit to that of `exp2`. Soft-capped scores are already scaled.
INLINE float NAMED(exp2_unit)(const Attention *a) { return (a->softcap ? 1 : (float)a->scale) * LOG2_E; }

TARGET static void NAMED(softmax)(const Attention *a, const Chunk *chunk, float *scores, int first, int last, int from,
                                  int to, float *state_tail) {
    const bool is_int8 = a->cache.dtype == INT8;
    const float scale = a->scale, cap = a->softcap, unit = NAMED(exp2_unit)(a);
    Ints lanes;
    UNROLLED(i, LANES) lanes[i] = i;
    if (is_int8) for (int t = first; t < last; t += LANES) AT(scores + t) *= AT(chunk->key_scales + t);
    if (cap) SIMD_FOR(t, last - first) scores[first + t] = cap * softcap_tanh(scores[first + t] * scale, cap);
    if (from > first || to < last) for (int t = first; t < last; t += LANES) {
        const Ints is_seen = (lanes + t >= from) & (lanes + t < to);
        AT(scores + t) = (Floats)(((Ints)AT(scores + t) & is_seen) | ((Ints)SPLAT(-INFINITY) & ~is_seen));
    }

    Floats largest = SPLAT(-FLT_MAX), sum = {0};
    for (int t = first; t < last; t += 2 * LANES) largest = MAX(MAX(AT(scores + t), AT(scores + t + LANES)), largest);
    UNROLLED(step, __builtin_ctz(LANES)) largest = MAX(__builtin_shuffle(largest, lanes ^ (1 << step)), largest);
    for (int t = first; t < last; t += 2 * LANES) {
        Floats low = NAMED(exp2)((AT(scores + t) - largest) * unit, PER_WORD == 2);
        Floats high = NAMED(exp2)((AT(scores + t + LANES) - largest) * unit, PER_WORD == 2);
        sum += low + high;
        if (is_int8) low *= AT(chunk->value_scales + t), high *= AT(chunk->value_scales + t + LANES);
        STORE_PROBS(scores + t / PER_WORD, low, high);
    }
    AT(state_tail) = sum, AT(state_tail + MAX_LANES) = largest;
}

// Adds a chunk's softmax states to the running ones.
TARGET static void NAMED(merge)(const Attention *a, float *states, const float *parts, int64_t rows, int64_t padded_dim) {
    const int64_t max_index = padded_dim + MAX_LANES;
    const float unit = NAMED(exp2_unit)(a);
    for (int64_t row = 0; row < rows; row++, states += STATE_WIDTH(padded_dim), parts += STATE_WIDTH(padded_dim)) {
        const Floats old = AT(states + max_index), new = AT(parts + max_index), largest = MAX(new, old);
        const Floats old_weight = NAMED(exp2)((old - largest) * unit, false), new_weight = NAMED(exp2)((new - largest) * unit, false);
        for (int64_t d = 0; d <= padded_dim; d += LANES) AT(states + d) = AT(states + d) * old_weight + AT(parts + d) * new_weight;
        AT(states + max_index) = largest;
    }
}

#undef Floats
#undef Ints
#undef NAMED
#undef TARGET
