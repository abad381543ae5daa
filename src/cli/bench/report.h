/* A benchmark's cases and figures, the file of --json, and the comparison with that of --baseline.
 * docs/benchmarks.md gives the format. One thread. */
#pragma once

#include "cli/flags/flags.h"

typedef struct {
    int input, output, streams;
    const char *work; /* or else a name, which ends with the unit of the case's one figure, "value" */
} Case;

/* The lengths of the untimed case that runs first. */
enum { WARM_UP_INPUT = 32, WARM_UP_OUTPUT = 8 };

typedef struct {
    Case *cases;
    size_t count;
    const Flags *flags;
    const char *command;
    json_t *rows, *baseline;
} Report;

/* Takes `cases`, and reads the baseline at once, so that a wrong one costs no run. After a failure there is
 * nothing to close. */
bool report_open_cases(Report *report, const Flags *flags, const char *command, Case *cases, size_t count,
                       Error *error);

/* The same, for every combination of --input-len, --output-len and --streams. */
bool report_open(Report *report, const Flags *flags, const char *command, Error *error);

/* "value", and figures whose names end in "_per_second" or "_ms_p50", are held against the baseline. Those
 * that end in "_us" are operations, which explain a slowdown of the figure that starts with the same word. */
void report_add(Report *report, Case shape, const char *name, double value);

/* Writes the file, and then logs each slowdown. False if there was any. */
bool report_finish(const Report *report, const char *model, const char *device, Error *error);
void report_close(Report *report);
