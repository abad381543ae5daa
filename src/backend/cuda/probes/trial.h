/* A product of random data, set up as a layer would and checked against the exact weights on the host.
 * The kernel benchmark and the kernel tests are both made of these. */
#pragma once

#include "backend/cuda/weights.h"

typedef struct {
    MatrixFormat format;
    bool shuffled;
    int n, k, max_m;
    /* With experts, the trial is an MoE layer without its router: k is the hidden size and n an expert's. */
    int experts, top_k;
    size_t rotate_bytes; /* keep copies of the weights up to this size, so that repeated runs find L2 cold */
} TrialShape;

typedef struct Trial Trial;

/* Takes memory from the device, which only closing the device gives back. */
Trial *trial_open(CudaDevice *device, const TrialShape *shape, Error *error);
void trial_close(Trial *trial);
int trial_copies(const Trial *trial);

enum { MAX_REPLAYS = 7 };

typedef struct {
    int runs; /* in a graph; they differ in their copy of the weights and in their routing */
    int count;
    bool rested; /* the GPU idles first, so that its power limit does not count */
} Replays;

/* A run's time for m tokens, in the median replay. A NULL tiling is chosen as in a model. */
double trial_seconds(Trial *trial, int m, const Tiling *tiling, Replays replays);

/* Runs once, and gives the RMS error of sampled results over their RMS size. Infinite if a result is no
 * number, if memory around the results changed, or if the GPU failed. */
double trial_error(Trial *trial, int m, const Tiling *tiling);

/* Rounding the weights and the results to BF16 stays below this. */
#define TRIAL_TOLERANCE 0.012
