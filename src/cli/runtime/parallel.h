/* --tensor-parallel-size, --nnodes and their like (docs/parallel.md). */
#pragma once

#include "cli/runtime/device.h"
#include "cli/runtime/speculation.h"
#include "model/model.h"
#include "ranks/ranks.h"

/* This process's place among the ranks. */
bool parallel_place(Place *place, const Flags *flags, Error *error);

/* If the machine has too few devices, logs the command for each of as many machines as it would take. */
bool parallel_check_devices(Place place, int devices, const Flags *flags, Error *error);

/* As ranks_join, with the address, keys and time-out of the flags. */
Ranks *parallel_join(Place place, const Flags *flags);

/* All that must be the same on every rank, as a new reference for ranks_link. */
json_t *parallel_settings(const Flags *flags, const Speculation *speculation, const Backend *backend,
                          const ModelInfo *info);
