/* The head: logits for a few rows at a time, and sampling. Ranks each hold a part of the vocabulary, and
 * exchange their nominees (sampler.h), their shortlists (shortlists.h) or whole rows. */
#include <float.h>
#include <math.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/sampler.h"
#include "backend/cpu/shortlists.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { LOGITS, INPUTS, NOMINEES, SHORTLISTS, MASSES }; /* the work buffers */

typedef struct {
    const Context *context;
    const HeadLayer *layer;
    const Pass *step;
    const ScoredRow *scored; /* NULL for drafts, which take the rows in order */
    Floats logits;
    TokenLogprob *scores;
    TopLogprob *top;
} Job;

HeadLayer head_plan(Context *context, const Head *op, const Packed *known) {
    const Program *program = context->program;
    CHECK(program->ranks > 1 || op->matrix->rows == program->vocab);
    need_work_bytes(context, NOMINEES, sizeof(Nominee) * HEAD_ROWS * program->ranks);
    need_work_bytes(context, SHORTLISTS, sizeof(Shortlist) * HEAD_ROWS * (program->ranks + 1));
    need_work_bytes(context, MASSES, sizeof(Masses) * HEAD_ROWS);
    need_work_bytes(context, LOGITS, sizeof(float) * HEAD_ROWS * program->vocab);
    need_work_bytes(context, INPUTS, sizeof(float) * HEAD_ROWS * program->hidden);
    need_worker_bytes(context, sampler_scratch_bytes(program->vocab));
    return (HeadLayer){op, known->matrix == op->matrix ? known : weights_add(&context->weights, op->matrix)};
}

static Row row_of(const Job *job, int index) {
    return job->step->rows[job->scored ? job->scored[index].row : index];
}

static const Slot *slot_of(const Job *job, int index) {
    return &job->context->slots.slots[row_of(job, index).slot];
}

/* Whether the row is sampled from all of its logits, rather than elected among the ranks' nominees. */
static bool is_whole(const Job *job, int index) {
    if (!job->context->reducer) return true;
    return job->scored && needs_every_logit(&slot_of(job, index)->sampling, job->scored[index].top);
}

static bool is_shortlisted(const Job *job, int index) {
    return !is_whole(job, index) && job->scored && job->scored[index].samples &&
           needs_whole_row(&slot_of(job, index)->sampling, -1);
}

/* A row has one for each rank. After all rows' come the merged ones. */
static Shortlist *shortlists_of(const Job *job, int index) {
    return (Shortlist *)job->context->work[SHORTLISTS] + index * job->context->program->ranks;
}

static Shortlist *merged_shortlist(const Job *job, int index) {
    return shortlists_of(job, HEAD_ROWS) + index;
}

static Masses *masses_of(const Job *job, int index) { return (Masses *)job->context->work[MASSES] + index; }

static OwnLogits own_logits(const Job *job, int index) {
    int first = job->context->program->first_token;
    return (OwnLogits){floats_row(job->logits, index) + first, first, job->layer->matrix->rows,
                       &slot_of(job, index)->sampling};
}

static Nominee *nominees_of(const Job *job, int index) {
    return (Nominee *)job->context->work[NOMINEES] + index * job->context->program->ranks;
}

static const float *scaled_logits(const Job *job, int index) {
    float *logits = floats_row(job->logits, index), scale = job->layer->op->scale;
    int vocab = job->context->program->vocab;
    if (scale != 1)
        for (int i = 0; i < vocab; i++) logits[i] *= scale;
    return logits;
}

/* In pieces of a fixed size, which the compiler vectorizes. */
static bool all_finite(const float *values, int count) {
    enum { PIECE = 64 };
    int faults = 0;
    int i = 0;
    for (; i + PIECE <= count; i += PIECE)
        for (int j = 0; j < PIECE; j++) faults |= !(fabsf(values[i + j]) <= FLT_MAX);
    for (; i < count; i++) faults |= !isfinite(values[i]);
    return !faults;
}

/* Leaves the row's logits adjusted. */
static void offer_shortlist(const Job *job, int index, int worker) {
    const Program *program = job->context->program;
    Shortlist *list = shortlists_of(job, index) + program->rank;
    OwnLogits own = own_logits(job, index);
    int position = row_of(job, index).position + 1;
    if (!all_finite(scaled_logits(job, index) + own.first, own.count)) {
        list->count = NAN;
        return;
    }
    sampler_adjust(floats_row(job->logits, index), program->vocab, slot_of(job, index), position,
                   job->scored[index].mask, worker_memory(job->context, worker));
    shortlist_make(own, position, list);
}

static void weigh_row(void *argument, int index, int worker) {
    (void)worker;
    const Job *job = argument;
    if (is_shortlisted(job, index))
        shortlist_weigh(own_logits(job, index), shortlists_of(job, index), job->context->program->ranks,
                        merged_shortlist(job, index), masses_of(job, index));
}

