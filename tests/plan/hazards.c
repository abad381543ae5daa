#include "plan/hazards.h"

#include <string.h>

static bool overlap(const GpuPlan *plan, BufferId a, BufferId b) {
    if (a == b) return true;
    if (a < FIRST_SCRATCH_BUFFER || b < FIRST_SCRATCH_BUFFER) return false;
    const ScratchLayout *scratch = &plan->scratch;
    uintptr_t first = (uintptr_t)scratch->addresses[a], second = (uintptr_t)scratch->addresses[b];
    return MAX(first, second) < MIN(first + scratch->bytes[a], second + scratch->bytes[b]);
}

/* All buffers that share memory with one of the set. */
static BufferSet aliases_of(const BufferSet aliases[BUFFER_COUNT], BufferSet set) {
    BufferSet all = 0;
    while (set) all |= aliases[buffer_set_pop(&set)];
    return all;
}

static const char *first_name(BufferSet set) { return buffer_name(buffer_set_pop(&set)); }

static bool check_launch(const Gpu *gpu, const Task *task, Error *error) {
    const Launch *launch = &task->launch;
    const Grid *grid = &launch->grid;
    if (task->kind == TASK_COLLECTIVE || task->kind == TASK_STREAM_EXPERTS || task->kind == TASK_TAP)
        return true;
    if (grid->x < 1 || grid->y < 1 || grid->z < 1 || grid->y > 65535 || grid->z > 65535)
        return error_set(error, "its grid is %d x %d x %d", grid->x, grid->y, grid->z);
    if (launch->threads < 1 || launch->threads > 1024 || launch->threads % WARP_THREADS)
        return error_set(error, "it has %d threads", launch->threads);
    if (launch->shared_bytes > gpu->shared_per_block)
        return error_set(error, "it asks for %d bytes of shared memory", launch->shared_bytes);
    bool needs_hopper = task->kind == TASK_WGMMA_GEMM || task->kind == TASK_CONTIGUOUS_WGMMA ||
                        task->kind == TASK_PAGED_LATENT_WGMMA || task->kind == TASK_PAGED_GQA_WGMMA ||
                        (launch->cluster > 1 && task->kind != TASK_FUSED_ALL_REDUCE);
    bool needs_sm_90 = launch->pdl || launch->cluster > 1;
    if (launch->cluster > 8 || grid->x % MAX(launch->cluster, 1))
        return error_set(error, "its clusters have %d of %d blocks", launch->cluster, grid->x);
    if ((needs_hopper && gpu->compute_capability != 90) || (needs_sm_90 && gpu->compute_capability < 90))
        return error_set(error, "the GPU lacks its instructions");
    return true;
}

/* Blocks that divide one tile's work are meant to run at the same time, and wgmma's wait for each other. */
static bool check_wave(const Gpu *gpu, const Task *task, Error *error) {
    const Launch *launch = &task->launch;
    int blocks = 0;
    if (task->kind == TASK_MMA_GEMM) blocks = (int)task->mma_gemm.grid.stream_k_blocks;
    if (task->kind == TASK_WGMMA_GEMM || task->kind == TASK_FP8_WGMMA_GEMM) blocks = launch->grid.x;
    if (task->kind == TASK_PAGED_ATTENTION && !task->paged_attention.work && launch->grid.y > 1 &&
        !gpu->invariant)
        blocks = launch->grid.x * launch->grid.y * launch->grid.z;
    int wave = gpu->sms * (gpu->shared_per_sm / (launch->shared_bytes + RESERVED_SHARED_BYTES));
    return blocks <= wave || error_set(error, "its %d blocks need a second wave after %d", blocks, wave);
}

/* Every pointer into scratch among the arguments must lie in a buffer that the task declares. */
static bool check_pointers(const GpuPlan *plan, const Task *task, Error *error) {
    const ScratchLayout *scratch = &plan->scratch;
    uintptr_t low = UINTPTR_MAX, high = 0;
    for (BufferId id = FIRST_SCRATCH_BUFFER; id < BUFFER_COUNT; id++) {
        low = MIN(low, (uintptr_t)scratch->addresses[id]);
        high = MAX(high, (uintptr_t)scratch->addresses[id] + scratch->bytes[id]);
    }
    for (size_t at = offsetof(Task, norm); at < sizeof *task; at += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, (const char *)task + at, sizeof word);
        bool declared = word < low || word >= high;
        for (BufferSet set = (task->reads | task->writes) & SCRATCH_BUFFERS; set && !declared;) {
            BufferId id = buffer_set_pop(&set);
            declared = word - (uintptr_t)scratch->addresses[id] <= scratch->bytes[id];
        }
        if (!declared) return error_set(error, "its argument at byte %zu points to undeclared scratch", at);
    }
    return true;
}

static bool triggers_late(Task *task) {
    Gemm *gemms[2];
    int count = task_gemms(task, gemms);
    if (count) return gemms[0]->late_trigger && gemms[count - 1]->late_trigger;
    return task->kind == TASK_ROW_METADATA || task->kind == TASK_DIRECT_UP;
}

