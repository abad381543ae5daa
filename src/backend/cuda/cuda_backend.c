#include "backend/cuda/cuda_backend.h"

#include <string.h>

#include "backend/cuda/graphs.h"
#include "backend/cuda/packet.h"
#include "backend/gpu_memory.h"

/* The pinned memory of one step in flight. */
typedef struct {
    uint8_t *input;
    uint32_t *masks;
    Score *scores;
    Alternative *top;
    int32_t *drafts;
    Entry *entries; /* drafts may be queued after submit has returned */
    Packet packet;
    const StepGraph *graph; /* or NULL */
    int mask_count;
    cudaEvent_t done;
} Flight;

typedef struct {
    Backend backend;
    CudaDevice device;
    Peers *peers; /* these two are NULL with one rank */
    Nccl *nccl;
    Sampling *samplings; /* by slot */
    Plan plan;
    Network network;
    Forward forward;
    uint8_t *input;
    Graphs graphs;
    Clock clock; /* with sums for each size of graph, and last for all other steps */
    bool profiling;
    Flight flights[STEPS_IN_FLIGHT];
    unsigned submitted, awaited;
    cudaError_t failure;
} CudaBackend;

/* CUDA keeps its choice of GPU for each thread. */
static CudaBackend *enter(Backend *backend) {
    CudaBackend *self = (CudaBackend *)backend;
    cudaSetDevice(self->device.gpu.index);
    return self;
}

static bool connect_ranks(Backend *backend, Peers *peers, Link *link, Error *error) {
    CudaBackend *self = enter(backend);
    self->peers = peers, self->nccl = nccl_open(peers, &self->device.gpu, link, error);
    return self->nccl != NULL;
}

static bool reduce(Backend *backend, float *values, int count, int repeats, Error *error) {
    return nccl_try_sums(enter(backend)->nccl, values, count, repeats, error);
}

