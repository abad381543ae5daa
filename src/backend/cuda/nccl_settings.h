/* NCCL reads its configuration files only when it starts, and the environment wins over them. So a variable
 * that nibble sets before then would silently replace the user's line. */
#pragma once

#include <stdbool.h>

/* Whether the user has set it: in the environment, in NCCL_CONF_FILE or else ~/.nccl.conf, or in
 * /etc/nccl.conf. */
bool nccl_variable_is_set(const char *name);
