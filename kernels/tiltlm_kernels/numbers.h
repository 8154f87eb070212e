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
#define LINE 64  // bytes that a cache fetches at once
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("omp simd") for (int64_t index = 0; index < (count); index++)
#define PRAGMA(text) _Pragma(#text)
#define SUMMING(sum, index, count) PRAGMA(omp simd reduction(+ : sum)) for (int64_t index = 0; index < (count); index++)

// `half` is a constant wherever this is inlined, so the loops round it have no branch.
INLINE float load(const void *from, int64_t at, bool half) {
    if (!half) return ((const float *)from)[at];
    uint32_t bits = (uint32_t)((const uint16_t *)from)[at] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

// Rounds to the nearest, and a tie to the even one.
INLINE void store(void *to, int64_t at, float value, bool half) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (!half) ((float *)to)[at] = value;
    else ((uint16_t *)to)[at] = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// e^x within 2e-7, with no call and no branch, so that a loop round it is vectorised. Below e^-87 it is 0.
INLINE float exponential(float x) {
    const float bounded = x < -87 ? -87 : x > 88 ? 88 : x;
    const float shifted = bounded * 1.44269504f + 12582912.0f, twos = shifted - 12582912.0f;  // a whole number
    const float rest = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;                 // ln 2, in two parts
    float series = 1 / 5040.0f, power;
    series = ((series * rest + 1 / 720.0f) * rest + 1 / 120.0f) * rest + 1 / 24.0f;
    series = (((series * rest + 1 / 6.0f) * rest + 0.5f) * rest + 1) * rest + 1;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return x < -87 ? 0 : series * power;
}

// A soft cap: tanh(x / cap), by which the cap is multiplied.
INLINE float share_of_cap(float x, float cap) { return 1 - 2 / (1 + exponential(2 * x / cap)); }

// The tanh GELU is x * sigmoid(a x + b x^3).
#define GELU_A 1.5957691216f
#define GELU_B (0.044715f * GELU_A)
INLINE float gelu_gate(float x) { return 1 / (1 + exponential(-x * (GELU_A + GELU_B * x * x))); }
