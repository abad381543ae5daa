#include "backend/cuda/cuda_backend.h"

#include <stdio.h>
#include <string.h>

#include "backend/cuda/graphs.h"
#include "backend/cuda/nccl_settings.h"
#include "backend/cuda/page_copies.h"
#include "backend/cuda/plan/cache_size.h"
#include "backend/cuda/plan/step_tasks.h"
#include "backend/cuda/reduction_choice.h"
#include "backend/cuda/upload.h"

static const char SAFER_LINK[] = "NCCL_P2P_DISABLE";

/* The pinned staging buffers of one step in flight. */
typedef struct {
    uint8_t *input;
    uint32_t *masks;
    TokenLogprob *scores;
    TopLogprob *top;
    Drafts *drafts;
    ExpertCounts *residency; /* NULL, or a copy of the block of Residency */

    GpuBatch batch;
    cudaGraphExec_t sampling; /* or NULL, to launch the planned tasks */
    int mask_count;
    cudaEvent_t done;
} Staging;

typedef struct {
    Backend backend;
    CudaDevice device;
    char kind[128];
    Peers *peers; /* these two are NULL with one rank */
    Nccl *nccl;
    CudaOptions options;
    SlotMemory slot_memory;
    PeerSlots peer_slots;
    Sampling *samplings; /* by slot */
    GpuPlan plan;
    Graphs graphs;
    TaskList tasks; /* of the latest step, unless graphs hold all of it */
    Clock clock;    /* with sums for the steps without a graph, and then for each graph */
    bool profiling;
    Staging stagings[STEPS_IN_FLIGHT];
    unsigned submitted, awaited;
    cudaError_t failure;
    PageCopies page_copies;
    ExpertStore experts;
} CudaBackend;

/* CUDA keeps its choice of GPU for each thread. */
static CudaBackend *enter(Backend *backend) {
    CudaBackend *self = (CudaBackend *)backend;
    cudaSetDevice(self->device.index);
    return self;
}

static cudaStream_t main_stream(const CudaBackend *self) { return self->device.streams[MAIN_STREAM]; }

static Executor executor_of(const CudaBackend *self) {
    return (Executor){.device = &self->device,
                      .nccl = self->nccl,
                      .experts = &self->experts,
                      .tap = self->backend.tap,
                      .tap_context = self->backend.tap_context,
                      .clock = self->profiling ? self->clock : (Clock){0}};
}

static bool connect_ranks(Backend *backend, Peers *peers, Link *link, Error *error) {
    CudaBackend *self = enter(backend);
    self->peers = peers;
    /* A kernel that has started early waits for as long as the reduction before it waits for a late rank. */
    device_extend_spins(&self->device, peers->step_seconds);
    self->nccl = nccl_open(peers, self->device.gpu.compute_capability, main_stream(self), link, error);
    return self->nccl != NULL;
}

static bool reduce(Backend *backend, float *values, int count, int repeats, Error *error) {
    return nccl_try_sums(enter(backend)->nccl, values, count, repeats, error);
}

static bool peer_access_is_ruled_out(void) {
    const char *value = getenv(SAFER_LINK);
    return value ? strcmp(value, "0") != 0 : nccl_variable_is_set(SAFER_LINK);
}

static bool survey_link(Backend *backend, LinkSurvey *survey, Error *error) {
    CudaBackend *self = enter(backend);
    ReductionChoice choice = {.device = &self->device,
                              .nccl = self->nccl,
                              .peers = self->peers,
                              .wanted = self->options.slots,
                              .without_peer_access = peer_access_is_ruled_out(),
                              .survey = survey};
    if (self->device.gpu.halving_rows && !choose_halving(&choice, self->options.always_halves))
        self->device.gpu.halving_rows = 0;
    return choose_reductions(&choice, &self->slot_memory, &self->peer_slots, error);
}

