#include "model/program.h"

#include <math.h>

typedef size_t Measure(const Matrix *matrix);

static size_t matrix_weights(const Matrix *matrix) { return (size_t)matrix->rows * (size_t)matrix->cols; }

static size_t mlp_size(const Mlp *mlp, Measure *size) {
    return size(mlp->gate.matrix) + size(mlp->up.matrix) + size(mlp->down.matrix);
}

/* Experts may differ in format, so the chosen ones count as average ones. Rows choose independently. */
static size_t moe_size(const Moe *moe, Measure *size, double rows) {
    size_t routed = 0;
    for (int e = 0; e < moe_local_experts(moe); e++) routed += mlp_size(&moe->experts[e], size);
    double used = 1 - pow(1 - (double)moe->top_k / moe->expert_count, rows);
    return size(moe->router) + (size_t)llround((double)routed * used) +
           (moe->shared ? mlp_size(moe->shared, size) : 0) + (moe->shared_gate ? size(moe->shared_gate) : 0);
}

static size_t op_size(const Op *op, Measure *size, double rows) {
    switch (op->kind) {
    case OP_EMBED: return size(op->embed) / (size_t)op->embed->rows;
    case OP_GQA:
        return size(op->gqa.q.matrix) + size(op->gqa.k.matrix) + size(op->gqa.v.matrix) +
               size(op->gqa.o.matrix) + (op->gqa.gate.matrix ? size(op->gqa.gate.matrix) : 0);
    case OP_DELTA:
        return size(op->delta.qkv) + size(op->delta.gate) + size(op->delta.decay) + size(op->delta.beta) +
               size(op->delta.o);
    case OP_MLA:
        return size(op->mla.q_a.matrix) + size(op->mla.q_b.matrix) + size(op->mla.kv_a.matrix) +
               size(op->mla.kv_b) + size(op->mla.o.matrix);
    case OP_MLP: return mlp_size(&op->mlp, size);
    case OP_MOE: return moe_size(&op->moe, size, rows);
    case OP_HEAD: return size(op->head.matrix);
    case OP_EH_PROJ: return size(op->eh_proj.matrix);
    }
    return 0;
}

/* Of the weights that so many rows use between them. */
static size_t ops_size(const Op *ops, int count, Measure *size, double rows) {
    size_t total = 0;
    for (int i = 0; i < count; i++) total += op_size(&ops[i], size, rows);
    return total;
}

size_t program_bytes_per_token(const Program *program) {
    return ops_size(program->ops, program->op_count, matrix_bytes, 1);
}

static double ops_cost(const Op *ops, int count, double rows, double multiply_adds_per_byte) {
    return fmax((double)ops_size(ops, count, matrix_bytes, rows),
                rows * (double)ops_size(ops, count, matrix_weights, 1) / multiply_adds_per_byte);
}

double program_draft_cost(const Program *program, double sequences, double drafts,
                          double multiply_adds_per_byte) {
    double plain = ops_cost(program->ops, program->op_count, sequences, multiply_adds_per_byte);
    double verifying =
        ops_cost(program->ops, program->op_count, sequences * (1 + drafts), multiply_adds_per_byte);
    double drafting =
        drafts * ops_cost(program->draft_ops, program->draft_op_count, sequences, multiply_adds_per_byte);
    return (verifying + drafting) / plain;
}
