#include "backend/cuda/plan/gemm_op.h"

Gemm describe_gemm(const GemmOp *op) {
    const GpuMatrix *matrix = op->matrix;
    int heads = MAX(matrix->heads, 1);
    Gemm gemm = {.weights = matrix->tiled,
                 .m = op->experts ? op->experts->pairs : op->input.rows,
                 .n = matrix->n,
                 .k = matrix->k,
                 .epilogue = op->epilogue,
                 .scale = op->scale == 0 ? 1 : op->scale,
                 .limit = op->limit,
                 .bias = matrix->bias,
                 .heads = matrix->heads,
                 .x_head_step = op->x_head_step ? op->x_head_step : matrix->k - matrix->padding,
                 .y_head_step = op->y_head_step ? op->y_head_step : matrix->n,
                 .experts = matrix->experts,
                 .expert_step = matrix->expert_step};
    gemm.x_stride = op->input.stride ? op->input.stride : heads * gemm.x_head_step;
    gemm.y_stride = op->epilogue == EPILOGUE_GLU ? gemm.n / 2 : heads * gemm.y_head_step;
    if (op->y_stride) gemm.y_stride = op->y_stride;
    if (op->input.norm.kind != NORM_NONE)
        gemm.norm =
            (InputNorm){.weight = op->input.norm.weight, .eps = op->input.norm.eps, .stride = gemm.x_stride};
    if (op->experts) {
        gemm.run_count = op->experts->run_count;
        gemm.run_rows = op->experts->run_rows;
        gemm.likely_experts = op->experts->likely_experts;
    }
    return gemm;
}

const ExpertRun *bind_expert_runs(Task *task, const ExpertRows *experts) {
    return task_reads(task, view_from(experts->runs, USED_RUNS_BYTES),
                      experts->run_count * sizeof(ExpertRun));
}

Gemm bind_all_but_input(Task *task, Gemm gemm, const GemmOp *op) {
    bool adds = gemm.epilogue == EPILOGUE_ADD;
    CHECK(buffer_type(op->y.id) == (adds || gemm.epilogue == EPILOGUE_F32 ? ELEMENT_F32 : ELEMENT_BF16));
    task->matrices[task->matrices[0] != NULL] = op->matrix;

    int width = gemm.epilogue == EPILOGUE_GLU ? gemm.n / 2 : ROUND_UP(gemm.n, 2);
    size_t results = gemm_extent(gemm.m, gemm.y_stride, gemm.heads, gemm.y_head_step, width);
    gemm.y = (adds || gemm.epilogue == EPILOGUE_GATED ? task_updates : task_writes)(task, op->y, results);
    if (op->experts) {
        gemm.runs = bind_expert_runs(task, op->experts);
        gemm.used_runs = task_reads(task, op->experts->runs, sizeof(int32_t));
        if (op->gathers) gemm.x_rows = task_reads(task, op->experts->tokens, gemm.m);
        task->optional_reads = BUFFER_BIT(op->experts->runs.id) | matrix_buffers(op->matrix);
        task->reads |= matrix_buffers(op->matrix);
    }
    return gemm;
}

Gemm bind_gemm_buffers(Task *task, Gemm gemm, const GemmOp *op) {
    CHECK(buffer_type(op->input.x.id) == (gemm.norm.weight ? ELEMENT_F32 : ELEMENT_BF16));
    const void *x = task_reads(
        task, op->input.x, gemm_extent(op->input.rows, gemm.x_stride, gemm.heads, gemm.x_head_step, gemm.k));
    if (gemm.norm.weight)
        gemm.norm.x = x;
    else
        gemm.x = x;
    return bind_all_but_input(task, gemm, op);
}
