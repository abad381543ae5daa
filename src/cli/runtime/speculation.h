/* --speculative-config and its short forms (docs/speculation.md). */
#pragma once

#include "cli/flags/flags.h"

/* The strings live as long as the flags. */
typedef struct {
    int drafts;                   /* 0: off */
    bool mtp;                     /* else lookup */
    const char *model, *revision; /* of another checkpoint with the MTP layer, or NULL */
    int head_bits;                /* as ModelOptions.draft_head_bits */
    int ngram_min, ngram_max;
} Speculation;

/* Without any of those flags, `drafts` is 0. */
bool speculation_read(Speculation *speculation, const Flags *flags, Error *error);

/* Names the keys that have no effect. */
void speculation_log_idle(const Flags *flags);
