/* Chooses how many drafts each sequence verifies in a step, and how many the MTP layer makes for the next
 * one, for the most tokens in a unit of time. It goes by the plan's estimate of time and by each sequence's
 * own past, so a sequence that runs alone gets the same steps every time. On the engine's thread. */
#pragma once

#include "engine/depth_search.h"
#include "engine/sequence_queue.h"

void depth_init(DepthChooser *chooser, const Layout *layout);
void depth_free(DepthChooser *chooser);

/* Sets `next_mtp_drafts` of every sequence, and `rows` of those that are about to verify. Returns the step's
 * head_cut. */
int depth_choose(DepthChooser *chooser, const SequenceQueue *running);

/* The deepest that the sequence's next verifying entry may be. */
int depth_limit(const Layout *layout, const Sequence *sequence);
