/* What the operations share: threads, kernels, weights, the cache and scratch memory. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/reducer.h"
#include "backend/cpu/slots.h"
#include "backend/cpu/weights.h"
#include "backend/fp8_inputs.h"

/* An operation takes a step's rows PASS_ROWS at a time, which bounds its scratch memory. */
enum { PASS_ROWS = 512, WORK_BUFFERS = 12 };

/* The buffers before these are the operation's to name. */
enum {
    SHARES_LSE = WORK_BUFFERS - 7,
    INDEX_INPUTS,
    INDEX_QUERIES,
    INDEX_SCORES,
    INDEX_CHOICES,
    ATTENTION_BUFFER,
    GEMM_BUFFER
};

typedef struct {
    int slot, position;
} Row;

/* Rows of one slot are adjacent and in order. */
typedef struct {
    const Row *rows;
    int count;
    float *x;         /* [count][hidden], the residual stream */
    float *normed;    /* [count][hidden], the operation's input */
    float *streams;   /* [count][streams_width], for operations with a mixer */
    bool only_stores; /* attention fills its cache, and leaves the residual stream alone */
} Pass;

typedef struct {
    const Program *program;
    const Kernels *kernels;
    Pool *pool;
    Reducer *reducer; /* NULL with one rank */
    Weights weights;
    Slots slots;
    Limits limits;
    int pass_rows;
    int fp8_rows; /* while the layers run a step whose GEMMs get FP8 inputs, its rows; else 0 */

    /* Only GEMM_BUFFER outlives an operation. Operations state their needs before memory is reserved. */
    size_t work_bytes[WORK_BUFFERS], worker_bytes;
    void *work[WORK_BUFFERS];
    uint8_t *workers; /* [threads][worker_bytes] */
} Context;

static inline bool has_8_bit_cache(const Context *context) {
    return context->limits.cache_type != CACHE_WIDE;
}

static inline size_t cache_value_bytes(const Context *context) {
    return has_8_bit_cache(context) ? 1 : context->kernels->value_bytes;
}

static inline void need_work_bytes(Context *context, int buffer, size_t bytes) {
    if (bytes > context->work_bytes[buffer]) context->work_bytes[buffer] = bytes;
}

/* `floats` for each row of a pass. */
static inline void need_work(Context *context, int buffer, size_t floats) {
    need_work_bytes(context, buffer, context->pass_rows * floats * sizeof(float));
}

static inline void need_worker_bytes(Context *context, size_t bytes) {
    if (bytes > context->worker_bytes) context->worker_bytes = bytes;
}

static inline Floats work_floats(const Context *context, int buffer, size_t width, int rows) {
    return (Floats){context->work[buffer], width, rows};
}

static inline Floats columns_from(Floats floats, int first) {
    return (Floats){floats.data + first, floats.stride, floats.rows};
}

static inline void *worker_memory(const Context *context, int worker) {
    return context->workers + worker * context->worker_bytes;
}

/* Calls `task` for each row, on several threads if `row_cost`, in floats handled, makes that worth while. */
typedef void RowTask(void *argument, int row);
void for_each_row(const Context *context, int rows, size_t row_cost, RowTask *task, void *argument);
