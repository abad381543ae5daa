/* Where a sequence with recurrent state takes its snapshots (docs/dev/engine.md). It only decides:
 * cache.h holds their pages. On the engine's thread. */
#pragma once

#include "engine/sequence.h"

/* Of one page of the snapshot that follows `at` whole pages of the history. */
PageKey snapshot_key(const Sequence *sequence, int at, int part);

/* Snapshots outlast later ones at each multiple of this many pages, near the prompt's end, and where it parts
 * from a cached one. */
int snapshot_period(const Layout *layout);

bool snapshot_lasts(const Layout *layout, const Sequence *sequence, int at);

/* An entry takes one snapshot at most, so this lowers the sequence's `rows` if they pass two such places. */
void snapshot_limit_rows(const Layout *layout, Sequence *sequence);

/* The place of a new snapshot that the sequence's `rows` may reach, or 0. */
int snapshot_due(const Layout *layout, const Sequence *sequence);

/* Whether the steps submitted so far complete its next_snapshot, and the host knows its tokens. */
bool snapshot_is_taken(const Layout *layout, const Sequence *sequence);
