#include "backend/cuda/kernels/batch/slots.h"
#include "backend/cuda/kernels/common/primitives.cuh"

static __global__ void admit(GpuSlots s, const Admission *admissions, const int32_t *words) {
    pdl_launch_and_wait();
    Admission a = admissions[blockIdx.x];
    GpuSlot *slot = s.slots + a.slot;
    uint32_t *token_states = s.token_states + (size_t)a.slot * s.vocab;
    if (threadIdx.x == 0) {
        const Sampling &sampling = a.sampling;
        bool penalizes = sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
                         sampling.frequency_penalty != 0;
        slot->rules = {.sampling = sampling,
                       .ban_until = a.ban_until,
                       .by_token = penalizes || a.bias_count || a.ban_count};
        slot->length = a.token_count;
    }
    for (int i = threadIdx.x; i < s.vocab; i += blockDim.x) token_states[i] = 0;
    __syncthreads(); /* the token states are cleared */

    /* The history, the biases and the bans. They may name the same token, hence the atomics. */
    for (int i = threadIdx.x; i < a.token_count; i += blockDim.x) {
        int token = words[a.tokens_at + i];
        s.history[(size_t)a.slot * s.history_stride + i] = token;
        if (i < a.prompt_count)
            atomicOr(token_states + token, TOKEN_IN_PROMPT);
        else
            atomicAdd(token_states + token, TOKEN_ONE_USE);
    }
    for (int i = threadIdx.x; i < a.bias_count; i += blockDim.x) {
        TokenBias bias = ((const TokenBias *)(words + a.biases_at))[i];
        slot->biases[i] = bias.bias;
        atomicOr(token_states + bias.token, i + 1);
    }
    for (int i = threadIdx.x; i < a.ban_count; i += blockDim.x)
        atomicOr(token_states + words[a.bans_at + i], TOKEN_BANNED);
}

void launch_admit(const Launch *launch, const Admit *p) {
    launch_kernel<admit>(launch, p->slots, p->admissions, p->words);
}

static __global__ void update_pages(GpuSlots s, const PageUpdate *updates, int count) {
    pdl_launch_and_wait();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    PageUpdate update = updates[i];
    page_table(&s, update.slot, update.group)[update.index] = update.page;
}

void launch_update_pages(const Launch *launch, const UpdatePages *p) {
    launch_kernel<update_pages>(launch, p->slots, p->updates, p->count);
}

/* It has no PDL trigger, so the next kernel starts only once it ends. The step's kernels may therefore read
 * its results, and all that earlier steps wrote, before their own PDL waits. */
static __global__ void row_metadata(const __grid_constant__ RowMetadata p) {
    const GpuSlots &s = p.slots;
    pdl_wait();
    BatchRow row = p.rows[blockIdx.x];
    int i = threadIdx.x;

    /* The row's token. NO_DRAFT runs as token 0. */
    if (i == 0)
        p.tokens[blockIdx.x] =
            max(0, s.history[(size_t)row.slot * s.history_stride + row.position + p.ahead]);

    /* Where its record goes in each group's KV cache. */
    if (i < s.groups) {
        int record = row.position >> p.share.shift;
        int page = page_table(&s, row.slot, i)[record / KV_PAGE_TOKENS];
        if (!share_holds(p.share, row.position)) page = p.spare_page;
        p.cache_indices[blockIdx.x * MAX_CACHE_GROUPS + i] = page * KV_PAGE_TOKENS + record % KV_PAGE_TOKENS;
    }

    /* Its rotations. */
    for (int r = 0; r < p.rope_count; r++) {
        const Rope &rope = p.ropes[r];
        if (i >= rope.dims / 2) continue;
        float sin, cos;
        sincosf((float)row.position * rope.frequencies[i], &sin, &cos);
        ((float2 *)p.cos_sin[r])[blockIdx.x * (rope.dims / 2) + i] = {cos * rope.scale, sin * rope.scale};
    }
    __threadfence();
}

void launch_row_metadata(const Launch *launch, const RowMetadata *p) {
    launch_kernel<row_metadata>(launch, *p);
}
