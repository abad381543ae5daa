/* --speculative-config and its short forms (docs/speculation.md). */
#pragma once

#include "backend/drafting.h"
#include "cli/flags/flags.h"

/* The strings live as long as the flags. */
typedef struct {
    bool given;     /* some flag speaks of drafts */
    bool gives_way; /* the MTP layer, and then lookup, are dropped if they would keep the model from starting
                     */
    int drafts;     /* the most in a step; 0: off */
    bool varies_depth; /* as in Limits */
    bool mtp;
    const char *model, *revision; /* of another checkpoint with the MTP layer, or NULL */
    int head_bits;                /* as ModelOptions.draft_head_bits */
    DraftRules rules;
} Speculation;

/* Without any of those flags, the method is auto. */
bool speculation_read(Speculation *speculation, const Flags *flags, Error *error);

/* Names the keys that have no effect. */
void speculation_log_idle(const Flags *flags);
