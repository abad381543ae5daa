/* The lower tiers of the KV cache, as the flags ask for them (docs/operating.md). Main thread only. */
#pragma once

#include "cli/runtime/runtime.h"

bool tier_flags_want_disk(const Flags *flags);

/* The rest need a device and, but for the first, an open model. They do nothing for a command without those
 * flags. */

/* Refuses sizes that the machine cannot give. Early, since the weights can take minutes. */
bool tier_flags_check(const Runtime *runtime, Error *error);

/* Adds the tiers to runtime->plan, without touching memory or the disk. */
bool tier_flags_plan(Runtime *runtime, Error *error);

/* Wraps this rank's back end, once it is linked to any others, if there is a tier. */
bool tier_flags_apply(Runtime *runtime, Error *error);

/* In tokens, among sequences of --max-model-len; 0 if the tier is off. */
int64_t tier_tokens(const Runtime *runtime, Tier tier);
size_t tier_bytes(const Runtime *runtime, Tier tier);

void tier_flags_log(const Runtime *runtime);
