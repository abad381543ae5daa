/* A step as data: a list of tasks, each one kernel launch or one collective, with the buffers that it
 * touches. Run one after another, they give the step's results. schedule.h finds what may overlap. */
#pragma once

#include "backend/cuda/kernels/attention/contiguous.h"
#include "backend/cuda/kernels/attention/paged.h"
#include "backend/cuda/kernels/delta/delta_rule.h"
#include "backend/cuda/kernels/gemm/fp8.h"
#include "backend/cuda/kernels/gemm/mma.h"
#include "backend/cuda/kernels/gemm/wgmma.h"
#include "backend/cuda/kernels/moe/direct.h"
#include "backend/cuda/kernels/moe/fetch.h"
#include "backend/cuda/kernels/ranks/all_reduce.h"
#include "backend/cuda/kernels/ranks/shares.h"
#include "backend/cuda/kernels/rows/gate.h"
#include "backend/cuda/kernels/rows/gather.h"
#include "backend/cuda/kernels/rows/norm.h"
#include "backend/cuda/kernels/sampling/drafts.h"
#include "backend/cuda/kernels/sampling/screen.h"
#include "backend/cuda/kernels/sampling/shortlists.h"
#include "backend/cuda/kernels/sparse/sparse.h"
#include "backend/cuda/kernels/streams/streams.h"
#include "backend/cuda/plan/buffers.h"
#include "backend/cuda/plan/weights.h"
#include "backend/profile.h"

