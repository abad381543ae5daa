/* Chooses the kernels that this processor can run. They are in plain.c and simd/. */
#include "backend/cpu/kernels.h"

#include "base/memory.h"

typedef struct {
    const char *name, *needs;
    const Kernels *kernels; /* NULL if this processor cannot run them */
} Choice;

#if defined(__x86_64__)
#include <cpuid.h>

static const Kernels *avx2(void) {
    unsigned eax, ebx, ecx, edx;
    bool able = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    return able ? &AVX2_KERNELS : NULL;
}

static const Kernels *avx512(void) {
    bool able = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return able ? &AVX512_KERNELS : NULL;
}
#else
static const Kernels *avx2(void) { return NULL; }
static const Kernels *avx512(void) { return NULL; }
#endif

#if defined(__aarch64__)
#include <sys/auxv.h>

static const Kernels *neon(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &NEON_KERNELS : NULL; }
static const Kernels *i8mm(void) {
    return neon() && getauxval(AT_HWCAP2) & HWCAP2_I8MM ? &I8MM_KERNELS : NULL;
}
#else
static const Kernels *neon(void) { return NULL; }
static const Kernels *i8mm(void) { return NULL; }
#endif

const Kernels *kernels_choose(const char *isa, Error *error) {
    const Choice fastest_first[] = {{"avx512", "AVX-512 with VNNI", avx512()},
                                    {"avx2", "AVX2, FMA or F16C", avx2()},
                                    {"i8mm", "ARM64's i8mm", i8mm()},
                                    {"neon", "ARM64's dot product extension", neon()},
                                    {"plain", "", &PLAIN_KERNELS}};
    bool automatic = !isa || strcmp(isa, "auto") == 0;
    for (const Choice *choice = fastest_first; choice < fastest_first + COUNT_OF(fastest_first); choice++) {
        if (automatic ? !choice->kernels : strcmp(isa, choice->name) != 0) continue;
        if (!choice->kernels)
            error_format(error, "this processor lacks %s; use auto or plain", choice->needs);
        return choice->kernels;
    }
    error_format(error, "unknown instruction set \"%s\"; use auto, avx512, avx2, i8mm, neon or plain", isa);
    return NULL;
}
