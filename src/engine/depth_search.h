/* Finds the depths that give a step the most tokens in a unit of time, from each draft's chance. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    Sequence *sequence;
    const Acceptance *acceptance;
    Chances mtp, lookup;
    int limit;                   /* of its depth */
    double records, mtp_records; /* that its attention reads */

    /* For the choice being tried. */
    int mtp_drafts;
    Chances chances;
    int best_depth;

    /* The search's own. */
    int depth;
    double rows;  /* that the device is expected to run */
    double worth; /* of its next draft: tokens for each second that it adds; 0 if it may have no more */
} Candidate;

typedef struct {
    const Layout *layout;
    Candidate *candidates; /* [max_slots]: the sequences that verify in this step */
    int count;
    int spare_rows; /* for their drafts */
} DepthChooser;

/* Sets each candidate's best_depth, and returns the tokens a second that those promise. The step also spends
 * `mtp_seconds` on drafts for the next one. */
double find_depths(const DepthChooser *chooser, double mtp_seconds);
