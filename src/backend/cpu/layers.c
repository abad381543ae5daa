#include "backend/cpu/layers.h"

#include "backend/cpu/gemm.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

size_t layers_plan(Layers *layers, Context *context) {
    const Program *program = context->program;
    CHECK(program->ops[0].kind == OP_EMBED && program->ops[program->op_count - 1].kind == OP_HEAD);
    layers->count = program->op_count + program->draft_op_count;
    layers->all = xcalloc(layers->count, sizeof(Layer));
    layers->drafts = layers->all + program->op_count;
    layers->head = layers->drafts - 1;

    size_t unpacked_bytes = 0;
    for (int i = 0; i < layers->count; i++) {
        Layer *layer = &layers->all[i];
        bool drafts = i >= program->op_count;
        const Op *op = layer->op = drafts ? &program->draft_ops[i - program->op_count] : &program->ops[i];
        const Packed *embedding = layers->all[0].embed;
        if (op->mixer) layer->mixer = mixer_plan(context, op->mixer);
        switch (op->kind) {
        case OP_EMBED: layer->embed = weights_add(&context->weights, op->embed); break;
        case OP_GQA: layer->gqa = gqa_plan(context, &op->gqa); break;
        case OP_MLA:
            layer->mla = mla_plan(context, &op->mla);
            unpacked_bytes += mla_key_bytes(context, &layer->mla);
            break;
        case OP_DELTA: layer->delta = delta_plan(context, &op->delta); break;
        case OP_MLP: layer->mlp = mlp_plan(context, &op->mlp); break;
        case OP_MOE: layer->moe = moe_plan(context, &op->moe); break;
        case OP_HEAD:
            layer->head = head_plan(context, &op->head, drafts ? layers->head->head.matrix : embedding);
            break;
        case OP_EH_PROJ: layer->eh_proj = eh_proj_plan(context, &op->eh_proj, embedding); break;
        }
    }
    gemms_plan(context);
    return context->weights.bytes + unpacked_bytes;
}

void layers_load(Layers *layers, const Context *context) {
    for (Layer *layer = layers->all; layer < layers->all + layers->count; layer++)
        if (layer->op->kind == OP_MLA) mla_load(context, &layer->mla);
}

void layers_close(Layers *layers) {
    for (int i = 0; i < layers->count; i++) {
        Layer *layer = &layers->all[i];
        if (layer->op->kind == OP_MLA) mla_close(&layer->mla);
        if (layer->op->kind == OP_MOE) moe_close(&layer->moe);
    }
    free(layers->all);
}

typedef struct {
    const Context *context;
    const Layer *layer;
    Pass pass;
} Job;

static void embed_row(void *argument, int r) {
    const Job *job = argument;
    const Program *program = job->context->program;
    Row row = job->pass.rows[r];
    int token = job->context->slots.slots[row.slot].history[row.position];
    CHECK(token >= 0 && token < program->vocab);
    float *x = job->pass.x + (size_t)r * program->hidden;
    int held = program_token_row(program, token);
    if (held >= 0)
        packed_row(job->layer->embed, held, x);
    else
        memset(x, 0, program->hidden * sizeof *x);
}

static void norm_row(void *argument, int r) {
    const Job *job = argument;
    size_t hidden = job->context->program->hidden;
    const Norm *norm = &job->layer->op->norm;
    norm_apply(norm, job->pass.x + r * hidden, (int)hidden, job->pass.normed + r * hidden);
    /* The stream itself is what the ranks sum, so only one of them carries its old value. A mixer wants the
     * operation's result alone. */
    bool carries = job->context->program->rank == 0 && !job->layer->op->mixer;
    if (!carries && norm->kind != NORM_NONE && !job->pass.only_stores)
        memset(job->pass.x + r * hidden, 0, hidden * sizeof(float));
}

Pass pass_part(const Context *context, const Pass *pass, int first, int most) {
    size_t at = (size_t)first * context->program->hidden;
    return (Pass){pass->rows + first,
                  MIN(most, pass->count - first),
                  pass->x + at,
                  pass->normed + at,
                  pass->streams + first * streams_width(context->program),
                  pass->only_stores};
}

/* A pass ends before a slot that verifies, rather than among its rows. */
static int pass_length(const Context *context, const Pass *step, int first) {
    int end = MIN(first + PASS_ROWS, step->count);
    const Row *rows = step->rows;
    while (end < step->count && rows[end].slot == rows[end - 1].slot &&
           context->slots.slots[rows[end].slot].verifies)
        end--;
    return end - first;
}

void layer_run(const Context *context, const Layer *layer, const Pass *step) {
    OpKind kind = layer->op->kind;
    for (int first = 0, rows; first < step->count; first += rows) {
        rows = pass_length(context, step, first);
        Job job = {context, layer, pass_part(context, step, first, rows)};
        const Pass *pass = &job.pass;
        if (layer->op->mixer) mixer_read(context, &layer->mixer, pass);
        for_each_row(context, pass->count, context->program->hidden, kind == OP_EMBED ? embed_row : norm_row,
                     &job);
        switch (kind) {
        case OP_GQA: gqa_run(context, &layer->gqa, pass); break;
        case OP_MLA: mla_run(context, &layer->mla, pass); break;
        case OP_DELTA: delta_run(context, &layer->delta, pass); break;
        case OP_MLP: mlp_run(context, &layer->mlp, pass); break;
        case OP_MOE: moe_run(context, &layer->moe, pass); break;
        case OP_EH_PROJ: eh_proj_run(context, &layer->eh_proj, pass); break;
        default: break;
        }
    }
    if (layer->op->reduces && !step->only_stores)
        reducer_sum(context->reducer, step->x, (size_t)step->count * context->program->hidden);
    if (layer->op->mixer) mixer_write(context, step);
    if (kind == OP_EMBED) streams_start(context, step);
}

void layers_accept(const Context *context, const Layers *layers, Slot *slot) {
    for (const Layer *layer = layers->all; layer < layers->head; layer++)
        if (layer->op->kind == OP_DELTA)
            delta_accept(context, &layer->delta, slot, slot->position, slot->length - 1 - slot->position);
}
