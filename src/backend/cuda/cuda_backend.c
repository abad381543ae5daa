#include "backend/cuda/cuda_backend.h"

#include <stdio.h>
#include <string.h>

#include "backend/cuda/loading.h"
#include "backend/cuda/nccl_settings.h"
#include "backend/cuda/reduction_choice.h"
#include "backend/cuda/stepping.h"

static const char SAFER_LINK[] = "NCCL_P2P_DISABLE";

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
    return cuda_capture_graphs(self, error);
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
    return ok && cuda_capture_graphs(self, error);
}

static bool force_misses(Backend *backend, float share, Error *error) {
    CudaBackend *self = enter(backend);
    self->plan.model.offload.forced_miss_share = share;
    return cuda_capture_graphs(self, error);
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
                              .load = cuda_load,
                              .submit = cuda_submit,
                              .supply_masks = cuda_supply_masks,
                              .wait = cuda_wait,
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
