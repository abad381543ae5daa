/* The contract between the engine and a device. One thread at a time calls a back end.
 * After load, a step takes no more of the device's memory, and steady decoding allocates nothing. */
#pragma once

#include "backend/cache_type.h"
#include "backend/drafting.h"
#include "backend/fp8_inputs.h"
#include "backend/peers.h"
#include "backend/profile.h"
#include "backend/step.h"
#include "backend/step_time.h"
#include "base/error.h"
#include "base/memory.h"
#include "model/program.h"

enum { STEPS_IN_FLIGHT = 2 };

/* For routed experts in host memory. Only a GPU heeds it. Zeroed, all weights are on the device. */
typedef struct {
    size_t host_bytes; /* the most that may be kept there */
    size_t pool_bytes; /* of their slots on the device; 0 for all that the cache leaves */
    int cache_pages;   /* that the cache wants, unless Limits.cache_bytes is set */
} OffloadLimits;

typedef struct {
    int max_len;         /* tokens in a sequence, prompt and output */
    int max_slots;       /* sequences running at once */
    int max_rows;        /* rows in a step; at least limits_decode_rows() */
    int max_top;         /* alternatives with a TokenLogprob */
    double memory_share; /* of a GPU's total memory, for everything */
    size_t cache_bytes;  /* overrides memory_share; 0 leaves the size to the back end */
    CacheType cache_type;
    Fp8Scope fp8;         /* the matrices that get FP8 inputs in long prompts */
    int drafts;           /* k in step.h, up to MAX_DRAFTS; 0 is plain decoding */
    bool varies_depth;    /* if not, every verifying entry has depth k, and mtp_drafts is k if it can be */
    bool no_prefix_cache; /* then no pages are kept for snapshots either */
    DraftRules draft_rules;
    OffloadLimits offload;
} Limits;

/* The most rows of a step in which every slot decodes. Where the depth varies, drafts share a few rows: with
 * more, arithmetic would set a step's pace, and they would gain nothing. */
static inline int limits_decode_rows(const Limits *limits) {
    enum { SHARED_DRAFT_ROWS = 256 };
    int rows = limits->max_slots * (limits->drafts + 1);
    if (!limits->varies_depth) return rows;
    return MIN(MIN(rows, limits->max_slots + SHARED_DRAFT_ROWS), MAX(limits->max_rows, limits->max_slots));
}

/* Every position that a slot is asked to hold, in its history or its page tables, is below this. Each step in
 * flight may accept k tokens more than the host counts on, and k drafts follow the last. */
static inline int limits_positions(const Limits *limits) {
    return limits->max_len + (STEPS_IN_FLIGHT + 1) * limits->drafts;
}

/* The tiers below the device's own pages (tiers/tiered.h). Zeroed, there are none. */
typedef struct {
    int host_pages, disk_pages;
    bool keeps_host;          /* if not, host pages only serve on the way to the disk */
    const StoredPage *stored; /* [disk_pages], after load and until the first copy */
    uint64_t secret;          /* with disk pages: the seed of their prefixes' hashes */
} TierPlan;

/* Zeroed, no experts are in host memory. Those that are do not count among Plan.weight_bytes. */
typedef struct {
    int layers;
    size_t host_bytes;
    size_t pool_bytes, staging_bytes; /* on the device */
    double copy_rate;                 /* after load: the bytes a second of a plain copy to the device */
} OffloadPlan;

/* What load settled on. Whether a sequence of max_len fits the pages is for the engine to check. */
typedef struct {
    Limits limits;
    int page_tokens, page_count;
    size_t page_bytes; /* page_tokens * cache_layers * cache_token_bytes(), or a rank's share of them */
    size_t weight_bytes, scratch_bytes;
    size_t state_bytes; /* the recurrent state of all slots */
    int snapshot_pages; /* that one slot's takes; 0 without any */
    TierPlan tiers;
    OffloadPlan offload;
    StepTime time;
} Plan;

/* In a PageKey, it stands for a page of a snapshot (step.h). */
enum { SNAPSHOT_GROUP = MAX_CACHE_GROUPS };

/* How much of a page, from its start, holds a group's state. */
static inline size_t plan_group_bytes(const Plan *plan, const Program *program, int group) {
    if (group == SNAPSHOT_GROUP) return plan->page_bytes;
    return plan->page_bytes / (size_t)program->cache_layers * (size_t)program->group_layers[group];
}

/* The most that a Step may carry. Any one admission fits, with the page updates for all of its history. */
static inline int plan_max_state_copies(const Plan *plan) {
    return plan->snapshot_pages ? 2 * plan->limits.max_slots : 0;
}

