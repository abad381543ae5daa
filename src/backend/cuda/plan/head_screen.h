/* When a head is screened, and where its INT8 copy lies. kernels/sampling/screen.h explains screening. */
#pragma once

#include "backend/cuda/kernels/sampling/screen.h"
#include "backend/cuda/plan/layers.h"

/* Zeroed, the head is not screened. */
typedef struct {
    ScreenedHead head;
    GpuMatrix rounded; /* head.rounded, for the GEMM */
    int most_rows;
} HeadScreen;

/* Zeros unless screening would pay. It takes no memory yet, but steps can be planned with it. */
HeadScreen head_screen_describe(const GpuModel *model, const Gpu *gpu);

/* Gives the screen its memory, or zeroes it if the KV cache would miss that. `sizes` has all else. */
void head_screen_place(HeadScreen *screen, const GpuModel *model, const Gpu *gpu, const Plan *sizes,
                       Allocator *allocator);

/* Whether a step's rows can be screened, and are few enough. `samplings` is by slot. */
bool head_screen_pays(const HeadScreen *screen, const Step *step, const Sampling *samplings);
