/* What a pass exchanges with the other ranks. */
#include "backend/cuda/pass.h"
#include "model/shard.h"

void sum_embeddings(const Pass *pass, float *rows) {
    const Forward *forward = pass->forward;
    if (forward->nccl)
        nccl_sum_floats(forward->nccl, rows, (size_t)pass->count * forward->network->program->hidden);
}

/* The order in which NCCL adds depends on the size of the step. Where that must not show, every rank gets all
 * terms, and the next norm adds them. */
void sum_terms(Pass *pass) {
    const Forward *forward = pass->forward;
    const Program *program = forward->network->program;
    size_t values = (size_t)pass->count * program->hidden;
    bool gathers = pass->gpu->invariant;
    launch_take_terms(pass->gpu, &(NormRows){.x = pass->terms,
                                             .count = pass->count,
                                             .hidden = program->hidden,
                                             .owed = pass->owed,
                                             .out = forward->sent + (gathers ? program->rank * values : 0)});
    if (gathers)
        nccl_gather(forward->nccl, forward->sent, values * sizeof(Bf16));
    else
        nccl_sum_bf16(forward->nccl, forward->sent, values);
    pass->owed = (ExpertSum){.values = forward->sent, .top_k = gathers ? program->ranks : 1};
}

void head_logits(const Pass *pass, const Weights *head, Matmul product) {
    const Forward *forward = pass->forward;
    const Program *program = forward->network->program;
    const Sample *sample = &forward->sample;
    product.output = OUT_F32;
    if (!forward->nccl || !pass->rows->whole_rows) {
        product.y = (float *)sample->logits + program->first_token, product.y_stride = sample->stride;
        multiply(pass->multiplier, head, product);
        return;
    }
    LogitShares shares = {sample->adjusted, program->ranks, product.m, logit_share_stride(program), {0}};
    for (int rank = 0; rank <= program->ranks; rank++)
        shares.first_tokens[rank] = shard_first_token(program, rank);
    size_t floats = (size_t)shares.count * shares.stride;
    product.y = sample->adjusted + program->rank * floats, product.y_stride = shares.stride;
    multiply(pass->multiplier, head, product);
    nccl_gather(forward->nccl, sample->adjusted, floats * sizeof(float));
    launch_join_logits(pass->gpu, &shares, sample);
}

/* Only `best` has a meaning afterwards. */
void compare_winners(const Pass *pass, int count) {
    const Forward *forward = pass->forward;
    size_t bytes = (size_t)count * VOCAB_SLICES * sizeof(SliceSummary);
    if (forward->nccl)
        nccl_largest(forward->nccl, &forward->sample.summaries->best, bytes / sizeof(uint64_t));
}
