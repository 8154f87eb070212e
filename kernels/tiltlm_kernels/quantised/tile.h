// One tile of a quantised matmul: some rows times one panel. quantised.c includes this once for each instruction set,
// having defined its name, its target, its vectors and the operations on them.

#define PARTS (PANEL / LANES)  // vectors to a panel
#define IN_REGISTER(sum) __asm__("" : "+v"(sum))  // or gcc reorders the additions, and runs out of registers

TARGET INLINE void NAMED(sum_rows)(const Tile *t, float sums[][PANEL], int rows, bool is_int4) {
    const int64_t blocks = t->blocks, prefetch_step = t->prefetch_step;
    const char *values = t->values, *prefetch = t->prefetch;
    Floats totals[ROWS][PARTS] = {0};
    for (int64_t block = 0; block < blocks; block++, prefetch += prefetch_step) {
        for (int64_t line = 0; line < prefetch_step; line += CACHE_LINE) __builtin_prefetch(prefetch + line);
        const InputBlock *x = t->x + block * t->block_stride;
        Ints dots[ROWS][PARTS] = {0};
        if (is_int4) UNROLLED(step, 4) {
            UNROLLED(part, PARTS) {
                const Ints nibbles = LOAD(values + (step * PANEL + part * LANES) * 4);
                const Ints low = nibbles & BROADCAST(0x0F0F0F0F), high = SHIFT_4(nibbles) & BROADCAST(0x0F0F0F0F);
                UNROLLED(row, rows) {
                    dots[row][part] = DOT_BYTES(dots[row][part], low, BROADCAST(x[row].words[step]));
                    IN_REGISTER(dots[row][part]);
                    dots[row][part] = DOT_BYTES(dots[row][part], high, BROADCAST(x[row].words[step + 4]));
                    IN_REGISTER(dots[row][part]);
                }
            }
        } else UNROLLED(step, 16) {
            Ints pairs[PARTS];
            UNROLLED(part, PARTS) pairs[part] = LOAD_WIDENED(values + (step * PANEL + part * LANES) * 2);
            UNROLLED(row, rows) UNROLLED(part, PARTS) {
                dots[row][part] = DOT_PAIRS(dots[row][part], pairs[part], BROADCAST(x[row].words[step]));
                IN_REGISTER(dots[row][part]);
            }
        }
        values += is_int4 ? BLOCK * PANEL / 2 : BLOCK * PANEL;
        UNROLLED(part, PARTS) {
            const Floats scales = LOAD_SCALES(t->scales + block * PANEL + part * LANES);
            if (is_int4) {
                const Floats zero_points = LOAD_ZERO_POINTS(t->zero_points + block * PANEL + part * LANES);
                UNROLLED(row, rows)
                    totals[row][part] += scales * (TO_FLOATS(WIDEN_SUMS(dots[row][part])) * x[row].scale - zero_points * x[row].sum);
            } else {
                UNROLLED(row, rows) totals[row][part] += scales * (TO_FLOATS(dots[row][part]) * x[row].scale);
            }
        }
    }
    memcpy(sums, totals, rows * sizeof *totals);
}

TARGET static void NAMED(sum_tile)(const Tile *t, float sums[][PANEL]) {
#define CASE(count) \
    case count: if (count <= ROWS) t->zero_points ? NAMED(sum_rows)(t, sums, count, true) : NAMED(sum_rows)(t, sums, count, false); break;
    switch (t->rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
}

#undef NAMED
#undef TARGET
#undef DOT_PAIRS
#undef DOT_BYTES
#undef WIDEN_SUMS