static bool open_stagings(CudaBackend *self, Error *error) {
    const Limits *limits = &self->plan.sizes.limits;
    const GpuOffload *offload = &self->plan.model.offload;
    size_t input = ROUND_UP(batch_max_bytes(&self->plan.batch), 16);
    size_t masks = (size_t)limits_decode_rows(limits) * mask_words(self->plan.slots.vocab);
    size_t rows = limits->max_rows;
    size_t bytes = input + masks * sizeof(uint32_t) +
                   rows * (sizeof(TokenLogprob) + limits->max_top * sizeof(TopLogprob)) +
                   limits->max_slots * sizeof(Drafts);
    for (Staging *staging = self->stagings; staging < self->stagings + STEPS_IN_FLIGHT; staging++) {
        if (!cuda_check(cudaMallocHost((void **)&staging->input, bytes), error)) return false;
        staging->masks = (uint32_t *)(staging->input + input);
        staging->scores = (TokenLogprob *)(staging->masks + masks);
        staging->top = (TopLogprob *)(staging->scores + rows);
        staging->drafts = (Drafts *)(staging->top + rows * limits->max_top);
        if (offload->layer_count &&
            !cuda_check(cudaMallocHost((void **)&staging->residency, offload_residency_bytes(offload)),
                        error))
            return false;
        cudaEventCreateWithFlags(&staging->done, cudaEventDisableTiming);
    }
    return true;
}

/* Padding rows decode in a spare slot, and write to a page after the plan's last. */
static void map_spare_page(CudaBackend *self) {
    const GpuSlots *slots = &self->plan.slots;
    const Plan *sizes = &self->plan.sizes;
    for (int group = 0; group < slots->groups; group++) {
        size_t table = (size_t)sizes->limits.max_slots * slots->groups + group;
        cudaMemcpyAsync(slots->pages + table * slots->table_pages, &sizes->page_count, sizeof(int32_t),
                        cudaMemcpyHostToDevice, main_stream(self));
    }
}

/* Plans twice: to learn the sizes, and again in the memory that was taken for them. */
static bool take_memory(CudaBackend *self, const Program *program, const Limits *limits, Error *error) {
    CudaDevice *device = &self->device;
    GpuPlanOptions options = {.program = program,
                              .gpu = &device->gpu,
                              .limits = limits,
                              .taps = self->backend.tap != NULL,
                              .peer_slots = self->peer_slots};
    Plan sizes;
    if (!device_read_free_bytes(device, error) || !gpu_plan_sizes(&options, &sizes, error) ||
        !gpu_size_cache(&sizes, program->cache_groups, &device->gpu, error))
        return false;
    size_t fixed_bytes = sizes.weight_bytes + sizes.state_bytes + sizes.scratch_bytes;
    size_t cache_bytes = (sizes.page_count + 1) * sizes.page_bytes;
    void *block = device_alloc(device, fixed_bytes);
    void *cache = device_alloc(device, cache_bytes);
    size_t expert_bytes = sizes.offload.staging_bytes + sizes.offload.pool_bytes;
    void *experts = expert_bytes ? device_alloc(device, expert_bytes) : NULL;
    if (device->exhausted)
        return error_set(error,
                         "the %s could not give the %.1f GiB that seemed free; stop other programs on it, or "
                         "lower --gpu-memory-utilization or --kv-cache-memory-bytes",
                         device->gpu.name, (double)(fixed_bytes + cache_bytes + expert_bytes) / (1 << 30));
    if (experts && !expert_store_open(&self->experts, sizes.offload.host_bytes, error)) return false;
    options.host_block = self->experts.data;

    CHECK(gpu_plan_open(&self->plan, &options, block, error) && self->plan.allocator.used == fixed_bytes);
    self->plan.sizes = sizes;
    offload_place_slots(&self->plan.model.offload, &sizes.offload, experts);
    self->plan.uploads.workspace = experts; /* the first staging buffer */
    self->plan.cache = cache;
    device_prepare_workspaces(device, &self->plan.workspaces);
    device_prepare_sums(device, self->plan.partial_sums);
    map_spare_page(self);
    return true;
}

static bool capture_graphs(CudaBackend *self, Error *error) {
    Executor executor = executor_of(self);
    if (executor.clock.sums) executor.clock.sums++;
    graphs_close(&self->graphs);
    return self->backend.tap || graphs_capture(&self->graphs, &self->plan, executor, error);
}

/* A graph holds only the weights' addresses, so it need not wait for them. */
static bool upload_and_capture(CudaBackend *self, Error *error) {
    Transfer *transfer = upload_start(&self->device, &self->plan.uploads, "Loading weights", error);
    if (!transfer) return false;
    bool captured = capture_graphs(self, error);
    return upload_finish(transfer, error) && captured;
}

