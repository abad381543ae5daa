/* The YAML file of --config. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* A new object with the file's keys. A flag's own scalars stay strings, so that a name such as 4.10 survives;
 * those inside a nested mapping are typed as in YAML. A key without a value has null. */
json_t *config_file_read(const char *path, Error *error);
