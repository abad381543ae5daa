/* Every block works out the same misses and victims from the same state, so no block waits for another. The
 * last one to have read that state updates it, and all share the copying. */
#include "backend/cuda/kernels/moe/fetch.h"

#include "backend/cuda/kernels/moe/notice.cuh"
#include "backend/cuda/kernels/moe/top_k.cuh"

constexpr int FETCH_WARPS = FETCH_THREADS / 32;

/* A block's first warp keeps the books meanwhile. */
constexpr int COPYING_THREADS = FETCH_THREADS - 32;

/* A miss takes the least recently used of so many slots, which is close to the least recently used of all. */
constexpr int VICTIM_CANDIDATES = 128;

/* The direct kernels run another rank's expert as this rank's first, which must then be there too. */
enum Need : uint8_t { NOT_NEEDED, STANDS_IN, CHOSEN };

struct Lookup {
    int32_t slots[MAX_EXPERTS]; /* by expert; a miss gets its victim's, if it has one */
    int16_t misses[MAX_EXPERTS];
    Need needs[MAX_EXPERTS];
    int miss_count;
    int16_t awaited[NOTICE_COUNT]; /* the expert of each notice of a miss, else -1 */
};

/* Only for benchmarks. An absent expert that is to hit takes any slot's weights. */
DEVICE int forced_slot(const FetchExperts &p, int expert, int slot, uint32_t now) {
    uint64_t bits = mix64((uint64_t)now << 32 | expert);
    if ((bits >> 40) * 0x1p-24F < p.forced_miss_share || !p.pool.slot_count) return NO_SLOT;
    return slot == NO_SLOT ? (uint32_t)bits % p.pool.slot_count : slot;
}

DEVICE uint8_t *place_of(const FetchExperts &p, const Lookup &lookup, int expert) {
    int slot = lookup.slots[expert];
    return slot == NO_SLOT ? p.staging + expert * p.pool.expert_bytes
                           : p.pool.data + slot * p.pool.expert_bytes;
}

DEVICE bool is_absent(const FetchExperts &p, const Lookup &lookup, int expert) {
    return lookup.slots[expert] == NO_SLOT && !expert_bits_has(&p.streamed, expert);
}

DEVICE ExpertNotice notice_of(const FetchExperts &p, const Lookup &lookup, int expert, bool missed) {
    return {.layer = (uint16_t)p.board.layer,
            .expert = (uint16_t)expert,
            .missed = missed,
            .place = (int32_t)((size_t)(place_of(p, lookup, expert) - p.board.origin) / PLACE_BYTES)};
}

/* The whole grid calls it, with a warp for each token. A lane without an expert gives -1. */
DEVICE void post_first_notices(const FetchExperts &p, Lookup &lookup, int expert) {
    if (threadIdx.x / 32 >= NOTICE_TOKENS || threadIdx.x % 32 >= NOTICES_PER_TOKEN) return;
    int index = threadIdx.x / 32 * NOTICES_PER_TOKEN + threadIdx.x % 32;
    ExpertNotice notice = {.layer = (uint16_t)p.board.layer};
    if (expert >= 0) notice = notice_of(p, lookup, expert, is_absent(p, lookup, expert));
    if (notice.missed) notice.place = NOT_ARRIVED;
    if (blockIdx.x == 0) store_notice(p.board.notices + index, notice);
    lookup.awaited[index] = notice.missed ? expert : -1;
}

/* A warp for each token. */
template <int PER_LANE>
DEVICE void mark_top_k(const FetchExperts &p, Router<PER_LANE> &router, Lookup &lookup) {
    const Route &route = p.route;
    int token = threadIdx.x / 32;
    int pair = token * route.top_k + threadIdx.x % 32;
    bool has_pair = token < route.tokens && threadIdx.x % 32 < route.top_k;
    int chosen = 0;
    if (token < route.tokens) {
        router.load(route, token);
        chosen = router.top_k(route);
    }
    int expert = to_resident(route, {.expert = chosen}).expert;
    post_first_notices(p, lookup, has_pair ? expert : -1);
    if (blockIdx.x == 0 && token < route.tokens) {
        float weight = to_resident(route, {.expert = chosen, .weight = router.weight(route, chosen)}).weight;
        if (has_pair) route.top_k_ids[pair] = expert;
        if (has_pair) route.top_k_weights[pair] = weight;
    }
    bool stands_in = route_resident(&route, chosen) < 0;
    if (has_pair && stands_in) lookup.needs[expert] = STANDS_IN;
    __syncthreads(); /* CHOSEN overwrites that */
    if (has_pair && !stands_in) lookup.needs[expert] = CHOSEN;
}

DEVICE void mark_runs(const Route &p, Lookup &lookup) {
    for (int i = threadIdx.x; i < p.max_runs; i += FETCH_THREADS) {
        int4 run = __ldcg((const int4 *)(p.runs + i)); /* expert, first, count */
        if (run.z) lookup.needs[run.x] = CHOSEN;
    }
}

