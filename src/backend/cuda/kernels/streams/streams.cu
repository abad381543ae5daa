#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/streams/streams.h"

constexpr int SQUARES = MIXER_ENTRIES - 1;
constexpr int MMA_TOKENS = 8;
static_assert(GPU_STREAMS * (2 + GPU_STREAMS) <= SQUARES && 32 * UPDATE_WARPS == MMA_TOKENS * MIXER_ENTRIES);

DEVICE void add_scaled(float4 &sum, float factor, float4 x) {
    sum = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
           fmaf(factor, x.w, sum.w)};
}

DEVICE float add_squares(float sum, float4 x) {
    return fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, sum))));
}

/* New stream j = post[j] x + the sum of matrix[i][j] times stream i. Streams that the model lacks are zeros,
 * and mix only with themselves. */
struct __align__(16) Mixing {
    float matrix[GPU_STREAMS][GPU_STREAMS];
    float post[GPU_STREAMS];

    /* Divides each row, or each column, by its sum + eps. */
    template <bool COLUMNS> __device__ __forceinline__ void normalize(float eps) {
#pragma unroll
        for (int i = 0; i < GPU_STREAMS; i++) {
            auto at = [&](int j) -> float & { return COLUMNS ? matrix[j][i] : matrix[i][j]; };
            float factor = rcp_approx((at(0) + at(1)) + (at(2) + at(3) + eps));
#pragma unroll
            for (int j = 0; j < GPU_STREAMS; j++) at(j) *= factor;
        }
    }
};

/* By one thread. */
DEVICE Mixing find_mixing(const UpdateStreams &p, int row) {
    Mixing mixing;
    int count = p.change == STREAMS_MIX ? p.stream_count : 0;
    const float *logits = p.logits + (size_t)row * MIXER_ENTRIES;
#pragma unroll
    for (int i = 0; i < GPU_STREAMS; i++) {
        float(&own)[GPU_STREAMS] = mixing.matrix[i];
        mixing.post[i] = i < count ? 2 * sigmoid(__ldcg(logits + count + i))
                                   : (float)(p.change == STREAMS_START && i < p.stream_count);
#pragma unroll
        for (int j = 0; j < GPU_STREAMS; j++)
            own[j] = max(i, j) < count ? __ldcg(logits + (2 + i) * count + j) : i == j ? 0 : -INFINITY;
        float peak = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
#pragma unroll
        for (int j = 0; j < GPU_STREAMS; j++) own[j] = __expf(own[j] - peak);
    }
    if (!count) return mixing;

    /* The rest of the softmax, and Sinkhorn's iteration. */
    mixing.normalize<false>(0);
#pragma unroll
    for (int i = 0; i < GPU_STREAMS * GPU_STREAMS; i++)
        if (max(i / GPU_STREAMS, i % GPU_STREAMS) < count)
            mixing.matrix[i / GPU_STREAMS][i % GPU_STREAMS] += p.eps;
    mixing.normalize<true>(p.eps);
#pragma unroll 1
    for (int round = 1; round < p.rounds; round++) {
        mixing.normalize<false>(p.eps);
        mixing.normalize<true>(p.eps);
    }
    return mixing;
}

/* The A operand for 16 columns from `col` on. An mma may take its columns in any order, so they are dealt out
 * four neighbours to a lane, which is how the lane has the streams. */
DEVICE void load_operand(const UpdateStreams &p, int strip, int col, bool valid, uint32_t (&a)[4]) {
    int lane = threadIdx.x % 32;
    valid &= p.matrix.tiles && strip * STRIP_ROWS + lane / 4 * 2 < p.stream_count * (2 + p.stream_count);
    auto operand = (const uint2 *)(p.matrix.tiles + (size_t)(col / TILE_COLS) * p.matrix.tile_bytes +
                                   strip * layout_strip_bytes(CODE_BF16)) +
                   col % TILE_COLS / 16 * 64;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int pair = lane % 4 * 2 + i;
        uint2 rows = valid ? operand[(lane / 4 * 4 + pair % 4) * 2 + pair / 4] : uint2{};
        a[2 * i] = rows.x;
        a[2 * i + 1] = rows.y;
    }
}

