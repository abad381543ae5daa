/* Collectives among the ranks' GPUs, through NCCL, which is opened at run time. They work in place on device
 * memory, and are queued on the GPU's stream, so a graph can capture them. A failure ends all ranks, also one
 * that NCCL meets in the background. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/kernels/launch.h"
#include "backend/peers.h"

typedef struct Nccl Nccl;

/* Every rank calls it. NULL if the library is missing, or too old for the GPU. */
Nccl *nccl_open(Peers *peers, int compute_capability, cudaStream_t stream, Link *link, Error *error);

/* Graphs that hold its collectives must be gone. Takes NULL. */
void nccl_close(Nccl *nccl);

void nccl_all_reduce_f32(const Nccl *nccl, float *values, size_t count);
void nccl_all_reduce_bf16(const Nccl *nccl, Bf16 *values, size_t count);
void nccl_all_reduce_max(const Nccl *nccl, uint64_t *values, size_t count);

/* A BF16 all-reduce on a stream of its own, which starts once the GPU's stream has come this far. That goes
 * on as soon as the previous such all-reduce has ended. No graph can capture these two. */
void nccl_all_reduce_in_background(const Nccl *nccl, Bf16 *values, size_t count);
void nccl_await_background(const Nccl *nccl);

/* `parts` is [ranks][bytes], and each rank has filled its own. */
void nccl_all_gather(const Nccl *nccl, void *parts, size_t bytes);

/* `parts` is [2][ranks][bytes]: what goes to each rank, and then what comes from each. */
void nccl_all_to_all(const Nccl *nccl, void *parts, size_t bytes);

/* Backend.reduce, on the host's values. */
bool nccl_try_sums(Nccl *nccl, float *values, int count, int repeats, Error *error);

/* The seconds of one BF16 all-reduce. */
double nccl_time_sum(const Nccl *nccl, size_t count);
