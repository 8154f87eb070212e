// Finds the instruction sets that this process can use.

#include <stdbool.h>

#include "amx.h"

#if defined(X86) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AMX_BF16_TILE_INT8 (1 << 22 | 1 << 24 | 1 << 25)  // in EDX of CPUID leaf 7
#define ARCH_REQ_XCOMP_PERM 0x1023
#define XFEATURE_XTILEDATA 18

// Linux keeps the tiles' state only for a process that asks for it, and kills any other that uses them.
static bool enable_amx(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & AMX_BF16_TILE_INT8) != AMX_BF16_TILE_INT8) return false;
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#elif defined(X86)
static bool enable_amx(void) { return false; }
#endif

// Returns a bit for each of ISAS in __init__.py.
int cpu_isas(void) {
    int isas = 1;
#ifdef X86
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni"), bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
    isas |= avx2 << 1 | avx512 << 3 | vnni << 4 | bf16 << 5 | (vnni && bf16 && enable_amx()) << 6;
#ifndef __clang__  // which cannot query it
    isas |= (avx2 && __builtin_cpu_supports("avxvnni")) << 2;
#endif
#endif
    return isas;
}
