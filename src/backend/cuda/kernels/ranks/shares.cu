#include "backend/cuda/kernels/ranks/shares.h"

#include "backend/cuda/kernels/attention/lse_merge.cuh"
#include "backend/cuda/kernels/ranks/slots.cuh"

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

/* Three BF16 values add up to an FP32 one exactly. The fourth says whether the rank has any position. */
DEVICE Pack pack_lse(float lse) {
    Pack pack = {};
    if (lse == -INFINITY) return pack;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        pack.values[i] = to_float(to_bf16(lse));
        lse -= pack.values[i];
    }
    pack.values[3] = 1;
    return pack;
}

DEVICE float unpack_lse(const Pack &pack) {
    return pack.values[3] == 0 ? -INFINITY : pack.values[0] + (pack.values[1] + pack.values[2]);
}

/* It reads nothing before the PDL wait. */
template <int RANKS> static __global__ void fused_shares(const __grid_constant__ FusedShares p) {
    __shared__ float lses[RANKS];
    int vectors = p.shares.dim / PACK_VALUES;
    bool has_lse = threadIdx.x == vectors;
    int query = blockIdx.y * gridDim.x + blockIdx.x;
    int pack = query * share_vectors(p.shares.dim) + threadIdx.x;
    int own_head = blockIdx.x - p.slots.rank * p.shares.heads;
    pdl_launch_and_wait();
    if (threadIdx.x > vectors) return;

    /* Exchange the query's results. */
    uint32_t count = __ldcg(p.slots.counts + pack);
    Pack own = {};
    if (has_lse)
        own = pack_lse(__ldcg(p.shares.lse + query));
    else
        add_bf16(own, 1, __ldcg((const uint4 *)p.shares.values + query * vectors + threadIdx.x));
    uint4 terms[RANKS];
    exchange_pack(p.slots, p.guard, pack, count, own, 1, terms);
    __stcg(p.slots.counts + pack, count + 1);
    if (own_head < 0 || own_head >= p.shares.heads) return;

    /* Merge them, if the head is this rank's. */
    Pack shares[RANKS] = {};
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++) {
        add_term(shares[rank], terms[rank]);
        if (has_lse) lses[rank] = rank < p.slots.ranks ? unpack_lse(shares[rank]) : -INFINITY;
    }
    __syncthreads(); /* the log-sum-exps are written */
    if (has_lse) return;
    LseMerge merge;
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++)
        if (lses[rank] != -INFINITY) merge.add(lses[rank], shares[rank].values);
    ((uint4 *)p.out)[(blockIdx.y * p.shares.heads + own_head) * vectors + threadIdx.x] = merge.values();
}

void launch_fused_shares(const Launch *launch, const FusedShares *p) {
    if (p->slots.ranks <= 2)
        launch_kernel<fused_shares<2>>(launch, *p);
    else
        launch_kernel<fused_shares<MAX_FUSED_RANKS>>(launch, *p);
}