DEVICE bool must_fetch(const FetchExperts &p, const Lookup &lookup, int expert) {
    return expert < p.layer.count && lookup.needs[expert] && is_absent(p, lookup, expert);
}

/* One warp calls it. */
DEVICE void list_misses(const FetchExperts &p, Lookup &lookup) {
    int lane = threadIdx.x % 32;
    int count = 0;
    for (int first = 0; first < p.layer.count; first += 32) {
        bool misses = must_fetch(p, lookup, first + lane);
        unsigned lanes = __ballot_sync(ALL_LANES, misses);
        if (misses) lookup.misses[count + __popc(lanes & ((1U << lane) - 1))] = first + lane;
        count += __popc(lanes);
    }
    if (lane == 0) lookup.miss_count = count;
}

/* A warp for each miss, with candidates of its own. What was used within the last step stays: a step that
 * needs more experts than the pool holds would otherwise evict each just before its next use. */
DEVICE void choose_victims(const FetchExperts &p, Lookup &lookup, uint32_t now) {
    const ExpertPool &pool = p.pool;
    int lane = threadIdx.x % 32;
    int candidates = max(1, min(VICTIM_CANDIDATES, pool.slot_count / max(1, lookup.miss_count)));
    uint32_t start = (uint32_t)mix64(now) >> 1;
    for (int miss = threadIdx.x / 32; miss < min(lookup.miss_count, pool.slot_count); miss += FETCH_WARPS) {
        uint32_t oldest = 0;
        int victim = NO_SLOT;
#pragma unroll
        for (int i = 0; i < VICTIM_CANDIDATES; i += 32) {
            int slot = (start + miss * candidates + min(i + lane, candidates - 1)) % pool.slot_count;
            int2 held = __ldcg((const int2 *)(pool.slots + slot)); /* expert, used_at */
            uint32_t own = held.x - p.layer.first;
            uint32_t age = own < p.layer.count && lookup.needs[own] ? 0 : now - held.y;
            if (age > oldest) {
                oldest = age;
                victim = slot;
            }
        }
        uint32_t age = __reduce_max_sync(ALL_LANES, oldest);
        victim = __reduce_max_sync(ALL_LANES, oldest == age ? victim : NO_SLOT);
        if (lane == 0 && age >= pool.layers) lookup.slots[lookup.misses[miss]] = victim;
    }
}

/* The first `threads` of one block call it. */
DEVICE void record_uses(const FetchExperts &p, const Lookup &lookup, uint32_t now, int threads) {
    int chosen = 0;
    for (int expert = threadIdx.x; expert < p.layer.count; expert += threads) {
        if (!lookup.needs[expert]) continue;
        chosen += lookup.needs[expert] == CHOSEN;
#pragma unroll
        for (int i = 0; i < EXPERT_MATRICES; i++)
            if (p.layer.tables[i])
                p.layer.tables[i][expert].tiles = place_of(p, lookup, expert) + p.layer.offsets[i];
        if (p.admits && lookup.slots[expert] != NO_SLOT) p.pool.slots[lookup.slots[expert]].used_at = now;
    }
    if (!p.admits) return;
    if (chosen) atomicAdd((unsigned long long *)&p.residency.counts->lookups, chosen);
    if (threadIdx.x == 0) p.pool.state->clock = now;
}

/* The first warp of one block calls it. */
DEVICE void record_misses(const FetchExperts &p, const Lookup &lookup) {
    for (int miss = threadIdx.x; miss < lookup.miss_count; miss += 32) {
        int expert = lookup.misses[miss];
        int slot = lookup.slots[expert];
        if (lookup.needs[expert] == CHOSEN) atomicAdd((unsigned long long *)&p.residency.counts->misses, 1);
        if (slot == NO_SLOT) continue;
        p.residency.slots[__ldcg(&p.pool.slots[slot].expert)] = NO_SLOT;
        p.pool.slots[slot].expert = p.layer.first + expert;
        p.residency.slots[p.layer.first + expert] = slot;
    }
}

/* A thread's part in copying the misses. They are cut into pieces, which the blocks take in turn: first those
 * of all gate and up matrices, and then those of the down matrices. A read of host memory takes microseconds,
 * so a thread has several in flight. */
struct Copier {
    static constexpr int LOADS = 4;
    static constexpr int PIECE_VECTORS = LOADS * COPYING_THREADS;
    const FetchExperts &p;
    const Lookup &lookup;
    int up_vectors, all_vectors; /* these four are of one expert */
    int up_pieces, down_pieces;
    int piece = blockIdx.x;
    int expert, first, end; /* of the loaded vectors */
    uint4 values[LOADS];

    __device__ __forceinline__ Copier(const FetchExperts &fetch, const Lookup &found)
        : p(fetch), lookup(found) {
        up_vectors = (int)(p.layer.offsets[EXPERT_MATRICES - 1] / sizeof(uint4));
        all_vectors = (int)(p.pool.expert_bytes / sizeof(uint4));
        up_pieces = CEIL_DIV(up_vectors, PIECE_VECTORS);
        down_pieces = CEIL_DIV(all_vectors - up_vectors, PIECE_VECTORS);
    }

