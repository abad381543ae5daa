#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/ranks/all_reduce.h"

/* A term travels as BF16 times 2^-64. That changes no digit of a value from 2^-62 to 2^65, and leaves the
 * exponent's highest bit free for the tag. A pack with a larger value, or NaN, is sent as all ones. */
constexpr float SCALE_DOWN = 0x1p-64F, SCALE_UP = 0x1p64F;
constexpr uint32_t TAG_BITS = 0x40004000, NOT_FINITE_WORD = ~TAG_BITS;

/* The sums are polled for about half a millisecond at most, and the clock is read about as often. */
constexpr uint32_t MANY_POLLS = 1024;

struct Pack {
    float values[PACK_VALUES];
};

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

DEVICE void add_bf16(Pack &pack, float factor, uint4 pairs) {
    uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i++)
        pack.values[i] += factor * (i % 2 ? high_half(words[i / 2]) : low_half(words[i / 2]));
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

DEVICE uint4 encode(const Pack &sums, float scale, uint32_t tag) {
    uint32_t words[PACK_VALUES / 2];
#pragma unroll
    for (int i = 0; i < PACK_VALUES / 2; i++)
        words[i] = to_bf16x2(sums.values[2 * i] * scale, sums.values[2 * i + 1] * scale);
    bool fits = !((words[0] | words[1] | words[2] | words[3]) & TAG_BITS);
#pragma unroll
    for (uint32_t &word : words) word = (fits ? word : NOT_FINITE_WORD) | tag;
    return {words[0], words[1], words[2], words[3]};
}

DEVICE void add_term(Pack &residual, uint4 term) {
    term = {term.x & ~TAG_BITS, term.y & ~TAG_BITS, term.z & ~TAG_BITS, term.w & ~TAG_BITS};
    add_bf16(residual, term.x == NOT_FINITE_WORD ? NAN : SCALE_UP, term);
}

DEVICE bool is_fresh(uint4 term, uint32_t tag) {
    return !(((term.x ^ tag) | (term.y ^ tag) | (term.z ^ tag) | (term.w ^ tag)) & TAG_BITS);
}

DEVICE uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Once one wait has run out, the later ones end early. */
DEVICE bool gives_up(const FusedAllReduce &p, uint32_t missing, uint64_t &since) {
    volatile uint32_t *fault = p.guard.fault;
    if (!since) since = nanoseconds();
    if (p.slots.survives && *fault) return true;
    if (nanoseconds() - since < p.slots.patience_ms * 1000000ULL) return false;
    *fault = SPIN_FAULT_OF_RANK + __ffs(missing) - 1;
    __threadfence_system();
    if (!p.slots.survives) __trap();
    return true;
}

/* Polls the ranks in `missing` until their terms are there. A round's loads all start before any is used. */
template <int RANKS>
DEVICE bool receive(const FusedAllReduce &p, int at, uint32_t tag, uint32_t missing, uint4 (&terms)[RANKS]) {
    const uint4 *from = (const uint4 *)p.slots.inbox + at;
    uint64_t since = 0;
#pragma unroll 1
    for (uint32_t polls = 1;; polls++) {
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (missing >> rank & 1)
                asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(terms[rank].x), "=r"(terms[rank].y), "=r"(terms[rank].z),
                               "=r"(terms[rank].w)
                             : "l"(from + rank * 2 * SLOT_PACKS)
                             : "memory");
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (is_fresh(terms[rank], tag)) missing &= ~(1U << rank);
        if (!missing) return true;
        if (polls % MANY_POLLS == 0 && gives_up(p, missing, since)) return false;
    }
}

/* For up to RANKS ranks. With polls_sums, all but its writes to the sums, the counts and the residual stream
 * comes before the PDL wait. */
template <int RANKS>
static __global__ void __launch_bounds__(FUSED_THREADS)
    fused_all_reduce(const __grid_constant__ FusedAllReduce p) {
    pdl_launch_dependents();
    int pack = blockIdx.x * blockDim.x + threadIdx.x;
    int first = pack * PACK_VALUES;
    if (first >= p.rows * p.hidden) return;
    ExpertTerms experts(p, first);
    if (!p.polls_sums) pdl_wait();

    /* The slots' zeros stand for the reductions numbered 0 and 1. */
    uint32_t count = __ldcg(p.slots.counts + pack);
    Pack residual = load_pack(p.residual + first);
    Pack sums;
    if (!p.polls_sums || !poll_sums(p.sums + first, sums)) {
        pdl_wait();
        sums = load_pack(p.sums + first);
    }
    experts.add(p, first, sums);
    uint32_t number = count + 2;
    uint32_t tag = (number & 2) << 13 | (number & 4) << 28;
    int at = number % 2 * SLOT_PACKS + pack;

    /* Send. */
    uint4 own = encode(sums, p.slots.share * SCALE_DOWN, tag);
#pragma unroll
    for (int i = 0; i < RANKS - 1; i++)
        if (p.slots.to[i])
            asm volatile(
                "st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"((uint4 *)p.slots.to[i] + at),
                "r"(own.x), "r"(own.y), "r"(own.z), "r"(own.w)
                : "memory");

    /* Receive and add. */
    uint4 terms[RANKS];
#pragma unroll
    for (uint4 &term : terms) term = own;
    uint32_t others = ((1U << p.slots.ranks) - 1) & ~(1U << p.slots.rank);
    if (!receive(p, at, tag, others, terms)) terms[0].x = NOT_FINITE_WORD;
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++)
        if (rank < p.slots.ranks) add_term(residual, terms[rank]);

    pdl_wait();
    store_pack(p.residual + first, residual);
#pragma unroll
    for (float &value : sums.values) value = UNTOUCHED_SUM;
    store_pack(p.sums + first, sums);
    __stcg(p.slots.counts + pack, count + 1);
}

void launch_fused_all_reduce(const Launch *launch, const FusedAllReduce *p) {
    if (p->slots.ranks <= 4)
        launch_kernel<fused_all_reduce<4>>(launch, *p);
    else
        launch_kernel<fused_all_reduce<MAX_FUSED_RANKS>>(launch, *p);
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