/* Each kernel: its kind, the name of its launcher and of its arguments in a Task, and their type. */
#define KERNEL_TASKS(ROW)                                                                                    \
    ROW(TASK_ADMIT, admit, Admit)                                                                            \
    ROW(TASK_UPDATE_PAGES, update_pages, UpdatePages)                                                        \
    ROW(TASK_RESTORE_STATES, restore_states, RestoreStates)                                                  \
    ROW(TASK_ADD_LENGTHS, add_lengths, AddLengths)                                                           \
    ROW(TASK_ROW_METADATA, row_metadata, RowMetadata)                                                        \
    ROW(TASK_EMBED, embed, Embedding)                                                                        \
    ROW(TASK_NORM, norm, NormRows)                                                                           \
    ROW(TASK_UPDATE_STREAMS, update_streams, UpdateStreams)                                                  \
    ROW(TASK_READ_STREAMS, read_streams, ReadStreams)                                                        \
    ROW(TASK_FUSED_ALL_REDUCE, fused_all_reduce, FusedAllReduce)                                             \
    ROW(TASK_TRIAL_TERMS, trial_terms, TrialTerms)                                                           \
    ROW(TASK_PACK_SHARES, pack_shares, AttentionShares)                                                      \
    ROW(TASK_MERGE_SHARES, merge_shares, AttentionShares)                                                    \
    ROW(TASK_FUSED_SHARES, fused_shares, FusedShares)                                                        \
    ROW(TASK_PERMUTE_COLUMNS, permute_columns, PermuteColumns)                                               \
    ROW(TASK_GATHER_ROWS, gather_rows, GatherRows)                                                           \
    ROW(TASK_SIGMOID_GATE, sigmoid_gate, SigmoidGate)                                                        \
    ROW(TASK_REGISTER_GEMV, register_gemv, RegisterGemv)                                                     \
    ROW(TASK_STREAM_GEMV, stream_gemv, StreamGemv)                                                           \
    ROW(TASK_STREAM_GEMV_PAIR, stream_gemv_pair, StreamGemvPair)                                             \
    ROW(TASK_MMA_GEMM, mma_gemm, MmaGemm)                                                                    \
    ROW(TASK_WGMMA_GEMM, wgmma_gemm, WgmmaGemm)                                                              \
    ROW(TASK_ROUND_ROWS, round_rows, RoundRows)                                                              \
    ROW(TASK_FP8_MMA_GEMM, fp8_mma_gemm, Fp8Gemm)                                                            \
    ROW(TASK_FP8_WGMMA_GEMM, fp8_wgmma_gemm, Fp8Gemm)                                                        \
    ROW(TASK_STORE_KV, store_kv, StoreKv)                                                                    \
    ROW(TASK_STORE_LATENT, store_latent, StoreLatent)                                                        \
    ROW(TASK_ABSORB_AND_STORE, absorb_and_store, AbsorbAndStore)                                             \
    ROW(TASK_PAGED_ATTENTION, paged_attention, PagedAttention)                                               \
    ROW(TASK_PAGED_LATENT_WGMMA, paged_latent_wgmma, PagedAttention)                                         \
    ROW(TASK_PAGED_GQA_WGMMA, paged_gqa_wgmma, PagedAttention)                                               \
    ROW(TASK_MERGE_SPLITS, merge_splits, MergeSplits)                                                        \
    ROW(TASK_GATHER_KV, gather_kv, GatherKv)                                                                 \
    ROW(TASK_CONTIGUOUS_MMA, contiguous_mma, ContiguousAttention)                                            \
    ROW(TASK_CONTIGUOUS_WGMMA, contiguous_wgmma, ContiguousAttention)                                        \
    ROW(TASK_CONTIGUOUS_MERGE, contiguous_merge, ContiguousAttention)                                        \
    ROW(TASK_POOL_KEYS, pool_keys, PoolKeys)                                                                 \
    ROW(TASK_SCORE_BLOCKS, score_blocks, ScoreBlocks)                                                        \
    ROW(TASK_CHOOSE_BLOCKS, choose_blocks, ChooseBlocks)                                                     \
    ROW(TASK_SPARSE_ATTENTION, sparse_attention, SparseAttention)                                            \
    ROW(TASK_SPARSE_MERGE, sparse_merge, SparseAttention)                                                    \
    ROW(TASK_DELTA_STEP, delta_step, DeltaRule)                                                              \
    ROW(TASK_DELTA_PREPARE_CHUNKS, delta_prepare_chunks, DeltaRule)                                          \
    ROW(TASK_DELTA_SCAN_CHUNKS, delta_scan_chunks, DeltaRule)                                                \
    ROW(TASK_DELTA_REPLAY, delta_replay, DeltaRule)                                                          \
    ROW(TASK_TOP_K, top_k, Route)                                                                            \
    ROW(TASK_SORT_PAIRS, sort_pairs, Route)                                                                  \
    ROW(TASK_FETCH_EXPERTS, fetch_experts, FetchExperts)                                                     \
    ROW(TASK_DIRECT_UP, direct_up, DirectUp)                                                                 \
    ROW(TASK_DIRECT_DOWN, direct_down, DirectDown)                                                           \
    ROW(TASK_BOUND_SCORES, bound_scores, Screen)                                                             \
    ROW(TASK_REFINE_LOGITS, refine_logits, Screen)                                                           \
    ROW(TASK_CONCAT_LOGITS, concat_logits, ConcatLogits)                                                     \
    ROW(TASK_SUMMARIZE_LOGITS, summarize_logits, Sampler)                                                    \
    ROW(TASK_SAMPLE, sample, Sampler)                                                                        \
    ROW(TASK_MAKE_SHORTLISTS, make_shortlists, ShortlistSampler)                                             \
    ROW(TASK_WEIGH_CONTENDERS, weigh_contenders, ShortlistSampler)                                           \
    ROW(TASK_ELECT_CONTENDER, elect_contender, ShortlistSampler)                                             \
    ROW(TASK_ACCEPT_DRAFTS, accept_drafts, Drafting)                                                         \
    ROW(TASK_LOOK_UP_DRAFTS, look_up_drafts, Drafting)                                                       \
    ROW(TASK_EH_PROJ_INPUT, eh_proj_input, EhProjInput)                                                      \
    ROW(TASK_SUMMARIZE_DRAFT_LOGITS, summarize_draft_logits, DraftSampler)                                   \
    ROW(TASK_SAMPLE_DRAFTS, sample_drafts, DraftSampler)

#define TASK_KIND(kind, name, type) kind,
#define TASK_ARGUMENTS(kind, name, type) type name;

typedef enum {
    KERNEL_TASKS(TASK_KIND) TASK_ALL_REDUCE,
    TASK_COLLECTIVE,
    TASK_STREAM_EXPERTS,
    TASK_TAP,
    TASK_KINDS
} TaskKind;

