/* The faults of serve's flags that show without a model. `inspect` and --dry-run report them too. */
#pragma once

#include "cli/flags/flags.h"
#include "server/server.h"

/* If the line `will_serve`, a fault that the chat template can explain better is left for then, unless there
 * are others. */
void serve_check_line(const Flags *flags, bool will_serve, Faults *faults);

/* Sets what --structured-outputs-config says of grammars. */
bool serve_read_structured_config(const Flags *flags, ServerOptions *server, Error *error);
