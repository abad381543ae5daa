/* What keeps a model from a device's fastest kernels. Such a model still runs, and gives the same results. */
#pragma once

#include "cli/runtime/device.h"

/* A new array of sentences, perhaps empty. For a GPU, the device needs no back end. */
json_t *slow_paths_find(const Program *program, const Device *device);

/* Logs each as a warning. */
void slow_paths_warn(const Program *program, const Device *device);
