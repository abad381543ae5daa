#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "base/memory.h"

enum { ACTIVATED }; /* the work buffer */

MlpLayer mlp_plan(Context *context, const Mlp *op) {
    MlpLayer layer = {.op = op};
    layer.gate = weights_add(&context->weights, op->gate.matrix);
    layer.up = weights_add(&context->weights, op->up.matrix);
    layer.down = weights_add(&context->weights, op->down.matrix);
    need_work(context, ACTIVATED, layer.gate->rows);
    return layer;
}

CpuGemm mlp_activation(const MlpLayer *layer, Floats x, Floats y) {
    const Mlp *op = layer->op;
    return (CpuGemm){.weights = layer->gate,
                     .bias = op->gate.bias,
                     .up = layer->up,
                     .up_bias = op->up.bias,
                     .limit = op->limit,
                     .x = x,
                     .y = y};
}

void mlp_run(const Context *context, const MlpLayer *layer, const Pass *pass) {
    const Mlp *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count;
    Floats x = {pass->x, hidden, rows}, normed = {pass->normed, hidden, rows};
    Floats activated = work_floats(context, ACTIVATED, layer->gate->rows, rows);
    CpuGemm input = mlp_activation(layer, normed, activated);
    gemms_run(context, &input, 1);
    CpuGemm output = {
        .weights = layer->down, .bias = op->down.bias, .x = activated, .y = x, .accumulate = true};
    gemms_run(context, &output, 1);
}
