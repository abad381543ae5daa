/* For a step that another process made. */
#pragma once

#include "backend/backend.h"

/* Whether every count, index and token in the step lies within what a back end reserved for this plan. It
 * knows nothing of earlier steps, so it cannot tell that a slot holds what an entry expects. */
bool step_is_in_bounds(const Step *step, const Plan *plan, const Program *program);
