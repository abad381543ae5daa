#include "backend/gpu_estimate.h"

#include "base/memory.h"

enum { TILE_ROWS = 64, TILE_COLS = 128, PAGE_TOKENS = 64 };
enum { ROWS_OF_LOGITS = 2 * 128, STRETCH_POSITIONS = 16384, SPLIT_SUM_BYTES = 128 << 20 };

static size_t tiled_weights(int rows, int cols) {
    return (size_t)ROUND_UP(rows, TILE_ROWS) * ROUND_UP(cols, TILE_COLS);
}

/* Every scale has 16 bits, and covers a power of two of columns, a tile's at most. */
static size_t packed_bytes(const Matrix *matrix) {
    MatrixFormat format = matrix->format;
    size_t weights = tiled_weights(matrix->rows, matrix->cols), bits = (size_t)code_bits(format.code);
    size_t group =
        format.group >= matrix->cols ? TILE_COLS : 1U << __builtin_ctz((unsigned)format.group | TILE_COLS);
    size_t group_bits = bits == 16 ? 0 : 16 + format.has_zeros * bits;
    return (weights * bits + weights / group * group_bits) / 8 +
           (matrix->order ? sizeof(int32_t) * matrix->cols : 0);
}

static size_t mlp_bytes(const Mlp *mlps, int count) {
    size_t bytes = 0;
    for (const Mlp *mlp = mlps; mlp < mlps + count; mlp++)
        bytes +=
            packed_bytes(mlp->gate.matrix) + packed_bytes(mlp->up.matrix) + packed_bytes(mlp->down.matrix);
    return bytes;
}

/* kv_b is held whole for long chunks, and again for decoding, with its key half in 16 bits. */
static size_t mla_bytes(const Mla *mla) {
    size_t whole = packed_bytes(mla->kv_b),
           values = whole * mla->value_dim / (mla->nope_dim + mla->value_dim);
    size_t keys = 2 * tiled_weights(mla->latent_dim, mla->nope_dim) * mla->heads;
    return packed_bytes(mla->q_a.matrix) + packed_bytes(mla->q_b.matrix) + packed_bytes(mla->kv_a.matrix) +
           packed_bytes(mla->o.matrix) + whole + values + keys;
}

static size_t op_bytes(const Program *program, const Op *op) {
    const Op *main_head = &program->ops[program->op_count - 1];
    switch (op->kind) {
    case OP_EMBED: return packed_bytes(op->embed);
    case OP_GQA:
        return packed_bytes(op->gqa.q.matrix) + packed_bytes(op->gqa.k.matrix) +
               packed_bytes(op->gqa.v.matrix) + packed_bytes(op->gqa.o.matrix);
    case OP_MLA: return mla_bytes(&op->mla);
    case OP_MLP: return mlp_bytes(&op->mlp, 1);
    case OP_MOE:
        return packed_bytes(op->moe.router) + mlp_bytes(op->moe.experts, moe_held(&op->moe)) +
               mlp_bytes(op->moe.shared, op->moe.shared != NULL);
    case OP_EH_PROJ: return packed_bytes(op->eh_proj.matrix);
    case OP_HEAD:
        return op->head.matrix == (op == main_head ? program->ops[0].embed : main_head->head.matrix)
                   ? 0
                   : packed_bytes(op->head.matrix);
    }
    return 0;
}

/* The 16-bit values that an operation holds for one row of a step, a reordered copy of its input included. */
static size_t op_values(const Op *op) {
    switch (op->kind) {
    case OP_GQA: return (size_t)(3 * op->gqa.heads + 2 * op->gqa.kv_heads) * op->gqa.head_dim;
    case OP_MLA:
        return (size_t)op->mla.heads * 3 * (op->mla.latent_dim + op->mla.rope.dims) +
               op->mla.q_b.matrix->rows;
    case OP_MLP: return 2 * (size_t)op->mlp.down.matrix->cols;
    case OP_MOE: {
        const Matrix *down = op->moe.experts->down.matrix, *gate = op->moe.experts->gate.matrix;
        return (size_t)op->moe.top_k * ((gate->order ? 2 : 1) * down->rows + down->cols) +
               2 * op->moe.expert_count;
    }
    case OP_EH_PROJ: return 2 * (size_t)op->eh_proj.matrix->cols;
    default: return 0;
    }
}

/* The kinds of operation share buffers in part, so the two largest needs together cover them. */
static size_t scratch_bytes(const Program *program, const Plan *plan, const size_t *values_by_kind) {
    size_t largest = 0, second = 0;
    for (OpKind kind = OP_EMBED; kind <= OP_EH_PROJ; kind++) {
        second = MAX(second, MIN(largest, values_by_kind[kind]));
        largest = MAX(largest, values_by_kind[kind]);
    }
    const Limits *limits = &plan->limits;
    const Op *attention = &program->ops[1];
    size_t row = 6 * (size_t)program->hidden + 2 * (largest + second) + limits->max_top * sizeof(Alternative);
    if (program->ranks > 1) row += 6 * (size_t)program->hidden;
    size_t slot =
        sizeof(int32_t) * ((size_t)program->vocab + limits_positions(limits) +
                           (size_t)program->cache_groups * plan_table_pages(plan) +
                           (size_t)(limits->drafts + 1) * mask_words(program->vocab) + program->hidden);
    size_t stretch =
        2 * (size_t)(program->cache_width + (attention->kind == OP_MLA ? attention->mla.kv_b->rows : 0));
    return limits->max_rows * row + limits->max_slots * slot +
           MIN(limits->max_len, STRETCH_POSITIONS) * stretch +
           sizeof(float) * ROWS_OF_LOGITS * program->vocab +
           (size_t)SPLIT_SUM_BYTES * (values_by_kind[OP_MOE] ? 2 : 1);
}

Plan gpu_estimate(const Program *program, const Limits *limits) {
    Plan plan = {.limits = *limits, .page_tokens = PAGE_TOKENS};
    plan.page_bytes =
        (size_t)(limits->fp8_cache ? 1 : 2) * PAGE_TOKENS * program->cache_layers * program->cache_width;
    size_t values_by_kind[OP_EH_PROJ + 1] = {0};
    for (int i = 0; i < program->op_count + program->draft_op_count; i++) {
        const Op *op = i < program->op_count ? &program->ops[i] : &program->draft_ops[i - program->op_count];
        values_by_kind[op->kind] = MAX(values_by_kind[op->kind], op_values(op));
        plan.weight_bytes += op_bytes(program, op);
    }
    plan.scratch_bytes = scratch_bytes(program, &plan, values_by_kind);
    return plan;
}
