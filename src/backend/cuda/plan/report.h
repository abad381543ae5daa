/* What a GPU's plan does with each kind of a model's matrices, for `nibble inspect` and the warnings at
 * start-up. */
#pragma once

#include "backend/cuda/plan/gpu.h"
#include "backend/fp8_inputs.h"
#include "model/inventory.h"

enum { REPORT_SIZES = 3 };
static const int REPORT_TOKENS[REPORT_SIZES] = {1, 32, 2048};

typedef struct {
    const char *kernels[REPORT_SIZES]; /* constants: the first kernel that reads it, for so many tokens */
    bool permutes;                     /* a task copies its input in another order first */
    bool unfused_gate;                 /* it is a gate, whose up matrix takes a GEMM of its own */
} KindReport;

typedef struct {
    Inventory inventory;
    KindReport *kinds; /* for each of the inventory's */
    int mixed_layers;  /* whose experts take a GEMM for each of several codes */
} GpuReport;

/* With a NULL `gpu`, only the inventory; the rest is zeros. False if the GPU cannot run the program. Free it
 * either way. */
bool gpu_report_make(GpuReport *report, const Program *program, const Gpu *gpu, Fp8Scope fp8, Error *error);
void gpu_report_free(GpuReport *report);
