/* From the flags that name a checkpoint to a runtime's model. Main thread only. */
#pragma once

#include "cli/runtime/runtime.h"

/* Finds or downloads the checkpoint, and opens the model. An MTP layer that nobody asked for is left out if
 * it cannot be read. */
bool open_checkpoint(Runtime *runtime, Error *error);

/* Opens the model in place of any that is open, with the MTP layer if runtime->speculation wants it. */
bool read_model(Runtime *runtime, Error *error);

/* Opens it again without that layer, if it has one. */
bool drop_mtp(Runtime *runtime, Error *error);
