/* What each operation takes of a benchmark's time: printed, and added to the report. */
#pragma once

#include "backend/profile.h"
#include "cli/bench/report.h"

/* `step_seconds` is a decoding step's time in a run without readings of the clock, or 0 if there was none. */
void breakdown_report(Report *report, Case shape, const Profile *prefill, const Profile *decode,
                      double step_seconds);
