#include "backend/cpu/ops.h"
#include "backend/cpu/product.h"
#include "backend/cpu/sampler.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { LOGITS, INPUTS }; /* the work buffers */
enum { HEAD_ROWS = 24 }; /* whose logits are held at once */

typedef struct {
    const Context *context;
    const HeadLayer *layer;
    const Pass *step;
    const ScoredRow *scored;
    Floats logits;
    Score *scores;
    Alternative *top;
} Job;

HeadLayer head_plan(Context *context, const Head *op, const Packed *embedding) {
    const Program *program = context->program;
    CHECK(op->matrix->rows == program->vocab);
    need_work_bytes(context, LOGITS, sizeof(float) * HEAD_ROWS * program->vocab);
    need_work_bytes(context, INPUTS, sizeof(float) * HEAD_ROWS * program->hidden);
    need_worker_bytes(context, sampler_scratch_bytes(program->vocab));
    return (HeadLayer){op, embedding->matrix == op->matrix ? embedding
                                                           : weights_add(&context->weights, op->matrix)};
}

static void score_row(void *argument, int index, int worker) {
    const Job *job = argument;
    const Context *context = job->context;
    const ScoredRow *scored = &job->scored[index];
    Row row = job->step->rows[scored->row];
    Slot *slot = &context->slots.slots[row.slot];
    int vocab = context->program->vocab, next = row.position + 1;
    float *logits = floats_row(job->logits, index), scale = job->layer->op->scale;
    if (scale != 1)
        for (int i = 0; i < vocab; i++) logits[i] *= scale;
    if (scored->samples)
        slot->history[next] = sampler_draw(context->kernels, logits, vocab, slot, next, scored->mask,
                                           worker_memory(context, worker));
    int token = slot->history[next];
    CHECK(token >= 0 && token < vocab);
    Alternative *top = job->top + (size_t)index * context->slots.plan.limits.max_top;
    job->scores[index] = scored->top < 0
                             ? (Score){.token = token}
                             : sampler_score(context->kernels, logits, vocab, token, scored->top, top);
}

void head_run(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *step,
              const ScoredRow *scored, int count, Score *scores, Alternative *top) {
    size_t hidden = context->program->hidden, max_top = context->slots.plan.limits.max_top;
    CHECK(norm->kind != NORM_NONE);
    for (int first = 0; first < count; first += HEAD_ROWS) {
        int rows = MIN(HEAD_ROWS, count - first);
        Floats inputs = work_floats(context, INPUTS, hidden, rows);
        Job job = {.context = context,
                   .layer = layer,
                   .step = step,
                   .scored = scored + first,
                   .logits = work_floats(context, LOGITS, context->program->vocab, rows),
                   .scores = scores + first,
                   .top = top + first * max_top};
        for (int r = 0; r < rows; r++)
            norm_apply(norm, step->x + job.scored[r].row * hidden, (int)hidden, floats_row(inputs, r));
        products_run(context, &(Product){.weights = layer->matrix, .x = inputs, .y = job.logits}, 1);
        pool_run(context->pool, rows, score_row, &job);
    }
}
