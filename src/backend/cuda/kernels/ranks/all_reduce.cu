#include "backend/cuda/kernels/ranks/all_reduce.h"
#include "backend/cuda/kernels/ranks/slots.cuh"

DEVICE Pack load_pack(const float *from) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i += 4)
        asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(pack.values[i]), "=f"(pack.values[i + 1]), "=f"(pack.values[i + 2]),
                       "=f"(pack.values[i + 3])
                     : "l"(from + i)
                     : "memory");
    return pack;
}

DEVICE void store_pack(float *to, const Pack &pack) {
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i += 4)
        __stcg((float4 *)(to + i),
               {pack.values[i], pack.values[i + 1], pack.values[i + 2], pack.values[i + 3]});
}

/* False if they did not all appear in time. The PDL wait then settles it, also for a sum that is truly -0. */
DEVICE bool poll_sums(const float *from, Pack &sums) {
#pragma unroll 1
    for (uint32_t polls = 0; polls < MANY_POLLS; polls++) {
        sums = load_pack(from);
        bool complete = true;
#pragma unroll
        for (float value : sums.values) complete &= __float_as_uint(value) != __float_as_uint(UNTOUCHED_SUM);
        if (complete) return true;
    }
    return false;
}

/* The pending results of sorted experts. Their rows and weights are known before the PDL wait. */
struct ExpertTerms {
    int sources[MAX_TOP_K];
    float weights[MAX_TOP_K];

    __device__ __forceinline__ ExpertTerms(const FusedAllReduce &p, int first_value) {
        if (!p.pending.values) return;
        int first = first_value / p.hidden * p.pending.terms;
#pragma unroll
        for (int j = 0; j < MAX_TOP_K; j++) {
            sources[j] = j < p.pending.terms ? __ldcg(p.pending.rows + first + j) : -1;
            weights[j] = j < p.pending.terms ? __ldcg(p.pending.weights + first + j) : 0;
        }
    }

    /* In the same order as a norm adds them. The loads of a batch all start before any is used. */
    __device__ __forceinline__ void add(const FusedAllReduce &p, int first_value, Pack &sums) const {
        constexpr int BATCH = 8;
        if (!p.pending.values) return;
        const Bf16 *column = p.pending.values + first_value % p.hidden;
#pragma unroll
        for (int first = 0; first < MAX_TOP_K; first += BATCH) {
            if (first >= p.pending.terms) break;
            uint4 values[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                int source = sources[first + j];
                values[j] =
                    source < 0 ? uint4{} : __ldcg((const uint4 *)(column + (size_t)source * p.hidden));
            }
#pragma unroll
            for (int j = 0; j < BATCH; j++) add_bf16(sums, weights[first + j], values[j]);
        }
    }
};

/* A thread's part of the residual stream, for up to RANKS ranks. */
template <int RANKS> struct ReducedPack {
    Pack residual = {};
    uint32_t count;

    /* With polls_sums, all of this comes before the PDL wait. */
    __device__ __forceinline__ void reduce(const FusedAllReduce &p, int pack) {
        int first = pack * PACK_VALUES;
        ExpertTerms experts(p, first);
        if (!p.polls_sums) pdl_wait();

        /* This rank's term. */
        count = __ldcg(p.slots.counts + pack);
        residual = load_pack(p.residual + first);
        Pack sums;
        if (!p.polls_sums || !poll_sums(p.sums + first, sums)) {
            pdl_wait();
            sums = load_pack(p.sums + first);
        }
        experts.add(p, first, sums);

        /* Exchange and add. */
        uint4 terms[RANKS];
        exchange_pack(p.slots, p.guard, pack, count, sums, p.slots.share, terms);
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (rank < p.slots.ranks) add_term(residual, terms[rank]);
    }

    /* After the PDL wait. */
    __device__ __forceinline__ void write(const FusedAllReduce &p, int pack) const {
        Pack empty;
#pragma unroll
        for (float &value : empty.values) value = UNTOUCHED_SUM;
        store_pack(p.residual + pack * PACK_VALUES, residual);
        store_pack(p.sums + pack * PACK_VALUES, empty);
        __stcg(p.slots.counts + pack, count + 1);
    }
};

template <int RANKS>
static __global__ void __launch_bounds__(FUSED_THREADS)
    fused_all_reduce(const __grid_constant__ FusedAllReduce p) {
    pdl_launch_dependents();
    int pack = blockIdx.x * blockDim.x + threadIdx.x;
    if (pack * PACK_VALUES >= p.rows * p.hidden) return;
    ReducedPack<RANKS> own;
    own.reduce(p, pack);
    pdl_wait();
    own.write(p, pack);
}

/* A sum over the cluster, through its shared memory. The values announce themselves, since a barrier's fence
 * would wait for the stores to other GPUs. The poll ends when the warps' bounded waits for those do. */
