#include "backend/cuda/kernels/ranks/shares.h"

#include "backend/cuda/kernels/attention/lse_merge.cuh"

static __global__ void pack_shares(const AttentionShares p) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    int vectors = share_vectors(p.dim);
    int vector = item % vectors;
    int head = item / vectors % p.heads;
    int row = item / vectors / p.heads % p.rows;
    int rank = item / vectors / p.heads / p.rows;
    size_t query = ((size_t)row * p.ranks + rank) * p.heads + head;
    pdl_launch_and_wait();
    if (rank >= p.ranks) return;
    ((uint4 *)p.messages)[item] = vector == vectors - 1
                                      ? uint4{.x = __float_as_uint(__ldcg(p.lse + query))}
                                      : __ldcg((const uint4 *)(p.values + query * p.dim) + vector);
}

void launch_pack_shares(const Launch *launch, const AttentionShares *p) {
    launch_kernel<pack_shares>(launch, *p);
}

static __global__ void merge_shares(const AttentionShares p) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    int vectors = share_vectors(p.dim);
    int queries = p.rows * p.heads;
    int query = item / (vectors - 1);
    pdl_launch_and_wait();
    if (query >= queries) return;

    LseMerge merge;
#pragma unroll 2
    for (int rank = 0; rank < p.ranks; rank++) {
        const uint4 *message = (const uint4 *)p.messages + ((size_t)rank * queries + query) * vectors;
        float lse = __ldcg((const float *)(message + vectors - 1));
        uint4 vector = __ldcg(message + item % (vectors - 1));
        /* A rank may hold no position yet, and its values then mean nothing. */
        if (lse != -INFINITY) merge.add(lse, vector);
    }
    ((uint4 *)p.values)[item] = merge.values();
}

void launch_merge_shares(const Launch *launch, const AttentionShares *p) {
    launch_kernel<merge_shares>(launch, *p);
}