static bool open_flights(CudaBackend *self, Error *error) {
    const Limits *limits = &self->plan.limits;
    size_t input = ROUND_UP(packet_max_bytes(&self->network.attention, &self->plan), 16);
    size_t masks = (size_t)limits_decode_rows(limits) * mask_words(self->network.program->vocab),
           rows = limits->max_rows;
    size_t bytes = input + masks * sizeof(uint32_t) +
                   rows * (sizeof(Score) + limits->max_top * sizeof(Alternative)) +
                   limits->max_slots * (limits->drafts * sizeof(int32_t) + sizeof(Entry));
    self->input = device_alloc(&self->device, input);
    self->clock = (Clock){device_alloc(&self->device, sizeof(uint64_t)),
                          device_alloc(&self->device, (GRAPH_SIZES + 1) * sizeof(Profile))};
    for (Flight *flight = self->flights; flight < self->flights + STEPS_IN_FLIGHT; flight++) {
        if (!cuda_check(cudaMallocHost((void **)&flight->input, bytes), error)) return false;
        flight->masks = (uint32_t *)(flight->input + input);
        flight->scores = (Score *)(flight->masks + masks);
        flight->top = (Alternative *)(flight->scores + rows);
        flight->drafts = (int32_t *)(flight->top + rows * limits->max_top);
        flight->entries = (Entry *)(flight->drafts + (size_t)limits->max_slots * limits->drafts);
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
    graphs_close(&self->graphs);
    return graphs_capture(&self->graphs, &self->forward, &self->plan, self->input, self->flights->input,
                          self->profiling ? self->clock : (Clock){0}, error);
}

static bool reserve_memory(CudaBackend *self, const Program *program, Uploader *uploader, Error *error) {
    GpuMemory memory = {.name = self->device.name};
    size_t reported = 0;
    if (!cuda_check(cudaMemGetInfo(&reported, &memory.total_bytes), error)) return false;
    memory.free_bytes = gpu_free_bytes(reported, self->device.shares_host_memory, "");
    if (!network_lower(&self->network, program, uploader, error)) return false;
    self->plan.weight_bytes = self->device.used_bytes;
    forward_open(&self->forward, &self->network, &self->device, &self->plan, self->nccl);
    self->forward.tap = (Tap){self->backend.tap, self->backend.tap_context};
    if (!open_flights(self, error)) return false;
    self->plan.scratch_bytes = self->device.used_bytes - self->plan.weight_bytes;

    /* The allocator rounds sizes up, so what is left now is less than the sum says. */
    cudaMemGetInfo(&reported, &memory.total_bytes);
    size_t left = gpu_free_bytes(reported, self->device.shares_host_memory, "");
    if (!self->device.exhausted) memory.free_bytes = MIN(memory.free_bytes, left + self->device.used_bytes);
    return open_cache(self, &memory, error);
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    CudaBackend *self = enter(backend);
    self->plan = (Plan){.limits = *limits,
                        .page_tokens = PAGE_TOKENS,
                        .page_bytes = (size_t)cache_value_bytes(limits) * PAGE_TOKENS *
                                      program->cache_layers * program->cache_width};
    self->samplings = xcalloc(limits->max_slots, sizeof *self->samplings);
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
    size_t count = packet->score_count;
    if (flight->graph)
        cudaGraphLaunch(flight->graph->draws[packet->rows.whole_rows], stream);
    else if (packet->rows.row_count)
        forward_draws(&self->forward, &packet->rows, &packet->further);
    if (count)
        cudaMemcpyAsync(flight->scores, sample->scores, count * sizeof(Score), cudaMemcpyDeviceToHost,
                        stream);
    if (packet->wants_top)
        cudaMemcpyAsync(flight->top, sample->top, count * sample->max_top * sizeof(Alternative),
                        cudaMemcpyDeviceToHost, stream);
    if (packet->further.row_count)
        cudaMemcpyAsync(flight->drafts, self->forward.drafting.out,
                        sizeof(int32_t) * packet->rows.entry_count * self->plan.limits.drafts,
                        cudaMemcpyDeviceToHost, stream);
    cudaEventRecord(flight->done, stream);
    if (self->failure == cudaSuccess) self->failure = cudaGetLastError();
}

static bool wants_whole_rows(CudaBackend *self, const Step *step) {
    for (const Admission *a = step->admissions; a < step->admissions + step->admission_count; a++)
        self->samplings[a->slot] = a->sampling;
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->scored && needs_whole_row(&self->samplings[entry->slot], entry->top)) return true;
    return !self->nccl;
}

static void submit(Backend *backend, const Step *step) {
    CudaBackend *self = enter(backend);
    const Gpu *gpu = &self->device.gpu;
    CHECK(self->submitted - self->awaited < STEPS_IN_FLIGHT);
    Flight *flight = &self->flights[self->submitted++ % STEPS_IN_FLIGHT];
    const StepGraph *graph = flight->graph = graphs_find(&self->graphs, step, self->plan.limits.drafts);
    flight->packet =
        packet_write(&self->network.attention, &self->plan, step,
                     graph ? graph->size : (StepSize){step->entry_count, 0}, flight->input, self->input);
    for (int i = 0; i < step->entry_count; i++) flight->entries[i] = step->entries[i];
    flight->packet.rows.entries = flight->entries,
    flight->packet.rows.whole_rows = wants_whole_rows(self, step);
    if (self->profiling)
        flight->packet.rows.clock = (Clock){self->clock.last, self->clock.sums + GRAPH_SIZES};
    flight->mask_count = step->mask_count;

    const Packet *packet = &flight->packet;
    cudaMemcpyAsync(self->input, flight->input, packet->bytes, cudaMemcpyHostToDevice, gpu->stream);
    if (step->admission_count)
        launch_admit(gpu, &self->forward.slots, packet->admissions, step->admission_count, packet->words);
    if (step->page_count) launch_update_pages(gpu, &self->forward.slots, packet->pages, step->page_count);
    if (graph)
        cudaGraphLaunch(graph->layers, gpu->stream);
    else if (packet->rows.row_count)
        forward_layers(&self->forward, &packet->rows);
    if (self->peers) self->peers->advance(self->peers);
    if (!step->mask_count) finish_step(self, flight);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    CudaBackend *self = enter(backend);
    Flight *flight = &self->flights[(self->submitted - 1) % STEPS_IN_FLIGHT];
    size_t bytes = (size_t)flight->mask_count * mask_words(self->network.program->vocab) * sizeof *masks;
    memcpy(flight->masks, masks, bytes);
    cudaMemcpyAsync((void *)self->forward.sample.masks, flight->masks, bytes, cudaMemcpyHostToDevice,
                    self->device.gpu.stream);
    finish_step(self, flight);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    CudaBackend *self = enter(backend);
    CHECK(self->submitted != self->awaited);
    const Flight *flight = &self->flights[self->awaited++ % STEPS_IN_FLIGHT];
    *result = (StepResult){flight->scores, flight->top, flight->packet.score_count, flight->drafts};
    return cuda_check(self->failure, error) && cuda_check(cudaEventSynchronize(flight->done), error);
}

