/* The flags that size sequences, steps and the cache, and their defaults for each kind of device. */
#pragma once

#include "cli/runtime/runtime.h"

/* What the back end is to plan for. It reads the runtime's flags, model, drafts and `device.gpu`. */
bool sizing_choose(const Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error);

CacheType sizing_cache_type(const Flags *flags);

/* Limits.fp8. False if the flag asks for FP8 inputs where they cannot be had. */
bool sizing_fp8_scope(const Flags *flags, const Device *device, const Model *model, Fp8Scope *scope,
                      Error *error);

/* The part of sizing_choose that concerns drafts. */
void sizing_set_drafts(const Speculation *speculation, const LoadOptions *options, Limits *limits);
