/* What both families of matrix kernels do around their main loop: find the block's work, join split sums,
 * and write the results. */
#pragma once

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/matmul.h"

/* One run of tokens with its matrix. */
struct Job {
    Packed weights;
    int first, count; /* rows of x and y */
    int x_offset, y_offset;
};

DEVICE bool must_await_runs(const Matmul &p) { return p.experts && !p.runs_ready; }

DEVICE void await_runs(const Matmul &p) {
    if (must_await_runs(p)) await_inputs();
}

/* Memory would idle while the runs are made. So a block guesses that run i will be expert i's, and asks for
 * its first weights. */
DEVICE void prefetch_expert(const Matmul &p, int expert, int row_block, int col_block) {
    size_t tile = row_block * CEIL_DIV(p.k, TILE_COLS) + col_block;
    if (p.expert_step && expert < p.likely_experts && row_block * TILE_ROWS < p.n)
        prefetch_l2(p.weights.tiles + expert * p.expert_step + tile * p.weights.tile_bytes,
                    p.weights.tile_bytes);
}

/* Must follow await_runs. */
DEVICE Job find_job(const Matmul &p, int index, int tokens) {
    if (p.experts) {
        ExpertRun run = p.runs[index];
        Packed weights = p.expert_step ? p.weights : p.experts[run.expert];
        weights.tiles += run.expert * p.expert_step;
        return {weights, run.first, weights.code == p.weights.code ? run.count : 0, 0, 0};
    }
    int head = 0;
    Packed weights = p.weights;
    if (p.heads) {
        if (p.m <= tokens)
            head = index, index = 0;
        else
            head = index % p.heads, index /= p.heads;
        weights.tiles +=
            (size_t)head * CEIL_DIV(p.n, TILE_ROWS) * CEIL_DIV(p.k, TILE_COLS) * weights.tile_bytes;
    }
    return {weights, index * tokens, min(tokens, p.m - index * tokens), head * p.x_head_step,
            head * p.y_head_step};
}

DEVICE uint64_t weight_policy(const Matmul &p, int tokens) {
    return cache_policy(p.experts ? tokens <= 64 : p.m <= tokens);
}

static inline int count_jobs(const Matmul *p, int tokens) {
    return p->experts ? p->run_count : CEIL_DIV(p->m, tokens) * MAX(p->heads, 1);
}

DEVICE float silu(float value) { return value * reciprocal(1 + power_of_two(-(float)M_LOG2E * value)); }

/* Calls write(place, a, b) with a lane's results for two rows of the matrix, token by token. */
template <typename T, int TILES, typename Write>
DEVICE void each_token(const Matmul &p, const Job &job, int col, const float (&sums)[TILES][4], Write write) {
    int first = threadIdx.x % 4 * 2, left = job.count - first;
    T *place = (T *)p.y + (size_t)(job.first + first) * p.y_stride + job.y_offset + col;
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        if (i / 2 * 8 + i % 2 < left) write(place, sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
        place += i % 2 ? 7 * p.y_stride : p.y_stride;
        /* Otherwise all the offsets are worked out ahead of the main loop, and push its values out of
         * registers. */
        asm volatile("" : "+l"(place));
    }
}

/* Each value has one writer, so the order of these additions is fixed. Unlike a load, they wait for nothing.
 */
DEVICE void add_pair(float *place, float a, float b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(place), "f"(a), "f"(b) : "memory");
#else
    atomicAdd(place, a), atomicAdd(place + 1, b);
#endif
}

