#include "backend/cuda/cuda_backend.h"

#include <string.h>

#include "backend/cuda/kernels/bandwidth.h"
#include "backend/cuda/packet.h"
#include "backend/gpu_memory.h"

/* Steps of single rows run as a graph of the next size up. Larger ones outlast their launches anyway. */
static const int GRAPH_ROWS[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};

/* The pinned memory of one step in flight. */
typedef struct {
    uint8_t *input;
    uint32_t *masks;
    Score *scores;
    Alternative *top;
    Packet packet;
    int mask_count;
    cudaEvent_t done;
} Flight;

typedef struct {
    Backend backend;
    CudaDevice device;
    Plan plan;
    Network network;
    Forward forward;
    uint8_t *input;
    cudaGraphExec_t graphs[COUNT_OF(GRAPH_ROWS)];
    Flight flights[STEPS_IN_FLIGHT];
    unsigned submitted, awaited;
    cudaError_t failure;
} CudaBackend;

static Packet write_packet(const CudaBackend *self, const Step *step, int padding, const Flight *flight) {
    return packet_write(&self->network.attention, &self->plan, step, padding, flight->input, self->input);
}

static bool open_flights(CudaBackend *self, Error *error) {
    const Limits *limits = &self->plan.limits;
    size_t input = ROUND_UP(packet_max_bytes(&self->network.attention, &self->plan), 16);
    size_t masks = (size_t)limits->max_slots * mask_words(self->network.program->vocab),
           rows = limits->max_rows;
    size_t bytes =
        input + masks * sizeof(uint32_t) + rows * (sizeof(Score) + limits->max_top * sizeof(Alternative));
    self->input = device_alloc(&self->device, input);
    for (Flight *flight = self->flights; flight < self->flights + STEPS_IN_FLIGHT; flight++) {
        if (!cuda_check(cudaMallocHost((void **)&flight->input, bytes), error)) return false;
        flight->masks = (uint32_t *)(flight->input + input);
        flight->scores = (Score *)(flight->masks + masks);
        flight->top = (Alternative *)(flight->scores + rows);
        cudaEventCreateWithFlags(&flight->done, cudaEventDisableTiming);
    }
    return true;
}

/* One page more than the plan's takes what the padding rows write. */
static bool open_cache(CudaBackend *self, const GpuMemory *memory, Error *error) {
    Plan *plan = &self->plan;
    const Limits *limits = &plan->limits;
    if (!gpu_plan_cache(plan, self->network.program->cache_groups, memory, error)) return false;
    self->forward.cache = device_alloc(&self->device, (plan->page_count + 1) * plan->page_bytes);
    if (!self->forward.cache)
        return error_set(error,
                         "the %s could not give the %.1f GiB that seemed free; stop other programs on it, or "
                         "lower --gpu-memory-utilization or --kv-cache-memory-bytes",
                         memory->name, (double)self->device.used_bytes / (1 << 30));
    const Slots *slots = &self->forward.slots;
    for (int group = 0; group < slots->groups; group++)
        cudaMemcpyAsync(slots->pages +
                            ((size_t)limits->max_slots * slots->groups + group) * slots->table_pages,
                        &plan->page_count, sizeof(int32_t), cudaMemcpyHostToDevice, self->device.gpu.stream);
    return true;
}

static bool capture_graphs(CudaBackend *self, Error *error) {
    cudaStream_t stream = self->device.gpu.stream;
    for (size_t i = 0; i < COUNT_OF(GRAPH_ROWS) && GRAPH_ROWS[i] <= self->plan.limits.max_rows; i++) {
        if (i > 0 && GRAPH_ROWS[i - 1] >= self->plan.limits.max_slots) break;
        Step empty = {0};
        Packet packet = write_packet(self, &empty, GRAPH_ROWS[i], self->flights);
        cudaGraph_t graph = NULL;
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
        forward_layers(&self->forward, &packet.rows, NULL, NULL);
        cudaError_t launched = cudaGetLastError(), captured = cudaStreamEndCapture(stream, &graph);
        bool ok = cuda_check(launched, error) && cuda_check(captured, error) &&
                  cuda_check(cudaGraphInstantiate(&self->graphs[i], graph, 0), error);
        if (graph) cudaGraphDestroy(graph);
        if (!ok) return false;
    }
    return true;
}

static bool reserve_memory(CudaBackend *self, const Program *program, Uploader *uploader, Error *error) {
    GpuMemory memory = {.name = self->device.name};
    size_t reported = 0;
    if (!cuda_check(cudaMemGetInfo(&reported, &memory.total_bytes), error)) return false;
    memory.free_bytes = gpu_free_bytes(reported, self->device.shares_host_memory, "");
    if (!network_lower(&self->network, program, uploader, error)) return false;
    self->plan.weight_bytes = self->device.used_bytes;
    forward_open(&self->forward, &self->network, &self->device, &self->plan);
    if (!open_flights(self, error)) return false;
    self->plan.scratch_bytes = self->device.used_bytes - self->plan.weight_bytes;

    /* The allocator rounds sizes up, so what is left now is less than the sum says. */
    cudaMemGetInfo(&reported, &memory.total_bytes);
    size_t left = gpu_free_bytes(reported, self->device.shares_host_memory, "");
    if (!self->device.exhausted) memory.free_bytes = MIN(memory.free_bytes, left + self->device.used_bytes);
    return open_cache(self, &memory, error);
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    CudaBackend *self = (CudaBackend *)backend;
    self->plan =
        (Plan){.limits = *limits,
               .page_tokens = PAGE_TOKENS,
               .page_bytes = sizeof(Bf16) * PAGE_TOKENS * program->cache_layers * program->cache_width};
    Uploader uploader = {.device = &self->device};
    bool ok = reserve_memory(self, program, &uploader, error) &&
              upload_all(&uploader, "Loading weights", error) &&
              (backend->tap || capture_graphs(self, error));
    upload_forget(&uploader);
    *plan = self->plan;
    return ok;
}

