/* The gated delta rule, token by token, so that its bits do not depend on how a prompt is cut.
 *
 * A layer's state in a slot is the convolution's last inputs [taps - 1][channels], oldest first, and then
 * [value_heads][key_dim][value_dim]. Rows that verify drafts leave it alone, and keep their inputs instead.
 * Those that were accepted then run again. */
#include <math.h>

#include "backend/cpu/ops.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { INPUTS, CONVOLVED, GATES, DECAY_INPUTS, GATE_INPUTS }; /* the work buffers */
enum { BLOCK_CHANNELS = 256 };

static const float UNIT_EPS = 1e-6F;
static const float LEAST_LOG_DECAY = -60; /* a smaller decay is 0, which keeps slow subnormal numbers out */

/* Consecutive rows of one slot. */
typedef struct {
    Slot *slot;
    int position;
    Floats inputs; /* the results of qkv, decay and beta */
    int first_row; /* in the other work buffers */
    bool commits;  /* to the slot's state */
} Run;

typedef struct {
    const Context *context;
    const Delta *op;
    const Run *runs;
    Floats convolved;
    Floats gates; /* which the heads' outputs replace; without data if those are not wanted */
} Job;

static int decay_width(const Delta *op) { return op->value_heads * delta_decays_per_head(op); }
static int input_width(const Delta *op) { return delta_channels(op) + decay_width(op) + op->value_heads; }

/* NULL for no matrix. */
static const Packed *plan_down(Context *context, const Matrix *matrix, int buffer) {
    if (!matrix) return NULL;
    need_work(context, buffer, matrix->rows);
    return weights_add(&context->weights, matrix);
}

DeltaLayer delta_plan(Context *context, const Delta *op) {
    DeltaLayer layer = {.op = op, .kept_at = context->slots.kept_width};
    context->slots.kept_width += input_width(op);
    const Matrix *qkv[] = {op->qkv ? op->qkv : op->q, op->k, op->v};
    for (int i = 0; i < QKV_PARTS && qkv[i]; i++) layer.qkv[i] = weights_add(&context->weights, qkv[i]);
    layer.decay_down = plan_down(context, op->decay_down, DECAY_INPUTS);
    layer.gate_down = plan_down(context, op->gate_down, GATE_INPUTS);
    layer.decay = weights_add(&context->weights, op->decay);
    layer.beta = weights_add(&context->weights, op->beta);
    layer.gate = weights_add(&context->weights, op->gate);
    layer.o = weights_add(&context->weights, op->o);
    need_work(context, INPUTS, input_width(op));
    need_work(context, CONVOLVED, delta_channels(op));
    need_work(context, GATES, layer.gate->rows);
    need_worker_bytes(context, sizeof(float) * op->key_dim * op->value_dim);
    return layer;
}

/* After how many of the run's rows its slot's snapshot is due, or 0 if it is not. */
static int rows_to_snapshot(const Run *run) {
    int rows = run->slot->snapshot_position - run->position;
    return run->commits && rows > 0 && rows <= run->inputs.rows ? rows : 0;
}

/* The convolution's input from channel `first` on. A negative row comes before the run. */
static const float *conv_input(const Delta *op, const Run *run, int row, int first) {
    if (row >= 0) return floats_row(run->inputs, row) + first;
    return run->slot->state + op->state_at + (size_t)(op->taps - 1 + row) * delta_channels(op) + first;
}