template <int TILES>
DEVICE void write_strip(const Matmul &p, const Job &job, int strip, float (&sums)[TILES][4]) {
    int row = strip * STRIP_ROWS + threadIdx.x % 32 / 4 * 2;
    if (row >= p.n) return;
    if (p.bias || p.scale != 1) {
        float2 bias = p.bias ? *(const float2 *)(p.bias + row) : float2{};
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
            sums[i / 4][i % 4] = sums[i / 4][i % 4] * p.scale + (i % 4 < 2 ? bias.x : bias.y);
    }
    if (p.output == OUT_BF16)
        each_token<Bf16>(p, job, row, sums,
                         [](Bf16 *y, float a, float b) { __stcg((uint32_t *)y, narrow_pair(a, b)); });
    else if (p.output == OUT_ADD)
        each_token<float>(p, job, row, sums, [](float *y, float a, float b) { add_pair(y, a, b); });
    else if (p.output == OUT_GLU)
        each_token<Bf16>(p, job, row / 2, sums,
                         [](Bf16 *y, float a, float b) { __stcg(y, narrow(silu(a) * b)); });
    else if (p.output == OUT_F32)
        each_token<float>(p, job, row, sums, [](float *y, float a, float b) { __stcg((float2 *)y, {a, b}); });
    else
        each_token<Bf16>(p, job, row, sums, [](Bf16 *y, float a, float b) {
            uint32_t gate = __ldcg((uint32_t *)y);
            __stcg((uint32_t *)y, narrow_pair(silu(low_half(gate)) * a, silu(high_half(gate)) * b));
        });
}

/* Split sums pass from warp to warp as numbered parts. A part announces itself, since no sum has all bits
 * set: a flag would cost two more trips to memory. Only the tokens that exist are passed. */
constexpr uint32_t ABSENT = 0xFFFFFFFF;

template <int COUNT> DEVICE uint4 *find_part(float *space, int part) {
    return (uint4 *)space + (size_t)part * COUNT * 32 + threadIdx.x % 32;
}

template <int STRIPS, int TILES>
DEVICE void give_part(float *space, int part, int tokens, const float (&sums)[STRIPS][TILES][4]) {
    uint4 *to = find_part<STRIPS * TILES>(space, part);
#pragma unroll
    for (int i = 0; i < STRIPS * TILES; i++) {
        const float(&sum)[4] = sums[i / TILES][i % TILES];
        if (i % TILES * 8 + threadIdx.x % 4 * 2 < tokens)
            asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * 32),
                         "f"(sum[0] + 0), "f"(sum[1] + 0), "f"(sum[2] + 0), "f"(sum[3] + 0));
    }
    __syncwarp();
}

/* Waits for `count` parts and adds them in order. Their givers must be running, or sure to start. */
template <int MOST_LOADS = 8, int STRIPS, int TILES>
DEVICE void take_parts(float *space, int first_part, int count, int tokens, float (&sums)[STRIPS][TILES][4]) {
    constexpr int COUNT = STRIPS * TILES;
    constexpr int WIDE = MIN(COUNT, MOST_LOADS), DEEP = MOST_LOADS / WIDE, LOADS = WIDE * DEEP;
#pragma unroll 1
    for (int part = 0; part < count; part += DEEP) {
#pragma unroll
        for (int first = 0; first < COUNT; first += WIDE) {
            uint4 *from = find_part<COUNT>(space, first_part + part) + first * 32, got[LOADS];
            auto wanted = [&](int i) {
                return part + i / WIDE < count &&
                       (first + i % WIDE) % TILES * 8 + threadIdx.x % 4 * 2 < tokens;
            };
            uint32_t highest;
            do {
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    got[i] = {};
                    if (wanted(i))
                        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                                     : "=r"(got[i].x), "=r"(got[i].y), "=r"(got[i].z), "=r"(got[i].w)
                                     : "l"(from + i * 32));
                }
                highest = 0;
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    highest = max(max(highest, max(got[i].x, got[i].y)), max(got[i].z, got[i].w));
            } while (__any_sync(ALL_LANES, highest == ABSENT));
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                float(&sum)[4] = sums[(first + i % WIDE) / TILES][(first + i % WIDE) % TILES];
                sum[0] += __uint_as_float(got[i].x), sum[1] += __uint_as_float(got[i].y);
                sum[2] += __uint_as_float(got[i].z), sum[3] += __uint_as_float(got[i].w);
                if (wanted(i)) from[i * 32] = {ABSENT, ABSENT, ABSENT, ABSENT};
            }
        }
    }
    __syncwarp();
}

/* The last split's block must start last. It takes the sums, and gets true. */
template <int STRIPS, int TILES>
DEVICE bool join_at_last(float *space, int slot, int split, int splits, int tokens,
                         float (&sums)[STRIPS][TILES][4]) {
    int others = splits - 1;
    if (split < others) {
        give_part(space, slot * others + split, tokens, sums);
        return false;
    }
    take_parts(space, slot * others, others, tokens, sums);
    return true;
}
