/* A task is some panels times up to TASK_ROWS inputs. Each thread gathers and prepares the inputs for itself,
 * which spares a barrier and leaves them in its own cache, and keeps them while its tasks share them. */
#include "backend/cpu/product.h"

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
    const Product *product;
    const Matrix *matrix;
    int first;
    bool remainder;
} Held;

/* A thread's scratch memory. Of each pair, the second is for a product's `up` or remainder. */
typedef struct {
    uint64_t runs; /* so far; counted in the first desk only */
    Held held[2];
    _Alignas(64) float sums[2][TASK_ROWS][PANEL_ROWS];
    uint8_t inputs[]; /* a row of floats, then [2][TASK_ROWS][input_bytes] */
} Desk;

typedef struct {
    const Context *context;
    const Product *products;
    int count;
    uint64_t run;
} Job;

typedef struct {
    const Job *job;
    Desk *desk;
    const Product *product;
    int first, rows;
} Task;

static size_t desk_bytes(const Context *context) {
    return sizeof(Desk) + (1 + 2 * TASK_ROWS) * input_bytes(context->weights.widest);
}

static Desk *desk_of(const Context *context, int worker) {
    return (Desk *)((uint8_t *)context->work[PRODUCT_BUFFER] + worker * desk_bytes(context));
}

void products_plan(Context *context) {
    need_work_bytes(context, PRODUCT_BUFFER, pool_threads(context->pool) * desk_bytes(context));
}

static bool same_inputs(const Held *a, const Held *b) {
    if (a->run != b->run || a->first != b->first || a->remainder != b->remainder) return false;
    const Product *left = a->product, *right = b->product;
    return left->x.data == right->x.data && left->x.stride == right->x.stride &&
           left->picks == right->picks && left->y.rows == right->y.rows &&
           a->matrix->cols == b->matrix->cols && a->matrix->order == b->matrix->order &&
           a->matrix->format.code == b->matrix->format.code;
}

/* The task's inputs in the form that `matrix` needs. Side 1 shares those of side 0 if it can. */
static const uint8_t *prepared_inputs(const Task *task, const Matrix *matrix, int side) {
    const Context *context = task->job->context;
    const Product *product = task->product;
    Desk *desk = task->desk;
    Held wanted = {task->job->run, product, matrix, task->first, side == 1 && product->precise};
    if (same_inputs(&desk->held[0], &wanted)) side = 0;
    uint8_t *inputs = desk->inputs + (1 + side * TASK_ROWS) * input_bytes(context->weights.widest);
    if (same_inputs(&desk->held[side], &wanted)) return inputs;
    desk->held[side] = wanted;
    float *changed = (float *)desk->inputs;
    for (int r = 0, row = task->first; r < task->rows; r++, row++) {
        const float *x = floats_row(product->x, product->picks ? product->picks[row] : row);
        if (matrix->order) {
            for (int k = 0; k < matrix->cols; k++) changed[k] = x[matrix->order[k]];
            x = changed;
        }
        if (wanted.remainder) {
            context->kernels->remainder(x, matrix->cols, changed);
            x = changed;
        }
        context->kernels->prepare(matrix, x, inputs + r * input_bytes(matrix->cols));
    }
    return inputs;
}

static inline void deliver_row(const Product *product, int count, const float *restrict sums,
                               float *restrict y) {
    if (product->accumulate)
        for (int n = 0; n < count; n++) y[n] += sums[n];
    else
        memcpy(y, sums, count * sizeof *y);
}

static void deliver(const Task *task, int panel, float sums[][PANEL_ROWS]) {
    const Product *product = task->product;
    int column = panel * PANEL_ROWS, left = product->weights->rows - column;
    for (int r = 0; r < task->rows; r++) {
        float *y = floats_row(product->y, task->first + r) + column;
        if (left >= PANEL_ROWS)
            deliver_row(product, PANEL_ROWS, sums[r], y); /* a constant, which unrolls the loops */
        else
            deliver_row(product, left, sums[r], y);
    }
}

