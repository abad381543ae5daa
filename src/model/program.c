#include "model/program.h"

#include <math.h>

typedef size_t Measure(const Matrix *matrix);

static size_t matrix_weights(const Matrix *matrix) { return (size_t)matrix->rows * (size_t)matrix->cols; }

static size_t mlp_size(const Mlp *mlp, Measure *size) {
    return size(mlp->gate.matrix) + size(mlp->up.matrix) + size(mlp->down.matrix);
}

static size_t routed_size(const Op *op, Measure *size) {
    size_t total = 0;
    for (int e = 0; op->kind == OP_MOE && e < moe_local_experts(&op->moe); e++)
        total += mlp_size(&op->moe.experts[e], size);
    return total;
}

static size_t size_or_zero(const Matrix *matrix, Measure *size) { return matrix ? size(matrix) : 0; }

static size_t delta_size(const Delta *delta, Measure *size) {
    size_t inputs = delta->qkv ? size(delta->qkv) : size(delta->q) + size(delta->k) + size(delta->v);
    return inputs + size(delta->gate) + size(delta->decay) + size(delta->beta) + size(delta->o) +
           size_or_zero(delta->decay_down, size) + size_or_zero(delta->gate_down, size);
}

static size_t indexer_size(const Indexer *indexer, Measure *size) {
    return indexer ? size(indexer->q) + size(indexer->k) + size(indexer->gate) + size(indexer->head_weights)
                   : 0;
}

static size_t own_size(const Op *op, Measure *size) {
    switch (op->kind) {
    case OP_EMBED: return size(op->embed) / (size_t)op->embed->rows;
    case OP_GQA:
        return size(op->gqa.q.matrix) + size(op->gqa.k.matrix) + size(op->gqa.v.matrix) +
               size(op->gqa.o.matrix) + size_or_zero(op->gqa.gate.matrix, size);
    case OP_DELTA: return delta_size(&op->delta, size);
    case OP_MLA:
        return size(op->mla.q_a.matrix) + size(op->mla.q_b.matrix) + size(op->mla.kv_a.matrix) +
               size(op->mla.kv_b) + size(op->mla.o.matrix) + indexer_size(op->mla.indexer, size);
    case OP_MLP: return mlp_size(&op->mlp, size);
    case OP_MOE:
        return size(op->moe.router) + (op->moe.shared ? mlp_size(op->moe.shared, size) : 0) +
               size_or_zero(op->moe.shared_gate, size);
    case OP_HEAD: return size(op->head.matrix);
    case OP_EH_PROJ: return size(op->eh_proj.matrix);
    }
    return 0;
}

static size_t dense_size(const Op *op, Measure *size) {
    return own_size(op, size) + (op->mixer ? size(op->mixer->matrix) : 0);
}

WeightSizes program_weight_sizes(const Op *ops, int count) {
    WeightSizes sizes = {0};
    for (const Op *op = ops; op < ops + count; op++) {
        sizes.dense_bytes += dense_size(op, matrix_bytes);
        sizes.dense_weights += dense_size(op, matrix_weights);
        sizes.routed_bytes += routed_size(op, matrix_bytes);
        sizes.routed_weights += routed_size(op, matrix_weights);
    }
    return sizes;
}

/* Experts may differ in format, so the chosen ones count as average ones. */
size_t program_bytes_per_token(const Program *program) {
    size_t total = 0;
    for (const Op *op = program->ops; op < program->ops + program->op_count; op++) {
        double chosen = op->kind == OP_MOE ? (double)op->moe.top_k / op->moe.expert_count : 0;
        total +=
            dense_size(op, matrix_bytes) + (size_t)llround(chosen * (double)routed_size(op, matrix_bytes));
    }
    return total;
}
