/* The tasks of each kind of operation in a program, for the rows of a pass. */
#pragma once

#include "backend/cuda/plan/pass.h"

void plan_gqa(Pass *pass, const GpuLayer *layer);
void plan_mla(Pass *pass, const GpuLayer *layer);
void plan_delta(Pass *pass, const GpuLayer *layer);
void plan_mlp(Pass *pass, const GpuLayer *layer);
void plan_moe(Pass *pass, const GpuLayer *layer);

/* What an earlier kernel should prefetch for the layer, which may be of any kind. */
KvPrefetch describe_kv_prefetch(const Pass *pass, const GpuLayer *layer);

/* After the drafts are accepted: brings the recurrent state of their sequences up to date. */
void plan_delta_replay(const Pass *pass, View last_rows);
