/* Attention over a split cache. Every rank has results for all heads, over its own positions. It sends each
 * other rank that one's heads, and merges what it receives by log-sum-exp. */
#pragma once

#include "backend/cuda/kernels/ranks/slots.h"

C_BEGIN

/* A query's result travels as its values and then its log-sum-exp, in vectors of 16 bytes. */
SHAPE_FUNCTION int share_vectors(int dim) { return dim / 8 + 1; }

typedef struct {
    int ranks, rows;
    int heads, dim; /* of one rank; dim is a multiple of 8 */
    void *messages; /* [ranks][rows][heads][share_vectors] */
    Bf16 *values;
    const float *lse;
} AttentionShares;

/* From values [rows][ranks][heads][dim] and lse [rows][ranks][heads]. A thread for each vector of the
 * messages. */
void launch_pack_shares(const Launch *launch, const AttentionShares *shares);

/* To values [rows][heads][dim]. A thread for 8 of them. */
void launch_merge_shares(const Launch *launch, const AttentionShares *shares);

/* Both at once for a few rows, with the exchange between them. The grid is (all ranks' heads, rows), and a
 * block has a thread for each of a query's vectors. Slots in host memory serve all ranks at once, so each
 * gets all heads. */
typedef struct {
    AttentionShares shares; /* as for launch_pack_shares, without messages */
    Bf16 *out;              /* [rows][heads][dim] */
    PeerSlots slots;
    SpinGuard guard;
} FusedShares;

void launch_fused_shares(const Launch *launch, const FusedShares *fused);
C_END
