/* Every (row, chosen expert) pair gets a place in a list sorted by expert, so that each expert reads its
 * weights once for all of its rows. */
#include <math.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { ACTIVATED, RESULTS, LOGITS, ROUTING }; /* the work buffers */

typedef struct {
    int expert, place;
    float weight;
} Choice;

typedef struct {
    CpuGemm gemms[MAX_EXPERTS];
    int starts[MAX_EXPERTS + 1];     /* each expert's first place */
    int rows[PASS_ROWS * MAX_TOP_K]; /* by place */
    Choice choices[PASS_ROWS][MAX_TOP_K];
} Routing;

typedef struct {
    const Context *context;
    const Moe *op;
    Routing *routing;
    Floats x, logits, results;
} Job;

MoeLayer moe_plan(Context *context, const Moe *op) {
    CHECK(op->expert_count <= MAX_EXPERTS && op->top_k <= MIN(op->expert_count, MAX_TOP_K));
    MoeLayer layer = {.op = op,
                      .router = weights_add(&context->weights, op->router),
                      .experts = xcalloc(moe_local_experts(op), sizeof(MlpLayer))};
    for (int e = 0; e < moe_local_experts(op); e++) layer.experts[e] = mlp_plan(context, &op->experts[e]);
    if (op->shared) layer.shared = mlp_plan(context, op->shared);
    if (op->shared_gate) layer.shared_gate = weights_add(&context->weights, op->shared_gate);
    need_work(context, ACTIVATED, op->top_k * op->experts->gate.matrix->rows);
    need_work(context, RESULTS, op->top_k * context->program->hidden);
    need_work(context, LOGITS, op->expert_count);
    need_work_bytes(context, ROUTING, sizeof(Routing));
    return layer;
}

void moe_close(MoeLayer *layer) { free(layer->experts); }

static void logits_to_scores(const Kernels *kernels, const Moe *op, float *values) {
    int count = op->expert_count;
    if (op->route == ROUTE_SIGMOID) {
        for (int e = 0; e < count; e++) values[e] = sigmoid(values[e]);
        return;
    }
    float sum = kernels->exp_sum(values, count, kernels->largest(values, count), values);
    for (int e = 0; e < count; e++) values[e] /= sum;
}

static void route_row(void *argument, int r) {
    const Job *job = argument;
    const Moe *op = job->op;
    float *scores = floats_row(job->logits, r), sum = 0;
    Choice *choices = job->routing->choices[r];
    bool taken[MAX_EXPERTS] = {0};
    logits_to_scores(job->context->kernels, op, scores);
    for (int c = 0; c < op->top_k; c++) {
        int best = -1;
        float best_value = 0;
        for (int e = 0; e < op->expert_count; e++) {
            float value = scores[e] + (op->choice_bias ? op->choice_bias[e] : 0);
            if (taken[e] || (best >= 0 && !(value > best_value))) continue;
            best = e;
            best_value = value;
        }
        CHECK(best >= 0);
        taken[best] = true;
        choices[c] = (Choice){.expert = best, .weight = scores[best]};
        sum += scores[best];
    }
    for (int c = 0; c < op->top_k; c++)
        choices[c].weight = choices[c].weight / (op->normalize ? sum + 1e-20F : 1) * op->scale;
}

static void sort_by_expert(const Moe *op, int rows, Routing *routing) {
    int *starts = routing->starts;
    memset(starts, 0, (op->expert_count + 1) * sizeof *starts);
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < op->top_k; c++) starts[routing->choices[r][c].expert]++;
    for (int e = 0; e < op->expert_count; e++) starts[e + 1] += starts[e];
    /* These are the ends now; filling backwards turns them into the starts. */
    for (int r = rows - 1; r >= 0; r--)
        for (Choice *choice = routing->choices[r]; choice < routing->choices[r] + op->top_k; choice++) {
            choice->place = --starts[choice->expert];
            routing->rows[choice->place] = r;
        }
}

static Floats places_of(const Routing *routing, int expert, Floats all) {
    const int *starts = routing->starts + expert;
    return (Floats){floats_row(all, starts[0]), all.stride, starts[1] - starts[0]};
}

