/* Deals attention layers into groups that share a window, so that one pool of equal pages serves all. */
#pragma once

#include "model/program.h"

/* Gives each attention operation its CacheSlice, and fills in the program's cache fields. `ops` goes on with
 * the draft operations. `windows` has one entry for each layer; those that are not 0 are equal. Recurrent
 * layers get their places in the state instead. */
void deal_cache_groups(Program *program, Op *ops, const int *windows);