static void multiply_panel(const Task *task, const Packed *weights, const float *bias, int panel,
                           const uint8_t *inputs, float sums[][PANEL_ROWS]) {
    task->job->context->kernels->multiply(weights, panel, inputs, task->rows, sums);
    int column = panel * PANEL_ROWS, count = MIN(PANEL_ROWS, weights->rows - column);
    for (int r = 0; bias && r < task->rows; r++)
        for (int n = 0; n < count; n++) sums[r][n] += bias[column + n];
}

static void combine(const Task *task, float *restrict sums, const float *restrict seconds) {
    int count = task->rows * PANEL_ROWS;
    if (task->product->up)
        task->job->context->kernels->swiglu(sums, seconds, count);
    else
        for (int i = 0; i < count; i++) sums[i] += seconds[i];
}

static const Product *product_of_task(const Job *job, int task) {
    int low = 0, high = job->count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (job->products[middle].first_task <= task)
            low = middle;
        else
            high = middle - 1;
    }
    return &job->products[low];
}

static int panel_ranges(const Product *product) {
    return CEIL_DIV(product->weights->panels, product->panels_per_task);
}

/* The weights of a product's second pass over each panel, or NULL. */
static const Packed *second_weights(const Kernels *kernels, const Product *product) {
    if (!product->precise) return product->up;
    return kernels->remainder && code_is_integer(product->weights->matrix->format.code) ? product->weights
                                                                                        : NULL;
}

static void run_task(void *argument, int index, int worker) {
    const Job *job = argument;
    const Product *product = product_of_task(job, index);
    int ranges = panel_ranges(product), own = index - product->first_task;
    Task task = {job, desk_of(job->context, worker), product, .first = own / ranges * TASK_ROWS};
    task.rows = MIN(TASK_ROWS, product->y.rows - task.first);
    const uint8_t *inputs = prepared_inputs(&task, product->weights->matrix, 0);
    const Packed *second = second_weights(job->context->kernels, product);
    const uint8_t *second_inputs = second ? prepared_inputs(&task, second->matrix, 1) : NULL;
    float(*sums)[PANEL_ROWS] = task.desk->sums[0], (*seconds)[PANEL_ROWS] = task.desk->sums[1];
    int first_panel = own % ranges * product->panels_per_task;
    int end = MIN(first_panel + product->panels_per_task, product->weights->panels);
    for (int panel = first_panel; panel < end; panel++) {
        /* The results go to a line in each of many rows, which no hardware prefetcher follows. */
        for (int r = 0; r < task.rows; r++)
            __builtin_prefetch(floats_row(product->y, task.first + r) + panel * PANEL_ROWS, 1, 2);
        multiply_panel(&task, product->weights, product->bias, panel, inputs, sums);
        if (second) {
            multiply_panel(&task, second, product->up_bias, panel, second_inputs, seconds);
            combine(&task, sums[0], seconds[0]);
        }
        deliver(&task, panel, sums);
    }
}

static size_t panel_weights(const Product *product) {
    return (size_t)PANEL_ROWS * product->weights->matrix->cols * (product->up ? 2 : 1);
}

void products_run(const Context *context, Product *products, int count) {
    int threads = pool_threads(context->pool), tasks = 0;
    size_t total = 0;
    for (const Product *product = products; product < products + count; product++)
        total += panel_weights(product) * product->weights->panels * CEIL_DIV(product->y.rows, TASK_ROWS);
    size_t share = MIN(MAX(total / (threads * TASKS_PER_THREAD), LEAST_TASK_WEIGHTS), MOST_TASK_WEIGHTS);
    for (Product *product = products; product < products + count; product++) {
        product->first_task = tasks;
        product->panels_per_task = (int)CEIL_DIV(share, panel_weights(product));
        tasks += panel_ranges(product) * CEIL_DIV(product->y.rows, TASK_ROWS);
    }
    pool_run_ranges(context->pool, tasks, run_task,
                    &(Job){context, products, count, ++desk_of(context, 0)->runs});
}
