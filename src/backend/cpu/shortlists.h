/* The two rounds of backend/shortlist.h, for one row that samples at a temperature above 0. Any thread. */
#pragma once

#include "backend/shortlist.h"

/* A rank's tokens from `first` on, and their logits after sampler_adjust. */
typedef struct {
    const float *logits;
    int first, count;
    const Sampling *sampling;
} OwnLogits;

/* For the token at `position`. */
void shortlist_make(OwnLogits own, int position, Shortlist *list);

/* From every rank's shortlist: the row's own, and this rank's part of its masses. */
void shortlist_weigh(OwnLogits own, const Shortlist *lists, int ranks, Shortlist *merged, Masses *masses);