    __device__ __forceinline__ int end_of_up() const { return lookup.miss_count * up_pieces; }
    __device__ __forceinline__ int end_of_all() const {
        return lookup.miss_count * (up_pieces + down_pieces);
    }

    __device__ __forceinline__ void load() {
        if (piece >= end_of_all()) return;
        bool is_up = piece < end_of_up();
        int index = is_up ? piece : piece - end_of_up();
        int pieces = is_up ? up_pieces : down_pieces;
        expert = lookup.misses[index / pieces];
        first = (is_up ? 0 : up_vectors) + index % pieces * PIECE_VECTORS + threadIdx.x - 32;
        end = is_up ? up_vectors : all_vectors;
        const uint4 *from = (const uint4 *)(p.layer.host + expert * p.pool.expert_bytes);
#pragma unroll
        for (int i = 0, at = first; i < LOADS; i++, at += COPYING_THREADS)
            if (at < end) values[i] = __ldcs(from + at);
    }

    /* It follows a load, and ends with one. */
    __device__ __forceinline__ void copy_until(int end_piece) {
        while (piece < end_piece) {
            uint4 *to = (uint4 *)place_of(p, lookup, expert);
#pragma unroll
            for (int i = 0, at = first; i < LOADS; i++, at += COPYING_THREADS)
                if (at < end) to[at] = values[i];
            piece += gridDim.x;
            load();
        }
    }
};

/* Every copying warp calls it. The last one posts the misses' notices again. */
DEVICE void deliver(const FetchExperts &p, const Lookup &lookup) {
    int lane = threadIdx.x % 32;
    uint32_t others = gridDim.x * (COPYING_THREADS / 32) - 1;
    __threadfence(); /* the copies, and the first notices, come before the count */
    __syncwarp();    /* so do the other lanes' */
    bool last = lane == 0 && atomicInc(&p.pool.state->deliveries, others) == others;
    if (!__any_sync(ALL_LANES, last)) return;
    __threadfence(); /* the count comes before the notices */
    int expert = lookup.awaited[lane];
    if (expert >= 0) store_notice(p.board.notices + lane, notice_of(p, lookup, expert, true));
}

template <int PER_LANE>
static __global__ void __launch_bounds__(FETCH_THREADS, 3)
    fetch_experts(const __grid_constant__ FetchExperts p) {
    __shared__ Lookup lookup;
    pdl_launch_dependents();

    /* Prologue. No block can have changed what a late one reads here, unless all experts hit. */
    Router<PER_LANE> router(p.route);
    uint32_t now = __ldcg(&p.pool.state->clock) + 1;
    for (int expert = threadIdx.x; expert < p.layer.count; expert += FETCH_THREADS) {
        int slot = __ldcg(p.residency.slots + p.layer.first + expert);
        lookup.slots[expert] = p.forced_miss_share < 0 ? slot : forced_slot(p, expert, slot, now);
        lookup.needs[expert] = NOT_NEEDED;
    }
    __syncthreads(); /* the needs are cleared */
    pdl_wait();

    /* Find the experts that the layer needs, and end if all are here. */
    if (p.route.runs) {
        post_first_notices(p, lookup, -1);
        mark_runs(p.route, lookup);
    } else {
        mark_top_k(p, router, lookup);
    }
    __syncthreads(); /* the needs are marked */
    bool misses = false;
    for (int expert = threadIdx.x; expert < p.layer.count; expert += FETCH_THREADS) {
        misses |= must_fetch(p, lookup, expert);
    }
    /* Forced misses depend on the clock, which must then not change before all blocks have read it. */
    if (!__syncthreads_or(misses || p.forced_miss_share > 0)) {
        if (blockIdx.x == 0) record_uses(p, lookup, now, FETCH_THREADS);
        return;
    }

    /* Give the misses their places, while the first reads are under way. */
    bool copies = threadIdx.x >= 32;
    if (!copies) list_misses(p, lookup);
    __syncthreads(); /* the list is written, and the slots may change */
    Copier copier(p, lookup);
    if (copies) copier.load();
    if (p.admits) choose_victims(p, lookup, now);
    __syncthreads(); /* the victims are chosen, and this block has read all the state that it needs */

    /* Copy, and meanwhile let the last block to arrive here update the state. */
    if (copies) {
        copier.copy_until(copier.end_of_up());
        if (!p.route.runs) deliver(p, lookup);
        copier.copy_until(copier.end_of_all());
        return;
    }
    bool last = threadIdx.x == 0 && atomicInc(&p.pool.state->arrivals, gridDim.x - 1) == gridDim.x - 1;
    if (!__any_sync(ALL_LANES, last)) return;
    record_uses(p, lookup, now, 32);
    if (p.admits) record_misses(p, lookup);
}

void launch_fetch_experts(const Launch *launch, const FetchExperts *p) {
    with_experts_per_lane(&p->route,
                          [&](auto per_lane) { launch_kernel<fetch_experts<per_lane.value>>(launch, *p); });
}