static void convolve(void *argument, int index, int worker) {
    (void)worker;
    const Job *job = argument;
    const Delta *op = job->op;
    int channels = delta_channels(op), blocks = CEIL_DIV(channels, BLOCK_CHANNELS), kept = op->taps - 1;
    const Run *run = &job->runs[index / blocks];
    int first = index % blocks * BLOCK_CHANNELS, count = MIN(BLOCK_CHANNELS, channels - first);
    float ones[BLOCK_CHANNELS];
    for (int c = 0; c < count; c++) ones[c] = 1;
    for (int r = 0; r < run->inputs.rows; r++) {
        float *restrict sums = floats_row(job->convolved, run->first_row + r) + first;
        memset(sums, 0, count * sizeof *sums);
        for (int tap = 0; tap < op->taps; tap++) {
            const float *x = conv_input(op, run, r - kept + tap, first);
            const float *weights = op->conv + (size_t)tap * channels + first;
            for (int c = 0; c < count; c++) sums[c] += weights[c] * x[c];
        }
        job->context->kernels->swiglu(sums, ones, count);
    }

    /* Each row of the state is replaced by a later one, so going upwards overwrites none that is still
     * needed. */
    int due = rows_to_snapshot(run);
    for (int j = 0; run->commits && j < kept; j++) {
        size_t at = op->state_at + (size_t)j * channels + first;
        if (due)
            slots_write_snapshot(&job->context->slots, run->slot, at,
                                 conv_input(op, run, due - kept + j, first), count);
        memcpy(run->slot->state + at, conv_input(op, run, run->inputs.rows - kept + j, first),
               count * sizeof(float));
    }
}

static void scale_to_length(const float *x, int count, float length, float *out) {
    float factor = length / sqrtf(sum_of_squares(x, count) + UNIT_EPS);
    for (int i = 0; i < count; i++) out[i] = x[i] * factor;
}

static float decay_of(const Delta *op, float rate, float x) {
    float log_decay = op->decay_bound < 0 ? op->decay_bound * sigmoid(rate * x)
                                          : -rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
    return log_decay < LEAST_LOG_DECAY ? 0 : expf(log_decay);
}

/* One for each row of the head's state. */
static void head_decays(const Delta *op, int head, const float *projected, float *decays) {
    int count = delta_decays_per_head(op);
    for (int i = 0, at = head * count; i < count; i++, at++)
        decays[i] = decay_of(op, op->decay_rate[head], projected[at] + op->decay_bias[at]);
    for (int i = count; i < op->key_dim; i++) decays[i] = decays[0];
}

static void step_head(const Job *job, const Run *run, int r, int head, float *state) {
    const Delta *op = job->op;
    const Kernels *kernels = job->context->kernels;
    int keys_width = op->key_heads * op->key_dim, key_head = head / (op->value_heads / op->key_heads);
    const float *convolved = floats_row(job->convolved, run->first_row + r);
    const float *projected = floats_row(run->inputs, r) + delta_channels(op),
                *betas = projected + decay_width(op);
    float q[MAX_HEAD_DIM], k[MAX_HEAD_DIM], decays[MAX_HEAD_DIM], out[MAX_HEAD_DIM];
    head_decays(op, head, projected, decays);
    scale_to_length(convolved + key_head * op->key_dim, op->key_dim, 1 / sqrtf((float)op->key_dim), q);
    scale_to_length(convolved + keys_width + key_head * op->key_dim, op->key_dim, 1, k);
    DeltaToken token = {.q = q,
                        .k = k,
                        .v = convolved + 2 * keys_width + head * op->value_dim,
                        .decays = decays,
                        .beta = sigmoid(betas[head])};
    kernels->delta_rule((Floats){state, op->value_dim, op->key_dim}, &token, out);
    if (!job->gates.data) return;
    norm_apply(&op->o_norm, out, op->value_dim, out);
    float *gates = floats_row(job->gates, run->first_row + r) + head * op->value_dim;
    if (op->sigmoid_gate)
        for (int i = 0; i < op->value_dim; i++) gates[i] = sigmoid(gates[i]) * out[i];
    else
        kernels->swiglu(gates, out, op->value_dim);
}

static void scan_head(void *argument, int index, int worker) {
    const Job *job = argument;
    const Delta *op = job->op;
    const Run *run = &job->runs[index / op->value_heads];
    int head = index % op->value_heads, size = op->key_dim * op->value_dim, due = rows_to_snapshot(run);
    size_t at = op->state_at + (size_t)(op->taps - 1) * delta_channels(op) + (size_t)head * size;
    float *state = run->slot->state + at;
    if (!run->commits) state = memcpy(worker_memory(job->context, worker), state, size * sizeof *state);
    for (int r = 0; r < run->inputs.rows; r++) {
        step_head(job, run, r, head, state);
        if (r + 1 == due) slots_write_snapshot(&job->context->slots, run->slot, at, state, size);
    }
}

