#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* NULL if the processor cannot run them. */
static const Kernels *avx2_kernels(void) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        return &AVX2_KERNELS;
#endif
    return NULL;
}

const Kernels *kernels_choose(const char *isa, Error *error) {
    const Kernels *avx2 = avx2_kernels();
    if (!isa || strcmp(isa, "auto") == 0) return avx2 ? avx2 : &PLAIN_KERNELS;
    if (strcmp(isa, "plain") == 0) return &PLAIN_KERNELS;
    if (strcmp(isa, "avx2") != 0) {
        error_format(error, "unknown instruction set \"%s\"; use auto, avx2 or plain", isa);
        return NULL;
    }
    if (!avx2) error_format(error, "this processor lacks AVX2, FMA or F16C; use auto or plain");
    return avx2;
}