/* Four values of x, with the pending add. */
DEVICE float4 load_result(const UpdateStreams &p, int row, int col) {
    constexpr int BATCH = 8;
    const PendingAdd &pending = p.pending;
    float4 x = __ldcg((const float4 *)(p.x + (size_t)row * p.hidden + col));
#pragma unroll 1
    for (int first = 0; pending.values && first < pending.terms; first += BATCH) {
        int sources[BATCH];
        float weights[BATCH];
        uint2 values[BATCH];
#pragma unroll
        for (int i = 0, term = first; i < BATCH; i++, term++) {
            bool listed = pending.rows && term < pending.terms;
            int unlisted = term < pending.terms ? term * p.count + row : -1;
            sources[i] = listed ? __ldcg(pending.rows + row * pending.terms + term) : unlisted;
            weights[i] = listed ? __ldcg(pending.weights + row * pending.terms + term) : 1;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            values[i] = sources[i] < 0
                            ? uint2{}
                            : __ldcg((const uint2 *)(pending.values + (size_t)sources[i] * p.hidden + col));
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            add_scaled(x, weights[i],
                       {low_half(values[i].x), high_half(values[i].x), low_half(values[i].y),
                        high_half(values[i].y)});
    }
    return x;
}

/* A lane's four columns of a row's new streams, which it also writes. It does the PDL wait. */
DEVICE void update_row(const UpdateStreams &p, const Mixing &mixing, int row, int col,
                       float4 (&updated)[GPU_STREAMS]) {
    auto streams = (float4 *)(p.streams + (size_t)row * p.stream_count * p.hidden + col);
    float4 old[GPU_STREAMS];
#pragma unroll
    for (int i = 0; i < GPU_STREAMS; i++)
        old[i] =
            i < p.stream_count && p.change != STREAMS_START ? __ldcg(streams + i * (p.hidden / 4)) : float4{};
    pdl_wait();
    float4 x = load_result(p, row, col);
    float4 mean = {};
#pragma unroll
    for (int j = 0; j < GPU_STREAMS; j++) {
#pragma unroll
        for (int i = 0; i < GPU_STREAMS; i++) add_scaled(updated[j], mixing.matrix[i][j], old[i]);
        add_scaled(updated[j], mixing.post[j], x);
        if (j < p.stream_count) __stcg(streams + j * (p.hidden / 4), updated[j]);
        if (!p.matrix.tiles) add_scaled(mean, 1.0F / p.stream_count, updated[j]);
    }
    __stcg((float4 *)(p.x + (size_t)row * p.hidden + col), mean);
}

/* A warp takes 16 columns of every stream, for 8 rows at a time. */
static __global__ void __launch_bounds__(32 * UPDATE_WARPS, 2) update_streams(const UpdateStreams p) {
    __shared__ Mixing mixings[UPDATE_MAX_ROWS];
    __shared__ float sums[2][UPDATE_WARPS][MMA_TOKENS][MIXER_ENTRIES + 2];
    pdl_launch_dependents();
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int first_col = blockIdx.x * UPDATE_COLS + warp * STREAMS_HIDDEN_UNIT;
    int first_row = blockIdx.y * p.block_rows;
    int rows = min(p.block_rows, p.count - first_row);

    /* Before the PDL wait: the weights, and the mixing, whose steps all depend on each other. */
    uint32_t weights[GPU_STREAMS][2][4];
#pragma unroll
    for (int i = 0; i < 2 * GPU_STREAMS; i++)
        load_operand(p, i % 2, i / 2 * p.hidden + first_col, i / 2 < p.stream_count && first_col < p.hidden,
                     weights[i / 2][i % 2]);
    if (threadIdx.x < rows) mixings[threadIdx.x] = find_mixing(p, first_row + threadIdx.x);
    __syncthreads(); /* the mixings are written */

#pragma unroll 1
    for (int first = 0, parity = 0; first < rows; first += MMA_TOKENS, parity ^= 1) {
        float4 updated[GPU_STREAMS] = {};
        int own = first + lane / 4;
        if (own < rows && first_col < p.hidden)
            update_row(p, mixings[own], first_row + own, first_col + lane % 4 * 4, updated);
        if (!p.matrix.tiles) continue;
        __syncwarp();

        /* The warp's share of the products and of the squares. */
        float acc[2][4] = {};
        float squares = 0;
#pragma unroll
        for (int i = 0; i < GPU_STREAMS; i++) {
            float4 x = updated[i];
            squares = add_squares(squares, x);
            mma(acc[0], weights[i][0], to_bf16x2(x.x, x.y), to_bf16x2(x.z, x.w));
            mma(acc[1], weights[i][1], to_bf16x2(x.x, x.y), to_bf16x2(x.z, x.w));
        }
        squares = warp_reduce<4>(squares, Add());
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int entry = i / 4 * STRIP_ROWS + lane / 4 * 2 + i % 4 / 2;
            if (entry != SQUARES) sums[parity][warp][lane % 4 * 2 + i % 2][entry] = acc[i / 4][i % 4];
        }
        if (lane % 4 == 0) sums[parity][warp][lane / 4][SQUARES] = squares;
        __syncthreads(); /* all shares are written, and so some thread has done the PDL wait */

        /* A warp adds up each row's. */
        float sum = 0;
#pragma unroll
        for (int i = 0; i < UPDATE_WARPS; i++) sum += sums[parity][i][warp][lane];
        size_t slice = (size_t)(first_row + first + warp) * gridDim.x + blockIdx.x;
        if (first + warp < rows) __stcg(p.sums + slice * MIXER_ENTRIES + lane, sum);
    }
}

