/* With several ranks, a long step goes through each operation in two halves. NCCL then sums one half's
 * results in the background, while the other half computes. The embedding, the head and drafts take all rows
 * at once. */
#pragma once

#include "backend/cuda/plan/pass.h"

/* Takes their memory, if this plan's steps may run in halves. */
void place_halves(GpuPlan *plan);

/* After the embedding. Up to halves_join, tasks are planned for `beside_link`. */
void halves_split(const Pass *whole, Pass halves[2]);

/* Completes the residual stream of both. */
void halves_join(Pass halves[2]);
