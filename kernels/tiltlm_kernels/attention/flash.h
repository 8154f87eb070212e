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

// The next chunk's memory. It is fetched a piece at a time while this chunk is computed, so that the two overlap.
typedef struct {
    const char *parts[2 * CHUNK / 4];  // the keys of each block, and then their values. A block has 4 tokens or more
    int64_t count, part_bytes, part, offset;
} Prefetcher;

INLINE void prefetch_piece(Prefetcher *p, int64_t bytes) {
    while (bytes > 0 && p->part < p->count) {
        const char *part = p->parts[p->part];
        const int64_t end = min(p->offset + bytes, p->part_bytes);
        int64_t offset = p->offset;
        for (; offset < end; offset += CACHE_LINE) __builtin_prefetch(part + offset);
        bytes -= offset - p->offset;
        if (offset < p->part_bytes) p->offset = offset;
        else p->offset = 0, p->part++;
    }
}

typedef struct {
    const char *cached_keys, *cached_values;  // its KV head's part of block 0
    int64_t offsets[CHUNK / 4];               // of its blocks from there, in bytes
    int64_t from, to;                         // the keys that are read
    int64_t dim, padded_dim, dtype;
    bool is_in_place;                              // if so, `pack` takes only the scales
    Word *keys;                                    // [padded dim in words, CHUNK]
    Word *values;                                  // [CHUNK in words, padded dim]
    float key_scales[CHUNK], value_scales[CHUNK];  // of an int8 cache
    Prefetcher next;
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
    void (*gemm)(const Gemm *, Chunk *);
    void (*gemm_in_place)(const Gemm *, Chunk *, Operand);  // null where there is none. It gives the same bits
    // Turns one row's scores [first, last) into probabilities, in place. It sees keys [from, to) of them.
    void (*softmax)(const Attention *, const Chunk *, float *scores, int first, int last, int from, int to, float *state_tail);
    void (*merge)(const Attention *, float *states, const float *parts, int64_t rows, int64_t padded_dim);
    int per_word, lanes, strip;  // `strip` is the query rows that go through both matmuls together
    bool uses_amx;
} FlashKernels;

extern const FlashKernels FLASH_KERNELS[];  // in the order of ISAS in in_c.py
