#include "backend/cpu/ops.h"
#include "backend/cpu/product.h"
#include "backend/cpu/sampler.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { LOGITS, INPUTS }; /* the work buffers */

typedef struct {
    const Context *context;
    const HeadLayer *layer;
    const Pass *step;
    const ScoredRow *scored; /* NULL for drafts, which take the rows in order */
    Floats logits;
    Score *scores;
    Alternative *top;
} Job;

HeadLayer head_plan(Context *context, const Head *op, const Packed *known) {
    const Program *program = context->program;
    CHECK(op->matrix->rows == program->vocab);
    need_work_bytes(context, LOGITS, sizeof(float) * HEAD_ROWS * program->vocab);
    need_work_bytes(context, INPUTS, sizeof(float) * HEAD_ROWS * program->hidden);
    need_worker_bytes(context, sampler_scratch_bytes(program->vocab));
    return (HeadLayer){op, known->matrix == op->matrix ? known : weights_add(&context->weights, op->matrix)};
}

static void project(Job *job, const Norm *norm, int rows) {
    const Context *context = job->context;
    size_t hidden = context->program->hidden;
    CHECK(norm->kind != NORM_NONE && rows <= HEAD_ROWS);
    Floats inputs = work_floats(context, INPUTS, hidden, rows);
    job->logits = work_floats(context, LOGITS, context->program->vocab, rows);
    for (int r = 0; r < rows; r++)
        norm_apply(norm, job->step->x + (job->scored ? job->scored[r].row : r) * hidden, (int)hidden,
                   floats_row(inputs, r));
    products_run(context, &(Product){.weights = job->layer->matrix, .x = inputs, .y = job->logits}, 1);
}

static const float *scaled_logits(const Job *job, int index) {
    float *logits = floats_row(job->logits, index), scale = job->layer->op->scale;
    int vocab = job->context->program->vocab;
    if (scale != 1)
        for (int i = 0; i < vocab; i++) logits[i] *= scale;
    return logits;
}

static void score_row(void *argument, int index, int worker) {
    const Job *job = argument;
    const Context *context = job->context;
    const ScoredRow *scored = &job->scored[index];
    Row row = job->step->rows[scored->row];
    const Slot *slot = &context->slots.slots[row.slot];
    int vocab = context->program->vocab, next = row.position + 1;
    const float *logits = scaled_logits(job, index);
    int token = scored->samples ? sampler_draw(context->kernels, logits, vocab, slot, next, scored->mask,
                                               worker_memory(context, worker))
                                : slot->history[next];
    CHECK(token >= 0 && token < vocab);
    Alternative *top = job->top + (size_t)scored->score * context->slots.plan.limits.max_top;
    job->scores[scored->score] =
        scored->top < 0 ? (Score){.token = token}
                        : sampler_score(context->kernels, logits, vocab, token, scored->top, top);
}

void head_run(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *step,
              const ScoredRow *scored, int count, Score *scores, Alternative *top) {
    for (int first = 0; first < count; first += HEAD_ROWS) {
        Job job = {context, layer, step, scored + first, .scores = scores, .top = top};
        project(&job, norm, MIN(HEAD_ROWS, count - first));
        pool_run(context->pool, job.logits.rows, score_row, &job);
    }
}

static void draft_row(void *argument, int index, int worker) {
    const Job *job = argument;
    const Context *context = job->context;
    Row row = job->step->rows[index];
    Slot *slot = &context->slots.slots[row.slot];
    slot->history[row.position + 2] =
        sampler_draft(context->kernels, scaled_logits(job, index), context->program->vocab, slot,
                      row.position + 2, worker_memory(context, worker));
}

Floats head_draft(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *pass) {
    Job job = {.context = context, .layer = layer, .step = pass};
    project(&job, norm, pass->count);
    pool_run(context->pool, pass->count, draft_row, &job);
    return job.logits;
}
