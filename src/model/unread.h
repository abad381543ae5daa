/* Weights that a config leaves unused show that it describes another model than the one that was saved. */
#pragma once

#include "model/builder.h"

/* Once the main model is built, refuses those of the text model, unless `overrides`, which may be NULL, has
 * the key that leaves them out. */
void unread_check(Builder *builder, const json_t *overrides);