static bool round_head(CudaBackend *self, Error *error) {
    const HeadScreen *screen = &self->plan.screen;
    if (!screen->rounded.n) return true;
    Grid grid = {.x = CEIL_DIV(screen->rounded.n, TILE_ROWS), .y = 1, .z = 1};
    launch_round_head(&(Launch){.grid = grid, .threads = ROUND_HEAD_THREADS, .stream = main_stream(self)},
                      &screen->head);
    return device_finish(&self->device, error);
}

static void copy_to_host(const CudaBackend *self, void *to, const void *from, size_t bytes) {
    if (bytes) cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, main_stream(self));
}

static void read_residency(const CudaBackend *self, const Staging *staging) {
    const GpuOffload *offload = &self->plan.model.offload;
    if (staging->residency)
        copy_to_host(self, staging->residency, offload->residency.counts, offload_residency_bytes(offload));
}

/* The copy is not written again until a later step that uses this staging has been planned. */
static void note_residency(CudaBackend *self, const Staging *staging) {
    self->plan.model.offload.known_slots = (const int32_t *)(staging->residency + 1);
}

static bool fill_expert_pools(CudaBackend *self, Error *error) {
    const GpuOffload *offload = &self->plan.model.offload;
    if (!offload->layer_count) return true;
    Plan *sizes = &self->plan.sizes;
    sizes->offload.copy_rate = expert_store_copy_rate(offload, &self->device);
    sizes->time.model.fetch.seconds = (double)sizes->offload.host_bytes / sizes->offload.copy_rate;
    expert_store_fill_pools(offload, main_stream(self));
    read_residency(self, &self->stagings[STEPS_IN_FLIGHT - 1]);
    note_residency(self, &self->stagings[STEPS_IN_FLIGHT - 1]);
    return device_finish(&self->device, error);
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    CudaBackend *self = enter(backend);
    self->samplings = xcalloc(limits->max_slots, sizeof *self->samplings);
    bool ok = take_memory(self, program, limits, error) && open_stagings(self, error) &&
              page_copies_open(&self->page_copies, error) && upload_and_capture(self, error) &&
              round_head(self, error) && fill_expert_pools(self, error);
    uploads_free(&self->plan.uploads);
    *plan = self->plan.sizes;
    return ok;
}

/* A failure is kept here because CUDA keeps it only for the calling thread. */
static void finish_step(CudaBackend *self, Staging *staging) {
    const GpuBatch *batch = &staging->batch;
    const GpuPlan *plan = &self->plan;
    Executor executor = executor_of(self);
    if (staging->sampling)
        cudaGraphLaunch(staging->sampling, main_stream(self));
    else
        executor_run(&executor, &self->tasks, self->tasks.first_sampling, self->tasks.count);

    size_t scores = batch->score_count;
    copy_to_host(self, staging->scores, plan->scores, scores * sizeof(TokenLogprob));
    if (batch->wants_top)
        copy_to_host(self, staging->top, plan->top, scores * plan->sizes.limits.max_top * sizeof(TopLogprob));
    if (batch->further.row_count)
        copy_to_host(self, staging->drafts, plan->drafts, batch->step.entry_count * sizeof(Drafts));
    read_residency(self, staging);
    cudaEventRecord(staging->done, main_stream(self));
    if (self->failure == cudaSuccess) self->failure = cudaGetLastError();
}

static LogitSharing wanted_sharing(const CudaBackend *self, const Step *step) {
    LogitSharing sharing = least_sharing(self->plan.model.program);
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        const Sampling *sampling = &self->samplings[entry->slot];
        if (!entry->scored || !needs_whole_row(sampling, entry->top)) continue;
        if (needs_every_logit(sampling, entry->top)) return SHARE_WHOLE_ROWS;
        sharing = MAX(sharing, SHARE_SHORTLISTS);
    }
    return sharing;
}

static void plan_and_run_layers(CudaBackend *self, const GpuBatch *batch) {
    Executor executor = executor_of(self);
    TaskList *list = &self->tasks;
    StepPlanner planner;
    plan_first_layers(&planner, &self->plan, batch, list);
    size_t launched = list->count;
    executor_run(&executor, list, 0, launched);
    plan_rest_of_step(&planner);
    executor_run(&executor, list, launched, list->first_sampling);
}

