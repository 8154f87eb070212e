// The microkernels of flash attention, which flash.c compiles for each instruction set.
//
// A chunk of one KV head's keys and values is packed once, and then multiplied by all the query rows of a tile. For the
// few rows of a decode that would cost more than the products, so they convert a whole chunk as they read it.
// The matmuls work on words of 32 bits. A word is one float32, or two bfloat16 that are adjacent along the sum.

#include "paged.h"

#define CHUNK 128     // keys, starting at a multiple of this
#define ALIGNMENT 32  // of a range of keys, and of the padded head size
#define MAX_LANES 16
#define MAX_STRIP 32
#define LOG2_E 1.44269504f

// A row of softmax state is its unnormalised output, then its sum by lanes, and then its maximum in each lane.
#define STATE_WIDTH(padded_dim) ((padded_dim) + 2 * MAX_LANES)

typedef uint32_t __attribute__((may_alias)) Word;

INLINE void prefetch(const char *start, int64_t bytes) {
    UNROLLED(line, cdiv(bytes, CACHE_LINE)) __builtin_prefetch(start + line * CACHE_LINE);
}

// Where one KV head of a chunk lies in the cache.
typedef struct {
    const char *keys, *values;  // its part of block 0
    const int64_t *offsets;     // of the chunk's blocks from there, in bytes
} Blocks;

typedef struct {
    Blocks blocks;
    Blocks next;       // what is read after this. Each read prefetches the same place there, so that the two overlap
    int64_t from, to;  // the keys that are read
    int64_t dim, padded_dim, dtype;
    bool is_in_place;                              // if so, `pack` takes only the scales
    Word *keys;                                    // [padded dim in words, CHUNK]
    Word *values;                                  // [CHUNK in words, padded dim]
    float key_scales[CHUNK], value_scales[CHUNK];  // of an int8 cache
} Chunk;

typedef enum { PACKED, KEYS, VALUES } Operand;  // where a matmul reads b: from a buffer, or from the chunk's blocks

// c [rows, columns] = a [rows, depth] @ b [depth, columns]. Depth is a multiple of 16 words, and columns of ALIGNMENT.
typedef struct {
    const Word *a, *b;
    float *c;
    int64_t a_stride, b_stride, c_stride, rows, depth, columns;
} Gemm;

typedef struct {
    void (*pack)(const Attention *, Chunk *);
    void (*gemm)(const Gemm *);
    void (*gemm_in_place)(const Gemm *, const Chunk *, Operand);  // null where there is none. It gives the same bits
    // Turns one row's scores [first, last) into probabilities, in place. It sees keys [from, to) of them.
    void (*softmax)(const Attention *, const Chunk *, float *scores, int first, int last, int from, int to, float *state_tail);
    void (*merge)(const Attention *, float *states, const float *parts, int64_t rows, int64_t padded_dim);
    int per_word, strip;  // `strip` is the query rows that go through both matmuls together
    bool uses_amx;
} FlashKernels;

extern const FlashKernels FLASH_KERNELS[];  // in the order of ISAS in in_c.py