static void advance(Job *job, int run_count) {
    Pool *pool = job->context->pool;
    pool_run_ranges(pool, run_count * CEIL_DIV(delta_channels(job->op), BLOCK_CHANNELS), convolve, job);
    pool_run_ranges(pool, run_count * job->op->value_heads, scan_head, job);
}

static Floats kept_inputs(const Context *context, const DeltaLayer *layer, const Slot *slot, int rows) {
    return (Floats){slot->kept_inputs + layer->kept_at, context->slots.kept_width, rows};
}

static int list_runs(const Context *context, const DeltaLayer *layer, const Pass *pass, Floats inputs,
                     Run *runs) {
    int count = 0;
    for (int r = 0; r < pass->count; r++) {
        Slot *slot = &context->slots.slots[pass->rows[r].slot];
        if (!count || runs[count - 1].slot != slot)
            runs[count++] = (Run){
                slot, pass->rows[r].position, {floats_row(inputs, r), inputs.stride, 0}, r, !slot->verifies};
        int own_row = runs[count - 1].inputs.rows++;
        if (slot->verifies)
            memcpy(floats_row(kept_inputs(context, layer, slot, 0), own_row), floats_row(inputs, r),
                   inputs.stride * sizeof(float));
    }
    return count;
}

/* Returns `normed` itself if there is no matrix. */
static Floats project_down(const Context *context, const Packed *matrix, Floats normed, int buffer) {
    if (!matrix) return normed;
    Floats result = work_floats(context, buffer, matrix->rows, normed.rows);
    gemms_run(context, &(CpuGemm){.weights = matrix, .x = normed, .y = result}, 1);
    return result;
}

static void project(const Context *context, const DeltaLayer *layer, Floats normed, Floats inputs,
                    Floats gates) {
    CpuGemm gemms[QKV_PARTS + 3];
    int count = 0, column = 0;
    for (; count < QKV_PARTS && layer->qkv[count]; count++) {
        gemms[count] =
            (CpuGemm){.weights = layer->qkv[count], .x = normed, .y = columns_from(inputs, column)};
        column += layer->qkv[count]->rows;
    }
    gemms[count++] = (CpuGemm){.weights = layer->gate,
                               .x = project_down(context, layer->gate_down, normed, GATE_INPUTS),
                               .y = gates};
    gemms[count++] = (CpuGemm){.weights = layer->decay,
                               .x = project_down(context, layer->decay_down, normed, DECAY_INPUTS),
                               .y = columns_from(inputs, column)};
    gemms[count++] = (CpuGemm){
        .weights = layer->beta, .x = normed, .y = columns_from(inputs, column + layer->decay->rows)};
    gemms_run(context, gemms, count);
}

void delta_run(const Context *context, const DeltaLayer *layer, const Pass *pass) {
    const Delta *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count, channels = delta_channels(op);
    Floats x = {pass->x, hidden, rows}, normed = {pass->normed, hidden, rows};
    Floats inputs = work_floats(context, INPUTS, input_width(op), rows);
    Run runs[PASS_ROWS];
    Job job = {context, op, runs, work_floats(context, CONVOLVED, channels, rows),
               work_floats(context, GATES, layer->gate->rows, rows)};
    project(context, layer, normed, inputs, job.gates);
    advance(&job, list_runs(context, layer, pass, inputs, runs));
    gemms_run(context, &(CpuGemm){.weights = layer->o, .x = job.gates, .y = x, .accumulate = true}, 1);
}

void delta_accept(const Context *context, const DeltaLayer *layer, Slot *slot, int position, int rows) {
    Run run = {slot, position, kept_inputs(context, layer, slot, rows), .commits = true};
    Job job = {context, layer->op, &run,
               .convolved = work_floats(context, CONVOLVED, delta_channels(layer->op), rows)};
    advance(&job, 1);
}
