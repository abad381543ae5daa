/* What a request gets for the sampling fields that it leaves out. */
#pragma once

#include "cli/flags/flags.h"
#include "model/model.h"
#include "server/server.h"

/* Sets `sampling`, `max_new_tokens` and `keep_special_tokens` from the checkpoint's defaults,
 * --generation-config,
 * --override-generation-config and --seed. */
bool defaults_choose(ServerOptions *server, const Flags *flags, const GenerationDefaults *checkpoint,
                     Error *error);

/* Finds the faults of those two flags, before there is a checkpoint. It logs nothing. */
bool defaults_check(const Flags *flags, Error *error);
