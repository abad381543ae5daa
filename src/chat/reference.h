/* A schema's "$ref" to a place in itself. */
#pragma once

#include "base/json.h"

/* `reference` is a JSON pointer as a URI fragment, such as "#/$defs/a~1b", or NULL. The result is NULL for
 * any other kind, or if there is no such place. The work is linear in the reference's length. */
const json_t *follow_reference(const json_t *root, const char *reference);
