/* Merges the splits of the last tiles, and any results of earlier segments, by their log-sum-exp. */
#include "backend/cuda/kernels/attention/contiguous_tile.cuh"

static __global__ void contiguous_merge(const ContiguousAttention p) {
    pdl_launch_and_wait();
    int vectors = p.dim / 8;
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    int partial = item / vectors; /* of the first split */
    TilePlace place(p, p.whole_tiles + partial / CONTIGUOUS_QUERIES);
    int row = place.row + partial % CONTIGUOUS_QUERIES;
    size_t query = (size_t)row * p.heads + place.head;
    uint4 *out = (uint4 *)p.out + query * vectors + item % vectors;

    float max_lse = -1e30F;
    float total = 0;
    float acc[8] = {};
    auto add = [&](float lse, uint4 vector) {
        uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
        float new_max = fmaxf(max_lse, lse);
        float old_factor = exp2_approx(max_lse - new_max);
        float weight = exp2_approx(lse - new_max);
        max_lse = new_max;
        total = total * old_factor + weight;
#pragma unroll
        for (int i = 0; i < 8; i++)
            acc[i] = acc[i] * old_factor + weight * (i % 2 ? high_half : low_half)(pairs[i / 2]);
    };
    if (row < p.rows && p.resumes) add(p.lse[query], *out);
    __syncwarp(); /* the query's lanes have read the old log-sum-exp */
    if (row >= p.rows) return;
#pragma unroll 4
    for (int split = 0; split < p.splits; split++, partial += p.split_tiles * CONTIGUOUS_QUERIES)
        add(p.partial_lse[partial], ((const uint4 *)p.partials)[(size_t)partial * vectors + item % vectors]);

    float factor = total > 0 ? rcp_approx(total) : 0;
    auto pair = [&](int i) { return to_bf16x2(acc[i] * factor, acc[i + 1] * factor); };
    *out = {pair(0), pair(2), pair(4), pair(6)};
    if (item % vectors == 0) p.lse[query] = max_lse + __log2f(total);
}

void launch_contiguous_merge(const Launch *launch, const ContiguousAttention *p) {
    launch_kernel<contiguous_merge>(launch, *p);
}
