/* JSON schemas, where xgrammar's reading of them is not the standard's. Safe on any thread. */
#pragma once

#include "base/json.h"

/* A copy in which an object without properties, or an array without items, holds anything. xgrammar would
 * keep both empty. An object with properties gets no others unless it says so. */
json_t *schema_loosened(const json_t *schema);

/* Refuses a schema that has a keyword which xgrammar would pass over. */
bool schema_check(const json_t *schema, Error *error);