static BufferSet reads_before_wait(Task *task) {
    Gemm *gemms[2];
    bool told = task_gemms(task, gemms) ? gemms[0]->runs_ready
                                        : task->kind == TASK_DIRECT_UP && task->direct_up.moe.x_ready;
    told |= task->kind == TASK_FUSED_ALL_REDUCE && task->fused_all_reduce.polls_sums;
    return task->early_reads | (told ? task->optional_reads : 0);
}

typedef struct {
    BufferSet aliases[BUFFER_COUNT];
    BufferSet intact;  /* written, and not overwritten since */
    BufferSet writing; /* by kernels that may still run when the next one on the main stream starts */
    BufferSet touched[STREAM_COUNT], written[STREAM_COUNT]; /* since the fork */
    bool forked;
    BufferSet in_background; /* what NCCL may still be summing */
} Simulation;

static bool check_streams(Simulation *state, const GpuPlan *plan, Task *task, Error *error) {
    if (task->joins) {
        state->writing |= state->written[SIDE_STREAM];
        state->forked = false;
    }
    if (task->forks) {
        if (state->forked) return error_set(error, "it forks before the last join");
        memset(state->touched, 0, sizeof state->touched);
        memset(state->written, 0, sizeof state->written);
        state->forked = true;
    }
    Gemm *gemms[2];
    if (task_gemms(task, gemms) &&
        (!gemms[0]->split_k || gemms[0]->split_k != plan->workspaces.split_k[task->stream]))
        return error_set(error, "it lacks its stream's split-K workspace");
    if (!state->forked) return task->stream == MAIN_STREAM || error_set(error, "its stream was not forked");
    state->touched[task->stream] |= task->reads | task->writes;
    state->written[task->stream] |= task->writes;
    BufferSet raced =
        (aliases_of(state->aliases, state->written[MAIN_STREAM]) & state->touched[SIDE_STREAM]) |
        (aliases_of(state->aliases, state->written[SIDE_STREAM]) & state->touched[MAIN_STREAM]);
    return !raced || error_set(error, "the two streams race for %s", first_name(raced));
}

static bool check_background(Simulation *state, const Task *task, Error *error) {
    BufferSet raced = (task->reads | task->writes) & state->in_background;
    if (raced) return error_set(error, "it races with NCCL for %s", first_name(raced));
    if (task->kind == TASK_COLLECTIVE && task->collective.kind == COLLECTIVE_AWAIT_BACKGROUND)
        state->in_background = 0;
    if (task->kind == TASK_ALL_REDUCE && task->all_reduce.collective.kind == COLLECTIVE_SUM_IN_BACKGROUND)
        state->in_background = task->writes & ~BUFFER_BIT(BUFFER_PARTIAL_SUMS);
    return true;
}

static bool check_early_reads(Simulation *state, Task *task, Error *error) {
    if (task->stream == MAIN_STREAM && !task->launch.pdl) state->writing = 0;
    BufferSet raced = reads_before_wait(task) & aliases_of(state->aliases, state->writing);
    if (raced) return error_set(error, "it reads %s before that is complete", first_name(raced));
    if (task->stream != MAIN_STREAM) return true;
    if (triggers_late(task)) state->writing = 0;
    state->writing |= task->writes & ~task->early_writes;
    return true;
}

static bool check_lifetimes(Simulation *state, const Task *task, Error *error) {
    BufferSet lost = task->reads & SCRATCH_BUFFERS & ~(state->intact & ~task->begins);
    if (lost) return error_set(error, "it reads %s, which is unwritten or overwritten", first_name(lost));
    for (BufferSet writes = task->writes; writes;) {
        BufferId id = buffer_set_pop(&writes);
        BufferSet others = state->aliases[id] & ~BUFFER_BIT(id);
        if (others & (task->reads | task->writes))
            return error_set(error, "its %s overlaps another of its buffers", buffer_name(id));
        state->intact &= ~others;
    }
    state->intact = (state->intact & ~task->begins) | task->writes;
    return true;
}

bool check_tasks(const GpuPlan *plan, const TaskList *list, Error *error) {
    /* Kernels of the step before, or its admissions, may still be running. */
    Simulation state = {.writing = BUFFER_BIT(BUFFER_COUNT) - 1};
    for (BufferId a = 0; a < BUFFER_COUNT; a++)
        for (BufferId b = 0; b < BUFFER_COUNT; b++)
            state.aliases[a] |= overlap(plan, a, b) ? BUFFER_BIT(b) : 0;
    for (size_t i = 0; i < list->count; i++) {
        Task *task = &list->tasks[i];
        bool ok = (i != list->first_sampling || !state.forked ||
                   error_set(error, "a fork crosses from one graph to the next")) &&
                  check_launch(&plan->gpu, task, error) && check_wave(&plan->gpu, task, error) &&
                  check_pointers(plan, task, error) && check_streams(&state, plan, task, error) &&
                  check_background(&state, task, error) && check_early_reads(&state, task, error) &&
                  check_lifetimes(&state, task, error);
        if (!ok) return error_wrap(error, "task %zu, %s", i, task_name(task->kind));
    }
    if (state.in_background) return error_set(error, "nothing waits for NCCL's last sum");
    return !state.forked || error_set(error, "the side stream is never joined");
}
