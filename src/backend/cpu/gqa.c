#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { QUERIES, KEYS, VALUES, ATTENDED, GATES }; /* the work buffers */

typedef struct {
    const Context *context;
    const GqaLayer *layer;
    const Pass *pass;
    Floats q, k, v, attended, gates;
} Job;

GqaLayer gqa_plan(Context *context, const Gqa *op) {
    GqaLayer layer = {.op = op,
                      .attention = {.cache = op->cache,
                                    .heads = op->heads,
                                    .kv_heads = op->kv_heads,
                                    .key_dim = op->head_dim,
                                    .value_dim = op->head_dim,
                                    .value_plane = op->kv_heads,
                                    .score_scale = op->score_scale,
                                    .k_scale = op->k_scale,
                                    .v_scale = op->v_scale}};
    layer.q = weights_add(&context->weights, op->q.matrix);
    layer.k = weights_add(&context->weights, op->k.matrix);
    layer.v = weights_add(&context->weights, op->v.matrix);
    layer.o = weights_add(&context->weights, op->o.matrix);
    need_work(context, QUERIES, layer.q->rows);
    need_work(context, KEYS, layer.k->rows);
    need_work(context, VALUES, layer.v->rows);
    need_work(context, ATTENDED, layer.q->rows);
    if (op->gate.matrix) {
        layer.gate = weights_add(&context->weights, op->gate.matrix);
        need_work(context, GATES, layer.gate->rows);
    }
    attention_plan(context, &layer.attention);
    return layer;
}

static void rotate_and_store(void *argument, int r) {
    const Job *job = argument;
    const Gqa *op = job->layer->op;
    const Attention *attention = &job->layer->attention;
    Row row = job->pass->rows[r];
    Turns turns;
    rope_turns(&op->rope, row.position, &turns);
    for (int h = 0; h < op->heads; h++) {
        float *q = floats_row(job->q, r) + h * op->head_dim;
        norm_apply(&op->q_norm, q, op->head_dim, q);
        rope_apply(&op->rope, &turns, q);
        attention_transform(job->context, q, op->head_dim);
    }
    for (int h = 0; h < op->kv_heads; h++) {
        float *k = floats_row(job->k, r) + h * op->head_dim, *v = floats_row(job->v, r) + h * op->head_dim;
        norm_apply(&op->k_norm, k, op->head_dim, k);
        rope_apply(&op->rope, &turns, k);
        attention_transform(job->context, k, op->head_dim);
        attention_store(job->context, attention, row, h, k);
        attention_store(job->context, attention, row, attention->value_plane + h, v);
    }
}

static void gate_row(void *argument, int r) {
    const Job *job = argument;
    float *attended = floats_row(job->attended, r);
    const float *gates = floats_row(job->gates, r);
    for (size_t i = 0; i < job->gates.stride; i++) attended[i] *= sigmoid(gates[i]);
}

static void apply_gate(Job *job, Floats normed) {
    const GqaLayer *layer = job->layer;
    job->gates = work_floats(job->context, GATES, layer->gate->rows, normed.rows);
    gemms_run(job->context,
              &(CpuGemm){.weights = layer->gate, .bias = layer->op->gate.bias, .x = normed, .y = job->gates},
              1);
    for_each_row(job->context, normed.rows, job->gates.stride, gate_row, job);
}

void gqa_run(const Context *context, const GqaLayer *layer, const Pass *pass) {
    const Gqa *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count;
    Floats x = {pass->x, hidden, rows}, normed = {pass->normed, hidden, rows};
    Floats attended = work_floats(context, ATTENDED, layer->q->rows, rows);
    Job job = {.context = context,
               .layer = layer,
               .pass = pass,
               .attended = attended,
               .q = work_floats(context, QUERIES, layer->q->rows, rows),
               .k = work_floats(context, KEYS, layer->k->rows, rows),
               .v = work_floats(context, VALUES, layer->v->rows, rows)};
    CpuGemm inputs[] = {{.weights = layer->q, .bias = op->q.bias, .x = normed, .y = job.q},
                        {.weights = layer->k, .bias = op->k.bias, .x = normed, .y = job.k},
                        {.weights = layer->v, .bias = op->v.bias, .x = normed, .y = job.v}};
    gemms_run(context, inputs, COUNT_OF(inputs));
    for_each_row(context, rows, job.q.stride + 2 * job.k.stride, rotate_and_store, &job);
    if (pass->only_stores) return;
    attention_run(context, &layer->attention, pass, job.q, attended);
    if (layer->gate) apply_gate(&job, normed);
    CpuGemm output = {.weights = layer->o, .bias = op->o.bias, .x = attended, .y = x, .accumulate = true};
    gemms_run(context, &output, 1);
}
