/* Nothing is read before the PDL waits. */
#include "backend/cuda/kernels/sampling/shortlists.h"

#include "backend/cuda/kernels/sampling/summary.cuh"

/* A thread's share of a block's tokens. One that does not exist has the logit NaN. */
constexpr int OWN = SEGMENT_TOKENS / (int)SHORTLIST_THREADS;

/* Of a rank's segment in the block's row. */
DEVICE int segment_index(const ShortlistSampler &p, int row, int rank, int segment) {
    return (rank * p.sampler.count + row) * p.segments + segment;
}

DEVICE int own_token(const Sampler &p, int i) {
    return p.first_token + blockIdx.x * SEGMENT_TOKENS + i * SHORTLIST_THREADS + threadIdx.x;
}

DEVICE int top_k_of(const Sampling &sampling) { return sampling.temperature > 0 ? sampling.top_k : 0; }

/* The block's k-th largest logit, a bit at a time, or -inf if it has fewer. Once in a kernel. */
DEVICE float kth_largest(const float (&logits)[OWN], int k) {
    __shared__ int counts[32];
    if (threadIdx.x < 32) counts[threadIdx.x] = 0;
    __syncthreads(); /* they are cleared */
    uint32_t found = 0;
#pragma unroll 1
    for (int bit = 31; bit >= 0; bit--) {
        uint32_t tried = found | 1U << bit;
        int count = 0;
#pragma unroll
        for (float logit : logits) count += !isnan(logit) && ordered_bits(logit) >= tried;
        count = __reduce_add_sync(ALL_LANES, count);
        if (threadIdx.x % 32 == 0 && count) atomicAdd(counts + bit, count);
        __syncthreads(); /* this bit's count is complete */
        if (counts[bit] >= k) found = tried;
    }
    return found ? from_ordered_bits(found) : -INFINITY;
}

/* Lists the contenders among the block's tokens of at least the logit `least`, in shared memory. */
DEVICE int list_contenders(const Contender (&own)[OWN], float least, Contender *list) {
    float likeliest = -INFINITY; /* of those listed */
#pragma unroll 1
    for (int count = 0;; count++) {
        /* The last place goes to the likeliest of all. */
        if (count == MAX_CONTENDERS - 1) {
#pragma unroll
            for (const Contender &token : own) least = fmaxf(least, token.logit);
            least = block_reduce(least, Max(), -INFINITY);
        }
        uint64_t own_best = 0;
        Contender best;
#pragma unroll
        for (const Contender &token : own) {
            uint64_t key = candidate(token.score, (int)token.token);
            if (!(token.logit >= least) || (count && token.logit <= likeliest) || key <= own_best) continue;
            own_best = key;
            best = token;
        }
        uint64_t block_best = block_argmax(own_best);
        if (!block_best) return count;
        if (own_best == block_best) list[count] = best;
        __syncthreads(); /* it is listed */
        likeliest = list[count].logit;
    }
}

DEVICE void write_contenders(Shortlist *to, const Contender *list, int count, bool finite) {
    if (threadIdx.x < count) to->contenders[threadIdx.x] = list[threadIdx.x];
    if (threadIdx.x == 0) to->count = finite ? count : NAN;
}

static __global__ void __launch_bounds__(SHORTLIST_THREADS) make_shortlists(const ShortlistSampler p) {
    __shared__ Contender contenders[MAX_CONTENDERS];
    __shared__ int listed;
    pdl_launch_and_wait();
    const Sampler &s = p.sampler;
    SampleRow row = s.sample_rows[blockIdx.y];
    const GpuSlot &slot = s.slots.slots[row.slot];
    const TokenRules rules = slot.rules;
    uint64_t key = noise_key(rules.sampling.seed, row.position);
    Shortlist *list = p.lists + segment_index(p, blockIdx.y, p.rank, blockIdx.x);

    /* Adjust the segment's logits, and add the noise. */
    float logits[OWN];
    Contender own[OWN];
    bool finite = true;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        logits[i] =
            own_token(s, i) < s.end_token ? s.logits[(size_t)blockIdx.y * s.stride + own_token(s, i)] : NAN;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        int token = own_token(s, i);
        if (token < s.end_token) {
            finite &= isfinite(logits[i]);
            logits[i] = TokenAdjustment(s.slots, s.masks, row, rules, slot.biases, token)(logits[i]);
            s.adjusted[(size_t)blockIdx.y * s.stride + token] = logits[i];
        }
        float noise = rules.sampling.temperature > 0 ? gumbel_noise(key, token) : 0;
        own[i] = {.token = (float)token, .logit = logits[i], .score = logits[i] + noise};
    }
    if (threadIdx.x == 0) listed = 0;
    finite = __syncthreads_and(finite);
    write_contenders(list, contenders, list_contenders(own, -INFINITY, contenders), finite);

    /* The top-k logits: those above the k-th, and then copies of that. */
    int top_k = top_k_of(rules.sampling);
    if (!top_k) return;
    float kth = kth_largest(logits, top_k);
