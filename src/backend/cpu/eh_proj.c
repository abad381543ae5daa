#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { JOINED }; /* the work buffer */

typedef struct {
    const Context *context;
    const EhProjLayer *layer;
    const Pass *pass;
    Floats joined;
} Job;

EhProjLayer eh_proj_plan(Context *context, const EhProj *op, const Packed *embedding) {
    need_work(context, JOINED, op->matrix->cols);
    return (EhProjLayer){op, embedding, weights_add(&context->weights, op->matrix)};
}

static void join_row(void *argument, int r) {
    const Job *job = argument;
    const Program *program = job->context->program;
    Row row = job->pass->rows[r];
    int token = job->context->slots.slots[row.slot].history[row.position + 1], hidden = program->hidden;
    CHECK(token >= 0 && token < program->vocab);
    float *joined = floats_row(job->joined, r);
    int held = program_token_row(program, token);
    if (held < 0) {
        memset(joined, 0, 2 * hidden * sizeof(float));
        return;
    }
    packed_row(job->layer->embedding, held, joined);
    norm_apply(&job->layer->op->embed_norm, joined, hidden, joined);
    memcpy(joined + hidden, job->pass->normed + (size_t)r * hidden, hidden * sizeof(float));
}

void eh_proj_run(const Context *context, const EhProjLayer *layer, const Pass *pass) {
    size_t hidden = context->program->hidden;
    Job job = {context, layer, pass, work_floats(context, JOINED, 2 * hidden, pass->count)};
    for_each_row(context, pass->count, 2 * hidden, join_row, &job);
    gemms_run(context,
              &(CpuGemm){.weights = layer->matrix, .x = job.joined, .y = {pass->x, hidden, pass->count}}, 1);
}
