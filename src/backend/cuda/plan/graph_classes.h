/* The classes of decoding step that get CUDA graphs. A step is padded to the first that holds it. Steps with
 * prompts outlast their launches, and need none. */
#pragma once

#include "backend/cuda/plan/batch.h"

/* Where the depth varies, only the shortest steps have graphs with drafts. The others outlast their launches
 * too, and a graph for each would slow start-up. */
enum { GRAPH_DRAFTING_ENTRIES = 16, GRAPH_DEPTH = 3 };

/* Start from zeros. False after the last, which holds max_slots entries. It leaves `sharing` alone, and sets
 * mtp_drafts as in a run of steps of one depth. */
bool next_graph_class(const Limits *limits, bool has_mtp, StepClass *class);

/* Whether the step only decodes, and the class holds it, whatever its mtp_drafts. */
bool graph_class_holds(const Limits *limits, StepClass class, const Step *step);
