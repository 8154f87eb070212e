// Helpers that the C kernels share. Arithmetic is float32, and tensors are float32 or bfloat16.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// One copy for each instruction set, chosen when the library loads.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define CACHE_LINE 64  // bytes
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define SIMD_FOR(index, count) _Pragma("omp simd") for (int64_t index = 0; index < (count); index++)
#define PRAGMA(text) _Pragma(#text)
#define SIMD_SUM(sum, index, count) PRAGMA(omp simd reduction(+ : sum)) for (int64_t index = 0; index < (count); index++)

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t cdiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `bf16` is a constant wherever this is inlined, so the enclosing loop has no branch.
INLINE float load(const void *data, int64_t index, bool bf16) {
    if (!bf16) return ((const float *)data)[index];
    uint32_t bits = (uint32_t)((const uint16_t *)data)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

typedef float Vec8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Vec16 __attribute__((vector_size(64), aligned(4), may_alias));

// Picks eight lanes of two Vec8.
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t Indices __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#endif

// Rounds to the nearest bfloat16, with ties to even.
INLINE void store(void *data, int64_t index, float value, bool bf16) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (!bf16) ((float *)data)[index] = value;
    else ((uint16_t *)data)[index] = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// e^x within 2e-7, with no call and no branch, so that an enclosing loop is vectorised. Below e^-87 it is 0.
INLINE float fast_exp(float x) {
    const float bounded = x < -87 ? -87 : x > 88 ? 88 : x;
    const float shifted = bounded * 1.44269504f + 12582912.0f, k = shifted - 12582912.0f;  // an integer
    const float r = bounded - k * 0.693359375f + k * 2.12194440e-4f;                       // ln 2, in two parts
    float series = 1 / 5040.0f, power;
    series = ((series * r + 1 / 720.0f) * r + 1 / 120.0f) * r + 1 / 24.0f;
    series = (((series * r + 1 / 6.0f) * r + 0.5f) * r + 1) * r + 1;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return x < -87 ? 0 : series * power;
}

// tanh(x / cap). The soft-capped score is this times the cap.
INLINE float softcap_tanh(float x, float cap) { return 1 - 2 / (1 + fast_exp(2 * x / cap)); }

// The tanh GELU is x * sigmoid(a x + b x^3).
#define GELU_A 1.5957691216f
#define GELU_B (0.044715f * GELU_A)
INLINE float gelu_gate(float x) { return 1 / (1 + fast_exp(-x * (GELU_A + GELU_B * x * x))); }

// The nearest integer, for |x| under 2^22.
INLINE int32_t nearest_int(float x) {
    const float shifted = x + 12582912.0f;
    int32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return (uint32_t)bits - 0x4B400000;
}

// The largest magnitude, or NaN if there is one: as integers, magnitudes keep their order, and NaN is the largest.
INLINE float absmax(const float *x, int64_t count) {
    typedef int32_t __attribute__((may_alias)) Bits;
    int32_t largest = 0;
    PRAGMA(omp simd reduction(max : largest))
    for (int64_t i = 0; i < count; i++) {
        const int32_t magnitude = ((const Bits *)x)[i] & INT32_MAX;
        largest = magnitude > largest ? magnitude : largest;
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}

// Runs `statement` for each index. With one thread it makes no call into OpenMP, which would cost a microsecond.
#define PARALLEL_FOR(index, count, threads, statement)                       \
    if ((threads) == 1) {                                                    \
        for (int64_t index = 0; index < (count); index++) statement;         \
    } else {                                                                 \
        PRAGMA(omp parallel for num_threads(threads))                        \
        for (int64_t index = 0; index < (count); index++) statement;         \
    }
