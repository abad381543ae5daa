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
 * all chunks at once. scan_chunks.cu then goes through the chunks in order.
 *
 * With a decay for each key channel, G is a vector, and its factors go into the keys and queries. For A and B
 * they are exp(G[t] - M) and exp(M - G[s]), where M is G in the chunk's middle. DELTA_LEAST_BOUND keeps both
 * finite. The scan gets exp(G) Q, exp(G) K and the `late` keys exp(G[last] - G) K, and finds exp(G[last]) in
 * place of the logits of the chunk's first row. */
#pragma once

#include "backend/cuda/kernels/delta/head.cuh"

/* A chunk's q, k or v in shared memory. Rows are padded, so that ldmatrix meets every bank once. */
using ChunkRows = Bf16[DELTA_CHUNK][DELTA_DIM + 8];

/* 16 rows by 16 columns from `first` on, for the B operands of two mma tiles whose columns are those rows. */
DEVICE uint32_t operand_address(const Bf16 *first, int row_bytes) {
    int lane = threadIdx.x % 32;
    return shared_address(first) + (lane / 16 * 8 + lane % 8) * row_bytes + lane / 8 % 2 * 16;
}

DEVICE Bf16 *activated_row(const HeadBlock &head, int row) {
    return head.p.activated + (size_t)(head.run.row + row) * delta_shape_activated(head.p.shape);
}

DEVICE Bf16 *late_keys(const HeadBlock &head, int row) {
    return activated_row(head, row) + delta_shape_channels(head.p.shape) + head.first_channel(DELTA_Q);
}

DEVICE float *chunk_decays(const HeadBlock &head, int first_row) {
    return head.logits + (size_t)first_row * head.logit_stride + head.first_channel(DELTA_Q);
}

DEVICE DeltaChunkRow *chunk_row(const HeadBlock &head, int row) {
    return head.p.chunk_rows + (size_t)(head.run.row + row) * head.p.shape.value_heads + blockIdx.x;
}
