/* What `nibble inspect` has found, and its two forms on standard output. docs/models.md explains the
 * figures. */
#pragma once

#include "backend/cuda/plan/report.h"
#include "cli/runtime/runtime.h"

typedef struct {
    const Runtime *runtime; /* with its plan, as runtime_plan leaves it */
    GpuReport report;       /* on the CPU, with its instruction set for every kernel */
    char device[320];
    double bandwidth;   /* bytes a second; 0 if unknown */
    const char *misfit; /* why `serve` would not start, or NULL */
} Findings;

void findings_print(const Findings *findings);
void findings_print_json(const Findings *findings);
