#include "backend/cuda/pass.h"

#include "backend/cuda/kernels/drafts.h"
#include "backend/cuda/tiling.h"

Pass pass_over(const Forward *forward, const Rows *rows, float *residual) {
    return (Pass){forward,
                  forward->multiplier.gpu,
                  &forward->multiplier,
                  rows,
                  rows->row_count,
                  residual,
                  forward->nccl ? forward->terms : residual,
                  .clock = rows->clock};
}

static void pay_and_norm(Pass *pass, Norm norm) {
    const Forward *forward = pass->forward;
    if (norm.kind == NORM_NONE && !pass->owed.values) return;
    launch_norm(pass->gpu, &(NormRows){.x = pass->residual,
                                       .count = pass->count,
                                       .hidden = forward->network->program->hidden,
                                       .owed = pass->owed,
                                       .norm = norm,
                                       .out = forward->normed});
    pass->owed = (ExpertSum){0};
}

/* The start of a product with the layer's normed input. For a few tokens, the product's kernel does the
 * norm. */
Matmul normed_input(Pass *pass, const Layer *layer, bool may_fuse) {
    const Forward *forward = pass->forward;
    int rows =
        layer->op->kind == OP_MLA ? layer->op->mla.q_a.matrix->rows + layer->op->mla.kv_a.matrix->rows : 0;
    bool fused = may_fuse && layer->norm.kind == NORM_RMS && layer[1].norm.kind != NORM_NONE &&
                 !layer->reorders &&
                 can_fuse_norm(pass->gpu, pass->count, rows, forward->network->program->hidden);
    pay_and_norm(pass, fused ? (Norm){0} : layer->norm);
    Matmul product = {.m = pass->count, .x = forward->normed};
    if (fused)
        product.norm = (InputNorm){layer->norm.weight, layer->norm.eps, pass->residual,
                                   forward->network->program->hidden};
    return product;
}

/* The next kernel's early loads would slow this one's. Only the many short kernels of latent attention leave
 * time for both. */
void add_to_residual(const Pass *pass, const Weights *weights, const Bf16 *x) {
    bool late = pass->count <= 4 && !pass->forward->network->attention.latent;
    multiply(pass->multiplier, weights,
             (Matmul){.m = pass->count, .x = x, .y = pass->terms, .output = OUT_ADD, .release_late = late});
}

void pass_pay(Pass *pass) { pay_and_norm(pass, (Norm){0}); }

/* Of the tokens `ahead` places after the rows. */
static void embed(const Pass *pass, int ahead, float *out) {
    const Forward *forward = pass->forward;
    const Layer *layer = forward->network->layers;
    launch_look_up_rows(pass->gpu, &forward->slots, pass->rows->rows, pass->count, ahead, &forward->facts);
    Embedding table = {layer->table.packed, forward->network->program->first_token, layer->table.n,
                       layer->table.k, layer->order};
    launch_embed(pass->gpu, &table, forward->facts.tokens, pass->count, out);
    sum_embeddings(pass, out);
}

/* The main model's stream has not been through its last norm yet. */
static void run_eh_proj(const Pass *pass, const Layer *layer) {
    const Forward *forward = pass->forward;
    const Program *program = forward->network->program;
    EhProjRows eh_proj = {.embedded = (float *)forward->work[0],
                          .states = pass->residual,
                          .count = pass->count,
                          .hidden = program->hidden,
                          .embed_norm = layer->eh_proj.embed_norm,
                          .state_norm = layer->norm,
                          .out = forward->work[1]};
    if (pass->residual == forward->residual)
        eh_proj.first_norm = forward->network->layers[program->op_count - 1].norm;
    embed(pass, 1, (float *)forward->work[0]);
    launch_eh_proj(pass->gpu, &eh_proj);
    multiply(pass->multiplier, &layer->eh_proj.matrix,
             (Matmul){.m = pass->count, .x = eh_proj.out, .y = pass->residual, .output = OUT_F32});
}

void pass_run(Pass *pass, const Layer *layer) {
    const Op *op = layer->op;
    switch (op->kind) {
    case OP_EMBED:
        embed(pass, 0, pass->residual);
        read_clock(pass, PART_EMBED);
        break;
    case OP_EH_PROJ: run_eh_proj(pass, layer); break;
    case OP_GQA: run_gqa(pass, &op->gqa, &layer->gqa, normed_input(pass, layer, true)); break;
    case OP_MLA: run_mla(pass, &op->mla, &layer->mla, normed_input(pass, layer, true)); break;
    case OP_MLP:
        run_mlp(pass, &layer->mlp, normed_input(pass, layer, true), pass->forward->work[0]);
        read_clock(pass, PART_MLP);
        break;
    case OP_MOE: run_moe(pass, layer); break;
    case OP_HEAD: CHECK(false);
    }
    /* The sum of an EhProj is that of its embeddings: every rank then computes all of it. */
    if (op->reduces && op->kind != OP_EMBED && op->kind != OP_EH_PROJ) sum_terms(pass);
}

void pass_head(const Pass *pass, const Layer *head, const int32_t *picked, int first, int count) {
    const Forward *forward = pass->forward;
    int hidden = forward->network->program->hidden;
    launch_norm(pass->gpu, &(NormRows){.x = pass->residual + (size_t)first * hidden,
                                       .count = count,
                                       .hidden = hidden,
                                       .rows = picked,
                                       .norm = head->norm,
                                       .out = forward->normed});
    head_logits(pass, &head->table,
                (Matmul){.m = count, .x = forward->normed, .scale = head->op->head.scale});
}