static inline int plan_max_words(const Plan *plan) {
    return 2 * plan->limits.max_len + 2 * MAX_BIASES + MAX_BANS +
           plan_max_state_copies(plan) * plan->snapshot_pages;
}

static inline int plan_table_pages(const Plan *plan) {
    return (limits_positions(&plan->limits) + plan->page_tokens - 1) / plan->page_tokens;
}

static inline int plan_max_page_updates(const Plan *plan) {
    return MAX_CACHE_GROUPS * (2 * plan_table_pages(plan) + 2 * plan->limits.max_slots);
}

static inline int mask_words(int vocab) { return (vocab + 31) / 32; }

/* For tests: the residual stream [rows][hidden] after each of Program.ops but the head. With op_index =
 * op_count + j, the logits [rows][vocab] of draft j + 1, for the next `rows` of the entries that sample.
 * Steps then run one by one. */
typedef void TapFunction(void *context, int op_index, const float *residual, int rows);

typedef struct Backend Backend;
struct Backend {
    const char *device; /* for the log, such as "NVIDIA H100 80GB HBM3" */
    TapFunction *tap;   /* NULL, or set before load */
    void *tap_context;

    /* These six matter only with several ranks (peers.h). */
    const char *kind; /* equal for two devices only if they compute the same bits */
    int device_count; /* how many ranks this machine has devices for; 0 for any number */
    /* NULL, or an environment variable that selects a safer link when it is 1. NULL too if the user has set
     * it. If the link fails its test, all ranks start again with it. */
    const char *safer_link;

    /* Links up with the other ranks. Once, before load. `peers` outlives the back end. It returns
     * the faults that no safer link would mend, such as a missing library, and gives others to peers->fail.
     */
    bool (*connect)(Backend *backend, Peers *peers, Link *link, Error *error);

    /* To test and time the link: does `repeats` times in a row what a step does to sum over the ranks,
     * starting from the host's `values` and ending there. Between connect and load. */
    bool (*reduce)(Backend *backend, float *values, int count, int repeats, Error *error);

    /* NULL if there is only one way to reduce. Tries and times the others, and chooses. Once, after `reduce`
     * has proved the link. False only if the user has asked for a way that does not work. */
    bool (*survey_link)(Backend *backend, LinkSurvey *survey, Error *error);

    /* NULL, or what load would settle on, found without reading weights. */
    bool (*plan)(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error);

    /* Packs the weights and reserves all memory. Once. The program must outlive the back end. */
    bool (*load)(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error);

    /* Queues a step, which is not needed after the call. At most STEPS_IN_FLIGHT may be waiting for `wait`.
     */
    void (*submit)(Backend *backend, const Step *step);

    /* Owed after a submit with mask_count > 0, before the next submit and before that step's wait. The model
     * runs meanwhile and only sampling waits. masks is [mask_count][mask_words]; a set bit allows its token.
     */
    void (*supply_masks)(Backend *backend, const uint32_t *masks);

    /* Blocks for the oldest step. The result holds until the next call of any kind. False: the device failed.
     */
    bool (*wait)(Backend *backend, StepResult *result, Error *error);

    /* For the tiers: unlike the rest, these four may be called by any threads at once, from load to close.
     * The first two block, and copy the first bytes of a page that no step in flight writes or, for the
     * second, reads. The others are NULL unless host memory must be pinned for that. */
    bool (*read_page)(Backend *backend, int page, void *host, size_t bytes);
    bool (*write_page)(Backend *backend, int page, const void *host, size_t bytes);
    bool (*pin)(Backend *backend, void *host, size_t bytes, Error *error);
    void (*unpin)(Backend *backend, void *host);

    /* Bytes a second that the device's memory delivers to a plain read, measured now. Only while idle, or
     * instead of load. */
    double (*read_bandwidth)(Backend *backend);

    /* NULL if the device has no clock to read. Between the two, steps are timed by operation, and are slower.
     * `decode` covers the commonest size of step that only decodes, and `prefill` all that do more. Only
     * while idle. */
    bool (*start_profile)(Backend *backend, Error *error);
    bool (*end_profile)(Backend *backend, Profile *prefill, Profile *decode, Error *error);

    /* For benchmarks, or NULL. From now on, this share of the offloaded experts that decoding needs misses,
     * and results mean nothing. Only while idle. */
    bool (*force_misses)(Backend *backend, float share, Error *error);

    void (*close)(Backend *backend);
};
