/* Takes the GPU's memory, fills it, and captures the graphs. */
#pragma once

#include "backend/cuda/backend_state.h"

/* Backend.load. */
bool cuda_load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error);

/* Replaces all graphs, for when something that they hold has changed. No step may be in flight. */
bool cuda_capture_graphs(CudaBackend *self, Error *error);
