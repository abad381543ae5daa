#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/slots.h"

static __global__ void admit(Slots s, const Admission *admissions, const int32_t *words) {
    enter_kernel();
    Admission a = admissions[blockIdx.x];
    Slot *slot = s.slots + a.slot;
    uint32_t *marks = s.marks + (size_t)a.slot * s.vocab;
    if (threadIdx.x == 0)
        slot->sampling = a.sampling, slot->ban_until = a.ban_until, slot->length = a.token_count;
    for (int i = threadIdx.x; i < s.vocab; i += blockDim.x) marks[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < a.token_count; i += blockDim.x) {
        int token = words[a.tokens_at + i];
        s.history[(size_t)a.slot * s.history_stride + i] = token;
        if (i < a.prompt_count)
            atomicOr(marks + token, MARK_IN_PROMPT);
        else
            atomicAdd(marks + token, MARK_ONE_OUTPUT);
    }
    for (int i = threadIdx.x; i < a.bias_count; i += blockDim.x) {
        TokenBias bias = ((const TokenBias *)(words + a.biases_at))[i];
        slot->biases[i] = bias.bias;
        atomicOr(marks + bias.token, i + 1);
    }
    for (int i = threadIdx.x; i < a.ban_count; i += blockDim.x)
        atomicOr(marks + words[a.bans_at + i], MARK_BANNED);
}

void launch_admit(const Gpu *gpu, const Slots *slots, const Admission *admissions, int count,
                  const int32_t *words) {
    launch(gpu, admit, count, 1024, 0, *slots, admissions, words);
}

static __global__ void update_pages(Slots s, const PageUpdate *updates, int count) {
    enter_kernel();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    PageUpdate update = updates[i];
    s.pages[((size_t)update.slot * s.groups + update.group) * s.table_pages + update.index] = update.page;
}

void launch_update_pages(const Gpu *gpu, const Slots *slots, const PageUpdate *updates, int count) {
    launch(gpu, update_pages, CEIL_DIV(count, 256), 256, 0, *slots, updates, count);
}

/* It releases nothing until it ends, so the step's kernels may read its results, and all that earlier steps
 * wrote, before their own waits. */
static __global__ void look_up_rows(Slots s, const Row *rows, int ahead,
                                    const __grid_constant__ RowFacts facts) {
    await_inputs();
    Row row = rows[blockIdx.x];
    int i = threadIdx.x;
    /* NO_DRAFT runs as token 0. */
    if (i == 0)
        facts.tokens[blockIdx.x] =
            max(0, s.history[(size_t)row.slot * s.history_stride + row.position + ahead]);
    if (i < s.groups) {
        int page = s.pages[((size_t)row.slot * s.groups + i) * s.table_pages + row.position / PAGE_TOKENS];
        facts.places[blockIdx.x * MAX_CACHE_GROUPS + i] = page * PAGE_TOKENS + row.position % PAGE_TOKENS;
    }
    for (int r = 0; r < facts.rope_count; r++) {
        const Rope &rope = facts.ropes[r];
        if (i >= rope.dims / 2) continue;
        float sin, cos;
        sincosf((float)row.position * rope.frequencies[i], &sin, &cos);
        facts.turns[r][blockIdx.x * (rope.dims / 2) + i] = {cos * rope.scale, sin * rope.scale};
    }
    __threadfence();
}

void launch_look_up_rows(const Gpu *gpu, const Slots *slots, const Row *rows, int count, int ahead,
                         const RowFacts *facts) {
    launch(gpu, look_up_rows, count, MAX_HEAD_DIM / 2, 0, *slots, rows, ahead, *facts);
}
