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

// Loads a vector of words from one row of the cache, or from that and the next.
TARGET INLINE Floats NAMED(load_words)(const char *row, int64_t stride, int64_t count, int dtype) {
#if PER_WORD == 2
    if (dtype == BFLOAT16 && count >= LANES) return INTERLEAVE_BF16(row, row + stride);
    return INTERLEAVE_FLOATS(NAMED(load_lanes)(row, count, dtype), NAMED(load_lanes)(row + stride, count, dtype));
#else
    return NAMED(load_lanes)(row, count, dtype);
#endif
}

TARGET INLINE void NAMED(pack_keys)(const char *keys, Word *to, int64_t dim, int size, int dtype) {
    for (int64_t d = 0; d < dim; d += PER_WORD, keys += PER_WORD * size * dtype, to += CHUNK) {
        if (size < LANES) memcpy(to, keys, size * dtype);  // only a float32 cache has such small blocks
        else UNROLLED(part, size / LANES) AT(to + part * LANES) = NAMED(load_words)(keys + part * LANES * dtype, size * dtype, LANES, dtype);
    }
}

TARGET INLINE void NAMED(pack_values)(const char *values, Word *to, int64_t dim, int64_t padded_dim, int size, int dtype) {
    const int64_t stride = stored_dim(dim, dtype) * dtype;
    for (int t = 0; t < size; t += PER_WORD, values += PER_WORD * stride, to += padded_dim) {
        int64_t d = 0;
        for (; d + LANES <= dim; d += LANES) AT(to + d) = NAMED(load_words)(values + d * dtype, stride, LANES, dtype);
        if (d < dim) AT(to + d) = NAMED(load_words)(values + d * dtype, stride, dim - d, dtype);
    }
}

