/* The tasks from the last layer's result to tokens: the head, the sampler, and the choice of drafts. */
#pragma once

#include "backend/cuda/plan/pass.h"

/* Scores and samples the step's rows, a few at a time. The pass must be flushed. */
void plan_sampling(const Pass *pass, const GpuLayer *head);

/* Accepts drafts. Returns BUFFER_LAST_ROWS, which has each drafter's last accepted row. */
View plan_accept_drafts(const Pass *pass);

void plan_look_up_drafts(const Pass *pass);

/* Draft number `index`, from a flushed pass with one row for each drafter. */
void plan_sample_drafts(const Pass *pass, const GpuLayer *head, int index);
