#include "backend/step_time.h"

#include <math.h>

#include "base/memory.h"

/* Fitted to GLM-4.7-Flash and Command A on an H100. An operation's latency grows by the first with each
 * doubling of its rows, and attention reaches the second share of the matrices' rate of arithmetic. */
static const double LATENCY_GROWTH = 0.26;
static const double ATTENTION_EFFICIENCY = 0.7;

/* A row decays each value of a recurrent state, recalls from it, updates it and reads it out. */
enum { STATE_MULTIPLY_ADDS = 4 };

static double overlapped(double reading, double arithmetic) {
    return sqrt(reading * reading + arithmetic * arithmetic);
}

static ReadTime read_time(const DeviceSpeed *speed, double bytes, double multiply_adds) {
    return (ReadTime){bytes / speed->bytes_per_second, multiply_adds / speed->multiply_adds_per_second};
}

static void add_attention(PassTime *pass, const Program *program, const Op *op, const DeviceSpeed *speed) {
    int group = (op->kind == OP_GQA ? op->gqa.cache : op->mla.cache).group;
    int multiply_adds = op->kind == OP_GQA ? op->gqa.heads * 2 * op->gqa.head_dim
                                           : op->mla.heads * (2 * op->mla.latent_dim + op->mla.rope.dims);
    pass->layers[group]++;
    const Indexer *indexer = op->kind == OP_MLA ? op->mla.indexer : NULL;
    pass->windows[group] = indexer ? indexer->top_blocks * indexer->block_tokens : program->windows[group];
    double held = 1.0 / share_ranks(program->cache_share);
    pass->record = read_time(speed, held * program->cache_width * speed->cache_value_bytes,
                             held * multiply_adds / ATTENTION_EFFICIENCY);
    if (!indexer) return;
    double values = (double)indexer->dim / indexer->block_tokens;
    ReadTime key =
        read_time(speed, values * speed->cache_value_bytes, indexer->heads * values / ATTENTION_EFFICIENCY);
    pass->index_records =
        overlapped(key.reading, key.row) / overlapped(pass->record.reading, pass->record.row);
}

static PassTime pass_time_of(const Program *program, const Op *ops, int count, const DeviceSpeed *speed) {
    PassTime pass = {.latency = count * speed->op_seconds};
    WeightSizes sizes = program_weight_sizes(ops, count);
    for (const Op *op = ops; op < ops + count; op++) {
        if (op->kind == OP_GQA || op->kind == OP_MLA) add_attention(&pass, program, op, speed);
        if (op->kind == OP_MOE) pass.expert_share = (double)op->moe.top_k / op->moe.expert_count;
        if (!op->reduces) continue;
        pass.latency += speed->op_seconds;
        pass.link_row += 4.0 * program->hidden / speed->link_bytes_per_second; /* 16 bits, there and back */
    }
    pass.dense = read_time(speed, (double)sizes.dense_bytes, (double)sizes.dense_weights);
    pass.experts =
        read_time(speed, (double)sizes.routed_bytes, (double)sizes.routed_weights * pass.expert_share);
    return pass;
}

StepTime step_time_of(const Program *program, const DeviceSpeed *speed) {
    StepTime time = {.model = pass_time_of(program, program->ops, program->op_count, speed)};
    double values = (double)program->state_values;
    time.model.state = (ReadTime){values * sizeof(float) / speed->bytes_per_second,
                                  values * STATE_MULTIPLY_ADDS / speed->fp32_multiply_adds_per_second};
    if (!program->draft_op_count) return time;
    time.mtp = pass_time_of(program, program->draft_ops, program->draft_op_count, speed);
    WeightSizes head = program_weight_sizes(program->draft_ops + program->draft_op_count - 1, 1);
    if (program->ranks <= 1)
        time.mtp_head = read_time(speed, (double)head.dense_bytes, (double)head.dense_weights);
    return time;
}

/* Published traces of two models missed 16% and 39%, with room for 37% and 11%. This gives 15% and 45%. */
double fetch_miss_rate(const FetchTime *fetch) {
    double gap = 1 - sqrt(fetch->held_share);
    return gap * gap;
}

/* The more of the experts a step chooses, the less recency helps. */
static double fetch_seconds(const PassTime *pass, double chosen) {
    double least = fetch_miss_rate(&pass->fetch), most = 1 - pass->fetch.held_share;
    return chosen * pass->fetch.seconds * (least + (most - least) * (chosen - pass->expert_share));
}

double fetch_stream_seconds(const FetchTime *fetch) { return (1 - fetch->held_share) * fetch->seconds; }

double pass_rows_per_stream(const PassTime *pass) {
    if (pass->fetch.seconds == 0) return 0;
    return fetch_stream_seconds(&pass->fetch) / (pass->dense.row + pass->experts.row);
}

/* Rows choose their experts independently. */
double pass_matrix_seconds(const PassTime *pass, double rows) {
    double chosen = 1 - pow(1 - pass->expert_share, rows);
    return pass->latency * (1 + LATENCY_GROWTH * log2(rows)) + rows * pass->link_row +
           overlapped(pass->dense.reading, rows * pass->dense.row) +
           overlapped(chosen * pass->experts.reading, rows * pass->experts.row) + fetch_seconds(pass, chosen);
}

double pass_records(const PassTime *pass, int context) {
    double records = 0;
    for (int group = 0; group < MAX_CACHE_GROUPS; group++) {
        int window = pass->windows[group];
        double visible = window && context > window ? window + pass->index_records * context : context;
        records += pass->layers[group] * visible;
    }
    return records;
}

/* Here the two overlap better: this is their 4-norm. */
static double record_seconds(const PassTime *pass, double rows) {
    double reading = (pass->index_records > 0 ? rows : 1) * pass->record.reading,
           arithmetic = rows * pass->record.row;
    return sqrt(overlapped(reading * reading, arithmetic * arithmetic));
}

/* One row reads the state and writes it. With drafts it is read once more, to run the accepted rows again. */
static double state_seconds(const PassTime *pass, double rows) {
    double replays = MIN(rows - 1, 1);
    return overlapped((2 + replays) * pass->state.reading, (1 + replays) * rows * pass->state.row);
}

double pass_sequence_seconds(const PassTime *pass, double records, double rows) {
    return records * record_seconds(pass, rows) + state_seconds(pass, rows);
}

double pass_seconds(const PassTime *pass, int entries, double records) {
    return pass_matrix_seconds(pass, entries) + records * record_seconds(pass, 1) +
           entries * state_seconds(pass, 1);
}

double step_cut_seconds(const StepTime *time, int entries, int cut) {
    ReadTime whole = time->mtp.dense, head = time->mtp_head;
    double saved = 1 - 1.0 / (1 << cut);
    return overlapped(whole.reading, entries * whole.row) -
           overlapped(whole.reading - saved * head.reading, entries * (whole.row - saved * head.row));
}

double step_launched_seconds(const StepTime *time, double seconds, int entries, int drafts, int depth) {
    bool has_graph =
        entries <= time->graph_entries && depth <= time->graph_depth && drafts == entries * depth;
    return has_graph || !drafts ? seconds : MAX(seconds + time->ungraphed_extra, time->ungraphed_least);
}
