/* A CUDA graph for each class of decoding step. */
#pragma once

#include "backend/cuda/executor.h"
#include "backend/cuda/plan/plan.h"

/* Two graphs make a step, since masks may have to arrive between them. */
typedef struct {
    StepClass class;
    cudaGraphExec_t layers;

    /* By StepClass.sharing and screened; for the class's own mtp_drafts and the whole head. */
    cudaGraphExec_t sampling[SHARINGS][2];
} StepGraph;

/* Zeroed, there are none. */
typedef struct {
    StepGraph *classes;
    size_t count, capacity;
} Graphs;

/* If the executor's clock has sums, it has one for each class. Close the graphs on failure too. */
bool graphs_capture(Graphs *graphs, GpuPlan *plan, Executor executor, Error *error);

/* NULL if there is none for this step. */
const StepGraph *graphs_find(const Graphs *graphs, const Limits *limits, const Step *step);
void graphs_close(Graphs *graphs);
