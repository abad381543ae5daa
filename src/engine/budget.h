/* Shares the rows of a step among the running sequences. */
#pragma once

#include "engine/sequence_queue.h"

/* Sets every sequence's `rows`, except where depth_choose has. The first in precedence that has rows left
 * gets at least one. `scratch` has room for all of them. */
void budget_share_rows(const Layout *layout, const SequenceQueue *running, Sequence **scratch);
