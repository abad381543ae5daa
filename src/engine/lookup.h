/* Finds the cached prefix that a sequence should start from. On the engine's thread. */
#pragma once

#include "engine/sequence.h"
#include "engine/tiers.h"

/* All but `sources` count whole pages from the start of the history. */
typedef struct {
    int usable;              /* the most that any hit could cover */
    int pages;               /* what this one does */
    int longest[TIER_COUNT]; /* what one could, with each tier and those above it */
    int shared;              /* what the groups without a window have cached, even if no hit reaches there */
    int sources[TIER_COUNT]; /* how many of its pages each tier gives, in all groups and its snapshot */
} Hit;

/* A hit leaves a row to run, and skips no row whose prompt score is still owed. */
int lookup_usable_pages(const Layout *layout, const Sequence *sequence);

/* The longest hit, unless computing its end is clearly faster than loading that. */
Hit lookup_hit(const Tiers *tiers, const Sequence *sequence);

/* Loading leaves the device free for others, so it is given up only if it loses by more than this. */
static const double LOADING_MARGIN_SECONDS = 0.05;
