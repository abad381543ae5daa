#include "backend/cuda/graphs.h"

/* A step takes the first that holds it. A few short sequences have too little cache to give every processor
 * some. */
static const StepSize SIZES[GRAPH_SIZES] = {
    {1, 2048}, {1, 8192}, {1, 0}, {2, 2048}, {2, 4096}, {2, 0},  {3, 2048}, {3, 0},  {4, 2048},
    {4, 0},    {6, 0},    {8, 0}, {12, 0},   {16, 0},   {24, 0}, {32, 0},   {48, 0}, {64, 0},
};

static bool end_capture(cudaStream_t stream, cudaGraphExec_t *ready, Error *error) {
    cudaGraph_t graph = NULL;
    cudaError_t launched = cudaGetLastError(), captured = cudaStreamEndCapture(stream, &graph);
    bool ok = cuda_check(launched, error) && cuda_check(captured, error) &&
              cuda_check(cudaGraphInstantiate(ready, graph, 0), error);
    if (graph) cudaGraphDestroy(graph);
    return ok;
}

bool graphs_capture(Graphs *graphs, const Forward *forward, const Plan *plan, uint8_t *input, uint8_t *spare,
                    Clock clock, Error *error) {
    cudaStream_t stream = forward->multiplier.gpu->stream;
    for (int i = 0, covered = 0; i < GRAPH_SIZES && covered < plan->limits.max_slots; i++) {
        StepGraph *graph = &graphs->sizes[i];
        graph->size = (StepSize){MIN(SIZES[i].entries, plan->limits.max_slots), SIZES[i].context};
        if (!graph->size.context) covered = graph->size.entries;
        Step empty = {0};
        Packet packet = packet_write(&forward->network->attention, plan, &empty, graph->size, spare, input);
        if (clock.sums) packet.rows.clock = (Clock){clock.last, clock.sums + i};
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
        forward_layers(forward, &packet.rows);
        if (!end_capture(stream, &graph->layers, error)) return false;
        for (int whole = !forward->nccl; whole < 2; whole++) {
            packet.rows.whole_rows = whole;
            cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
            forward_draws(forward, &packet.rows, &packet.further);
            if (!end_capture(stream, &graph->draws[whole], error)) return false;
        }
    }
    return true;
}

const StepGraph *graphs_find(const Graphs *graphs, const Step *step, int drafts) {
    if (drafts && step->verifying_count < step->entry_count) return NULL;
    int context = 0;
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        if (entry->rows > drafts + 1 || !entry->scored) return NULL;
        context = MAX(context, entry->position + entry->rows);
    }
    for (const StepGraph *graph = graphs->sizes; context && graph < graphs->sizes + GRAPH_SIZES; graph++)
        if (graph->size.entries >= step->entry_count &&
            (!graph->size.context || graph->size.context >= context))
            return graph;
    return NULL;
}

void graphs_close(Graphs *graphs) {
    for (const StepGraph *graph = graphs->sizes; graph < graphs->sizes + GRAPH_SIZES; graph++) {
        if (graph->layers) cudaGraphExecDestroy(graph->layers);
        for (int whole = 0; whole < 2; whole++)
            if (graph->draws[whole]) cudaGraphExecDestroy(graph->draws[whole]);
    }
    *graphs = (Graphs){0};
}