static bool experts_get_fp8_inputs(const Context *context, const Moe *op) {
    Fp8Scope scope = context->limits.fp8;
    bool suits = routing_suits_fp8_inputs(context->fp8_rows * op->top_k, op->expert_count);
    for (const Mlp *mlp = op->experts; suits && mlp < op->experts + moe_local_experts(op); mlp++)
        suits = matrix_suits_fp8_inputs(mlp->gate.matrix, scope) &&
                matrix_suits_fp8_inputs(mlp->up.matrix, scope) &&
                matrix_suits_fp8_inputs(mlp->down.matrix, scope);
    return suits;
}

static void run_experts(const Context *context, const MoeLayer *layer, Routing *routing, Floats normed,
                        Floats results) {
    Floats activated = work_floats(context, ACTIVATED, layer->experts->gate->rows, results.rows);
    CpuGemm *gemms = routing->gemms;
    bool no_fp8_inputs = !experts_get_fp8_inputs(context, layer->op);
    int count = 0, first = layer->op->experts_before, end = first + moe_local_experts(layer->op);
    for (int e = first; e < end; e++) {
        if (routing->starts[e] == routing->starts[e + 1]) continue;
        gemms[count] = mlp_activation(&layer->experts[e - first], normed, places_of(routing, e, activated));
        gemms[count].no_fp8_inputs = no_fp8_inputs;
        gemms[count++].picks = routing->rows + routing->starts[e];
    }
    gemms_run(context, gemms, count);
    count = 0;
    for (int e = first; e < end; e++) {
        if (routing->starts[e] == routing->starts[e + 1]) continue;
        gemms[count++] = (CpuGemm){.weights = layer->experts[e - first].down,
                                   .x = places_of(routing, e, activated),
                                   .y = places_of(routing, e, results),
                                   .no_fp8_inputs = no_fp8_inputs};
    }
    gemms_run(context, gemms, count);
}

static void combine_row(void *argument, int r) {
    const Job *job = argument;
    float *restrict x = floats_row(job->x, r);
    for (int c = 0; c < job->op->top_k; c++) {
        Choice choice = job->routing->choices[r][c];
        int held = choice.expert - job->op->experts_before;
        if (held < 0 || held >= moe_local_experts(job->op)) continue;
        const float *result = floats_row(job->results, choice.place);
        for (size_t i = 0; i < job->x.stride; i++) x[i] += choice.weight * result[i];
    }
}

/* The weight goes on the activations, which the down matrix passes on in proportion. */
static void run_gated_shared(const Context *context, const MoeLayer *layer, Floats normed, Floats x) {
    Floats logits = work_floats(context, LOGITS, 1, x.rows);
    Floats activated = work_floats(context, ACTIVATED, layer->shared.gate->rows, x.rows);
    CpuGemm inputs[] = {mlp_activation(&layer->shared, normed, activated),
                        {.weights = layer->shared_gate, .x = normed, .y = logits, .no_fp8_inputs = true}};
    gemms_run(context, inputs, COUNT_OF(inputs));
    for (int r = 0; r < x.rows; r++) {
        float weight = sigmoid(logits.data[r]), *row = floats_row(activated, r);
        for (size_t i = 0; i < activated.stride; i++) row[i] *= weight;
    }
    gemms_run(context, &(CpuGemm){.weights = layer->shared.down, .x = activated, .y = x, .accumulate = true},
              1);
}

void moe_run(const Context *context, const MoeLayer *layer, const Pass *pass) {
    const Moe *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count;
    Floats normed = {pass->normed, hidden, rows};
    Job job = {.context = context,
               .op = op,
               .routing = context->work[ROUTING],
               .x = {pass->x, hidden, rows},
               .logits = work_floats(context, LOGITS, op->expert_count, rows),
               .results = work_floats(context, RESULTS, hidden, rows * op->top_k)};
    gemms_run(context,
              &(CpuGemm){.weights = layer->router, .x = normed, .y = job.logits, .no_fp8_inputs = true}, 1);
    for_each_row(context, rows, op->expert_count * op->top_k, route_row, &job);
    sort_by_expert(op, rows, job.routing);
    run_experts(context, layer, job.routing, normed, job.results);
    for_each_row(context, rows, op->top_k * hidden, combine_row, &job);
    if (op->shared_gate)
        run_gated_shared(context, layer, normed, job.x);
    else if (op->shared)
        mlp_run(context, &layer->shared, pass);
}
