#include "backend/cuda/plan/sampling_tasks.h"

#include "model/shard.h"

/* Some rows of logits, of which this rank has the tokens from first_token to end_token - 1. */
typedef struct {
    View values;
    int rows, stride;
    int first_token, end_token;
} Logits;

static void concat_shards(const Pass *pass, View shards, int shard_stride, const Logits *logits) {
    const Program *program = pass->program;
    Launch launch = launch_for_each(shard_stride, 1024);
    launch.grid.y = logits->rows;
    launch.grid.z = program->ranks;
    Task *task = planner_add(pass->planner, TASK_CONCAT_LOGITS, launch);
    task->concat_logits = (ConcatLogits){.shards = task_reads(task, shards, shards.elements),
                                         .count = logits->rows,
                                         .shard_stride = shard_stride,
                                         .logits = task_writes(task, logits->values, logits->values.elements),
                                         .stride = logits->stride};
    for (int rank = 0; rank <= program->ranks; rank++)
        task->concat_logits.first_tokens[rank] = shard_first_token(program, rank);
}

static View begin_summaries(const Pass *pass, int rows) {
    return planner_buffer(pass->planner, BUFFER_SUMMARIES, rows, VOCAB_SLICES * sizeof(SliceSummary));
}

static int end_of_own_tokens(const Program *program, const GpuMatrix *head) {
    return program->ranks == 1 ? head->n : shard_first_token(program, program->rank + 1);
}

static const BufferSet SAMPLING_RULES =
    BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_SEQUENCES) | BUFFER_BIT(BUFFER_MASKS);

/* The head's GEMM. With `screened` rows it reads the INT8 copy, and the logits that matter are then replaced.
 */
static void add_logits(const Pass *pass, GemmOp gemm, const SampleRow *screened) {
    const GpuPlan *plan = pass->plan;
    if (screened) gemm.matrix = &plan->screen.rounded;
    plan_gemm(pass->planner, gemm);
    if (!screened) return;

    int rows = gemm.input.rows;
    size_t logit_count = (size_t)(rows - 1) * gemm.y_stride + gemm.matrix->n;
    View upper_bounds = planner_buffer(pass->planner, BUFFER_ADJUSTED_LOGITS, rows, gemm.y_stride);
    View lower_bounds = begin_summaries(pass, rows);
    Launch launch = {.grid = {.x = VOCAB_SLICES, .y = rows}, .threads = SUMMARIZE_THREADS};
    Task *task = planner_add(pass->planner, TASK_BOUND_SCORES, launch);
    task->reads = SAMPLING_RULES;
    Screen screen = {.sample_rows = screened,
                     .masks = plan->masks,
                     .slots = plan->slots,
                     .head = plan->screen.head,
                     .scale = gemm.scale,
                     .first_token = pass->program->first_token,
                     .tokens = end_of_own_tokens(pass->program, gemm.matrix) - pass->program->first_token,
                     .x = task_reads(task, gemm.input.x, (size_t)rows * gemm.matrix->k),
                     .logits = (float *)task_reads(task, gemm.y, logit_count),
                     .stride = gemm.y_stride,
                     .upper_bounds = task_writes(task, upper_bounds, upper_bounds.elements),
                     .lower_bounds = task_writes(task, lower_bounds, lower_bounds.elements)};
    task->bound_scores = screen;
    BufferSet touched = task->reads | task->writes;

    task = planner_add(pass->planner, TASK_REFINE_LOGITS, launch);
    task->reads = touched;
    task_updates(task, gemm.y, logit_count);
    task->refine_logits = screen;
}

/* `rows` says which of the residual stream's rows to take. */
static Logits add_head(const Pass *pass, const GpuLayer *head, NormOp rows, bool whole_rows,
                       const SampleRow *screened) {
    Planner *planner = pass->planner;
    const Program *program = pass->program;
    rows.width = program->hidden;
    rows.norm = head->norm;
    rows.out = planner_buffer(planner, BUFFER_NORMED, rows.rows, rows.width);
    plan_norm(planner, rows);

    Logits logits = {.rows = rows.rows, .stride = ROUND_UP(program->vocab, 4)};
    logits.values = planner_buffer(planner, BUFFER_LOGITS, logits.rows, logits.stride);
    GemmOp gemm = {.matrix = &head->table,
                   .input = {.x = rows.out, .rows = rows.rows},
                   .epilogue = EPILOGUE_F32,
                   .scale = head->op->head.scale};
    if (program->ranks == 1 || !whole_rows) {
        logits.first_token = program->first_token;
        logits.end_token = end_of_own_tokens(program, &head->table);
        gemm.y = view_from(logits.values, program->first_token);
        gemm.y_stride = logits.stride;
        add_logits(pass, gemm, screened);
        return logits;
    }
    logits.end_token = program->vocab;
    gemm.y_stride = ROUND_UP(CEIL_DIV(program->vocab, program->ranks), TOKEN_UNIT);
    size_t shard_values = (size_t)logits.rows * gemm.y_stride;
    View shards = planner_buffer(planner, BUFFER_LOGIT_SHARDS, program->ranks, shard_values);
    gemm.y = view_from(shards, program->rank * shard_values);
    add_logits(pass, gemm, screened);
    pass_collective(pass, shards,
                    (Collective){.kind = COLLECTIVE_ALL_GATHER, .count = shard_values * sizeof(float)});
    concat_shards(pass, shards, gemm.y_stride, &logits);
    return logits;
}

