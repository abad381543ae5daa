#include "backend/cuda/graphs.h"

#include "backend/cuda/packet.h"

static const int ENTRIES[GRAPH_SIZES] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};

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
    for (int i = 0; i < GRAPH_SIZES && (i == 0 || ENTRIES[i - 1] < plan->limits.max_slots); i++) {
        StepGraph *graph = &graphs->sizes[i];
        graph->entries = MIN(ENTRIES[i], plan->limits.max_slots);
        Step empty = {0};
        Packet packet =
            packet_write(&forward->network->attention, plan, &empty, graph->entries, spare, input);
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
    for (int i = 0; i < step->entry_count; i++)
        if (step->entries[i].rows > drafts + 1 || !step->entries[i].scored) return NULL;
    for (int i = 0; step->entry_count && i < GRAPH_SIZES; i++)
        if (graphs->sizes[i].entries >= step->entry_count) return &graphs->sizes[i];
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
