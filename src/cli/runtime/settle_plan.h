/* Decides what gives way when a model and its context do not fit: the MTP layer, then all drafts, and then
 * the experts' place on the GPU. Main thread only. */
#pragma once

#include "cli/runtime/runtime.h"

/* Sets runtime->plan and *limits, and may open the model again. If nothing makes the context fit, it still
 * returns true, with *fits false and the cause in `error`. */
bool settle_plan(Runtime *runtime, const LoadOptions *options, Limits *limits, bool *fits, Error *error);
