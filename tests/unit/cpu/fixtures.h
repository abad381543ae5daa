/* What the CPU back end's tests share: the instruction sets to try, and small random programs. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "model/program.h"

/* The sets that this processor runs, plain first. NULL after the last. */
const Kernels *kernels_at(int index);

#define assert_near(found, expected, tolerance)                                                              \
    do {                                                                                                     \
        double found_ = (found), expected_ = (expected);                                                     \
        if (!(fabs(found_ - expected_) <= (tolerance))) fail_msg("%.9g is not %.9g", found_, expected_);     \
    } while (0)

enum { TOY_HIDDEN = 72, TOY_VOCAB = 203, TOY_WINDOW = 21, TOY_MOST_OPS = 12 };

/* Every kind of operation and option once, in awkward sizes. */
typedef struct {
    Program program;
    Op ops[TOY_MOST_OPS];
    void *owned[256];
    int owned_count, matrix_count;
    bool quantized;
} Toy;

/* Its matrices take all formats in turn if `quantized`, else only the 16-bit ones. */
Toy *toy_open(bool quantized);
void toy_close(Toy *toy);
