#include "backend/cuda/plan/buffers.h"

_Static_assert(BUFFER_COUNT < 8 * sizeof(BufferSet), "a BufferSet has a bit for each buffer");

static const struct {
    const char *name;
    ElementType type;
} BUFFERS[BUFFER_COUNT] = {
    [BUFFER_SEQUENCES] = {"sequences", ELEMENT_BYTE},
    [BUFFER_PAGE_TABLES] = {"page_tables", ELEMENT_I32},
    [BUFFER_KV_CACHE] = {"kv_cache", ELEMENT_BYTE},
    [BUFFER_RECURRENT_STATE] = {"recurrent_state", ELEMENT_BYTE},
    [BUFFER_EXPERT_POOL] = {"expert_pool", ELEMENT_BYTE},
    [BUFFER_BATCH] = {"batch", ELEMENT_BYTE},
    [BUFFER_MASKS] = {"masks", ELEMENT_I32},
    [BUFFER_RESULTS] = {"results", ELEMENT_BYTE},
    [BUFFER_PARTIAL_SUMS] = {"partial_sums", ELEMENT_F32},
    [BUFFER_PACK_COUNTS] = {"pack_counts", ELEMENT_I32},
    [BUFFER_FIRST_HALF_SUMS] = {"first_half_sums", ELEMENT_BF16},
    [BUFFER_SECOND_HALF_SUMS] = {"second_half_sums", ELEMENT_BF16},
    [BUFFER_TOKENS] = {"tokens", ELEMENT_I32},
    [BUFFER_CACHE_INDICES] = {"cache_indices", ELEMENT_I32},
    [BUFFER_COS_SIN] = {"cos_sin", ELEMENT_F32},
    [BUFFER_RESIDUAL] = {"residual", ELEMENT_F32},
    [BUFFER_STREAMS] = {"streams", ELEMENT_F32},
    [BUFFER_MIXER_SUMS] = {"mixer_sums", ELEMENT_F32},
    [BUFFER_MIXER_LOGITS] = {"mixer_logits", ELEMENT_F32},
    [BUFFER_NORMED] = {"normed", ELEMENT_BF16},
    [BUFFER_NORMED_FP8] = {"normed_fp8", ELEMENT_BYTE},
    [BUFFER_PERMUTED] = {"permuted", ELEMENT_BF16},
    [BUFFER_FP8_INPUT] = {"fp8_input", ELEMENT_BYTE},
    [BUFFER_ALL_REDUCE] = {"all_reduce", ELEMENT_BF16},
    [BUFFER_QKV] = {"qkv", ELEMENT_BF16},
    [BUFFER_LATENTS] = {"latents", ELEMENT_F32},
    [BUFFER_Q_LATENT] = {"q_latent", ELEMENT_BF16},
    [BUFFER_Q] = {"q", ELEMENT_BF16},
    [BUFFER_Q_ABSORBED] = {"q_absorbed", ELEMENT_BF16},
    [BUFFER_SPLIT_KV] = {"split_kv", ELEMENT_BYTE},
    [BUFFER_LATENT_OUT] = {"latent_out", ELEMENT_BF16},
    [BUFFER_CONTEXT_KV] = {"context_kv", ELEMENT_BF16},
    [BUFFER_EXPANDED_KV] = {"expanded_kv", ELEMENT_BF16},
    [BUFFER_LSE] = {"lse", ELEMENT_F32},
    [BUFFER_INDEX_Q] = {"index_q", ELEMENT_BF16},
    [BUFFER_BLOCK_SCORES] = {"block_scores", ELEMENT_F32},
    [BUFFER_CHOSEN_BLOCKS] = {"chosen_blocks", ELEMENT_I32},
    [BUFFER_ATTENTION_SHARES] = {"attention_shares", ELEMENT_BYTE},
    [BUFFER_MERGED_SHARES] = {"merged_shares", ELEMENT_BF16},
    [BUFFER_DELTA_LOGITS] = {"delta_logits", ELEMENT_F32},
    [BUFFER_DELTA_ACTIVATED] = {"delta_activated", ELEMENT_BF16},
    [BUFFER_DELTA_CHUNK_ROWS] = {"delta_chunk_rows", ELEMENT_BYTE},
    [BUFFER_ATTENTION_OUT] = {"attention_out", ELEMENT_BF16},
    [BUFFER_MLP_ACTIVATIONS] = {"mlp_activations", ELEMENT_BF16},
    [BUFFER_ROUTER_LOGITS] = {"router_logits", ELEMENT_F32},
    [BUFFER_TOP_K_IDS] = {"top_k_ids", ELEMENT_I32},
    [BUFFER_TOP_K_WEIGHTS] = {"top_k_weights", ELEMENT_F32},
    [BUFFER_SORTED_ROWS] = {"sorted_rows", ELEMENT_I32},
    [BUFFER_SORTED_TOKENS] = {"sorted_tokens", ELEMENT_I32},
    [BUFFER_EXPERT_RUNS] = {"expert_runs", ELEMENT_BYTE},
    [BUFFER_EXPERT_IN] = {"expert_in", ELEMENT_BF16},
    [BUFFER_EXPERT_IN_FP8] = {"expert_in_fp8", ELEMENT_BYTE},
    [BUFFER_EXPERT_ACTIVATIONS] = {"expert_activations", ELEMENT_BF16},
    [BUFFER_EXPERT_OUT] = {"expert_out", ELEMENT_BF16},
    [BUFFER_LOGITS] = {"logits", ELEMENT_F32},
    [BUFFER_LOGIT_SHARDS] = {"logit_shards", ELEMENT_F32},
    [BUFFER_ADJUSTED_LOGITS] = {"adjusted_logits", ELEMENT_F32},
    [BUFFER_SUMMARIES] = {"summaries", ELEMENT_BYTE},
    [BUFFER_SHORTLISTS] = {"shortlists", ELEMENT_BYTE},
    [BUFFER_MASSES] = {"masses", ELEMENT_BYTE},
    [BUFFER_LAST_ROWS] = {"last_rows", ELEMENT_I32},
    [BUFFER_EMBEDDED] = {"embedded", ELEMENT_F32},
    [BUFFER_EH_PROJ_IN] = {"eh_proj_in", ELEMENT_BF16},
    [BUFFER_DRAFT_RESIDUAL] = {"draft_residual", ELEMENT_F32},
};

const char *buffer_name(BufferId id) { return BUFFERS[id].name; }

ElementType buffer_type(BufferId id) { return BUFFERS[id].type; }

int buffer_element_bytes(BufferId id) {
    static const int BYTES[] = {[ELEMENT_BYTE] = 1, [ELEMENT_BF16] = 2, [ELEMENT_F32] = 4, [ELEMENT_I32] = 4};
    return BYTES[buffer_type(id)];
}

View view_from(View view, size_t element) {
    CHECK(element <= view.elements);
    view.data = (void *)((uintptr_t)view.data + element * buffer_element_bytes(view.id));
    view.elements -= element;
    return view;
}
