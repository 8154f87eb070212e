// One tile of the quantised matmul in AMX, half a panel at a time. microkernels.c includes this after its AVX-512 forms.
//
// AMX gives a group's integer sums for 16 rows and 16 outputs, which AVX-512 then scales. A tile's load or store waits
// for the vector code that shares its memory, so unpacking, multiplying and scaling work on different groups. Tile
// registers are not renamed, so odd and even groups have their own.

#define AMX_TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define STAGES 4  // buffers of each kind

AMX_TARGET INLINE void sum_half_amx(const Tile *t, TileSums sums, int half, int bits) {
    const int64_t groups = t->groups, size = t->group_blocks, rows = t->rows, first = half * LANES;
    const int64_t step_bytes = t->prefetch_step * size / 2;
    const char *values = t->values + first * 4;
    Ints unpacked[STAGES][MAX_GROUP_SIZE / 4], dots[STAGES][AMX_ROWS];
    Floats totals[AMX_ROWS];
    UNROLLED(row, AMX_ROWS) totals[row] = (Floats){0};
    for (int64_t scaled = -3; scaled < groups; scaled++) {
        const int64_t unpacking = scaled + 3, multiplied = scaled + 2;
        if (unpacking < groups) {
            for (int64_t line = 0; line < step_bytes; line += CACHE_LINE)
                __builtin_prefetch(t->prefetch + (half * groups + unpacking) * step_bytes + line);
#define STORED(i) (Words) LOAD(values + (unpacking * size + block) * BLOCK_BYTES(bits) + (i) * PANEL * 4)
            for (int64_t block = 0; bits < 8 && block < size; block++)
                UNROLLED(word, BLOCK / 4) unpacked[unpacking % STAGES][block * BLOCK / 4 + word] = (Ints)UNPACK(STORED, word, bits);
#undef STORED
        }
        if (multiplied >= 0 && multiplied < groups) {
            const char *weights = bits < 8 ? (char *)unpacked[multiplied % STAGES] : values + multiplied * size * BLOCK_BYTES(8);
            const int64_t stride = bits < 8 ? sizeof(Ints) : PANEL * 4;
#define MULTIPLY(c, a, b)                                                                       \
    TILE_ZERO(c);                                                                               \
    for (int64_t block = 0; block < size; block += amx_blocks(size))                            \
        TILE_LOAD(a, t->x + input_offset(multiplied * size + block, rows), CACHE_LINE),         \
        TILE_LOAD(b, weights + block * BLOCK / 4 * stride, stride), TILE_DOT(tdpbssd, c, a, b); \
    TILE_STORE(c, dots[multiplied % STAGES], sizeof(Ints));
            if (multiplied % 2) { MULTIPLY(1, 3, 5) }
            else { MULTIPLY(0, 2, 4) }
        }
        if (scaled < 0) continue;
        const InputGroup *x = t->x_groups + scaled * rows;
        const Floats scales = LOAD_SCALES(t->scales + scaled * PANEL + first);
        const Floats zero_points = bits < 8 ? LOAD_ZERO_POINTS(t->zero_points + scaled * PANEL + first) : scales;
        UNROLLED(row, AMX_ROWS)
            if (row < rows) totals[row] = ADD_GROUP(totals[row], dots[scaled % STAGES][row], x[row], scales, zero_points, bits);
    }
    UNROLLED(row, AMX_ROWS) _mm512_storeu_ps(sums[row] + first, totals[row]);
}

// It loads 16 rows of x however many there are, so their buffer has that many lines to spare.
AMX_TARGET static void sum_tile_amx(const Tile *t, TileSums sums) {
    if (t->rows < MIN_AMX_ROWS) return sum_tile_avx512_vnni(t, sums);
    for (int half = 0; half < 2; half++) { WITH_BITS(t->bits, sum_half_amx(t, sums, half, bits)) }
}
