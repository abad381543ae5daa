/* Runs steps: from a graph where one holds the step, and else as they are planned. */
#pragma once

#include "backend/cuda/backend_state.h"

/* Backend.submit, supply_masks and wait. */
void cuda_submit(Backend *backend, const Step *step);
void cuda_supply_masks(Backend *backend, const uint32_t *masks);
bool cuda_wait(Backend *backend, StepResult *result, Error *error);

/* Has the planner learn which offloaded experts are on the GPU, before the first step. The caller then
 * synchronizes. */
void cuda_read_first_residency(CudaBackend *self);
