/* A radix select finds the lowest of the best scores, a byte at a time. Then the blocks that reach it are
 * written in order, and of those that equal it only the first. */
#include "backend/cuda/kernels/sparse/blocks.cuh"

constexpr int WARP_SCORES = 32 * CHOOSE_THREAD_SCORES;

/* A round is as many scores as the block's registers hold. Most rows have one, which is then read once. */
struct Scores {
    const float *row;
    int count, rounds;
    int first = -1;                       /* the warp's, in the round that it holds */
    uint32_t ranks[CHOOSE_THREAD_SCORES]; /* of the scores first + 32i + lane; 0 past the last */

    /* False if the warp has none. */
    __device__ __forceinline__ bool load(int round) {
        int wanted = (round * (blockDim.x / 32) + threadIdx.x / 32) * WARP_SCORES;
        if (wanted >= count) return false;
        if (wanted == first) return true;
        first = wanted;
        int own = first + threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < CHOOSE_THREAD_SCORES; i++)
            ranks[i] = own + 32 * i < count ? __float_as_uint(__ldcg(row + own + 32 * i)) : 0;
#pragma unroll
        for (int i = 0; i < CHOOSE_THREAD_SCORES; i++)
            ranks[i] = own + 32 * i < count ? ordered_bits(__uint_as_float(ranks[i])) : 0;
        return true;
    }
};

/* The rank of the lowest of the best scores, and how many of those that equal it are among them. */
struct Cutoff {
    uint32_t rank;
    int ties;
};

/* Settles one more byte. Every warp does so by itself, and its lanes go from the highest bytes down. */
DEVICE void narrow(Cutoff &cutoff, const int (&counts)[256], int shift) {
    int top = 255 - threadIdx.x % 32 * 8;
    int own[8];
    int total = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) total += own[i] = counts[top - i];
    int through = warp_prefix_sum(total);
    int finder = __ffs(__ballot_sync(ALL_LANES, through >= cutoff.ties)) - 1;
    int ties = cutoff.ties - (through - total);
    int byte = top;
#pragma unroll
    for (int i = 0; i < 7; i++) {
        if (byte != top - i || own[i] >= ties) continue;
        ties -= own[i];
        byte--;
    }
    cutoff.rank |= (uint32_t)__shfl_sync(ALL_LANES, byte, finder) << shift;
    cutoff.ties = __shfl_sync(ALL_LANES, ties, finder);
}

DEVICE Cutoff find_cutoff(Scores &scores, int wanted) {
    __shared__ int counts[4][256];
    for (int i = threadIdx.x; i < 4 * 256; i += blockDim.x) counts[i / 256][i % 256] = 0;
    __syncthreads(); /* the counts are cleared */
    pdl_wait();
    Cutoff cutoff = {0, wanted};
    uint32_t known = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; known |= 255U << shift, shift -= 8) {
#pragma unroll 1
        for (int round = 0; round < scores.rounds && scores.load(round); round++) {
#pragma unroll
            for (uint32_t rank : scores.ranks)
                if ((rank & known) == cutoff.rank) atomicAdd(&counts[shift / 8][rank >> shift & 255], 1);
        }
        __syncthreads(); /* all are counted */
        narrow(cutoff, counts[shift / 8], shift);
    }
    return cutoff;
}

DEVICE void write_best(Scores &scores, Cutoff cutoff, int32_t *blocks) {
    __shared__ int2 warp_counts[32];
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int2 earlier = {}; /* scores above the cutoff, and scores that equal it */
#pragma unroll 1
    for (int round = 0; round < scores.rounds; round++) {
        /* Lane i gets a bit for each of the scores first + 32i on, which puts the lanes in order. */
        uint32_t above = 0;
        uint32_t equal = 0;
        if (scores.load(round)) {
#pragma unroll
            for (int i = 0; i < CHOOSE_THREAD_SCORES; i++) {
                uint32_t these_above = __ballot_sync(ALL_LANES, scores.ranks[i] > cutoff.rank);
                uint32_t these_equal = __ballot_sync(ALL_LANES, scores.ranks[i] == cutoff.rank);
                if (lane == i) above = these_above, equal = these_equal;
            }
        }
        int2 through = {warp_prefix_sum(__popc(above)), warp_prefix_sum(__popc(equal))};
        if (lane == 31) warp_counts[warp] = through;
        __syncthreads(); /* every warp's counts are written */
        int2 theirs = lane < blockDim.x / 32 ? warp_counts[lane] : int2{};
        int greater =
            earlier.x + __reduce_add_sync(ALL_LANES, lane < warp ? theirs.x : 0) + through.x - __popc(above);
        int ties =
            earlier.y + __reduce_add_sync(ALL_LANES, lane < warp ? theirs.y : 0) + through.y - __popc(equal);
        earlier.x += __reduce_add_sync(ALL_LANES, theirs.x);
        earlier.y += __reduce_add_sync(ALL_LANES, theirs.y);

        int32_t *next = blocks + greater + min(ties, cutoff.ties);
        for (uint32_t left = ties < cutoff.ties ? above | equal : above; left; left &= left - 1) {
            int bit = __ffs(left) - 1;
            if (above >> bit & 1 || ties++ < cutoff.ties) *next++ = scores.first + 32 * lane + bit;
        }
        __syncthreads(); /* the blocks are written, and no warp still reads the counts */
    }
}

static __global__ void __launch_bounds__(1024) choose_blocks(const __grid_constant__ ChooseBlocks p) {
    pdl_launch_dependents();
    const SparseRows &rows = p.rows;
    BatchRow row = rows.rows[blockIdx.x];
    Scores scores;
    scores.row = p.scores + (size_t)blockIdx.x * p.score_stride;
    scores.count = complete_blocks(rows, row.position);
    scores.rounds = CEIL_DIV(scores.count, (int)blockDim.x * CHOOSE_THREAD_SCORES);
    if (scores.count <= rows.top_blocks) return pdl_wait();

    int32_t *choices = p.choices + (size_t)blockIdx.x * (rows.top_blocks + 1);
    write_best(scores, find_cutoff(scores, rows.top_blocks), choices);

    /* A row that ends a block has no unfinished one, and perhaps no page for it. */
    for (int i = threadIdx.x; i <= rows.top_blocks; i += blockDim.x) {
        int block = i < rows.top_blocks ? choices[i] : row.position >> rows.block_shift;
        choices[i] = cache_index(rows, row.slot, block << rows.block_shift);
    }
}

void launch_choose_blocks(const Launch *launch, const ChooseBlocks *p) {
    launch_kernel<choose_blocks>(launch, *p);
}
