/* A task is some panels times up to TASK_ROWS inputs. Each thread gathers and prepares the inputs for itself,
 * which spares a barrier and leaves them in its own cache, and keeps them while its tasks share them. */
#include "backend/cpu/gemm.h"

#include "base/memory.h"

enum {
    TASK_ROWS = 48,
    TASKS_PER_THREAD = 4,
    LEAST_TASK_WEIGHTS = 1 << 15,
    MOST_TASK_WEIGHTS = 1 << 21,
};

/* Whose inputs are prepared. */
typedef struct {
    uint64_t run;
    const CpuGemm *gemm;
    const Matrix *matrix;
    int first;
    bool remainder, fp8;
} Held;

/* A thread's scratch memory. Of each pair, the second is for a GEMM's `up` or remainder. */
typedef struct {
    uint64_t runs; /* so far; counted in the first thread's only */
    Held held[2];
    _Alignas(64) float sums[2][TASK_ROWS][PANEL_ROWS];
    uint8_t inputs[]; /* a row of floats, then [2][TASK_ROWS][input_bytes] */
} ThreadScratch;

typedef struct {
    const Context *context;
    const CpuGemm *gemms;
    int count;
    uint64_t run;
} Job;

typedef struct {
    const Job *job;
    ThreadScratch *local;
    const CpuGemm *gemm;
    int first, rows;
} Task;

static size_t thread_scratch_bytes(const Context *context) {
    return sizeof(ThreadScratch) + (1 + 2 * TASK_ROWS) * input_bytes(context->weights.widest);
}

static ThreadScratch *thread_scratch(const Context *context, int worker) {
    return (ThreadScratch *)((uint8_t *)context->work[GEMM_BUFFER] + worker * thread_scratch_bytes(context));
}

void gemms_plan(Context *context) {
    need_work_bytes(context, GEMM_BUFFER, pool_threads(context->pool) * thread_scratch_bytes(context));
}

static bool same_inputs(const Held *a, const Held *b) {
    if (a->run != b->run || a->first != b->first || a->remainder != b->remainder || a->fp8 != b->fp8)
        return false;
    const CpuGemm *left = a->gemm, *right = b->gemm;
    return left->x.data == right->x.data && left->x.stride == right->x.stride &&
           left->picks == right->picks && left->y.rows == right->y.rows &&
           a->matrix->cols == b->matrix->cols && a->matrix->order == b->matrix->order &&
           a->matrix->format.code == b->matrix->format.code;
}

static bool gets_fp8_inputs(const Context *context, const CpuGemm *gemm, const Matrix *matrix) {
    return context->fp8_rows && !gemm->no_fp8_inputs && matrix_suits_fp8_inputs(matrix, context->limits.fp8);
}

static const Kernels *kernels_for(const Task *task, const Matrix *matrix) {
    const Context *context = task->job->context;
    bool rounds =
        gets_fp8_inputs(context, task->gemm, matrix) && fp8_inputs_round_weights(matrix->format.code);
    return rounds ? &FP8_WEIGHT_KERNELS : context->kernels;
}

/* The task's inputs in the form that `matrix` needs. Side 1 shares those of side 0 if it can. */
static const uint8_t *prepared_inputs(const Task *task, const Matrix *matrix, int side) {
    const Context *context = task->job->context;
    const CpuGemm *gemm = task->gemm;
    ThreadScratch *local = task->local;
    const Kernels *kernels = kernels_for(task, matrix);
    bool fp8 = gets_fp8_inputs(context, gemm, matrix);
    Held wanted = {task->job->run, gemm, matrix, task->first, side == 1 && gemm->precise, fp8};
    if (same_inputs(&local->held[0], &wanted)) side = 0;
    uint8_t *inputs = local->inputs + (1 + side * TASK_ROWS) * input_bytes(context->weights.widest);
    if (same_inputs(&local->held[side], &wanted)) return inputs;
    local->held[side] = wanted;
    float *changed = (float *)local->inputs;
    for (int r = 0, row = task->first; r < task->rows; r++, row++) {
        const float *x = floats_row(gemm->x, gemm->picks ? gemm->picks[row] : row);
        if (matrix->order) {
            for (int k = 0; k < matrix->cols; k++) changed[k] = x[matrix->order[k]];
            x = changed;
        }
        if (fp8) {
            round_to_fp8_input(x, matrix->cols, changed);
            x = changed;
        }
        if (wanted.remainder) {
            kernels->remainder(x, matrix->cols, changed);
            x = changed;
        }
        kernels->prepare(matrix, x, inputs + r * input_bytes(matrix->cols));
    }
    return inputs;
}

static inline void deliver_row(const CpuGemm *gemm, int count, const float *restrict sums,
                               float *restrict y) {
    if (gemm->accumulate)
        for (int n = 0; n < count; n++) y[n] += sums[n];
    else
        memcpy(y, sums, count * sizeof *y);
}

