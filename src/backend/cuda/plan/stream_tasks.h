/* The tasks of several residual streams, which take the place of the norm between two operations. */
#pragma once

#include "backend/cuda/plan/pass.h"

/* Takes the last result into the streams, and makes the layer's input in pass->normed. */
void plan_streams_input(Pass *pass, const GpuLayer *layer);

/* Takes the last result into the streams, and leaves their mean in pass->residual. */
void plan_streams_mean(Pass *pass);
