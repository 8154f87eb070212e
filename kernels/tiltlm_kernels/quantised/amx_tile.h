// One tile of the quantised matmul in AMX, a panel at a time. microkernels.c includes this after its AVX-512 forms.
//
// One instruction gives a block's integer sums for 16 rows and 16 outputs, which AVX-512 then scales. A tile's load or
// store waits for the vector code that shares its memory, so unpacking, multiplying and scaling work on different
// blocks. Tile registers are not renamed, so odd and even blocks have their own.

#define AMX_TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define STAGES 4  // buffers of each kind

AMX_TARGET INLINE void sum_panel_amx(const Tile *t, TileSums sums, int panel, bool is_int4) {
    const int64_t blocks = t->blocks, rows = t->rows, first = panel * t->second_panel, step_bytes = t->prefetch_step / 2;
    const int64_t block_bytes = BLOCK * PANEL / (is_int4 ? 2 : 1);
    const char *values = t->values + first * block_bytes;
    Ints unpacked[STAGES][BLOCK / 4], dots[STAGES][AMX_ROWS];
    Floats totals[AMX_ROWS];
    UNROLLED(row, AMX_ROWS) totals[row] = (Floats){0};
    for (int64_t scaled = -3; scaled < blocks; scaled++) {
        const int64_t unpacking = scaled + 3, multiplied = scaled + 2;
        if (unpacking < blocks) {
            for (int64_t line = 0; line < step_bytes; line += CACHE_LINE)
                __builtin_prefetch(t->prefetch + (panel * blocks + unpacking) * step_bytes + line);
            if (is_int4) UNROLLED(quad, 4) {
                const Ints bytes = LOAD(values + unpacking * block_bytes + quad * PANEL * 4);
                unpacked[unpacking % STAGES][quad] = bytes & _mm512_set1_epi8(15);
                unpacked[unpacking % STAGES][quad + 4] = _mm512_srli_epi16(bytes, 4) & _mm512_set1_epi8(15);
            }
        }
        if (multiplied >= 0 && multiplied < blocks) {
            const void *weights = is_int4 ? (void *)unpacked[multiplied % STAGES] : values + multiplied * block_bytes;
#define MULTIPLY(c, a, b)                                                                                      \
    TILE_ZERO(c), TILE_LOAD(a, t->x + multiplied * rows, sizeof(InputBlock)), TILE_LOAD(b, weights, PANEL * 4), \
    TILE_DOT(tdpbssd, c, a, b), TILE_STORE(c, dots[multiplied % STAGES], sizeof(Ints))
            if (multiplied % 2) MULTIPLY(1, 3, 5);
            else MULTIPLY(0, 2, 4);
        }
        if (scaled < 0) continue;
        const InputBlock *x = t->x + scaled * rows;
        const Floats scales = LOAD_SCALES(t->scales + (first + scaled) * PANEL);
        const Floats zero_points = is_int4 ? LOAD_ZERO_POINTS(t->zero_points + (first + scaled) * PANEL) : scales;
        UNROLLED(row, AMX_ROWS)
            if (row < rows) totals[row] = ADD_BLOCK(totals[row], dots[scaled % STAGES][row], x[row], scales, zero_points, is_int4);
    }
    UNROLLED(row, AMX_ROWS) _mm512_storeu_ps(sums[row] + panel * PANEL, totals[row]);
}

// It loads 16 rows of x however many there are, so their buffer has that many blocks to spare.
AMX_TARGET static void sum_tile_amx(const Tile *t, TileSums sums) {
    if (t->rows < MIN_AMX_ROWS) return sum_tile_avx512_vnni(t, sums);
    for (int panel = 0; panel < 2; panel++) t->zero_points ? sum_panel_amx(t, sums, panel, true) : sum_panel_amx(t, sums, panel, false);
}
