// One tile of a quantised product: some rows times one panel. quantised.c includes this once for each instruction set,
// having defined its name, its target, its vectors and the operations on them.

#define PARTS (PANEL / LANES)  // vectors to a panel
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define IN_REGISTER(sum) __asm__("" : "+v"(sum))  // or gcc reorders the additions, and runs out of registers

TARGET INLINE void NAMED(sum_rows)(const Tile *t, float sums[][PANEL], int rows, bool in_four) {
    const int64_t blocks = t->blocks, fetch_step = t->fetch_step;
    const char *values = t->values, *fetch = t->fetch;
    Floats totals[ROWS][PARTS] = {0};
    for (int64_t block = 0; block < blocks; block++, fetch += fetch_step) {
        for (int64_t line = 0; line < fetch_step; line += LINE) __builtin_prefetch(fetch + line);
        const Block *x = t->x + block * t->block_stride;
        Wholes dots[ROWS][PARTS] = {0};
        if (in_four) UNROLLED(step, 4) {
            UNROLLED(part, PARTS) {
                const Wholes both = LOAD(values + (step * PANEL + part * LANES) * 4);
                const Wholes low = both & SPREAD(0x0F0F0F0F), high = SHIFT_4(both) & SPREAD(0x0F0F0F0F);
                UNROLLED(row, rows) {
                    dots[row][part] = DOT_BYTES(dots[row][part], low, SPREAD(x[row].words[step]));
                    IN_REGISTER(dots[row][part]);
                    dots[row][part] = DOT_BYTES(dots[row][part], high, SPREAD(x[row].words[step + 4]));
                    IN_REGISTER(dots[row][part]);
                }
            }
        } else UNROLLED(step, 16) {
            Wholes pairs[PARTS];
            UNROLLED(part, PARTS) pairs[part] = LOAD_WIDENED(values + (step * PANEL + part * LANES) * 2);
            UNROLLED(row, rows) UNROLLED(part, PARTS) {
                dots[row][part] = DOT_PAIRS(dots[row][part], pairs[part], SPREAD(x[row].words[step]));
                IN_REGISTER(dots[row][part]);
            }
        }
        values += in_four ? BLOCK * PANEL / 2 : BLOCK * PANEL;
        UNROLLED(part, PARTS) {
            const Floats scales = LOAD_SCALES(t->scales + block * PANEL + part * LANES);
            if (in_four) {
                const Floats offsets = LOAD_OFFSETS(t->offsets + block * PANEL + part * LANES);
                UNROLLED(row, rows)
                    totals[row][part] += scales * (TO_FLOATS(END_BYTES(dots[row][part])) * x[row].scale - offsets * x[row].sum);
            } else {
                UNROLLED(row, rows) totals[row][part] += scales * (TO_FLOATS(dots[row][part]) * x[row].scale);
            }
        }
    }
    memcpy(sums, totals, rows * sizeof *totals);
}

TARGET static void NAMED(sum_tile)(const Tile *t, float sums[][PANEL]) {
#define CASE(count) \
    case count: if (count <= ROWS) t->offsets ? NAMED(sum_rows)(t, sums, count, true) : NAMED(sum_rows)(t, sums, count, false); break;
    switch (t->rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
}

#undef NAMED
#undef TARGET
#undef DOT_PAIRS
#undef DOT_BYTES
#undef END_BYTES
