/* The classes of decoding step that get CUDA graphs. A step is padded to the first that holds it. Steps with
 * prompts outlast their launches, and need none. */
#pragma once

#include "backend/cuda/plan/batch.h"

/* Start from zeros. False after the last, which holds max_slots entries. It leaves whole_rows alone. */
bool next_graph_class(const Limits *limits, StepClass *class);

/* Whether the step only decodes, and the class holds it. */
bool graph_class_holds(StepClass class, const Step *step);