#pragma unroll
    for (float logit : logits)
        if (logit > kth) list->top_logits[atomicAdd(&listed, 1)] = logit;
    __syncthreads(); /* `listed` is final */
    if (threadIdx.x >= listed && threadIdx.x < top_k) list->top_logits[threadIdx.x] = kth;
}

void launch_make_shortlists(const Launch *launch, const ShortlistSampler *p) {
    launch_kernel<make_shortlists>(launch, *p);
}

/* Every block merges the row's shortlists for itself. */
static __global__ void __launch_bounds__(SHORTLIST_THREADS) weigh_contenders(const ShortlistSampler p) {
    __shared__ Contender contenders[MAX_CONTENDERS];
    pdl_launch_and_wait();
    const Sampler &s = p.sampler;
    Sampling sampling = s.slots.slots[s.sample_rows[blockIdx.y].slot].rules.sampling;
    int top_k = top_k_of(sampling);

    /* Load all shortlists, each into MAX_SHORTLIST_TOP_K threads. */
    float logits[OWN];
    Contender own[OWN];
    float largest = -INFINITY;
    bool finite = true;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        int segment = (i * SHORTLIST_THREADS + threadIdx.x) / MAX_SHORTLIST_TOP_K;
        int place = threadIdx.x % MAX_SHORTLIST_TOP_K;
        logits[i] = NAN;
        own[i] = {.logit = NAN};
        if (segment >= p.ranks * p.segments) continue;
        const Shortlist &list =
            p.lists[segment_index(p, blockIdx.y, segment / p.segments, segment % p.segments)];
        finite &= !isnan(list.count);
        if (place < list.count) own[i] = list.contenders[place];
        if (place < top_k) logits[i] = list.top_logits[place];
        largest = fmaxf(largest, own[i].logit);
    }
    finite = __syncthreads_and(finite);
    largest = block_reduce(largest, Max(), -INFINITY);

    /* The row's contenders, among the tokens that min-p and top-k keep. */
    float least = sampling.min_p > 0 ? largest + logf(sampling.min_p) : -INFINITY;
    if (top_k) least = fmaxf(least, kth_largest(logits, top_k));
    int count = list_contenders(own, least, contenders);
    if (blockIdx.x == 0) write_contenders(p.merged + blockIdx.y, contenders, count, finite);
    if (sampling.top_p >= 1) return;

        /* The masses of the segment's tokens. */
#pragma unroll
    for (int i = 0; i < OWN; i++)
        logits[i] =
            own_token(s, i) < s.end_token ? s.adjusted[(size_t)blockIdx.y * s.stride + own_token(s, i)] : NAN;
    Masses *masses = p.masses + segment_index(p, blockIdx.y, p.rank, blockIdx.x);
#pragma unroll 1
    for (int j = -1; j < count; j++) {
        float mass = 0;
#pragma unroll
        for (float logit : logits)
            if (j < 0 ? logit >= least : logit > contenders[j].logit) mass += __expf(logit - largest);
        mass = block_sum(mass);
        if (threadIdx.x == 0) (j < 0 ? masses->all : masses->above[j]) = mass;
    }
}

void launch_weigh_contenders(const Launch *launch, const ShortlistSampler *p) {
    launch_kernel<weigh_contenders>(launch, *p);
}

static __global__ void elect_contender(const ShortlistSampler p) {
    __shared__ Masses masses;
    pdl_launch_and_wait();
    const Sampler &s = p.sampler;

    /* A thread for each mass. Every rank adds in the same order. */
    if (threadIdx.x < sizeof(Masses) / sizeof(float)) {
        float sum = 0;
#pragma unroll 8
        for (int i = 0; i < p.ranks * p.segments; i++)
            sum += ((const float *)(p.masses + segment_index(p, blockIdx.x, i / p.segments,
                                                             i % p.segments)))[threadIdx.x];
        ((float *)&masses)[threadIdx.x] = sum;
    }
    __syncthreads(); /* they are added up */
    if (threadIdx.x) return;

    SampleRow row = s.sample_rows[blockIdx.x];
    const Shortlist *list = p.merged + blockIdx.x;
    int token = *history_entry(s, row);
    if (isnan(list->count))
        token = NOT_FINITE;
    else if (row.samples)
        token = shortlist_winner(list, &masses, s.slots.slots[row.slot].rules.sampling.top_p);
    if (row.samples) append_token(s, row, token);
    s.scores[blockIdx.x] = {.token = token};
}

void launch_elect_contender(const Launch *launch, const ShortlistSampler *p) {
    launch_kernel<elect_contender>(launch, *p);
}
