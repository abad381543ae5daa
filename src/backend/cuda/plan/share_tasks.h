/* The exchange that ends attention over a split cache. */
#pragma once

#include "backend/cuda/plan/pass.h"

/* From all heads' results for the rank's positions, to its own heads' results for all positions. */
View plan_merge_shares(const Pass *pass, const Mla *mla, View values, View lse);
