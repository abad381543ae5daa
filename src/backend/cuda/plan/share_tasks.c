#include "backend/cuda/plan/share_tasks.h"

static View merge_through_nccl(const Pass *pass, AttentionShares shares, View values, View lse) {
    Planner *planner = pass->planner;
    int ranks = shares.ranks;
    int queries = shares.rows * shares.heads;
    int vectors = queries * share_vectors(shares.dim);
    size_t bytes = (size_t)vectors * 16; /* for each rank */
    View messages = planner_buffer(planner, BUFFER_ATTENTION_SHARES, 2 * (size_t)ranks, bytes);
    Task *task = planner_add(planner, TASK_PACK_SHARES, launch_for_each(ranks * vectors, 256));
    task->pack_shares = shares;
    task->pack_shares.values = (Bf16 *)task_reads(task, values, values.elements);
    task->pack_shares.lse = task_reads(task, lse, lse.elements);
    task->pack_shares.messages = task_writes(task, messages, ranks * bytes);
    pass_collective(pass, messages, (Collective){.kind = COLLECTIVE_ALL_TO_ALL, .count = bytes});

    View own = planner_buffer(planner, BUFFER_MERGED_SHARES, queries, shares.dim);
    task = planner_add(planner, TASK_MERGE_SHARES, launch_for_each(queries * (shares.dim / 8), 256));
    task->merge_shares = shares;
    task->merge_shares.messages = (void *)task_reads(task, view_from(messages, ranks * bytes), ranks * bytes);
    task->merge_shares.values = task_writes(task, own, own.elements);
    return own;
}

static View merge_through_slots(const Pass *pass, AttentionShares shares, View values, View lse) {
    View own =
        planner_buffer(pass->planner, BUFFER_MERGED_SHARES, (size_t)shares.rows * shares.heads, shares.dim);
    Launch launch = {.grid = {.x = shares.ranks * shares.heads, .y = shares.rows},
                     .threads = ROUND_UP(share_vectors(shares.dim), WARP_THREADS)};
    Task *task = planner_add(pass->planner, TASK_FUSED_SHARES, launch);
    task->reads = task->writes = BUFFER_BIT(BUFFER_PACK_COUNTS);
    shares.values = (Bf16 *)task_reads(task, values, values.elements);
    shares.lse = task_reads(task, lse, lse.elements);
    task->fused_shares = (FusedShares){
        .shares = shares, .out = task_writes(task, own, own.elements), .slots = pass->plan->peer_slots};
    return own;
}

View plan_merge_shares(const Pass *pass, const Mla *mla, View values, View lse) {
    const PeerSlots *slots = &pass->plan->peer_slots;
    int ranks = pass->program->ranks;
    AttentionShares shares = {
        .ranks = ranks, .rows = pass->count, .heads = mla->heads / ranks, .dim = mla->value_dim};
    /* The slots take as many values as in the largest all-reduce for which they were the faster way. */
    int64_t sent = (int64_t)shares.rows * mla->heads * share_vectors(shares.dim) * PACK_VALUES;
    bool fits_slots = slots->ranks == ranks && sent <= (int64_t)slots->max_rows * pass->program->hidden;
    return (fits_slots ? merge_through_slots : merge_through_nccl)(pass, shares, values, lse);
}
