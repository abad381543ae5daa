#include "backend/cuda/plan/schedule.h"

/* Streams. With up to some hundred rows, a router's GEMM and the sort leave most of the GPU idle, so the
 * GEMMs before them that they do not depend on run beside them. Work that fills the GPU gained nothing from
 * company, so the streams join before it. */
enum { MAX_OVERLAPPED_ROWS = 256 };

static const Gemm *short_dense_gemm(Task *task) {
    Gemm *gemms[2];
    bool is_short = task_gemms(task, gemms) == 1 && !gemms[0]->experts && gemms[0]->m <= MAX_OVERLAPPED_ROWS;
    return is_short && !task->early_reads ? gemms[0] : NULL;
}

static bool leaves_gpu_idle(Task *task) {
    const Gemm *gemm = short_dense_gemm(task);
    if (gemm) return gemm->n <= MAX_EXPERTS;
    return task->kind == TASK_TOP_K || task->kind == TASK_SORT_PAIRS || task->kind == TASK_FETCH_EXPERTS;
}

static bool depends_on_any(const Task *task, const Task *first, const Task *end) {
    for (const Task *earlier = first; earlier < end; earlier++)
        if (task_depends_on(task, earlier)) return true;
    return false;
}

/* Fork and join both lie in the range, so that a graph can hold it. */
static void assign_streams(Task *begin, Task *end) {
    for (Task *task = begin; task < end; task++) {
        if (!leaves_gpu_idle(task)) continue;
        Task *first = task;
        while (first > begin && short_dense_gemm(first - 1) && !task_depends_on(task, first - 1)) first--;
        if (first == task) continue;
        Task *join = task + 1;
        while (join < end && leaves_gpu_idle(join) && !depends_on_any(join, first, task)) join++;
        if (join == end) return;

        for (Task *moved = first; moved < task; moved++) moved->stream = SIDE_STREAM;
        first->forks = true;
        join->joins = true;
        begin = join + 1;
        task = join;
    }
}

/* PDL. A kernel starts once its predecessor has triggered. Most trigger at once, so any number of earlier
 * kernels may still be running. But each one's wait ends only when its predecessor has, so after a kernel
 * that triggers late, behind its wait, all before that kernel are complete. */
typedef struct {
    Task *tasks;
    long complete;                 /* all tasks up to this one have ended before the next starts */
    long last_write[BUFFER_COUNT]; /* the task after whose end the buffer is ready */
} Progress;

static bool always_triggers_late(const Task *task) {
    return task->kind == TASK_ROW_METADATA || task->kind == TASK_DIRECT_UP;
}

/* False if it is not a kernel that can be told to. */
static bool set_late_trigger(Task *task) {
    Gemm *gemms[2];
    int count = task_gemms(task, gemms);
    for (int i = 0; i < count; i++) gemms[i]->late_trigger = true;
    return count > 0;
}

/* Whether the buffers are ready when task `index` starts, if need be by a later trigger before it. */
static bool make_ready(Progress *progress, BufferSet buffers, long index) {
    long writer = progress->complete;
    while (buffers) {
        BufferId id = buffer_set_pop(&buffers);
        writer = MAX(writer, progress->last_write[id]);
    }
    for (long i = writer + 1; i < index && writer > progress->complete; i++)
        if (progress->tasks[i].stream == MAIN_STREAM && set_late_trigger(&progress->tasks[i]))
            progress->complete = i - 1;
    return writer <= progress->complete;
}

static void allow_optional_reads(Task *task) {
    Gemm *gemms[2];
    if (task->kind == TASK_DIRECT_UP)
        task->direct_up.moe.x_ready = true;
    else if (task->kind == TASK_FUSED_ALL_REDUCE)
        task->fused_all_reduce.polls_sums = true;
    else if (task_gemms(task, gemms))
        gemms[0]->runs_ready = true;
}

static void note_writes(Progress *progress, long index) {
    const Task *task = &progress->tasks[index];
    long end = index;
    while (task->stream == SIDE_STREAM && !progress->tasks[end + 1].joins) end++;
    for (BufferSet writes = task->writes; writes;) {
        BufferId id = buffer_set_pop(&writes);
        progress->last_write[id] = task->early_writes & BUFFER_BIT(id) ? end - 1 : end;
    }
}