void launch_update_streams(const Launch *launch, const UpdateStreams *p) {
    launch_kernel<update_streams>(launch, *p);
}

/* The sum over a row's slices of the lane's entry. The whole block calls it. */
DEVICE float sum_slices(const ReadStreams &p) {
    constexpr int WARP_SLICES = 32 * 8 / UPDATE_COLS; /* that a warp's columns span */
    __shared__ float sums[32][MIXER_ENTRIES];
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int slices = CEIL_DIV(p.hidden, UPDATE_COLS);
    float sum = 0;
#pragma unroll
    for (int i = 0, slice = warp * WARP_SLICES; i < WARP_SLICES; i++, slice++)
        sum += slice < slices ? __ldcg(p.sums + ((size_t)blockIdx.x * slices + slice) * MIXER_ENTRIES + lane)
                              : 0;
    sums[warp][lane] = sum;
    __syncthreads(); /* every warp's sums are written */
    sum = 0;
#pragma unroll 8
    for (int i = 0; i < blockDim.x / 32; i++) sum += sums[i][lane];
    return sum;
}

static __global__ void __launch_bounds__(STREAMS_MAX_HIDDEN / 8) read_streams(const ReadStreams p) {
    pdl_launch_dependents();
    const StreamMixer &mixer = p.mixer;
    int lane = threadIdx.x % 32;
    int vectors = p.hidden / 4;
    auto index = [](int v) { return (int)(threadIdx.x + v * blockDim.x); };

    /* Before the PDL wait, the weights. */
    float scale = mixer.scales[min(lane / mixer.streams, 2)];
    float bias = lane < mixer.streams * (2 + mixer.streams) ? mixer.bias[lane] : 0;
    float4 weight[2];
#pragma unroll
    for (int v = 0; v < 2; v++)
        weight[v] = index(v) < vectors ? ((const float4 *)p.norm.weight)[index(v)] : float4{};
    pdl_wait();

    auto row = (const float4 *)p.streams + (size_t)blockIdx.x * mixer.streams * vectors;
    float4 streams[GPU_STREAMS][2];
#pragma unroll
    for (int i = 0; i < 2 * GPU_STREAMS; i++)
        streams[i / 2][i % 2] = i / 2 < mixer.streams && index(i % 2) < vectors
                                    ? __ldcg(row + i / 2 * vectors + index(i % 2))
                                    : float4{};

    /* The matrix read the streams as they are, so their norm comes after it. */
    float sum = sum_slices(p);
    float mean_square = __shfl_sync(ALL_LANES, sum, SQUARES) * rcp_approx((float)(mixer.streams * p.hidden));
    float logit = fmaf(sum * rsqrtf(mean_square + mixer.norm_eps), scale, bias);
    if (threadIdx.x < MIXER_ENTRIES) p.logits[(size_t)blockIdx.x * MIXER_ENTRIES + lane] = logit;

    /* The operation's input, and its norm. */
    float own_weight = sigmoid(logit) + mixer.eps;
    float4 x[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * GPU_STREAMS; i++)
        add_scaled(x[i % 2], __shfl_sync(ALL_LANES, own_weight, i / 2), streams[i / 2][i % 2]);
    float factor = rsqrtf(block_sum(add_squares(add_squares(0, x[0]), x[1])) / p.hidden + p.norm.eps);
#pragma unroll
    for (int v = 0; v < 2; v++)
        if (index(v) < vectors)
            ((uint2 *)p.out)[(size_t)blockIdx.x * vectors + index(v)] = {
                to_bf16x2(x[v].x * factor * weight[v].x, x[v].y * factor * weight[v].y),
                to_bf16x2(x[v].z * factor * weight[v].z, x[v].w * factor * weight[v].w)};
}

void launch_read_streams(const Launch *launch, const ReadStreams *p) {
    launch_kernel<read_streams>(launch, *p);
}
