/* Queues the kernels of one operation, for some rows. */
#pragma once

#include "backend/cuda/forward.h"

typedef struct {
    const Forward *forward;
    const Gpu *gpu;
    const Multiplier *multiplier;
    const Rows *rows;
    int count;
    float *residual;
    float *terms; /* where operations add their results: the residual stream itself, with one rank */
    Clock clock;
    ExpertSum owed; /* the next norm adds it, which saves a kernel */
} Pass;

Pass pass_over(const Forward *forward, const Rows *rows, float *residual);

/* Any operation but the head. OP_EMBED and OP_EH_PROJ begin a pass: they look up the rows' tokens and pages.
 */
void pass_run(Pass *pass, const Layer *layer);

/* Completes the residual stream. */
void pass_pay(Pass *pass);

/* The head's logits, in forward->sample, for `count` rows of the stream: those that `picked` names, or else
 * from `first` on. They are this rank's only, unless the rows want whole ones. The pass must be paid. */
void pass_head(const Pass *pass, const Layer *head, const int32_t *picked, int first, int count);

/* For the files that hold the operations. */
static inline void read_clock(const Pass *pass, Part part) { launch_reading(pass->gpu, pass->clock, part); }
Matmul normed_input(Pass *pass, const Layer *layer, bool may_fuse);
void add_to_residual(const Pass *pass, const Weights *weights, const Bf16 *x);
void run_gqa(const Pass *pass, const Gqa *gqa, const GqaLayer *layer, Matmul input);
void run_mla(const Pass *pass, const Mla *mla, const MlaLayer *layer, Matmul input);
void run_mlp(const Pass *pass, const MlpWeights *mlp, Matmul input, Bf16 *inner);
void run_moe(Pass *pass, const Layer *layer);

/* Between ranks. */
void sum_embeddings(const Pass *pass, float *rows);
void sum_terms(Pass *pass);
void head_logits(const Pass *pass, const Weights *head, Matmul product);
void compare_winners(const Pass *pass, int count);