/* Only each summary's `best` has a meaning afterwards. */
static void all_reduce_winners(const Pass *pass, View summaries) {
    pass_collective(pass, summaries,
                    (Collective){.kind = COLLECTIVE_MAX_U64, .count = summaries.elements / sizeof(uint64_t)});
}

/* For the first kernel of a sampler, without its summaries. */
static Sampler bind_sampler(Task *task, const Pass *pass, const Logits *logits, View adjusted, int first) {
    const GpuPlan *plan = pass->plan;
    const Limits *limits = &plan->sizes.limits;
    task->reads = SAMPLING_RULES;
    return (Sampler){.sample_rows = pass->batch->sample_rows + first,
                     .count = logits->rows,
                     .logits = task_reads(task, logits->values, logits->values.elements),
                     .stride = logits->stride,
                     .first_token = logits->first_token,
                     .end_token = logits->end_token,
                     .masks = plan->masks,
                     .slots = plan->slots,
                     .appends = !limits->drafts,
                     .adjusted = task_writes(task, adjusted, adjusted.elements),
                     .scores = plan->scores + first,
                     .top = plan->top + (size_t)first * limits->max_top,
                     .max_top = limits->max_top};
}

/* Of each rank. None has more tokens than the first. */
static int shortlist_segments(const Program *program) {
    return CEIL_DIV(shard_first_token(program, 1), SEGMENT_TOKENS);
}

static void add_shortlist_sampler(const Pass *pass, const Logits *logits, int first) {
    Planner *planner = pass->planner;
    const Program *program = pass->program;
    int segments = shortlist_segments(program);
    size_t own = (size_t)logits->rows * segments, all = own * program->ranks;
    View adjusted = planner_buffer(planner, BUFFER_ADJUSTED_LOGITS, logits->rows, logits->stride);
    View lists = planner_buffer(planner, BUFFER_SHORTLISTS, all + logits->rows, sizeof(Shortlist));
    Launch launch = {.grid = {.x = segments, .y = logits->rows}, .threads = SHORTLIST_THREADS};
    Task *task = planner_add(planner, TASK_MAKE_SHORTLISTS, launch);
    ShortlistSampler sampler = {.sampler = bind_sampler(task, pass, logits, adjusted, first),
                                .rank = program->rank,
                                .ranks = program->ranks,
                                .segments = segments,
                                .lists = task_writes(task, lists, lists.elements)};
    sampler.merged = sampler.lists + all;
    task->make_shortlists = sampler;
    BufferSet touched = task->reads | task->writes;
    pass_collective(pass, lists,
                    (Collective){.kind = COLLECTIVE_ALL_GATHER, .count = own * sizeof(Shortlist)});

    View masses = planner_buffer(planner, BUFFER_MASSES, all, sizeof(Masses));
    task = planner_add(planner, TASK_WEIGH_CONTENDERS, launch);
    task->reads = touched;
    task->writes = BUFFER_BIT(lists.id);
    sampler.masses = task_writes(task, masses, masses.elements);
    task->weigh_contenders = sampler;
    pass_collective(pass, masses, (Collective){.kind = COLLECTIVE_ALL_GATHER, .count = own * sizeof(Masses)});

    task = planner_add(planner, TASK_ELECT_CONTENDER,
                       (Launch){.grid.x = logits->rows, .threads = 2 * WARP_THREADS});
    task->reads = touched | BUFFER_BIT(masses.id);
    task->writes = BUFFER_BIT(BUFFER_SEQUENCES) | BUFFER_BIT(BUFFER_RESULTS);
    task->elect_contender = sampler;
}

static void add_sampler(const Pass *pass, const Logits *logits, int first) {
    View adjusted = planner_buffer(pass->planner, BUFFER_ADJUSTED_LOGITS, logits->rows, logits->stride);
    View summaries = begin_summaries(pass, logits->rows);
    Launch launch = {.grid = {.x = VOCAB_SLICES, .y = logits->rows}, .threads = SUMMARIZE_THREADS};
    Task *task = planner_add(pass->planner, TASK_SUMMARIZE_LOGITS, launch);
    Sampler sampler = bind_sampler(task, pass, logits, adjusted, first);
    sampler.summaries = task_writes(task, summaries, summaries.elements);
    task->summarize_logits = sampler;
    BufferSet touched = task->reads | task->writes;
    if (pass->batch->class.sharing == SHARE_WINNERS) all_reduce_winners(pass, summaries);

    task =
        planner_add(pass->planner, TASK_SAMPLE, (Launch){.grid.x = logits->rows, .threads = SAMPLE_THREADS});
    task->reads = touched;
    task->writes = BUFFER_BIT(BUFFER_SEQUENCES) | BUFFER_BIT(BUFFER_RESULTS);
    task->sample = sampler;
}