struct ClusterSum {
    static constexpr uint32_t EMPTY = UINT32_MAX;
    uint32_t terms[32]; /* one for each warp */

    /* The whole cluster calls both. */
    __device__ __forceinline__ void clear() {
#if __CUDA_ARCH__ >= 900
        if (threadIdx.x < 32) terms[threadIdx.x] = threadIdx.x < gridDim.x * FUSED_THREADS / 32 ? EMPTY : 0;
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
#endif
    }

    __device__ __forceinline__ float of_magnitudes(float value) {
        int lane = threadIdx.x % 32;
        uint32_t term = __float_as_uint(warp_reduce(value, Add())) & INT32_MAX;
#if __CUDA_ARCH__ >= 900
        uint32_t *own = &terms[(blockIdx.x * FUSED_THREADS + threadIdx.x) / 32];
        if (lane < gridDim.x) *(volatile uint32_t *)__cluster_map_shared_rank(own, lane) = term;
#endif
        do term = ((volatile uint32_t *)terms)[lane];
        while (__any_sync(ALL_LANES, term == EMPTY));
        return warp_reduce(__uint_as_float(term), Add());
    }
};

template <int RANKS>
static __global__ void __launch_bounds__(FUSED_THREADS)
    fused_all_reduce_and_norm(const __grid_constant__ FusedAllReduce p) {
    __shared__ ClusterSum row_sum;
    pdl_launch_dependents();
    int col = (blockIdx.x * FUSED_THREADS + threadIdx.x) * PACK_VALUES;
    int pack = (blockIdx.y * p.hidden + col) / PACK_VALUES;
    bool valid = col < p.hidden;
    row_sum.clear();
    Pack weight = valid ? load_pack(p.norm.weight + col) : Pack{};
    ReducedPack<RANKS> own;
    if (valid) own.reduce(p, pack);

    /* The norm. */
    const float *x = own.residual.values;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i++) squares += x[i] * x[i];
    float factor = rsqrtf(row_sum.of_magnitudes(squares) / p.hidden + p.norm.eps);
    auto pair = [&](int i) {
        return to_bf16x2(x[i] * factor * weight.values[i], x[i + 1] * factor * weight.values[i + 1]);
    };
    uint4 normed = {pair(0), pair(2), pair(4), pair(6)};

    pdl_wait();
    if (!valid) return;
    __stcg((uint4 *)p.normed + pack, normed);
    own.write(p, pack);
}

template <int RANKS> static void launch_for_ranks(const Launch *launch, const FusedAllReduce *p) {
    if (p->norm.kind == NORM_NONE)
        launch_kernel<fused_all_reduce<RANKS>>(launch, *p);
    else
        launch_kernel<fused_all_reduce_and_norm<RANKS>>(launch, *p);
}

void launch_fused_all_reduce(const Launch *launch, const FusedAllReduce *p) {
    if (p->slots.ranks <= 4)
        launch_for_ranks<4>(launch, p);
    else
        launch_for_ranks<MAX_FUSED_RANKS>(launch, p);
}

static __global__ void __launch_bounds__(FUSED_THREADS) trial_terms(const TrialTerms p) {
    pdl_wait();
    pdl_launch_dependents();
    int pack = blockIdx.x * blockDim.x + threadIdx.x;
    int first = pack * PACK_VALUES;
    if (first >= p.values) return;
    uint32_t count = __ldcg(p.counts + pack);
    Pack expected = load_pack(p.expected + first);
    auto random_bits = [&](int item, int rank) {
        return mix64(((uint64_t)count * SLOT_PACKS + item) * MAX_FUSED_RANKS + rank);
    };
    /* Odd, from -15 to 15. Their mean is 0, so that totals stay exact for a billion launches. */
    auto term = [](uint64_t bits, int i) { return (float)(2 * (int)(bits >> 4 * i & 15) - 15); };

    /* Mostly no delay, so that ranks also run as close together as they can. */
    uint64_t dice = random_bits(pack / 32, p.rank) >> 32;
    if (p.max_delay_ns && dice % 16 == 0) __nanosleep(dice / 16 % p.max_delay_ns);
    uint64_t own = random_bits(pack, p.rank);
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i++) atomicAdd(p.sums + first + i, term(own, i));

#pragma unroll 1
    for (int rank = 0; rank < p.ranks; rank++) {
        uint64_t bits = random_bits(pack, rank);
#pragma unroll
        for (int i = 0; i < PACK_VALUES; i++) expected.values[i] += term(bits, i);
    }
    store_pack(p.expected + first, expected);
    __stcg(p.counts + pack, count + 1);
}

void launch_trial_terms(const Launch *launch, const TrialTerms *p) { launch_kernel<trial_terms>(launch, *p); }
