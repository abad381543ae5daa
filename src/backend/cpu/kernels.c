#include "backend/cpu/kernels.h"

const Kernels *kernels_choose(const char *isa, Error *error) {
    if (!isa || !strcmp(isa, "auto") || !strcmp(isa, "plain")) return &PLAIN_KERNELS;
    error_format(error, "unknown instruction set \"%s\"; use auto or plain", isa);
    return NULL;
}
