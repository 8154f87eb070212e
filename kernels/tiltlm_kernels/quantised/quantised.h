// What the quantised matmul and its microkernels share.

#include "../numbers.h"
#include "layout.h"

#define MAX_TILE_ROWS 16

// One group of a row of x in int8. Weights are multiplied as unsigned bytes, and the last field undoes their offset.
typedef struct {
    float scale;
    union {
        int32_t offset;  // beside 8-bit weights: -128 times the sum of the bytes
        float sum;       // beside narrower ones: the sum of the inputs, in the unit of a zero point
    };
} InputGroup;

// A tile's rows of x are int8 [lines, rows, CACHE_LINE], and then InputGroup [groups, rows].
INLINE int64_t input_offset(int64_t block, int64_t rows) { return (block >> 1) * rows * CACHE_LINE + (block & 1) * BLOCK; }

// Some rows times a panel.
typedef struct {
    const int8_t *x;
    const InputGroup *x_groups;
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    int64_t rows, groups, group_blocks, bits;
    const char *prefetch;  // the tile prefetches from here, `prefetch_step` bytes for each block of inputs
    int64_t prefetch_step;
} Tile;

typedef float TileSums[MAX_TILE_ROWS][PANEL];

typedef struct {
    void (*sum_tile)(const Tile *, TileSums);
    int64_t rows;  // of a tile
} Microkernel;

enum { PLAIN, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, AMX };  // ISAS in in_torch.py
extern const Microkernel MICROKERNELS[];

#define MIN_AMX_ROWS 5  // fewer wait for memory, so they take AVX-512, which gives the same results
INLINE int64_t amx_blocks(int64_t group_blocks) { return min(group_blocks, 2); }  // that one instruction sums
