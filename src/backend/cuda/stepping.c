#include "backend/cuda/stepping.h"

#include <string.h>

#include "backend/cuda/plan/step_tasks.h"

static void read_residency(const CudaBackend *self, const Staging *staging) {
    const GpuOffload *offload = &self->plan.model.offload;
    if (staging->residency)
        copy_to_host(self, staging->residency, offload->residency.counts, offload_residency_bytes(offload));
}

/* The copy is not written again until a later step that uses this staging has been planned. */
static void note_residency(CudaBackend *self, const Staging *staging) {
    self->plan.model.offload.known_slots = (const int32_t *)(staging->residency + 1);
}

void cuda_read_first_residency(CudaBackend *self) {
    const Staging *last_used = &self->stagings[STEPS_IN_FLIGHT - 1];
    read_residency(self, last_used);
    note_residency(self, last_used);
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

void cuda_submit(Backend *backend, const Step *step) {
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

void cuda_supply_masks(Backend *backend, const uint32_t *masks) {
    CudaBackend *self = enter(backend);
    Staging *staging = &self->stagings[(self->submitted - 1) % STEPS_IN_FLIGHT];
    size_t bytes = (size_t)staging->mask_count * mask_words(self->plan.slots.vocab) * sizeof *masks;
    memcpy(staging->masks, masks, bytes);
    cudaMemcpyAsync(self->plan.masks, staging->masks, bytes, cudaMemcpyHostToDevice, main_stream(self));
    finish_step(self, staging);
}

bool cuda_wait(Backend *backend, StepResult *result, Error *error) {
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
