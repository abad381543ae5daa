#include "model/inventory.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"

typedef struct {
    Inventory inventory;
    FuseRule *can_fuse;
    const char *prefix; /* of roles */
    int layer;
} Taker;

static bool same_format(const Matrix *a, const Matrix *b) {
    return a->format.code == b->format.code && a->format.group == b->format.group &&
           a->format.has_zeros == b->format.has_zeros && !a->order == !b->order;
}

static bool same_kind(const MatrixKind *a, const MatrixKind *b) {
    /* An expert's matrices differ in length, so scales for whole rows differ in their group. */
    bool both_by_row = matrix_groups(a->first) <= 1 && matrix_groups(b->first) <= 1;
    Matrix other = *b->first;
    if (both_by_row) other.format.group = a->first->format.group;
    return a->rows == b->rows && a->cols == b->cols && a->split == b->split &&
           same_format(a->first, &other) && strcmp(a->role, b->role) == 0;
}

static void add(Taker *taker, const char *role, MatrixKind kind) {
    Inventory *inventory = &taker->inventory;
    snprintf(kind.role, sizeof kind.role, "%s%s", taker->prefix, role);
    kind.first_layer = taker->layer;
    for (size_t i = 0; i < inventory->count; i++) {
        if (!same_kind(&inventory->kinds[i], &kind)) continue;
        inventory->kinds[i].count += kind.count;
        inventory->kinds[i].bytes += kind.bytes;
        return;
    }
    RESERVE(inventory->kinds, inventory->capacity, inventory->count + 1);
    inventory->kinds[inventory->count++] = kind;
}

static MatrixKind kind_of(const Matrix *matrix, MatrixUse use) {
    return (MatrixKind){.use = use,
                        .first = matrix,
                        .rows = matrix->rows,
                        .cols = matrix->cols,
                        .count = 1,
                        .bytes = matrix_bytes(matrix)};
}

static void add_gemm(Taker *taker, const char *role, const Matrix *matrix) {
    add(taker, role, kind_of(matrix, USE_GEMM));
}

typedef struct {
    const char *role;
    const Matrix *matrix;
} Named;

static void add_neighbours(Taker *taker, const Named *all, int count) {
    for (int first = 0, end = 1; first < count; first = end++) {
        MatrixKind kind = kind_of(all[first].matrix, USE_GEMM);
        char role[24];
        int size = snprintf(role, sizeof role, "%s", all[first].role);
        for (; end < count && taker->can_fuse(kind.first, all[end].matrix); end++) {
            size += snprintf(role + size, sizeof role - size, "+%s", all[end].role);
            kind.rows += all[end].matrix->rows;
            kind.count++;
            kind.bytes += matrix_bytes(all[end].matrix);
        }
        kind.split = end - first < count;
        add(taker, role, kind);
    }
}

static void add_mlp(Taker *taker, const Mlp *mlp, bool shared) {
    add_neighbours(taker,
                   (Named[]){{shared ? "shared gate" : "gate", mlp->gate.matrix}, {"up", mlp->up.matrix}}, 2);
    add_gemm(taker, shared ? "shared down" : "down", mlp->down.matrix);
}

static void add_moe(Taker *taker, const Moe *moe) {
    add_gemm(taker, "router", moe->router);
    for (const Mlp *mlp = moe->experts; mlp < moe->experts + moe_local_experts(moe); mlp++) {
        const Linear parts[] = {mlp->gate, mlp->up, mlp->down};
        bool split = !taker->can_fuse(mlp->gate.matrix, mlp->up.matrix);
        for (size_t i = 0; i < COUNT_OF(parts); i++) {
            MatrixKind kind = kind_of(parts[i].matrix, USE_EXPERT);
            kind.rows = mlp->gate.matrix->rows;
            kind.cols = mlp->gate.matrix->cols;
            kind.split = split;
            kind.experts = moe_local_experts(moe);
            kind.top_k = MIN(moe->top_k, kind.experts);
            add(taker, "experts", kind);
        }
    }
    if (moe->shared) add_mlp(taker, moe->shared, true);
    if (moe->shared_gate) add_gemm(taker, "shared weight", moe->shared_gate);
}

