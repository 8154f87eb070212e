// Intel's AMX instructions. They are assembly that clobbers memory, because GCC 12's intrinsics do not declare what
// they read: it then deletes the stores that fill a tile's configuration, and the next instruction is illegal.

#include <stdint.h>

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define X86
#include <immintrin.h>

#define AMX_ROWS 16   // of a whole tile
#define AMX_WORDS 16  // of 32 bits, in a whole row

#define TILE_ZERO(tile) ({ __asm__ volatile("tilezero %%tmm" #tile ::); })
#define TILE_LOAD(tile, from, stride) \
    ({ __asm__ volatile("tileloadd (%0,%1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride)) : "memory"); })
#define TILE_STORE(tile, to, stride) \
    ({ __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(to), "r"((int64_t)(stride)) : "memory"); })
#define TILE_DOT(instruction, c, a, b) ({ __asm__ volatile(#instruction " %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::); })

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

// The configuration belongs to the thread, and oneDNN loads its own. So each kernel loads it anew, and releases it.
static inline void configure_tiles(const TileConfig *config) { __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
static inline void release_tiles(void) { __asm__ volatile("tilerelease"); }
#endif
