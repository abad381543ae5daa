/* A GEMM of random data, set up as a layer would and checked against the exact weights on the host.
 * The kernel benchmark and the kernel tests are both made of these. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/plan/tiling.h"

typedef struct {
    MatrixFormat format;
    bool shuffled;
    bool fp8_inputs; /* for any number of tokens, where the format and the experts' runs suit them */
    int n, k, max_m;
    /* With experts, the case is an MoE layer without its router: k is the hidden size and n an expert's. */
    int experts, top_k;
    size_t rotate_bytes; /* keep copies of the weights up to this size, so that repeated runs find L2 cold */
} GemmCaseShape;

typedef struct GemmCase GemmCase;

/* Takes memory from the device, which only closing the device gives back. */
GemmCase *gemm_case_open(CudaDevice *device, const GemmCaseShape *shape, Error *error);
void gemm_case_close(GemmCase *test);
int gemm_case_copies(const GemmCase *test);

enum { MAX_REPLAYS = 7 };

typedef struct {
    int runs; /* in a graph; they differ in their copy of the weights and in their routing */
    int count;
    bool rested; /* the GPU idles first, so that its power limit does not count */
} Replays;

/* A run's time for m tokens, in the median replay. A NULL tiling is chosen as in a model. */
double gemm_case_seconds(GemmCase *test, int m, const Tiling *tiling, Replays replays);

/* Runs once, and gives the RMS error of sampled results over their RMS size. Infinite if a result is no
 * number, if memory around the results changed, or if the GPU failed. */
double gemm_case_error(GemmCase *test, int m, const Tiling *tiling);

/* The label of the first kernel that multiplied in the latest run. */
const char *gemm_case_kernel(const GemmCase *test);

/* Rounding the weights and the results to BF16 stays below this. */
#define GEMM_CASE_TOLERANCE 0.012

/* That, or more for experts with FP8 inputs: the least difference may send an activation to the next code. */
static inline double gemm_case_tolerance(const GemmCaseShape *shape) {
    return shape->fp8_inputs && shape->experts ? 0.03 : GEMM_CASE_TOLERANCE;
}