/* In place. For COLLECTIVE_ALL_GATHER, `data` is [ranks][count] bytes, and each rank has filled its own. For
 * COLLECTIVE_ALL_TO_ALL, it is two such arrays: what goes to each rank, and then what comes from each. */
typedef struct {
    enum {
        COLLECTIVE_SUM_F32,
        COLLECTIVE_SUM_BF16,
        COLLECTIVE_MAX_U64,
        COLLECTIVE_ALL_GATHER,
        COLLECTIVE_ALL_TO_ALL,
        /* Later tasks wait only for the previous one of this kind, or for this one after the next kind. */
        COLLECTIVE_SUM_IN_BACKGROUND,
        COLLECTIVE_AWAIT_BACKGROUND,
    } kind;
    void *data;
    size_t count;
} Collective;

/* The whole reduction of an operation's results over the ranks. The task's launch is that of its first part.
 */
typedef struct {
    NormRows partial_sums;
    Collective collective;
} AllReduce;

/* Has a copy engine bring some of a layer's experts, once all earlier tasks have ended. Later tasks wait only
 * for the copies of the previous task of this kind. It can be in no graph. */
typedef struct {
    const uint8_t *host;
    uint8_t *staging;
    size_t expert_bytes;
    int count;
    ExpertBits wanted;
} StreamExperts;

/* Waits for the GPU, and shows rows to Backend.tap. */
typedef struct {
    int op_index;
    const float *values;
    int rows, width, stride;
} Tap;

typedef enum { MAIN_STREAM, SIDE_STREAM, STREAM_COUNT } StreamId;

typedef struct {
    TaskKind kind;
    Part part; /* for the breakdown of a step's time */
    Launch launch;
    const GpuMatrix *matrices[2]; /* whose weights it reads, or whose input it permutes; or NULL */

    BufferSet reads, writes;
    BufferSet begins; /* scratch whose earlier contents no longer matter: a lifetime starts here */

    /* With PDL a kernel starts early, and waits for its predecessors only when it must. */
    BufferSet early_reads;    /* of `reads`, what it reads before that wait */
    BufferSet optional_reads; /* of `reads`, what it can be told to */
    BufferSet early_writes;   /* of `writes`, what is complete when it triggers the next launch */

    /* Set by schedule_tasks, along with launch.pdl and the arguments that are marked as scheduled. */
    StreamId stream;
    bool forks; /* before it, the side stream waits for the main one */
    bool joins; /* before it, the main stream waits for the side one */

    union {
        KERNEL_TASKS(TASK_ARGUMENTS)
        AllReduce all_reduce;
        Collective collective;
        StreamExperts stream_experts;
        Tap tap;
    };
} Task;

/* Zeroed, it is empty. It keeps its memory from one step to the next. Free `tasks` with free(). */
typedef struct {
    Task *tasks;
    size_t count, capacity;
    size_t first_sampling; /* from this task on, the step needs its masks */
    size_t scheduled;      /* the tasks before this one are final, and may have been launched */
} TaskList;

/* Such as "mma_gemm". */
const char *task_name(TaskKind kind);

/* What users know its matrices' kernel as, such as "matvec"; NULL if it multiplies none. */
const char *task_kernel_label(const Task *task);

/* Gives the task's GEMMs, and returns their number. */
int task_gemms(Task *task, Gemm *gemms[2]);

/* Whether `later` must see what `earlier` does, or must not disturb it. */
static inline bool task_depends_on(const Task *later, const Task *earlier) {
    return (earlier->writes & (later->reads | later->writes)) || (earlier->reads & later->writes);
}

/* What a task reads with a matrix's weights. */
static inline BufferSet matrix_buffers(const GpuMatrix *matrix) {
    return matrix->offloaded ? BUFFER_BIT(BUFFER_EXPERT_POOL) : 0;
}

/* Each declares that the task touches the first `elements` of a view, and returns their address. */
const void *task_reads(Task *task, View view, size_t elements);
const void *task_reads_early(Task *task, View view, size_t elements);
void *task_writes(Task *task, View view, size_t elements);
void *task_updates(Task *task, View view, size_t elements);