void plan_sampling(const Pass *pass, const GpuLayer *head) {
    const GpuBatch *batch = pass->batch;
    int at_once = pass->plan->rows_sampled_at_once;
    LogitSharing sharing = batch->class.sharing;
    if (sharing == SHARE_SHORTLISTS &&
        pass->program->ranks * shortlist_segments(pass->program) > MAX_SEGMENTS)
        sharing = SHARE_WHOLE_ROWS;
    for (int first = 0; first < batch->sample_count; first += at_once) {
        NormOp rows = {.x = pass->residual,
                       .rows = MIN(at_once, batch->sample_count - first),
                       .picked = batch->sampled + first};
        pass_enter(pass, PART_HEAD);
        Logits logits = add_head(pass, head, rows, sharing == SHARE_WHOLE_ROWS,
                                 batch->class.screened ? batch->sample_rows + first : NULL);
        pass_enter(pass, PART_SAMPLE);
        (sharing == SHARE_SHORTLISTS ? add_shortlist_sampler : add_sampler)(pass, &logits, first);
    }
}

/* Every kernel for drafts reads the drafters and their slots. */
static Drafting bind_drafting(Task *task, const Pass *pass) {
    const GpuPlan *plan = pass->plan;
    task->reads |= BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_SEQUENCES);
    return (Drafting){.slots = plan->slots,
                      .drafts = plan->sizes.limits.drafts,
                      .rules = plan->sizes.limits.draft_rules,
                      .drafters = pass->batch->drafters,
                      .scores = plan->scores,
                      .out = plan->drafts};
}

static const BufferSet DRAFTS_WRITTEN = BUFFER_BIT(BUFFER_SEQUENCES) | BUFFER_BIT(BUFFER_RESULTS);

View plan_accept_drafts(const Pass *pass) {
    int drafters = pass->batch->further.row_count;
    View last_rows = planner_buffer(pass->planner, BUFFER_LAST_ROWS, drafters, 1);
    Task *task =
        planner_add(pass->planner, TASK_ACCEPT_DRAFTS, (Launch){.grid.x = drafters, .threads = WARP_THREADS});
    task->reads = BUFFER_BIT(BUFFER_RESULTS);
    task->writes = DRAFTS_WRITTEN;
    task->accept_drafts = bind_drafting(task, pass);
    task->accept_drafts.last_rows = task_writes(task, last_rows, drafters);
    return last_rows;
}

void plan_look_up_drafts(const Pass *pass) {
    Task *task = planner_add(pass->planner, TASK_LOOK_UP_DRAFTS,
                             (Launch){.grid.x = pass->batch->further.row_count, .threads = 1024});
    task->writes = DRAFTS_WRITTEN;
    task->look_up_drafts = bind_drafting(task, pass);
}

static void add_draft_sampler(const Pass *pass, const Logits *logits, int first, int index) {
    View summaries = begin_summaries(pass, logits->rows);
    Launch launch = {.grid = {.x = VOCAB_SLICES, .y = logits->rows}, .threads = 1024};
    Task *task = planner_add(pass->planner, TASK_SUMMARIZE_DRAFT_LOGITS, launch);
    task->summarize_draft_logits =
        (DraftSampler){.drafting = bind_drafting(task, pass),
                       .first = first,
                       .index = index,
                       .logits = task_reads(task, logits->values, logits->values.elements),
                       .stride = logits->stride,
                       .first_token = logits->first_token,
                       .end_token = logits->end_token,
                       .summaries = task_writes(task, summaries, summaries.elements)};
    all_reduce_winners(pass, summaries);

    task = planner_add(pass->planner, TASK_SAMPLE_DRAFTS,
                       (Launch){.grid.x = logits->rows, .threads = VOCAB_SLICES});
    task->writes = DRAFTS_WRITTEN | BUFFER_BIT(BUFFER_BATCH);
    task->sample_drafts =
        (DraftSampler){.drafting = bind_drafting(task, pass),
                       .first = first,
                       .index = index,
                       .summaries = (SliceSummary *)task_reads(task, summaries, summaries.elements),
                       .rows = pass->rows->rows,
                       .tiles = pass->rows->tiles,
                       .tiles_each = pass->rows->tile_count / pass->count};
}

void plan_sample_drafts(const Pass *pass, const GpuLayer *head, int index) {
    const Program *program = pass->program;
    int at_once = pass->plan->rows_sampled_at_once;
    for (int first = 0; first < pass->count; first += at_once) {
        NormOp rows = {.x = view_from(pass->residual, (size_t)first * program->hidden),
                       .rows = MIN(at_once, pass->count - first)};
        Logits logits = add_head(pass, head, rows, false, NULL);
        add_draft_sampler(pass, &logits, first, index);
        pass_tap(pass, logits.values,
                 (Tap){.op_index = program->op_count + index,
                       .rows = logits.rows,
                       .width = program->vocab,
                       .stride = logits.stride});
    }
}