/* Reads the cache, the largest block at hand. */
static double read_bandwidth(Backend *backend) {
    CudaBackend *self = enter(backend);
    size_t bytes = MIN(self->plan.page_count * self->plan.page_bytes, (size_t)4 << 30);
    return device_bandwidth(&self->device, self->forward.cache, bytes);
}

static bool start_profile(Backend *backend, Error *error) {
    CudaBackend *self = enter(backend);
    cudaMemsetAsync(self->clock.sums, 0, (GRAPH_SIZES + 1) * sizeof(Profile), self->device.gpu.stream);
    self->profiling = true;
    return capture_graphs(self, error);
}

static bool end_profile(Backend *backend, Profile *prefill, Profile *decode, Error *error) {
    CudaBackend *self = enter(backend);
    Profile sums[GRAPH_SIZES + 1];
    cudaMemcpyAsync(sums, self->clock.sums, sizeof sums, cudaMemcpyDeviceToHost, self->device.gpu.stream);
    if (!device_finish(&self->device, error)) return false;
    *prefill = sums[GRAPH_SIZES], *decode = sums[0];
    for (int i = 1; i < GRAPH_SIZES; i++)
        if (sums[i].readings[PART_IDLE] > decode->readings[PART_IDLE]) *decode = sums[i];
    self->profiling = false;
    return capture_graphs(self, error);
}

static void close_backend(Backend *backend) {
    CudaBackend *self = enter(backend);
    cudaStreamSynchronize(self->device.gpu.stream);
    graphs_close(&self->graphs);
    nccl_close(self->nccl);
    cuda_device_close(&self->device);
    for (Flight *flight = self->flights; flight < self->flights + STEPS_IN_FLIGHT; flight++) {
        cudaFreeHost(flight->input);
        if (flight->done) cudaEventDestroy(flight->done);
    }
    free(self->network.layers);
    free(self->samplings);
    free(self);
}

Backend *cuda_backend_open(const CudaOptions *options, Error *error) {
    CudaBackend *self = xcalloc(1, sizeof *self);
    if (!cuda_device_open(&self->device, options, error)) {
        free(self);
        return NULL;
    }
    self->backend = (Backend){.device = self->device.name,
                              .kind = self->device.kind,
                              .device_count = self->device.visible_gpus,
                              .safer_link = "NCCL_P2P_DISABLE",
                              .connect = connect_ranks,
                              .reduce = reduce,
                              .load = load,
                              .submit = submit,
                              .supply_masks = supply_masks,
                              .wait = wait_for_step,
                              .read_bandwidth = read_bandwidth,
                              .start_profile = start_profile,
                              .end_profile = end_profile,
                              .close = close_backend};
    return &self->backend;
}
