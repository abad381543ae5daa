/* Cuts a program down to one rank's share, as program.h describes it. */
#pragma once

#include "base/arena.h"
#include "checkpoint/slices.h"
#include "model/program.h"

typedef struct {
    int rank, ranks;    /* 0 or 1 ranks leave the program whole */
    bool whole_experts; /* deal out the routed experts, instead of cutting each */
    bool splits_cache;  /* deal out the latent cache's positions; `ranks` is then a power of two */
} Shard;

/* `ops` is the program's own list, with the draft operations. Call it before deal_cache_groups. The slices go
 * to `arena`. If the model cannot be cut so, the message lists the numbers of ranks that would work. */
bool shard_program(Program *program, Op *ops, Shard shard, Arena *arena, Error *error);

/* Some outputs of a linear layer, with their biases. */
Linear shard_rows(Linear whole, Picks rows, Arena *arena);

/* Cuts q_b and kv_b down to the rank's heads, which shard_program leaves out for a split cache. */
void shard_latent_heads(Mla *mla, Shard shard, Arena *arena);

/* Any rank's Program.first_token. For `rank` = program->ranks, the size of the vocabulary. */
int shard_first_token(const Program *program, int rank);