TARGET INLINE void NAMED(pack_blocks)(Chunk *chunk, int size, int dtype) {
    const int64_t dim = chunk->dim, padded_dim = chunk->padded_dim;
    for (int64_t start = chunk->from / size * size; start < chunk->to; start += size) {
        const int64_t offset = chunk->blocks.offsets[start / size], next = chunk->next.offsets[start / size];
        const char *keys = chunk->blocks.keys + offset, *values = chunk->blocks.values + offset;
        if (dtype == INT8) prefetch(chunk->next.keys + next + dim * size, SCALE_BYTES * size);
        if (!chunk->is_in_place) {
            prefetch(chunk->next.keys + next, dim * size * dtype);
            NAMED(pack_keys)(keys, chunk->keys + start, dim, size, dtype);
            prefetch(chunk->next.values + next, stored_dim(dim, dtype) * size * dtype);
            NAMED(pack_values)(values, chunk->values + start / PER_WORD * padded_dim, dim, padded_dim, size, dtype);
        }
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
    if (a->cache.dtype == INT8) NAMED(pack_blocks)(chunk, BLOCK_SIZE, INT8);
    else if (a->cache.dtype == BFLOAT16) NAMED(pack_blocks)(chunk, BLOCK_SIZE, BFLOAT16);
#if PER_WORD == 1
    else if (a->cache.block_size == BLOCK_SIZE) NAMED(pack_blocks)(chunk, BLOCK_SIZE, FLOAT32);
    else if (a->cache.block_size == BLOCK_SIZE / 2) NAMED(pack_blocks)(chunk, BLOCK_SIZE / 2, FLOAT32);
    else NAMED(pack_blocks)(chunk, BLOCK_SIZE / 4, FLOAT32);
#endif
    NAMED(clear_values)(chunk, chunk->from & -ALIGNMENT, chunk->from);
    NAMED(clear_values)(chunk, chunk->to, (chunk->to + ALIGNMENT - 1) & -ALIGNMENT);
}

TARGET INLINE void NAMED(gemm_tile)(const Gemm *g, const Chunk *chunk, int64_t row, int64_t column, int rows, int vectors,
                                    Operand operand, int dtype) {
    const int steps = operand == PACKED ? 16 : BLOCK_SIZE / PER_WORD;
    const int64_t a_stride = g->a_stride, c_stride = g->c_stride;
    // From one row of b to the next, in bytes. A word of the cache is made of PER_WORD rows.
    const int64_t b_stride = operand == PACKED ? g->b_stride * sizeof(Word) : (operand == KEYS ? BLOCK_SIZE : stored_dim(chunk->dim, dtype)) * dtype;
    const Word *a = g->a + row * a_stride;
    const char *b[TILE_VECTORS], *next[TILE_VECTORS];
    Floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED(i, rows) UNROLLED(j, vectors) sums[i][j] = (Floats){0};
    for (int64_t k = 0; k < g->depth; k += steps) {
        UNROLLED(j, vectors) {
            const uint64_t n = column + j * LANES;
#define KEY_AT(blocks) (blocks).keys + (blocks).offsets[n / BLOCK_SIZE] + n % BLOCK_SIZE * dtype + k * PER_WORD * b_stride
#define VALUE_AT(blocks) (blocks).values + (blocks).offsets[k / steps] + n * dtype
            if (operand == PACKED) b[j] = (const char *)(g->b + n) + k * b_stride;
            if (operand == KEYS) b[j] = KEY_AT(chunk->blocks), next[j] = KEY_AT(chunk->next);
            if (operand == VALUES) b[j] = VALUE_AT(chunk->blocks), next[j] = VALUE_AT(chunk->next);
        }
        PRAGMA(GCC unroll 2) for (int step = 0; step < steps; step++, a++) {
            if (operand == KEYS) UNROLLED(j, vectors) prefetch(next[j] + step * PER_WORD * b_stride, 1);
            if (operand == VALUES) UNROLLED(t, PER_WORD) prefetch(next[0] + (step * PER_WORD + t) * b_stride, vectors * LANES * dtype);
            Floats right[TILE_VECTORS];
            UNROLLED(j, vectors)
                right[j] = operand == PACKED ? AT(b[j] + step * b_stride) : NAMED(load_words)(b[j] + step * PER_WORD * b_stride, b_stride, LANES, dtype);
            UNROLLED(i, rows) {
                const Floats left = (Floats)((int32_t)a[i * a_stride] + (Ints){0});
                UNROLLED(j, vectors) sums[i][j] = DOT(sums[i][j], left, right[j]);
            }
        }
    }
    float *c = g->c + row * c_stride + column;
    UNROLLED(i, rows) UNROLLED(j, vectors) AT(c + i * c_stride + j * LANES) = sums[i][j];
}

TARGET INLINE void NAMED(gemm_columns)(const Gemm *g, const Chunk *chunk, int64_t column, int vectors, Operand operand, int dtype) {
    const int tile_rows = operand == PACKED ? TILE_ROWS : 4;  // converting takes registers
    for (int64_t row = 0; row < g->rows; row += tile_rows) switch (min(g->rows - row, tile_rows)) {
#define CASE(rows) case rows: if (rows <= tile_rows) NAMED(gemm_tile)(g, chunk, row, column, rows, vectors, operand, dtype); break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
    }
}

TARGET static void NAMED(gemm)(const Gemm *g) {
    int64_t column = 0;
    for (; column + TILE_VECTORS * LANES <= g->columns; column += TILE_VECTORS * LANES)
        NAMED(gemm_columns)(g, 0, column, TILE_VECTORS, PACKED, BFLOAT16);
    if (TILE_VECTORS * LANES > ALIGNMENT && column < g->columns) NAMED(gemm_columns)(g, 0, column, ALIGNMENT / LANES, PACKED, BFLOAT16);
}

TARGET __attribute__((unused)) static void NAMED(gemm_in_place)(const Gemm *g, const Chunk *chunk, Operand operand) {
#define IN_PLACE(dtype) \
    (operand == KEYS ? NAMED(gemm_columns)(g, chunk, column, TILE_VECTORS, KEYS, dtype) : NAMED(gemm_columns)(g, chunk, column, TILE_VECTORS, VALUES, dtype))
    for (int64_t column = 0; column < g->columns; column += TILE_VECTORS * LANES)
        chunk->dtype == INT8 ? IN_PLACE(INT8) : chunk->dtype == BFLOAT16 || PER_WORD == 2 ? IN_PLACE(BFLOAT16) : IN_PLACE(FLOAT32);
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
