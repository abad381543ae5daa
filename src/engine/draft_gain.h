/* What drafts have gained in a step, by the plan's estimate of time. For the log and /metrics. */
#pragma once

#include "engine/engine.h"

/* Sums over the verifying entries of a step that has run. Start from zeros. */
typedef struct {
    int entries, tokens;
    int drafts, depth, mtp_drafts;
    double rows, attention_seconds, records, mtp_records;
} DraftGain;

/* The device had `drafts` for the entry, and accepted some. */
void draft_gain_add(DraftGain *gain, const StepTime *time, const Entry *entry, int drafts, int accepted);

/* Adds the step, and the plan's estimate of its time with drafts and without. */
void draft_gain_report(const DraftGain *gain, const StepTime *time, int head_cut, DraftStats *stats);
