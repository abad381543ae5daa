/* Steps that only decode run as CUDA graphs, padded to the next size. Larger steps outlast their launches. */
#pragma once

#include "backend/cuda/packet.h"

enum { GRAPH_SIZES = 18 };

/* Two graphs make a step, since masks may have to arrive between them. */
typedef struct {
    StepSize size;                    /* no entries in an unused one */
    cudaGraphExec_t layers, draws[2]; /* by Rows.whole_rows, which is always true with one rank */
} StepGraph;

typedef struct {
    StepGraph sizes[GRAPH_SIZES];
} Graphs;

/* `input` is where packets lie on the GPU, and `spare` is room for one on the host. If the clock has sums, it
 * has GRAPH_SIZES of them. Close the graphs on failure too. */
bool graphs_capture(Graphs *graphs, const Forward *forward, const Plan *plan, uint8_t *input, uint8_t *spare,
                    Clock clock, Error *error);

/* NULL if there is none for this step. */
const StepGraph *graphs_find(const Graphs *graphs, const Step *step, int drafts);
void graphs_close(Graphs *graphs);