/* The layers' graph is running meanwhile. No kernel may overlap its end. */
static void plan_sampling_after_graph(CudaBackend *self, const GpuBatch *batch) {
    plan_step(&self->plan, batch, &self->tasks);
    self->tasks.tasks[self->tasks.first_sampling].launch.pdl = false;
}

static void submit(Backend *backend, const Step *step) {
    CudaBackend *self = enter(backend);
    GpuPlan *plan = &self->plan;
    CHECK(self->submitted - self->awaited < STEPS_IN_FLIGHT);
    Staging *staging = &self->stagings[self->submitted++ % STEPS_IN_FLIGHT];
    const StepGraph *graph = graphs_find(&self->graphs, &plan->sizes.limits, step);
    StepClass class = step_class_of(step);
    for (const Admission *a = step->admissions; a < step->admissions + step->admission_count; a++)
        self->samplings[a->slot] = a->sampling;
    class.sharing = wanted_sharing(self, step);
    class.screened = gpu_plan_may_screen(plan, graph ? graph->class : class) &&
                     head_screen_pays(&plan->screen, step, self->samplings);
    staging->sampling = NULL;
    if (graph) {
        class.entries = graph->class.entries;
        class.context = graph->class.context;
        if (class.mtp_drafts == graph->class.mtp_drafts && !class.head_cut)
            staging->sampling = graph->sampling[class.sharing][class.screened];
    }
    staging->batch = batch_write(&plan->batch, step, class, staging->input);
    staging->mask_count = step->mask_count;
    cudaMemcpyAsync(plan->batch.device, staging->input, staging->batch.bytes, cudaMemcpyHostToDevice,
                    main_stream(self));

    plan_updates(plan, &staging->batch, &self->tasks);
    executor_run(&(Executor){.device = &self->device}, &self->tasks, 0, self->tasks.count);
    if (graph)
        cudaGraphLaunch(graph->layers, main_stream(self));
    else
        plan_and_run_layers(self, &staging->batch);
    if (graph && !staging->sampling) plan_sampling_after_graph(self, &staging->batch);
    if (self->peers) self->peers->advance(self->peers);
    if (!step->mask_count) finish_step(self, staging);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    CudaBackend *self = enter(backend);
    Staging *staging = &self->stagings[(self->submitted - 1) % STEPS_IN_FLIGHT];
    size_t bytes = (size_t)staging->mask_count * mask_words(self->plan.slots.vocab) * sizeof *masks;
    memcpy(staging->masks, masks, bytes);
    cudaMemcpyAsync(self->plan.masks, staging->masks, bytes, cudaMemcpyHostToDevice, main_stream(self));
    finish_step(self, staging);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    CudaBackend *self = enter(backend);
    CHECK(self->submitted != self->awaited);
    const Staging *staging = &self->stagings[self->awaited++ % STEPS_IN_FLIGHT];
    *result = (StepResult){.scores = staging->scores,
                           .top = staging->top,
                           .score_count = staging->batch.score_count,
                           .drafts = staging->drafts};
    bool ok = device_check(&self->device, self->failure, error) &&
              device_check(&self->device, cudaEventSynchronize(staging->done), error);
    if (staging->residency) {
        result->experts = *staging->residency;
        note_residency(self, staging);
    }
    return ok;
}

static void *page_address(const CudaBackend *self, int page) {
    return (uint8_t *)self->plan.cache + page * self->plan.sizes.page_bytes;
}

static bool read_page(Backend *backend, int page, void *host, size_t bytes) {
    const CudaBackend *self = enter(backend);
    return page_copies_to_host(&self->page_copies, host, page_address(self, page), bytes);
}

static bool write_page(Backend *backend, int page, const void *host, size_t bytes) {
    const CudaBackend *self = enter(backend);
    return page_copies_to_device(&self->page_copies, page_address(self, page), host, bytes);
}

static bool pin(Backend *backend, void *host, size_t bytes, Error *error) {
    enter(backend);
    return page_copies_pin(host, bytes, error);
}

static void unpin(Backend *backend, void *host) {
    enter(backend);
    page_copies_unpin(host);
}

