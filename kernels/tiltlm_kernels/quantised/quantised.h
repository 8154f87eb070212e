// What the quantised matmul and its microkernels share. __init__.py gives the weights' layout.

#include "../numbers.h"

#define BLOCK 32
#define PANEL 16
#define MAX_TILE_ROWS 16
#define TILE_OUTPUTS (2 * PANEL)

// One block of a row of x in int8. Weights are multiplied as unsigned bytes, and the last field undoes their offset.
typedef struct {
    union {
        int8_t bytes[BLOCK];
        int32_t words[BLOCK / 4];
    };
    float scale;
    union {
        int32_t offset;  // beside 8-bit weights: -128 times the sum of the bytes
        float sum;       // beside 4-bit weights: the sum of the inputs, in the unit of a zero point
    };
} InputBlock;

// Some rows times two panels.
typedef struct {
    const InputBlock *x;  // [blocks, rows]
    const char *values;
    const uint16_t *scales;
    const uint8_t *zero_points;
    int64_t rows, blocks;
    int64_t second_panel;  // its distance from the first, in blocks. 0 if there is none
    const char *prefetch;  // the tile prefetches from here, `prefetch_step` bytes for each block of inputs
    int64_t prefetch_step;
} Tile;

typedef float TileSums[MAX_TILE_ROWS][TILE_OUTPUTS];

typedef struct {
    void (*sum_tile)(const Tile *, TileSums);
    int64_t rows;  // of a tile
} Microkernel;

enum { PLAIN, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, AMX };  // ISAS in in_torch.py
extern const Microkernel MICROKERNELS[];

#define MIN_AMX_ROWS 5  // fewer wait for memory, so they take AVX-512, which gives the same results
