/* A task is some panels times up to TASK_ROWS inputs. Each thread gathers and prepares the inputs for itself,
 * which spares a barrier and leaves them in its own cache, and keeps them while its tasks share them. */
#include "backend/cpu/product.h"

#include "base/memory.h"

enum {
    TASK_ROWS = 48,
    TASKS_PER_THREAD = 4,
    LEAST_TASK_WEIGHTS = 1 << 15,
    MOST_TASK_WEIGHTS = 1 << 21,
    LEAST_HALVED_BYTES = 64 << 10,
};

/* A thread's scratch memory. */
typedef struct {
    const Product *held; /* whose inputs are prepared, from row held_first on */
    int held_first;
    _Alignas(64) float sums[TASK_ROWS][PANEL_ROWS];
    uint8_t inputs[]; /* [TASK_ROWS + 1][input_bytes]; the last is for reordering columns */
} Desk;

typedef struct {
    const Context *context;
    const Product *products;
    int count;
} Job;

void products_plan(Context *context) {
    need_worker_bytes(context, sizeof(Desk) + (TASK_ROWS + 1) * input_bytes(context->weights.widest));
}

static bool same_inputs(const Product *a, const Product *b) {
    const Matrix *left = a->weights->matrix, *right = b->weights->matrix;
    return a->x.data == b->x.data && a->x.stride == b->x.stride && a->picks == b->picks &&
           a->y.rows == b->y.rows && left->cols == right->cols && left->order == right->order &&
           left->format.code == right->format.code;
}

static void prepare_inputs(const Kernels *kernels, const Product *product, int first, int rows, Desk *desk) {
    if (desk->held && desk->held_first == first && same_inputs(desk->held, product)) return;
    desk->held = product;
    desk->held_first = first;
    const Matrix *matrix = product->weights->matrix;
    size_t stride = input_bytes(matrix->cols);
    float *ordered = (float *)(desk->inputs + TASK_ROWS * stride);
    for (int r = 0; r < rows; r++) {
        const float *x = floats_row(product->x, product->picks ? product->picks[first + r] : first + r);
        if (matrix->order)
            for (int k = 0; k < matrix->cols; k++) ordered[k] = x[matrix->order[k]];
        kernels->prepare(matrix, matrix->order ? ordered : x, desk->inputs + r * stride);
    }
}

static inline void deliver_row(const Product *product, int column, int count, float *restrict sums,
                               float *restrict y) {
    if (product->bias)
        for (int n = 0; n < count; n++) sums[n] += product->bias[column + n];
    if (product->accumulate)
        for (int n = 0; n < count; n++) y[n] += sums[n];
    else
        memcpy(y, sums, count * sizeof *y);
}

static void deliver(const Product *product, int panel, int first, int rows, float sums[][PANEL_ROWS]) {
    int column = panel * PANEL_ROWS, left = product->weights->rows - column;
    for (int r = 0; r < rows; r++) {
        float *y = floats_row(product->y, first + r) + column;
        if (left >= PANEL_ROWS)
            deliver_row(product, column, PANEL_ROWS, sums[r], y); /* a constant, which unrolls the loops */
        else
            deliver_row(product, column, left, sums[r], y);
    }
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

static void run_task(void *argument, int task, int worker) {
    const Job *job = argument;
    const Kernels *kernels = job->context->kernels;
    const Product *product = product_of_task(job, task);
    Desk *desk = worker_memory(job->context, worker);
    int index = task - product->first_task, ranges = panel_ranges(product);
    int first = index / ranges * TASK_ROWS, rows = MIN(TASK_ROWS, product->y.rows - first);
    int panel = index % ranges * product->panels_per_task;
    int end = MIN(panel + product->panels_per_task, product->weights->panels);
    prepare_inputs(kernels, product, first, rows, desk);
    /* One input waits for memory, so it goes through both halves of a long range at once. */
    size_t bytes = (size_t)(end - panel) * product->weights->lines * LINE_BYTES;
    int step = rows == 1 && bytes >= LEAST_HALVED_BYTES ? CEIL_DIV(end - panel, 2) : end - panel;
    for (int at = panel; at < panel + step; at++) {
        Panels panels = {at, step, at + step < end ? 2 : 1};
        /* The results go to a line in each of many rows, which no hardware prefetcher follows. */
        for (int r = 0; r < rows; r++)
            __builtin_prefetch(floats_row(product->y, first + r) + at * PANEL_ROWS, 1, 2);
        kernels->multiply(product->weights, panels, desk->inputs, rows, desk->sums);
        for (int p = 0; p < panels.count; p++)
            deliver(product, panel_at(panels, p), first, rows, desk->sums + p);
    }
}

static size_t panel_weights(const Product *product) {
    return (size_t)PANEL_ROWS * product->weights->matrix->cols;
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
    for (int worker = 0; worker < threads; worker++) ((Desk *)worker_memory(context, worker))->held = NULL;
    pool_run(context->pool, tasks, run_task, &(Job){context, products, count});
}
