/* A lane has four channels of a key. Only the warp of a sequence's first row touches its ring: it pools the
 * block that began in an earlier step, and then keeps the inputs of the last rows. */
#include "backend/cuda/kernels/sparse/blocks.cuh"

/* Whether the row `distance` after `row` is as far along the same sequence. Padding repeats its slot. */
DEVICE bool continues(const SparseRows &p, int row, int distance) {
    BatchRow own = p.rows[row];
    BatchRow other = p.rows[row + distance];
    return other.slot == own.slot && other.position == own.position + distance;
}

DEVICE int sequence_rows(const SparseRows &p, int first) {
    int low = 1;
    int high = p.count - first;
    while (low < high) {
        int middle = (low + high) / 2;
        if (continues(p, first, middle))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

DEVICE float *ring_row(const PoolKeys &p, int slot, int position) {
    return p.rings + ((size_t)slot * p.ring_rows + position % p.ring_rows) * 2 * p.rows.dim;
}

DEVICE void load_channels(const PoolKeys &p, const float *row, float (&to)[4]) {
    int lane = threadIdx.x % 32;
    *(float4 *)to = 4 * lane < p.rows.dim ? __ldcg((const float4 *)row + lane) : float4{};
}

DEVICE void norm_key(const PoolKeys &p, const float (&weight)[4], const float (&bias)[4], float (&key)[4]) {
    float share = 1.0F / p.rows.dim;
    float mean = warp_reduce((key[0] + key[1]) + (key[2] + key[3]), Add()) * share;
    float squares = 0;
#pragma unroll
    for (int c = 0; c < 4; c++) {
        key[c] = threadIdx.x % 32 * 4 < p.rows.dim ? key[c] - mean : 0;
        squares = fmaf(key[c], key[c], squares);
    }
    float factor = rsqrtf(warp_reduce(squares, Add()) * share + p.norm.eps);
#pragma unroll
    for (int c = 0; c < 4; c++) key[c] = fmaf(key[c] * factor, weight[c], bias[c]);
}

/* The block of the step's row `row`, whose first `kept` tokens are in the ring. It does the PDL wait. */
DEVICE void pool_block(const PoolKeys &p, int row, int kept) {
    constexpr int BATCH = 4;
    const SparseRows &rows = p.rows;
    BatchRow own = rows.rows[row];
    int tokens = 1 << rows.block_shift;
    int first = own.position / tokens * tokens;
    uint8_t *to = pooled_key(rows, own.slot, own.position / tokens);
    __align__(16) float weight[4], bias[4];
    load_channels(p, p.norm.weight, weight);
    load_channels(p, p.bias, bias);
    pdl_wait();

    /* An online softmax for each channel. The loads of a batch all start before any is used. */
    float peak[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    float sum[4] = {};
    float total[4] = {};
#pragma unroll 1
    for (int done = 0; done < tokens; done += BATCH) {
        __align__(16) float keys[BATCH][4], gates[BATCH][4], gate_biases[BATCH][4];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int j = min(done + i, tokens - 1);
            const float *inputs = j < kept
                                      ? ring_row(p, own.slot, first + j)
                                      : p.inputs + (size_t)(row + first + j - own.position) * p.input_stride;
            load_channels(p, inputs, keys[i]);
            load_channels(p, inputs + rows.dim, gates[i]);
            load_channels(p, p.gate_bias + j * rows.dim, gate_biases[i]);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            norm_key(p, weight, bias, keys[i]);
#pragma unroll
            for (int c = 0; c < 4; c++) {
                float gate = done + i < tokens ? gates[i][c] + gate_biases[i][c] : -INFINITY;
                float new_peak = fmaxf(peak[c], gate);
                float rescale_factor = __expf(peak[c] - new_peak);
                float share = __expf(gate - new_peak);
                sum[c] = fmaf(sum[c], rescale_factor, share * keys[i][c]);
                total[c] = fmaf(total[c], rescale_factor, share);
                peak[c] = new_peak;
            }
        }
    }

    int lane = threadIdx.x % 32;
    if (4 * lane >= rows.dim) return;
#pragma unroll
    for (int c = 0; c < 4; c++) sum[c] *= rcp_approx(total[c]);
    if (rows.cache.value_bytes == 1)
        ((uint32_t *)to)[lane] = to_fp8x2(sum[0], sum[1]) | (uint32_t)to_fp8x2(sum[2], sum[3]) << 16;
    else
        ((uint2 *)to)[lane] = {to_bf16x2(sum[0], sum[1]), to_bf16x2(sum[2], sum[3])};
}

static __global__ void pool_keys(const __grid_constant__ PoolKeys p) {
    pdl_launch_dependents();
    const SparseRows &rows = p.rows;
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (row >= rows.count) return;
    BatchRow own = rows.rows[row];
    int tokens = 1 << rows.block_shift;
    int offset = own.position % tokens;
    bool is_first = row == 0 || !continues(rows, row - 1, 1);
    int length = is_first ? sequence_rows(rows, row) : 0;

    /* A block belongs to the warp of its first row in this step. */
    int last = tokens - 1 - offset;
    if ((is_first || offset == 0) && row + last < rows.count && continues(rows, row, last))
        pool_block(p, row, offset);
    pdl_wait();

    /* A lane overwrites only channels that it has read itself. */
    int lane = threadIdx.x % 32;
    if (4 * lane >= rows.dim) return;
#pragma unroll 2
    for (int i = max(0, length - p.ring_rows); i < length; i++) {
        auto from = (const float4 *)(p.inputs + (size_t)(row + i) * p.input_stride) + lane;
        auto to = (float4 *)ring_row(p, own.slot, own.position + i) + lane;
        float4 key = __ldcg(from);
        float4 gates = __ldcg(from + rows.dim / 4);
        __stcg(to, key);
        __stcg(to + rows.dim / 4, gates);
    }
}

void launch_pool_keys(const Launch *launch, const PoolKeys *p) { launch_kernel<pool_keys>(launch, *p); }
