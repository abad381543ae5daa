#include "backend/cuda/kernels/rows/gather.h"

#include "backend/cuda/kernels/common/primitives.cuh"

static __global__ void permute_columns(const PermuteColumns p) {
    pdl_launch_and_wait();
    ExpertRun run = p.runs ? p.runs[blockIdx.y] : ExpertRun{.expert = 0, .first = 0, .count = p.rows};
    if (blockIdx.x >= run.count) return;
    int row = run.first + blockIdx.x;
    int col = (blockIdx.z * blockDim.x + threadIdx.x) * 4;
    if (col >= p.cols) return;
    const Bf16 *x = p.x + (size_t)(p.x_rows ? p.x_rows[row] : row) * p.x_stride;
    const int32_t *order = p.orders[run.expert];
    int4 from = order ? *(const int4 *)(order + col) : int4{col, col + 1, col + 2, col + 3};
    *(ushort4 *)(p.out + (size_t)row * p.cols + col) = {x[from.x], x[from.y], x[from.z], x[from.w]};
}

void launch_permute_columns(const Launch *launch, const PermuteColumns *p) {
    launch_kernel<permute_columns>(launch, *p);
}

static __global__ void gather_rows(const uint4 *__restrict__ x, int vectors, const int32_t *rows,
                                   const int32_t *order, uint4 *__restrict__ out) {
    pdl_launch_and_wait();
    int number = (blockIdx.x * blockDim.x + threadIdx.x) / GATHER_ROW_THREADS;
    int row = order ? __ldcg(order + number) : number;
    if (row < 0) return;
    const uint4 *from = x + (size_t)__ldcg(rows + row) * vectors;
#pragma unroll 4
    for (int i = threadIdx.x % GATHER_ROW_THREADS; i < vectors; i += GATHER_ROW_THREADS)
        out[(size_t)row * vectors + i] = __ldcg(from + i);
}

void launch_gather_rows(const Launch *launch, const GatherRows *p) {
    launch_kernel<gather_rows>(launch, (const uint4 *)p->x, p->row_bytes / 16, p->rows, p->order,
                               (uint4 *)p->out);
}