static void add_delta(Taker *taker, const Delta *delta) {
    if (delta->qkv) {
        add_neighbours(taker, (Named[]){{"delta qkv", delta->qkv}, {"gate", delta->gate}}, 2);
        add_neighbours(taker, (Named[]){{"delta decay", delta->decay}, {"beta", delta->beta}}, 2);
    } else {
        add_neighbours(taker, (Named[]){{"delta q", delta->q}, {"k", delta->k}, {"v", delta->v}}, 3);
        add_gemm(taker, "delta gate", delta->gate);
        add_gemm(taker, "delta decay", delta->decay);
        add_gemm(taker, "delta beta", delta->beta);
    }
    if (delta->gate_down) add_gemm(taker, "delta gate down", delta->gate_down);
    if (delta->decay_down) add_gemm(taker, "delta decay down", delta->decay_down);
    add_gemm(taker, "delta o", delta->o);
}

static void add_indexer(Taker *taker, const Indexer *indexer) {
    add_gemm(taker, "index q", indexer->q);
    add_neighbours(taker, (Named[]){{"index k", indexer->k}, {"gate", indexer->gate}}, 2);
    add_gemm(taker, "index weights", indexer->head_weights);
}

static void add_op(Taker *taker, const Program *program, const Op *op) {
    const Op *main_head = &program->ops[program->op_count - 1];
    if (op->mixer) add_gemm(taker, "stream mixer", op->mixer->matrix);
    switch (op->kind) {
    case OP_EMBED: add(taker, "embedding", kind_of(op->embed, USE_LOOKUP)); break;
    case OP_GQA:
        add_neighbours(
            taker, (Named[]){{"q", op->gqa.q.matrix}, {"k", op->gqa.k.matrix}, {"v", op->gqa.v.matrix}}, 3);
        if (op->gqa.gate.matrix) add_gemm(taker, "o gate", op->gqa.gate.matrix);
        add_gemm(taker, "o", op->gqa.o.matrix);
        break;
    case OP_DELTA: add_delta(taker, &op->delta); break;
    case OP_MLA:
        add_neighbours(taker, (Named[]){{"q_a", op->mla.q_a.matrix}, {"kv_a", op->mla.kv_a.matrix}}, 2);
        add_gemm(taker, "q_b", op->mla.q_b.matrix);
        add_gemm(taker, "kv_b", op->mla.kv_b);
        add_gemm(taker, "o", op->mla.o.matrix);
        if (op->mla.indexer) add_indexer(taker, op->mla.indexer);
        break;
    case OP_MLP: add_mlp(taker, &op->mlp, false); break;
    case OP_MOE: add_moe(taker, &op->moe); break;
    case OP_EH_PROJ: add_gemm(taker, "eh_proj", op->eh_proj.matrix); break;
    case OP_HEAD: {
        MatrixKind kind = kind_of(op->head.matrix, USE_HEAD);
        if (kind.first == (op == main_head ? program->ops[0].embed : main_head->head.matrix)) kind.bytes = 0;
        add(taker, "head", kind);
    }
    }
}

Inventory inventory_take(const Program *program, FuseRule *can_fuse) {
    Taker taker = {.can_fuse = can_fuse, .prefix = ""};
    for (int i = 0; i < program->op_count; i++) {
        taker.layer = i == 0 || i == program->op_count - 1 ? -1 : (i - 1) / 2;
        add_op(&taker, program, &program->ops[i]);
    }
    taker.prefix = "MTP ";
    for (int i = 0; i < program->draft_op_count; i++) {
        taker.layer = i == 0 || i == program->draft_op_count - 1 ? -1 : program_main_layers(program);
        add_op(&taker, program, &program->draft_ops[i]);
    }
    return taker.inventory;
}