static void deliver(const Task *task, int panel, float sums[][PANEL_ROWS]) {
    const CpuGemm *gemm = task->gemm;
    int column = panel * PANEL_ROWS, left = gemm->weights->rows - column;
    for (int r = 0; r < task->rows; r++) {
        float *y = floats_row(gemm->y, task->first + r) + column;
        if (left >= PANEL_ROWS)
            deliver_row(gemm, PANEL_ROWS, sums[r], y); /* a constant, which unrolls the loops */
        else
            deliver_row(gemm, left, sums[r], y);
    }
}

static void multiply_panel(const Task *task, const Packed *weights, const float *bias, int panel,
                           const uint8_t *inputs, float sums[][PANEL_ROWS]) {
    kernels_for(task, weights->matrix)->multiply(weights, panel, inputs, task->rows, sums);
    int column = panel * PANEL_ROWS, count = MIN(PANEL_ROWS, weights->rows - column);
    for (int r = 0; bias && r < task->rows; r++)
        for (int n = 0; n < count; n++) sums[r][n] += bias[column + n];
}

/* A NaN stays one. */
static void clamp(float *restrict gates, float *restrict ups, int count, float limit) {
    for (int i = 0; i < count; i++) {
        gates[i] = gates[i] > limit ? limit : gates[i];
        ups[i] = ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i];
    }
}

static void combine(const Task *task, float *restrict sums, float *restrict seconds) {
    int count = task->rows * PANEL_ROWS;
    if (task->gemm->limit > 0) clamp(sums, seconds, count, task->gemm->limit);
    if (task->gemm->up)
        task->job->context->kernels->swiglu(sums, seconds, count);
    else
        for (int i = 0; i < count; i++) sums[i] += seconds[i];
}

static const CpuGemm *gemm_of_task(const Job *job, int task) {
    int low = 0, high = job->count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (job->gemms[middle].first_task <= task)
            low = middle;
        else
            high = middle - 1;
    }
    return &job->gemms[low];
}

static int panel_ranges(const CpuGemm *gemm) {
    return CEIL_DIV(gemm->weights->panels, gemm->panels_per_task);
}

/* The weights of a GEMM's second pass over each panel, or NULL. */
static const Packed *second_weights(const Kernels *kernels, const CpuGemm *gemm) {
    if (!gemm->precise) return gemm->up;
    return kernels->remainder && takes_8_bit_inputs(gemm->weights->matrix->format.code) ? gemm->weights
                                                                                        : NULL;
}

static void run_task(void *argument, int index, int worker) {
    const Job *job = argument;
    const CpuGemm *gemm = gemm_of_task(job, index);
    int ranges = panel_ranges(gemm), own = index - gemm->first_task;
    Task task = {job, thread_scratch(job->context, worker), gemm, .first = own / ranges * TASK_ROWS};
    task.rows = MIN(TASK_ROWS, gemm->y.rows - task.first);
    const uint8_t *inputs = prepared_inputs(&task, gemm->weights->matrix, 0);
    const Packed *second = second_weights(kernels_for(&task, gemm->weights->matrix), gemm);
    const uint8_t *second_inputs = second ? prepared_inputs(&task, second->matrix, 1) : NULL;
    float(*sums)[PANEL_ROWS] = task.local->sums[0], (*seconds)[PANEL_ROWS] = task.local->sums[1];
    int first_panel = own % ranges * gemm->panels_per_task;
    int end = MIN(first_panel + gemm->panels_per_task, gemm->weights->panels);
    for (int panel = first_panel; panel < end; panel++) {
        /* The results go to a line in each of many rows, which no hardware prefetcher follows. */
        for (int r = 0; r < task.rows; r++)
            __builtin_prefetch(floats_row(gemm->y, task.first + r) + panel * PANEL_ROWS, 1, 2);
        multiply_panel(&task, gemm->weights, gemm->bias, panel, inputs, sums);
        if (second) {
            multiply_panel(&task, second, gemm->up_bias, panel, second_inputs, seconds);
            combine(&task, sums[0], seconds[0]);
        }
        deliver(&task, panel, sums);
    }
}

static size_t panel_weights(const CpuGemm *gemm) {
    return (size_t)PANEL_ROWS * gemm->weights->matrix->cols * (gemm->up ? 2 : 1);
}

void gemms_run(const Context *context, CpuGemm *gemms, int count) {
    int threads = pool_threads(context->pool), tasks = 0;
    size_t total = 0;
    for (const CpuGemm *gemm = gemms; gemm < gemms + count; gemm++)
        total += panel_weights(gemm) * gemm->weights->panels * CEIL_DIV(gemm->y.rows, TASK_ROWS);
    size_t share = MIN(MAX(total / (threads * TASKS_PER_THREAD), LEAST_TASK_WEIGHTS), MOST_TASK_WEIGHTS);
    for (CpuGemm *gemm = gemms; gemm < gemms + count; gemm++) {
        gemm->first_task = tasks;
        gemm->panels_per_task = (int)CEIL_DIV(share, panel_weights(gemm));
        tasks += panel_ranges(gemm) * CEIL_DIV(gemm->y.rows, TASK_ROWS);
    }
    pool_run_ranges(context->pool, tasks, run_task,
                    &(Job){context, gemms, count, ++thread_scratch(context, 0)->runs});
}
