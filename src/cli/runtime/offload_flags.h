/* Routed experts in host memory, as --cpu-offload-gb asks for them (docs/parallel.md). All need a device and
 * an open model. Main thread only. */
#pragma once

#include "cli/runtime/runtime.h"

/* The bytes of experts that this rank is told to keep in host memory; 0 for `auto`. */
size_t offload_flags_given_bytes(const Runtime *runtime);

/* For `auto`, what it may keep there if the model does not fit otherwise; else 0. */
size_t offload_flags_auto_bytes(const Runtime *runtime);

/* Refuses more than the machine can give, and warns if the flag can have no effect. Before any plan. */
bool offload_flags_check(const Runtime *runtime, Error *error);

/* Sentences about runtime->plan, each ended by a newline; none if all experts are on the device. */
Buffer offload_flags_describe(const Runtime *runtime);
void offload_flags_log(const Runtime *runtime);
