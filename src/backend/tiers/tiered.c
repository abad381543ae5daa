#include "backend/tiers/tiered.h"

#include <errno.h>
#include <string.h>

#include "backend/tiers/copier.h"
#include "base/log.h"
#include "base/memory.h"

/* The engine keeps a record for each page, and a tiny model has no use for millions. */
enum { MOST_PAGES = 1 << 18 };

/* Without a host tier, pages still pass through host memory on their way to the disk. */
enum { STAGING_BYTES = 256 << 20, LEAST_HOST_PAGES = 2, MOST_STAGING_PAGES = 1024 };

/* After the last step, its reply is on its way out, and often the client's next request on its way in. */
static const double TURNAROUND_SECONDS = 0.003;

typedef struct {
    bool has_entries;
    Copy *copies; /* [MAX_COPIES]: those that wait for the steps before */
    int copy_count;
} Queued;

typedef struct {
    Backend backend;
    Backend *device;
    TierOptions options;
    Gate gate;
    HostMemory *host;
    DiskStore *disk;
    Copier *copier;
    Queued queue[STEPS_IN_FLIGHT];
    unsigned submitted, awaited;
    int device_steps; /* of those in flight, the ones with entries */
    CopyResult results[MAX_COPIES];
} Tiered;

static size_t padded_page_bytes(const Plan *plan) { return ROUND_UP(plan->page_bytes, DISK_BLOCK_BYTES); }

bool tiered_plan(const TierOptions *options, Plan *plan, Error *error) {
    size_t page_bytes = padded_page_bytes(plan);
    TierPlan *tiers = &plan->tiers;
    *tiers = (TierPlan){0};
    if (options->path && options->disk_bytes < page_bytes)
        return error_set(error,
                         "--kv-cache-dir-size leaves a rank %zu bytes, but one page of the cache takes %zu; "
                         "raise it",
                         options->disk_bytes, page_bytes);
    if (options->path) tiers->disk_pages = (int)MIN(options->disk_bytes / page_bytes, MOST_PAGES);
    tiers->keeps_host = options->host_bytes / page_bytes >= LEAST_HOST_PAGES;
    if (tiers->keeps_host)
        tiers->host_pages = (int)MIN(options->host_bytes / page_bytes, MOST_PAGES);
    else if (options->path)
        tiers->host_pages = (int)MIN(MAX(STAGING_BYTES / page_bytes, LEAST_HOST_PAGES), MOST_STAGING_PAGES);
    return true;
}

/* A disk that is too full even for two empty files must not keep a server from starting. */
static bool open_disk(Tiered *self, Plan *plan, Error *error) {
    const TierOptions *options = &self->options;
    self->disk = disk_store_open(&(DiskOptions){.path = options->path,
                                                .identity = options->identity,
                                                .pages = plan->tiers.disk_pages,
                                                .page_bytes = padded_page_bytes(plan),
                                                .folder_bytes = options->folder_bytes},
                                 error);
    if (self->disk) {
        plan->tiers.stored = disk_store_pages(self->disk);
        plan->tiers.secret = disk_store_secret(self->disk);
        return true;
    }
    bool full = errno == ENOSPC || errno == EDQUOT;
    error_prepend(error, "--kv-cache-dir %s", options->path);
    if (full) log_warning("%s. Going on without it", error->message);
    plan->tiers.disk_pages = 0;
    return full;
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    Tiered *self = (Tiered *)backend;
    if (!self->device->load(self->device, program, limits, plan, error) ||
        !tiered_plan(&self->options, plan, error) ||
        (plan->tiers.disk_pages && !open_disk(self, plan, error)))
        return false;
    if (!plan->tiers.host_pages) return true;

    self->host = host_memory_open(self->device, &self->gate, plan->tiers.host_pages, padded_page_bytes(plan),
                                  self->options.spared_bytes, error);
    if (!self->host) return false;
    CopierOptions options = {.device = self->device,
                             .gate = &self->gate,
                             .host = self->host,
                             .disk = self->disk,
                             .page_bytes = padded_page_bytes(plan)};
    for (int group = 0; group <= SNAPSHOT_GROUP; group++)
        options.group_bytes[group] = plan_group_bytes(plan, program, group);
    self->copier = copier_open(&options, error);
    return self->copier != NULL;
}

static void submit(Backend *backend, const Step *step) {
    Tiered *self = (Tiered *)backend;
    CHECK(self->submitted - self->awaited < STEPS_IN_FLIGHT && step->copy_count <= MAX_COPIES);
    bool is_oldest = self->submitted == self->awaited;
    Queued *queued = &self->queue[self->submitted++ % STEPS_IN_FLIGHT];
    queued->has_entries = step->entry_count > 0;
    queued->copy_count = is_oldest ? 0 : step->copy_count;
    if (queued->copy_count) memcpy(queued->copies, step->copies, step->copy_count * sizeof(Copy));
    if (queued->has_entries) gate_shut(&self->gate, LAUNCH_SECONDS);
    if (is_oldest) copier_start(self->copier, step->copies, step->copy_count);
    if (!queued->has_entries) return;
    self->device->submit(self->device, step);
    self->device_steps++;
    gate_open(&self->gate);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    Backend *device = ((Tiered *)backend)->device;
    device->supply_masks(device, masks);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    Tiered *self = (Tiered *)backend;
    CHECK(self->submitted != self->awaited);
    *result = (StepResult){0};
    if (self->queue[self->awaited++ % STEPS_IN_FLIGHT].has_entries) {
        if (!self->device->wait(self->device, result, error)) return false;
        if (!--self->device_steps) gate_shut(&self->gate, TURNAROUND_SECONDS);
    }
    if (!self->copier) return true;
    const Queued *next = &self->queue[self->awaited % STEPS_IN_FLIGHT];
    if (self->submitted != self->awaited) copier_start(self->copier, next->copies, next->copy_count);
    result->copies = self->results;
    result->copy_count = copier_take_results(self->copier, self->results);
    return true;
}

static double read_bandwidth(Backend *backend) {
    Backend *device = ((Tiered *)backend)->device;
    return device->read_bandwidth(device);
}

static void close_backend(Backend *backend) {
    Tiered *self = (Tiered *)backend;
    copier_close(self->copier);
    disk_store_close(self->disk);
    host_memory_close(self->host);
    gate_destroy(&self->gate);
    self->device->close(self->device);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) free(self->queue[i].copies);
    free(self);
}

Backend *tiered_backend_open(Backend *device, const TierOptions *options) {
    Tiered *self = xcalloc(1, sizeof *self);
    self->device = device;
    self->options = *options;
    gate_init(&self->gate);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) self->queue[i].copies = xcalloc(MAX_COPIES, sizeof(Copy));
    self->backend = (Backend){.device = device->device,
                              .load = load,
                              .submit = submit,
                              .supply_masks = supply_masks,
                              .wait = wait_for_step,
                              .read_bandwidth = read_bandwidth,
                              .close = close_backend};
    return &self->backend;
}
