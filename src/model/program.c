#include "model/program.h"

static size_t mlp_bytes(const Mlp *mlp) {
    return matrix_bytes(mlp->gate.matrix) + matrix_bytes(mlp->up.matrix) + matrix_bytes(mlp->down.matrix);
}

/* Experts may differ in format, so the chosen ones count as average ones. */
static size_t moe_bytes(const Moe *moe) {
    size_t routed = 0;
    for (int e = 0; e < moe->expert_count; e++) routed += mlp_bytes(&moe->experts[e]);
    return matrix_bytes(moe->router) + routed * (size_t)moe->chosen / (size_t)moe->expert_count +
           (moe->shared ? mlp_bytes(moe->shared) : 0);
}

static size_t op_bytes(const Op *op) {
    switch (op->kind) {
    case OP_EMBED: return matrix_bytes(op->embed) / (size_t)op->embed->rows;
    case OP_GQA:
        return matrix_bytes(op->gqa.q.matrix) + matrix_bytes(op->gqa.k.matrix) +
               matrix_bytes(op->gqa.v.matrix) + matrix_bytes(op->gqa.o.matrix);
    case OP_MLA:
        return matrix_bytes(op->mla.q_a.matrix) + matrix_bytes(op->mla.q_b.matrix) +
               matrix_bytes(op->mla.kv_a.matrix) + matrix_bytes(op->mla.kv_b) +
               matrix_bytes(op->mla.o.matrix);
    case OP_MLP: return mlp_bytes(&op->mlp);
    case OP_MOE: return moe_bytes(&op->moe);
    case OP_HEAD: return matrix_bytes(op->head.matrix);
    case OP_JOIN: return matrix_bytes(op->join.matrix);
    }
    return 0;
}

size_t program_bytes_per_token(const Program *program) {
    size_t bytes = 0;
    for (int i = 0; i < program->op_count; i++) bytes += op_bytes(&program->ops[i]);
    return bytes;
}
