/* Merges the splits of the last tiles, and any results of earlier segments, by their log-sum-exp. */
#include "backend/cuda/kernels/attention/contiguous_tile.cuh"
#include "backend/cuda/kernels/attention/lse_merge.cuh"

static __global__ void contiguous_merge(const ContiguousAttention p) {
    pdl_launch_and_wait();
    int vectors = p.dim / 8;
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    int partial = item / vectors; /* of the first split */
    TilePlace place(p, p.whole_tiles + partial / CONTIGUOUS_QUERIES);
    int row = place.row + partial % CONTIGUOUS_QUERIES;
    size_t query = (size_t)row * p.heads + place.head;
    uint4 *out = (uint4 *)p.out + query * vectors + item % vectors;

    LseMerge merge;
    if (row < p.rows && p.resumes) merge.add(p.lse[query], *out);
    __syncwarp(); /* the query's lanes have read the old log-sum-exp */
    if (row >= p.rows) return;
#pragma unroll 4
    for (int split = 0; split < p.splits; split++, partial += p.split_tiles * CONTIGUOUS_QUERIES)
        merge.add(p.partial_lse[partial],
                  ((const uint4 *)p.partials)[(size_t)partial * vectors + item % vectors]);

    *out = merge.values();
    if (item % vectors == 0) p.lse[query] = merge.lse();
}

void launch_contiguous_merge(const Launch *launch, const ContiguousAttention *p) {
    launch_kernel<contiguous_merge>(launch, *p);
}
