// One tile of a quantised matmul. microkernels.c includes this once for each instruction set, having defined its name,
// its target, its vectors and the operations on them. A pass is two vectors wide: half a panel in AVX2, or all in AVX-512.

#define PREFETCH_BYTES 4096
#define IN_REGISTER(sum) __asm__("" : "+v"(sum))  // or gcc reorders the additions, and runs out of registers

TARGET INLINE void NAMED(sum_block)(const int8_t *x, const char *values, Ints dots[ROWS][2], int rows, int bits) {
    Ints sums[ROWS][2];
    UNROLLED(row, rows) UNROLLED(part, 2) sums[row][part] = bits == 4 ? INT4_START(dots[row][part]) : dots[row][part];
    UNROLLED(step, BLOCK / 4) {
        // A word that lies in others' high bits comes right after them, while they are in registers.
        const int run = step / (PIECES(bits) + 1), is_high = step % (PIECES(bits) + 1) == PIECES(bits);
        const int word = bits == 8 ? step : is_high ? bits + run : step - run;
        Ints weights[2];
#define STORED(i) (Words) LOAD(values + ((i) * PANEL + part * LANES) * 4)
        UNROLLED(part, 2) weights[part] = (Ints)UNPACK(STORED, word, bits);
#undef STORED
        UNROLLED(row, rows) UNROLLED(part, 2) {
            const Ints inputs = MM(set1_epi32)(((const InputWord *)(x + row * CACHE_LINE))[word]), w = weights[part], sum = sums[row][part];
            sums[row][part] = bits == 8 ? INT8_DOT(sum, w, inputs) : bits == 6 ? INT6_DOT(sum, w, inputs) : INT4_DOT(sum, w, inputs);
            IN_REGISTER(sums[row][part]);
        }
    }
    UNROLLED(row, rows) UNROLLED(part, 2) dots[row][part] = bits == 4 ? INT4_FINISH(dots[row][part], sums[row][part]) : sums[row][part];
}

TARGET INLINE void NAMED(sum_rows)(const Tile *t, TileSums sums, int pass, int rows, int bits) {
    const int64_t size = t->group_blocks, first = pass * 2 * LANES, step_bytes = t->prefetch_step * 2 * LANES / PANEL;
    const char *values = t->values + first * 4, *prefetch = t->prefetch + pass * t->groups * size * step_bytes;
    if (step_bytes == BLOCK_BYTES(bits)) prefetch = values + PREFETCH_BYTES;  // this is the panel's only pass
    const InputGroup *x = t->x_groups;
    Floats totals[ROWS][2];
    UNROLLED(row, rows) UNROLLED(part, 2) totals[row][part] = (Floats){0};
    for (int64_t group = 0, block = 0; group < t->groups; group++, x += rows) {
        Ints dots[ROWS][2];
        UNROLLED(row, rows) UNROLLED(part, 2) dots[row][part] = bits == 8 ? INT8_START(x[row].offset) : (Ints){0};
        const int64_t end = block + size;
        do {
            for (int64_t line = 0; line < step_bytes; line += CACHE_LINE) __builtin_prefetch(prefetch + line);
            NAMED(sum_block)(t->x + input_offset(block, rows), values, dots, rows, bits);
            values += BLOCK_BYTES(bits), prefetch += step_bytes;
        } while (++block < end);
        UNROLLED(part, 2) {
            const Floats scales = LOAD_SCALES(t->scales + group * PANEL + first + part * LANES);
            const Floats zero_points = bits < 8 ? LOAD_ZERO_POINTS(t->zero_points + group * PANEL + first + part * LANES) : scales;
            UNROLLED(row, rows) totals[row][part] = ADD_GROUP(totals[row][part], dots[row][part], x[row], scales, zero_points, bits);
        }
    }
    UNROLLED(row, rows) UNROLLED(part, 2) MM(storeu_ps)(sums[row] + first + part * LANES, totals[row][part]);
}

TARGET static void NAMED(sum_tile)(const Tile *t, TileSums sums) {
#define CASE(count) case count: if (count <= ROWS) { WITH_BITS(t->bits, NAMED(sum_rows)(t, sums, pass, count, bits)) } break;
    for (int pass = 0; pass < PANEL / (2 * LANES); pass++)
        switch (t->rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
}

#undef NAMED
#undef TARGET
#undef INT8_START
#undef INT8_DOT
#undef INT6_DOT
#undef INT4_START
#undef INT4_DOT
#undef INT4_FINISH