/* Reads the KV cache, the largest block at hand; before load, a block of its own. */
static double read_bandwidth(Backend *backend) {
    CudaBackend *self = enter(backend);
    const Plan *sizes = &self->plan.sizes;
    size_t bytes =
        self->plan.cache ? MIN(sizes->page_count * sizes->page_bytes, (size_t)4 << 30) : (size_t)1 << 30;
    const void *block = self->plan.cache ? self->plan.cache : device_alloc(&self->device, bytes);
    return block ? device_bandwidth(&self->device, block, bytes) : 0;
}

static size_t profile_bytes(const CudaBackend *self) { return (1 + self->graphs.count) * sizeof(Profile); }

static bool start_profile(Backend *backend, Error *error) {
    CudaBackend *self = enter(backend);
    if (!self->clock.sums)
        self->clock = (Clock){.last = device_alloc(&self->device, sizeof(uint64_t)),
                              .sums = device_alloc(&self->device, profile_bytes(self))};
    if (self->device.exhausted) return error_set(error, "the GPU has no memory left for a profile");
    cudaMemsetAsync(self->clock.sums, 0, profile_bytes(self), main_stream(self));
    self->profiling = true;
    return capture_graphs(self, error);
}

static bool end_profile(Backend *backend, Profile *prefill, Profile *decode, Error *error) {
    CudaBackend *self = enter(backend);
    Profile *sums = xcalloc(1, profile_bytes(self));
    copy_to_host(self, sums, self->clock.sums, profile_bytes(self));
    bool ok = device_finish(&self->device, error);
    *prefill = sums[0];
    *decode = (Profile){0};
    for (size_t i = 1; i <= self->graphs.count; i++)
        if (sums[i].readings[PART_IDLE] > decode->readings[PART_IDLE]) *decode = sums[i];
    free(sums);
    self->profiling = false;
    return ok && capture_graphs(self, error);
}

static bool force_misses(Backend *backend, float share, Error *error) {
    CudaBackend *self = enter(backend);
    self->plan.model.offload.forced_miss_share = share;
    return capture_graphs(self, error);
}

static void close_backend(Backend *backend) {
    CudaBackend *self = enter(backend);
    cudaStreamSynchronize(main_stream(self));
    graphs_close(&self->graphs);
    page_copies_close(&self->page_copies);
    expert_store_close(&self->experts);
    nccl_close(self->nccl);
    slot_memory_close(&self->slot_memory, false);
    cuda_device_close(&self->device);
    for (Staging *staging = self->stagings; staging < self->stagings + STEPS_IN_FLIGHT; staging++) {
        cudaFreeHost(staging->input);
        cudaFreeHost(staging->residency);
        if (staging->done) cudaEventDestroy(staging->done);
    }
    gpu_plan_close(&self->plan);
    free(self->tasks.tasks);
    free(self->samplings);
    free(self);
}

Backend *cuda_backend_open(const CudaOptions *options, Gpu *gpu, Error *error) {
    CudaBackend *self = xcalloc(1, sizeof *self);
    if (!cuda_device_open(&self->device, options, error)) {
        free(self);
        return NULL;
    }
    *gpu = self->device.gpu;
    self->options = *options;
    /* All that decides which kernels run. */
    snprintf(self->kind, sizeof self->kind, "sm_%d with %d SMs of %d KB, %zu MB of L2 and %.0f GB/s",
             gpu->compute_capability, gpu->sms, gpu->shared_per_sm >> 10, gpu->l2_bytes >> 20,
             gpu->bandwidth / 1e9);
    self->backend = (Backend){.device = self->device.gpu.name,
                              .kind = self->kind,
                              .device_count = self->device.visible_gpus,
                              .safer_link = nccl_variable_is_set(SAFER_LINK) ? NULL : SAFER_LINK,
                              .connect = connect_ranks,
                              .reduce = reduce,
                              .survey_link = survey_link,
                              .load = load,
                              .submit = submit,
                              .supply_masks = supply_masks,
                              .wait = wait_for_step,
                              .read_page = read_page,
                              .write_page = write_page,
                              .pin = pin,
                              .unpin = unpin,
                              .read_bandwidth = read_bandwidth,
                              .start_profile = start_profile,
                              .end_profile = end_profile,
                              .force_misses = force_misses,
                              .close = close_backend};
    return &self->backend;
}
