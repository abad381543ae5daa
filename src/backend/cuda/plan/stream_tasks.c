#include "backend/cuda/plan/stream_tasks.h"

/* Each block loads its part of the matrix and finds its rows' mixing, so it takes many rows once there are
 * enough blocks. */
static int rows_of_a_block(const Pass *pass, int slices) {
    enum { ROWS_AT_ONCE = 8, BLOCKS_PER_SM = 4 };
    int groups = CEIL_DIV(BLOCKS_PER_SM * pass->planner->gpu->sms, slices);
    return MIN(UPDATE_MAX_ROWS, ROUND_UP(CEIL_DIV(pass->count, groups), ROWS_AT_ONCE));
}

/* Returns the sums for the next mixer, if there is one. */
static View add_update(Pass *pass, const GpuMixer *next) {
    Planner *planner = pass->planner;
    PassStreams *streams = &pass->streams;
    int hidden = pass->program->hidden;
    int slices = CEIL_DIV(hidden, UPDATE_COLS);
    UpdateStreams update = {.count = pass->count,
                            .stream_count = program_streams(pass->program),
                            .hidden = hidden,
                            .block_rows = rows_of_a_block(pass, slices),
                            .pending = pass->pending.add,
                            .change = streams->open ? STREAMS_MIX : STREAMS_KEEP};
    if (!streams->values.elements) {
        update.change = STREAMS_START;
        streams->values =
            planner_buffer(planner, BUFFER_STREAMS, pass->count, (size_t)update.stream_count * hidden);
    }
    View sums = {0};
    if (next) sums = planner_buffer(planner, BUFFER_MIXER_SUMS, pass->count, (size_t)slices * MIXER_ENTRIES);

    Task *task = planner_add(planner, TASK_UPDATE_STREAMS,
                             (Launch){.grid = {.x = slices, .y = CEIL_DIV(pass->count, update.block_rows)},
                                      .threads = UPDATE_WARPS * WARP_THREADS});
    task->reads = pass->pending.buffers;
    update.x = task_updates(task, pass->residual, pass->residual.elements);
    update.streams = task_writes(task, streams->values, streams->values.elements);
    if (update.change != STREAMS_START) task_reads_early(task, streams->values, streams->values.elements);
    if (streams->open) {
        update.logits = task_reads_early(task, streams->logits, streams->logits.elements);
        update.rounds = streams->open->rounds;
        update.eps = streams->open->eps;
    }
    if (next) {
        task->matrices[0] = &next->matrix;
        update.matrix = next->matrix.tiled;
        update.sums = task_writes(task, sums, sums.elements);
    }
    task->update_streams = update;
    pass->pending = (Pending){0};
    streams->open = next ? &next->rest : NULL;
    return sums;
}

void plan_streams_input(Pass *pass, const GpuLayer *layer) {
    Planner *planner = pass->planner;
    PassStreams *streams = &pass->streams;
    int hidden = pass->program->hidden;
    Part part = planner->part;
    pass_enter(pass, PART_STREAMS);
    View sums = add_update(pass, &layer->mixer);

    streams->logits = planner_buffer(planner, BUFFER_MIXER_LOGITS, pass->count, MIXER_ENTRIES);
    pass->normed = planner_buffer(planner, BUFFER_NORMED, pass->count, hidden);
    Task *task = planner_add(planner, TASK_READ_STREAMS,
                             (Launch){.grid.x = pass->count, .threads = ROUND_UP(hidden / 8, WARP_THREADS)});
    task->read_streams = (ReadStreams){.streams = task_reads(task, streams->values, streams->values.elements),
                                       .sums = task_reads(task, sums, sums.elements),
                                       .hidden = hidden,
                                       .mixer = layer->mixer.rest,
                                       .norm = layer->norm,
                                       .logits = task_writes(task, streams->logits, streams->logits.elements),
                                       .out = task_writes(task, pass->normed, pass->normed.elements)};
    pass_enter(pass, part);
}

void plan_streams_mean(Pass *pass) { add_update(pass, NULL); }
