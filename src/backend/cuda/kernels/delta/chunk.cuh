/* The delta rule for a chunk of 32 tokens at once, in its WY form. Tokens are the rows of Q, K, V and D, and
 * G is the running sum of their log decays.
 *
 *     A[t][s] = beta[t] (k[t] . k[s]) exp(G[t] - G[s])   for s < t
 *     B[t][s] = (q[t] . k[s]) exp(G[t] - G[s])           for s <= t
 *     T = (I + A)^-1 diag(beta)
 *
 *     D = T (V - diag(exp G) K S)
 *     O = diag(exp G) Q S + B D
 *     S = exp(G[last]) S + K^T diag(exp(G[last] - G)) D
 *
 * No exponent is positive. The first three lines do not need the state, so prepare_chunks.cu does them for
 * all chunks at once. scan_chunks.cu then goes through the chunks in order. */
#pragma once

#include "backend/cuda/kernels/delta/head.cuh"

/* A chunk's q, k, v or gates in shared memory. Rows are padded, so that ldmatrix meets every bank once. */
using ChunkRows = Bf16[DELTA_CHUNK][DELTA_DIM + 8];

/* 16 rows by 16 columns from `first` on, for the B operands of two mma tiles whose columns are those rows. */
DEVICE uint32_t operand_address(const Bf16 *first, int row_bytes) {
    int lane = threadIdx.x % 32;
    return shared_address(first) + (lane / 16 * 8 + lane % 8) * row_bytes + lane / 8 % 2 * 16;
}

DEVICE Bf16 *activated_row(const HeadBlock &head, int row) {
    return head.p.activated + (size_t)(head.run.row + row) * delta_shape_channels(head.p.shape);
}

DEVICE DeltaChunkRow *chunk_row(const HeadBlock &head, int row) {
    return head.p.chunk_rows + (size_t)(head.run.row + row) * head.p.shape.value_heads + blockIdx.x;
}
