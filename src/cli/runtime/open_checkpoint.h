/* From the flags that name a checkpoint to a runtime's model. Main thread only. */
#pragma once

#include "checkpoint/hub.h"
#include "cli/runtime/runtime.h"

/* For all files of `model`, with the cache and the token that the flags name. `revision` may be NULL. */
HubOptions hub_options_for(const Flags *flags, const char *model, const char *revision);

/* Finds or downloads the checkpoint, and opens the model. An MTP layer that nobody asked for is left out if
 * it cannot be read. */
bool open_checkpoint(Runtime *runtime, Error *error);

/* Opens the model in place of any that is open, with the MTP layer if runtime->speculation wants it. */
bool read_model(Runtime *runtime, Error *error);

/* Opens it again without that layer, if it has one. */
bool drop_mtp(Runtime *runtime, Error *error);
