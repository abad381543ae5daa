#include "backend/cpu/ops.h"
#include "backend/cpu/product.h"
#include "base/memory.h"

enum { GATE, UP }; /* the work buffers */

typedef struct {
    const Kernels *kernels;
    Floats gate, up;
} Job;

MlpLayer mlp_plan(Context *context, const Mlp *op) {
    MlpLayer layer = {.op = op};
    layer.gate = weights_add(&context->weights, op->gate.matrix);
    layer.up = weights_add(&context->weights, op->up.matrix);
    layer.down = weights_add(&context->weights, op->down.matrix);
    need_work(context, GATE, layer.gate->rows);
    need_work(context, UP, layer.up->rows);
    return layer;
}

static void activate_row(void *argument, int r) {
    const Job *job = argument;
    job->kernels->swiglu(floats_row(job->gate, r), floats_row(job->up, r), (int)job->gate.stride);
}

void mlp_activate(const Context *context, Floats gate, Floats up) {
    for_each_row(context, gate.rows, gate.stride, activate_row, &(Job){context->kernels, gate, up});
}

void mlp_run(const Context *context, const MlpLayer *layer, const Pass *pass) {
    const Mlp *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count;
    Floats x = {pass->x, hidden, rows}, normed = {pass->normed, hidden, rows};
    Floats gate = work_floats(context, GATE, layer->gate->rows, rows);
    Floats up = work_floats(context, UP, layer->up->rows, rows);
    Product inputs[] = {{.weights = layer->gate, .bias = op->gate.bias, .x = normed, .y = gate},
                        {.weights = layer->up, .bias = op->up.bias, .x = normed, .y = up}};
    products_run(context, inputs, COUNT_OF(inputs));
    mlp_activate(context, gate, up);
    Product output = {.weights = layer->down, .bias = op->down.bias, .x = gate, .y = x, .accumulate = true};
    products_run(context, &output, 1);
}
