/* What will make a model slower than it could be on its device. docs/models.md lists the cases. */
#pragma once

#include <jansson.h>

#include "backend/cuda/plan/report.h"
#include "cli/runtime/device.h"

/* A new array of sentences, perhaps empty. The report is that of the device. */
json_t *slow_paths_find(const GpuReport *report, const Device *device);

/* Logs each as a warning. */
void slow_paths_warn(const Program *program, const Device *device);
