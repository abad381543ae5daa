#include "backend/cuda/plan/missing_kernels.h"

#include "base/buffer.h"
#include "base/memory.h"

static bool has_mixer(const Op *op) { return op->mixer; }
static bool has_indexer(const Op *op) { return op->kind == OP_MLA && op->mla.indexer; }
static bool lacks_rotary_key(const Op *op) { return op->kind == OP_MLA && !op->mla.rope.dims; }

static bool has_separate_inputs(const Op *op) { return op->kind == OP_DELTA && !op->delta.qkv; }
static bool has_channel_decays(const Op *op) { return op->kind == OP_DELTA && op->delta.channel_decays; }
static bool has_decay_bound(const Op *op) { return op->kind == OP_DELTA && op->delta.decay_bound < 0; }
static bool has_sigmoid_gate(const Op *op) { return op->kind == OP_DELTA && op->delta.sigmoid_gate; }

static bool has_low_rank_gates(const Op *op) {
    return op->kind == OP_DELTA && (op->delta.decay_down || op->delta.gate_down);
}

static const struct {
    bool (*is_in)(const Op *op);
    const char *name;
} MISSING[] = {
    {has_mixer, "several residual streams"},
    {has_indexer, "sparse attention"},
    {lacks_rotary_key, "latent attention without a rotary key"},
    {has_channel_decays, "a decay for each key channel"},
    {has_decay_bound, "bounded decays"},
    {has_low_rank_gates, "low-rank gates"},
    {has_sigmoid_gate, "a sigmoid on the delta rule's output gate"},
    {has_separate_inputs, "separate q, k and v in the delta rule"},
};

bool gpu_has_kernels(const Program *program, Error *error) {
    Buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(MISSING); i++) {
        bool used = false;
        for (int op = 0; op < program->op_count; op++) used |= MISSING[i].is_in(&program->ops[op]);
        for (int op = 0; op < program->draft_op_count; op++)
            used |= MISSING[i].is_in(&program->draft_ops[op]);
        if (used) buffer_printf(&names, "%s%s", names.size ? "; " : "", MISSING[i].name);
    }
    bool ok = !names.size || error_set(error, "there are no GPU kernels yet for %s", buffer_text(&names));
    buffer_free(&names);
    return ok;
}
