/* Runs steps of a Program, one operation after another. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/reducer.h"
#include "base/pool.h"

typedef struct Interpreter Interpreter;

/* Plans the memory and packs the weights. The arguments must outlive it, except `limits` and `plan`.
 * `reducer` is NULL with one rank. */
Interpreter *interpreter_open(const Program *program, const Limits *limits, const Kernels *kernels,
                              Pool *pool, Reducer *reducer, Plan *plan, Error *error);
void interpreter_close(Interpreter *interpreter); /* NULL is allowed */

/* The result holds until the next run. `tap` may be NULL. */
StepResult interpreter_run(Interpreter *interpreter, const Step *step, const uint32_t *masks,
                           TapFunction *tap, void *tap_context);

/* Where a page of the cache lies. Any thread. */
uint8_t *interpreter_page(const Interpreter *interpreter, int page);

/* Only the plan that interpreter_open would make, with all ranks on this machine. */
bool interpreter_plan(const Program *program, const Limits *limits, const Kernels *kernels, Pool *pool,
                      Plan *plan, Error *error);
