/* Fits a model to a GPU's memory before anything is loaded. Main thread only. */
#pragma once

#include "backend/cuda/plan/plan.h"

typedef struct {
    const Program *program;
    const Gpu *gpu;
    bool may_lower_slots, may_lower_rows; /* nobody asked for these limits */
    bool may_shorten;                     /* any context will do */
} FitOptions;

/* Plans with the limits, or with smaller ones where their scratch would take too much of a small card. If a
 * sequence of max_len does not fit, the message works out the settings with which it would. The plan then has
 * what could be found, and zeros for the rest. */
bool fit_to_gpu(const FitOptions *options, Limits limits, Plan *plan, Error *error);