/* The second half reads the first one's keys early, as if an earlier step had stored them. */
static bool ends_half(const Task *task) {
    return task->kind == TASK_ALL_REDUCE && task->all_reduce.collective.kind == COLLECTIVE_SUM_IN_BACKGROUND;
}

static void assign_triggers(TaskList *list, const Gpu *gpu) {
    /* Task -1 stands for all that came before the list. */
    Progress progress = {.tasks = list->tasks, .complete = -2};
    for (BufferId id = 0; id < BUFFER_COUNT; id++) progress.last_write[id] = -1;
    for (long i = 0; i < (long)list->count; i++) {
        Task *task = &list->tasks[i];
        task->launch.pdl = gpu->pdl && !ends_half(task) && make_ready(&progress, task->early_reads, i);
        if (task->stream == MAIN_STREAM && !task->launch.pdl) progress.complete = i - 1;
        /* It should start to poll only once the GEMM that it polls is at work. */
        if (task->kind == TASK_FUSED_ALL_REDUCE && task->optional_reads && i > 0 &&
            set_late_trigger(task - 1))
            progress.complete = MAX(progress.complete, i - 2);
        if (task->optional_reads && make_ready(&progress, task->optional_reads, i))
            allow_optional_reads(task);
        if (always_triggers_late(task)) progress.complete = i - 1;
        note_writes(&progress, i);
    }
}

/* For a few tokens, the next kernels' early loads slow the GEMM that ends an operation, and the one before
 * GQA. Only the many short kernels of one token's latent attention leave the memory time for both, and only
 * where an SM has room for both. */
static void delay_triggers_for_speed(TaskList *list, const Gpu *gpu) {
    bool latent = false;
    for (const Task *task = list->tasks; task < list->tasks + list->count; task++)
        latent |= (task->writes & BUFFER_BIT(BUFFER_LATENTS)) != 0;
    for (Task *task = list->tasks; task < list->tasks + list->count; task++) {
        Gemm *gemms[2];
        if (!task_gemms(task, gemms)) continue;
        int tokens = gemms[0]->m;
        bool has_time = latent && tokens == 1 && !gpu_has_small_sms(gpu);
        bool precedes_gqa = task + 1 < list->tasks + list->count && task[1].kind == TASK_STORE_KV;
        if ((gemms[0]->epilogue == EPILOGUE_ADD && tokens <= 4 && !has_time) ||
            (precedes_gqa && tokens <= 32))
            set_late_trigger(task);
    }
}

static void assign_workspaces(Task *task, const Workspaces *workspaces) {
    Gemm *gemms[2];
    for (int i = task_gemms(task, gemms) - 1; i >= 0; i--) {
        gemms[i]->split_k = workspaces->split_k[task->stream];
        gemms[i]->guard = workspaces->guard;
    }
    if (task->kind == TASK_FUSED_ALL_REDUCE) task->fused_all_reduce.guard = workspaces->guard;
    if (task->kind == TASK_FUSED_SHARES) task->fused_shares.guard = workspaces->guard;
    if (task->kind == TASK_CONTIGUOUS_WGMMA) task->contiguous_wgmma.guard = workspaces->guard;
    if (task->kind == TASK_PAGED_LATENT_WGMMA || task->kind == TASK_PAGED_GQA_WGMMA)
        task->paged_attention.guard = workspaces->guard;
}

void schedule_tasks(TaskList *list, const Gpu *gpu, const Workspaces *workspaces) {
    if (list->scheduled == list->count) return;
    TaskList added = {.tasks = list->tasks + list->scheduled, .count = list->count - list->scheduled};
    if (workspaces->split_k[SIDE_STREAM]) {
        Task *sampling = list->tasks + MAX(list->first_sampling, list->scheduled);
        assign_streams(added.tasks, sampling);
        assign_streams(sampling, added.tasks + added.count);
    }
    assign_triggers(&added, gpu);
    delay_triggers_for_speed(&added, gpu);
    for (size_t i = 0; i < added.count; i++) assign_workspaces(&added.tasks[i], workspaces);
    list->scheduled = list->count;
}
