#include "backend/cuda/loading.h"

#include "backend/cuda/plan/cache_size.h"
#include "backend/cuda/stepping.h"
#include "backend/cuda/upload.h"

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
    ScratchLayout scratch;
    if (!device_read_free_bytes(device, error) || !gpu_plan_sizes(&options, &sizes, &scratch, error) ||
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
    options.scratch = &scratch;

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

bool cuda_capture_graphs(CudaBackend *self, Error *error) {
    Executor executor = executor_of(self);
    if (executor.clock.sums) executor.clock.sums++;
    graphs_close(&self->graphs);
    return self->backend.tap || graphs_capture(&self->graphs, &self->plan, executor, error);
}

/* A graph holds only the weights' addresses, so it need not wait for them. */
static bool upload_and_capture(CudaBackend *self, Error *error) {
    Transfer *transfer = upload_start(&self->device, &self->plan.uploads, "Loading weights", error);
    if (!transfer) return false;
    bool captured = cuda_capture_graphs(self, error);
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

static bool fill_expert_pools(CudaBackend *self, Error *error) {
    const GpuOffload *offload = &self->plan.model.offload;
    if (!offload->layer_count) return true;
    Plan *sizes = &self->plan.sizes;
    sizes->offload.copy_rate = expert_store_copy_rate(offload, &self->device);
    sizes->time.model.fetch.seconds = (double)sizes->offload.host_bytes / sizes->offload.copy_rate;
    expert_store_fill_pools(offload, main_stream(self));
    cuda_read_first_residency(self);
    return device_finish(&self->device, error);
}

bool cuda_load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    CudaBackend *self = enter(backend);
    self->samplings = xcalloc(limits->max_slots, sizeof *self->samplings);
    bool ok = take_memory(self, program, limits, error) && open_stagings(self, error) &&
              page_copies_open(&self->page_copies, error) && upload_and_capture(self, error) &&
              round_head(self, error) && fill_expert_pools(self, error);
    uploads_free(&self->plan.uploads);
    *plan = self->plan.sizes;
    return ok;
}