/* Leaves zeros wherever other ranks have something to add. */
static void offer_row(void *argument, int index, int worker) {
    const Job *job = argument;
    const Context *context = job->context;
    const Program *program = context->program;
    bool whole = is_whole(job, index), drafts = !job->scored;
    float *logits = floats_row(job->logits, index), filler = whole ? 0 : -INFINITY;
    for (int i = 0; i < program->first_token; i++) logits[i] = filler;
    for (int i = program->first_token + job->layer->matrix->rows; i < program->vocab; i++) logits[i] = filler;
    Nominee *nominees = memset(nominees_of(job, index), 0, program->ranks * sizeof(Nominee));
    memset(shortlists_of(job, index), 0, program->ranks * sizeof(Shortlist));
    *masses_of(job, index) = (Masses){0};
    if (is_shortlisted(job, index)) offer_shortlist(job, index, worker);
    if (whole || is_shortlisted(job, index)) return;
    nominees[program->rank] =
        sampler_nominate(context->kernels, scaled_logits(job, index), program->vocab, slot_of(job, index),
                         row_of(job, index).position + 1 + drafts, drafts ? NULL : job->scored[index].mask,
                         drafts, worker_memory(context, worker));
    /* The sum over the ranks carries a NaN to all of them. */
    if (!drafts && !all_finite(logits + program->first_token, job->layer->matrix->rows))
        nominees[program->rank].logit = NAN;
}

static bool any_rank_has_no_number(const Job *job, int index) {
    bool found = false;
    for (int rank = 0; rank < job->context->program->ranks; rank++)
        found |= isnan(nominees_of(job, index)[rank].logit);
    return found;
}

static void share_shortlists(Job *job) {
    const Context *context = job->context;
    size_t rows = job->logits.rows;
    reducer_sum(context->reducer, context->work[SHORTLISTS],
                sizeof(Shortlist) / sizeof(float) * rows * context->program->ranks);
    pool_run(context->pool, job->logits.rows, weigh_row, job);
    reducer_sum(context->reducer, context->work[MASSES], sizeof(Masses) / sizeof(float) * rows);
}

static void share_logits(Job *job) {
    const Context *context = job->context;
    int rows = job->logits.rows, whole_rows = 0;
    pool_run(context->pool, rows, offer_row, job);
    for (int first = 0, end; first < rows; first = end + 1) {
        for (end = first; end < rows && is_whole(job, end);) end++;
        reducer_sum(context->reducer, floats_row(job->logits, first), (end - first) * job->logits.stride);
        whole_rows += end - first;
    }
    size_t floats = sizeof(Nominee) / sizeof(float) * rows * context->program->ranks;
    int shortlisted_rows = 0;
    for (int index = 0; index < rows; index++) shortlisted_rows += is_shortlisted(job, index);
    if (shortlisted_rows) share_shortlists(job);
    if (whole_rows + shortlisted_rows < rows) reducer_sum(context->reducer, context->work[NOMINEES], floats);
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
    Floats own = {job->logits.data + context->program->first_token, job->logits.stride, rows};
    /* Rounding the head's inputs would move logprobs almost as much as rounding those of all layers. */
    gemms_run(context, &(CpuGemm){.weights = job->layer->matrix, .x = inputs, .y = own, .precise = true}, 1);
    if (context->reducer) share_logits(job);
}

static void score_row(void *argument, int index, int worker) {
    const Job *job = argument;
    const Context *context = job->context;
    const ScoredRow *scored = &job->scored[index];
    const Slot *slot = slot_of(job, index);
    int vocab = context->program->vocab, next = row_of(job, index).position + 1;
    if (is_shortlisted(job, index)) {
        const Shortlist *list = merged_shortlist(job, index);
        job->scores[scored->score] =
            (TokenLogprob){.token = isnan(list->count) ? NOT_FINITE
                                                       : shortlist_winner(list, masses_of(job, index),
                                                                          slot->sampling.top_p)};
        return;
    }
    if (!is_whole(job, index)) {
        int token = scored->samples
                        ? sampler_elect(nominees_of(job, index), context->program->ranks, slot, next)
                        : slot->history[next];
        job->scores[scored->score] =
            (TokenLogprob){.token = any_rank_has_no_number(job, index) ? NOT_FINITE : token};
        return;
    }
    const float *logits = scaled_logits(job, index);
    if (!all_finite(logits, vocab)) {
        job->scores[scored->score] = (TokenLogprob){.token = NOT_FINITE};
        return;
    }
    int token = scored->samples ? sampler_sample(context->kernels, logits, vocab, slot, next, scored->mask,
                                                 worker_memory(context, worker))
                                : slot->history[next];
    CHECK(token >= 0 && token < vocab);
    TopLogprob *top = job->top + (size_t)scored->score * context->limits.max_top;
    job->scores[scored->score] =
        scored->top < 0 ? (TokenLogprob){.token = token}
                        : sampler_score(context->kernels, logits, vocab, token, scored->top, top);
}

void head_run(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *step,
              const ScoredRow *scored, int count, TokenLogprob *scores, TopLogprob *top) {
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
        !is_whole(job, index)
            ? sampler_elect(nominees_of(job, index), context->program->ranks, slot, row.position + 2)
            : sampler_draft(context->kernels, scaled_logits(job, index), job->layer->matrix->rows, slot,
                            row.position + 2, worker_memory(context, worker));
}

Floats head_draft(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *pass,
                  int cut) {
    Packed common = *layer->matrix;
    common.rows = head_tokens(common.rows, cut);
    common.panels = CEIL_DIV(common.rows, PANEL_ROWS);
    Job job = {.context = context, .layer = &(HeadLayer){layer->op, &common}, .step = pass};
    project(&job, norm, pass->count);
    pool_run(context->pool, pass->count, draft_row, &job);
    return job.logits;
}
