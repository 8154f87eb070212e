// One tile of a quantised matmul. microkernels.c includes this once for each instruction set, having defined its name,
// its target, its vectors and the operations on them. A pass is two vectors wide: one panel in AVX2, or two in AVX-512.

#define IN_REGISTER(sum) __asm__("" : "+v"(sum))  // or gcc reorders the additions, and runs out of registers

TARGET INLINE void NAMED(sum_rows)(const Tile *t, TileSums sums, int pass, int rows, bool is_int4) {
    const int64_t blocks = t->blocks, block_bytes = BLOCK * PANEL / (is_int4 ? 2 : 1), step_bytes = t->prefetch_step * LANES / PANEL;
    const int64_t first = pass * t->second_panel, value_gap = LANES < PANEL ? 4 * LANES : t->second_panel * block_bytes;
    const int64_t scale_gap = LANES < PANEL ? LANES : t->second_panel * PANEL;
    const char *values = t->values + first * block_bytes, *prefetch = t->prefetch + pass * blocks * step_bytes;
    const InputBlock *x = t->x;
    Floats totals[ROWS][2];
    UNROLLED(row, rows) UNROLLED(part, 2) totals[row][part] = (Floats){0};
    for (int64_t block = first; block < first + blocks; block++, x += rows, values += block_bytes, prefetch += step_bytes) {
        for (int64_t line = 0; line < step_bytes; line += CACHE_LINE) __builtin_prefetch(prefetch + line);
        Ints dots[ROWS][2];
        UNROLLED(row, rows) UNROLLED(part, 2) dots[row][part] = is_int4 ? (Ints){0} : INT8_START(x[row].offset);
        UNROLLED(step, BLOCK / 4) {
            const int word = is_int4 ? step / 2 + step % 2 * 4 : step;  // a byte's high nibble is 16 inputs further on
            Ints weights[2];
            UNROLLED(part, 2) {
                weights[part] = LOAD(values + part * value_gap + (is_int4 ? step / 2 : step) * PANEL * 4);
                if (is_int4 && step % 2) weights[part] = MM(srli_epi16)(weights[part], 4);
                if (is_int4) weights[part] &= MM(set1_epi8)(15);
            }
            UNROLLED(row, rows) UNROLLED(part, 2) {
                const Ints inputs = MM(set1_epi32)(x[row].words[word]);
                dots[row][part] = is_int4 ? INT4_DOT(dots[row][part], weights[part], inputs) : INT8_DOT(dots[row][part], weights[part], inputs);
                IN_REGISTER(dots[row][part]);
            }
        }
        UNROLLED(part, 2) {
            const Floats scales = LOAD_SCALES(t->scales + block * PANEL + part * scale_gap);
            const Floats zero_points = is_int4 ? LOAD_ZERO_POINTS(t->zero_points + block * PANEL + part * scale_gap) : scales;
            UNROLLED(row, rows) {
                const Ints dot = is_int4 ? INT4_FINISH(dots[row][part]) : dots[row][part];
                totals[row][part] = ADD_BLOCK(totals[row][part], dot, x[row], scales, zero_points, is_int4);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(part, 2) MM(storeu_ps)(sums[row] + pass * PANEL + part * LANES, totals[row][part]);
}

TARGET static void NAMED(sum_tile)(const Tile *t, TileSums sums) {
#define CASE(count) \
    case count: if (count <= ROWS) t->zero_points ? NAMED(sum_rows)(t, sums, pass, count, true) : NAMED(sum_rows)(t, sums, pass, count, false); break;
    for (int pass = 0; pass < PANEL / LANES; pass++)
        switch (t->rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
}

#undef NAMED
#undef TARGET
#undef INT8_START
#undef INT8_DOT
#undef INT4_DOT
#undef INT4_FINISH
