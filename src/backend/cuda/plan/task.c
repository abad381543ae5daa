#include "backend/cuda/plan/task.h"

#define TASK_NAME(kind, name, type) [kind] = #name,

const char *task_name(TaskKind kind) {
    static const char *const NAMES[TASK_KINDS] = {[TASK_ALL_REDUCE] = "all_reduce",
                                                  [TASK_COLLECTIVE] = "collective",
                                                  [TASK_STREAM_EXPERTS] = "stream_experts",
                                                  [TASK_TAP] = "tap",
                                                  KERNEL_TASKS(TASK_NAME)};
    return NAMES[kind];
}

const char *task_kernel_label(const Task *task) {
    switch (task->kind) {
    case TASK_EMBED: return "lookup";
    case TASK_UPDATE_STREAMS: return "streams";
    case TASK_REGISTER_GEMV:
    case TASK_ABSORB_AND_STORE: return "held";
    case TASK_STREAM_GEMV:
    case TASK_STREAM_GEMV_PAIR: return "matvec";
    case TASK_MMA_GEMM: return "mma";
    case TASK_WGMMA_GEMM: return "wgmma";
    case TASK_FP8_MMA_GEMM: return "mma8";
    case TASK_FP8_WGMMA_GEMM: return "wgmma8";
    case TASK_DIRECT_UP:
    case TASK_DIRECT_DOWN: return "direct";
    default: return NULL;
    }
}

int task_gemms(Task *task, Gemm *gemms[2]) {
    switch (task->kind) {
    case TASK_REGISTER_GEMV: gemms[0] = &task->register_gemv.gemm; return 1;
    case TASK_STREAM_GEMV: gemms[0] = &task->stream_gemv.gemm; return 1;
    case TASK_MMA_GEMM: gemms[0] = &task->mma_gemm.gemm; return 1;
    case TASK_WGMMA_GEMM: gemms[0] = &task->wgmma_gemm.gemm; return 1;
    case TASK_FP8_MMA_GEMM: gemms[0] = &task->fp8_mma_gemm.gemm; return 1;
    case TASK_FP8_WGMMA_GEMM: gemms[0] = &task->fp8_wgmma_gemm.gemm; return 1;
    case TASK_ABSORB_AND_STORE: gemms[0] = &task->absorb_and_store.absorb.gemm; return 1;
    case TASK_STREAM_GEMV_PAIR:
        gemms[0] = &task->stream_gemv_pair.parts[0].gemm;
        gemms[1] = &task->stream_gemv_pair.parts[1].gemm;
        return 2;
    default: return 0;
    }
}

static void *touch(BufferSet *set, View view, size_t elements) {
    CHECK(elements <= view.elements);
    *set |= BUFFER_BIT(view.id);
    return view.data;
}

const void *task_reads(Task *task, View view, size_t elements) { return touch(&task->reads, view, elements); }

const void *task_reads_early(Task *task, View view, size_t elements) {
    touch(&task->early_reads, view, elements);
    return task_reads(task, view, elements);
}

void *task_writes(Task *task, View view, size_t elements) { return touch(&task->writes, view, elements); }

void *task_updates(Task *task, View view, size_t elements) {
    task_reads(task, view, elements);
    return task_writes(task, view, elements);
}
