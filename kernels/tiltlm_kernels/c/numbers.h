// What the C loops share. Arithmetic is float32, and tensors are float32 or bfloat16.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// One copy for each instruction set, chosen when the library loads.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE static inline __attribute__((always_inline))

// `half` is a constant wherever this is inlined, so the loops round it have no branch.
INLINE float load(const void *from, int64_t at, bool half) {
    if (!half) return ((const float *)from)[at];
    uint32_t bits = (uint32_t)((const uint16_t *)from)[at] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Rounds to the nearest, and a tie to the even one.
INLINE void store(void *to, int64_t at, float value, bool half) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (!half) ((float *)to)[at] = value;
    else ((uint16_t *)to)[at] = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