/* A failure is kept here because CUDA keeps it only for the calling thread. */
static void finish_step(CudaBackend *self, Flight *flight) {
    const Packet *packet = &flight->packet;
    const Sample *sample = &self->forward.sample;
    cudaStream_t stream = self->device.gpu.stream;
    size_t count = packet->draw_count;
    forward_draws(&self->forward, packet->draws, packet->draw_rows, packet->draw_count);
    if (count)
        cudaMemcpyAsync(flight->scores, sample->scores, count * sizeof(Score), cudaMemcpyDeviceToHost,
                        stream);
    if (packet->wants_top)
        cudaMemcpyAsync(flight->top, sample->top, count * sample->max_top * sizeof(Alternative),
                        cudaMemcpyDeviceToHost, stream);
    cudaEventRecord(flight->done, stream);
    if (self->failure == cudaSuccess) self->failure = cudaGetLastError();
}

static int find_graph(const CudaBackend *self, const Step *step) {
    if (!step->entry_count || step->entries[step->entry_count - 1].rows > 1) return -1;
    for (size_t i = 0; i < COUNT_OF(GRAPH_ROWS) && self->graphs[i]; i++)
        if (GRAPH_ROWS[i] >= step->entry_count) return (int)i;
    return -1;
}

static void submit(Backend *backend, const Step *step) {
    CudaBackend *self = (CudaBackend *)backend;
    const Gpu *gpu = &self->device.gpu;
    CHECK(self->submitted - self->awaited < STEPS_IN_FLIGHT);
    Flight *flight = &self->flights[self->submitted++ % STEPS_IN_FLIGHT];
    int graph = find_graph(self, step);
    flight->packet = write_packet(self, step, graph < 0 ? 0 : GRAPH_ROWS[graph] - step->entry_count, flight);
    flight->mask_count = step->mask_count;

    const Packet *packet = &flight->packet;
    cudaMemcpyAsync(self->input, flight->input, packet->bytes, cudaMemcpyHostToDevice, gpu->stream);
    if (step->admission_count)
        launch_admit(gpu, &self->forward.slots, packet->admissions, step->admission_count, packet->words);
    if (step->page_count) launch_update_pages(gpu, &self->forward.slots, packet->pages, step->page_count);
    if (graph >= 0)
        cudaGraphLaunch(self->graphs[graph], gpu->stream);
    else if (packet->rows.row_count)
        forward_layers(&self->forward, &packet->rows, backend->tap, backend->tap_context);
    if (!step->mask_count) finish_step(self, flight);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    CudaBackend *self = (CudaBackend *)backend;
    Flight *flight = &self->flights[(self->submitted - 1) % STEPS_IN_FLIGHT];
    size_t bytes = (size_t)flight->mask_count * mask_words(self->network.program->vocab) * sizeof *masks;
    memcpy(flight->masks, masks, bytes);
    cudaMemcpyAsync((void *)self->forward.sample.masks, flight->masks, bytes, cudaMemcpyHostToDevice,
                    self->device.gpu.stream);
    finish_step(self, flight);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    CudaBackend *self = (CudaBackend *)backend;
    CHECK(self->submitted != self->awaited);
    const Flight *flight = &self->flights[self->awaited++ % STEPS_IN_FLIGHT];
    *result = (StepResult){flight->scores, flight->top, flight->packet.draw_count};
    return cuda_check(self->failure, error) && cuda_check(cudaEventSynchronize(flight->done), error);
}

/* Reads the cache, the largest block at hand. */
static double read_bandwidth(Backend *backend) {
    CudaBackend *self = (CudaBackend *)backend;
    size_t bytes = MIN(self->plan.page_count * self->plan.page_bytes, (size_t)4 << 30);
    const Gpu *gpu = &self->device.gpu;
    cudaEvent_t start, end;
    cudaEventCreate(&start), cudaEventCreate(&end);
    float best = 0;
    for (int i = 0; i < 5; i++) {
        float milliseconds = 0;
        cudaEventRecord(start, gpu->stream);
        launch_read(gpu, self->forward.cache, bytes);
        cudaEventRecord(end, gpu->stream);
        cudaEventSynchronize(end);
        cudaEventElapsedTime(&milliseconds, start, end);
        best = i ? MIN(best, milliseconds) : milliseconds;
    }
    cudaEventDestroy(start), cudaEventDestroy(end);
    return (double)bytes / best * 1e3;
}

static void close_backend(Backend *backend) {
    CudaBackend *self = (CudaBackend *)backend;
    cuda_device_close(&self->device);
    for (size_t i = 0; i < COUNT_OF(GRAPH_ROWS); i++)
        if (self->graphs[i]) cudaGraphExecDestroy(self->graphs[i]);
    for (Flight *flight = self->flights; flight < self->flights + STEPS_IN_FLIGHT; flight++) {
        cudaFreeHost(flight->input);
        if (flight->done) cudaEventDestroy(flight->done);
    }
    free(self->network.layers);
    free(self);
}

Backend *cuda_backend_open(const char *kernel, Error *error) {
    CudaBackend *self = xcalloc(1, sizeof *self);
    if (!cuda_device_open(&self->device, kernel, error)) {
        free(self);
        return NULL;
    }
    self->backend = (Backend){.device = self->device.name,
                              .load = load,
                              .submit = submit,
                              .supply_masks = supply_masks,
                              .wait = wait_for_step,
                              .read_bandwidth = read_bandwidth,
                              .close = close_backend};
    return &self->backend;
}
