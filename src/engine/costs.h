/* How long loading pages and computing them take, as measured lately. On the engine's thread. */
#pragma once

#include "engine/layout.h"

/* Sums in which the past fades. */
typedef struct {
    double amount, seconds;
} Rate;

/* Set `layout`, and zero the rest. */
typedef struct {
    const Layout *layout;
    Rate loading[TIER_COUNT]; /* in bytes */
    Rate computing;           /* in rows at the start of a sequence, or their worth */
} Costs;

void costs_note_load(Costs *costs, Tier tier, double seconds); /* of one page */
void costs_note_step(Costs *costs, const Step *step, double seconds);

/* A tier that is passed over gives no new measurements, so each time its old ones count for less. */
void costs_note_refusal(Costs *costs, Tier tier);

/* In seconds. What is not known yet is assumed in favour of loading. */
double costs_of_loading(const Costs *costs, Tier tier, int pages);
double costs_of_computing(const Costs *costs, int first_page, int end_page);
