/* The two ways to make drafts that step.h defines. Both come after the step's tokens were appended, and leave
 * the drafts in the histories. */
#pragma once

#include "backend/cpu/layers.h"

/* Completes the drafts that drafts_predict has begun, if any. */
Drafts drafts_look_up(Slot *slot, const Limits *limits);

/* `step` holds the main model's final stream, and `rows` is its list of rows. Both are used up. */
void drafts_predict(const Context *context, const Layers *layers, Pass step, Row *rows, int head_cut,
                    TapFunction *tap, void *tap_context);
