/* Runs sequences on a back end: continuous batching, pages and the prefix cache (docs/dev/engine.md).
 *
 * The engine has its own thread, which alone calls the back end between open and close, and never waits for a
 * client. Any thread may submit, cancel and read the stats; one thread at a time takes the events. */
#pragma once

#include "backend/backend.h"

typedef struct Engine Engine;

typedef struct {
    Backend *backend; /* loaded and idle; the caller closes it after the engine */
    const Plan *plan; /* copied */
    const Program *program;
    bool by_priority;           /* lower SequenceOptions.priority first; otherwise priorities are ignored */
    int long_prefill_threshold; /* the most prompt rows of one sequence in a step; 0 for no such limit */
    double row_seconds;         /* a guess at the time of a prompt's row, until it is measured; or 0 */
} EngineOptions;

/* Limits what a sequence may sample. Called on the engine's thread, but for `free` after a refused submit. */
typedef struct Constraint Constraint;
struct Constraint {
    /* Sets the bit of each token that may come after the accepted ones and the first `depth` drafts, each of
     * which its own mask has allowed. mask is [mask_words(vocab)] and starts cleared. */
    void (*fill_mask)(Constraint *constraint, int depth, uint32_t *mask);
    /* Sees each sampled token once, stop tokens too. False ends the sequence with FINISH_ERROR. */
    bool (*accept)(Constraint *constraint, int32_t token);
    /* Follows the tokens of each step, with the drafts for the next: none in plain decoding. */
    void (*expect)(Constraint *constraint, const int32_t *drafts, int count);
    void (*free)(Constraint *constraint);
    /* Optional. Whether fill_mask would hold up the next step, which the sequence then sits out. With
     * `token_in_flight`, accept has yet to see the token that the mask depends on. */
    bool (*is_behind)(Constraint *constraint, bool token_in_flight);
    /* Optional. Called before fill_mask, and may wait a few milliseconds. True if the masks are still not
     * there: the step then goes on without them, what the sequence samples in it is discarded, and the
     * sequence is preempted. Not asked before its first token. */
    bool (*is_late)(Constraint *constraint);
};

/* Everything is copied by engine_submit, but for `owner` and `constraint`. */
typedef struct {
    void *owner; /* comes back with every event */
    const int32_t *prompt;
    int prompt_count;
    Sampling sampling;
    const TokenBias *biases; /* distinct tokens */
    int bias_count;
    const int32_t *stop_tokens; /* the end-of-sequence tokens too, unless they are to be ignored */
    int stop_count;
    int min_tokens; /* stop tokens are banned until this many were sampled */
    int max_tokens; /* cut to what max_len leaves; 0 only runs the prompt */
    bool logprobs;  /* fill in the logprob and rank of sampled tokens, with `top` alternatives */
    int top;
    bool prompt_logprobs; /* score the prompt, with `prompt_top` alternatives */
    int prompt_top;
    int priority;
    const char *cache_salt; /* only sequences with equal salts share pages; NULL for none */
    Constraint *constraint; /* or NULL; the engine frees it, even if it refuses the sequence */
} SequenceOptions;

typedef uint64_t SequenceId; /* from 1, never reused */

typedef enum {
    FINISH_STOP,      /* the last EVENT_TOKEN was a stop token */
    FINISH_LENGTH,    /* max_tokens or max_len */
    FINISH_CANCELLED, /* engine_cancel */
    FINISH_ERROR,     /* the device failed, a logit was not finite, or the constraint refused a token */
} FinishReason;

/* On clock_seconds(); 0 for what has not happened. */
typedef struct {
    double submitted, scheduled, first_token, finished;
} Timings;

/* A sequence's events come in this order. */
typedef enum {
    EVENT_PROMPT_SCORE, /* with prompt_logprobs: one for each position from 1 to prompt_count - 1 */
    EVENT_TOKEN,        /* one for each sampled token, a stop token too */
    EVENT_FINISH,       /* exactly one, whatever happens; `owner` is not seen again */
} EventKind;

typedef struct {
    EventKind kind;
    SequenceId id;
    void *owner;
    int cached_tokens; /* of the prompt, found in the prefix cache when it was first scheduled */
    Timings timings;

    /* EVENT_PROMPT_SCORE and EVENT_TOKEN */
    int position; /* of score.token, counted from the prompt's start */
    TokenLogprob score;
    const TopLogprob *top;
    int top_count;
    bool extra; /* a token that a draft gained: the one before came from the same step */
    bool last;  /* the next event is this sequence's EVENT_FINISH, and `reason` and `stop_token` are set */

    /* EVENT_FINISH */
    FinishReason reason;
    int32_t stop_token;  /* for FINISH_STOP, else -1 */
    const char *message; /* for FINISH_ERROR, else NULL; lives as long as the engine */
} Event;

enum { STEP_BUCKETS = 16 };

/* Of verifying entries. One counts in full even if its sequence ends part of the way through. */
typedef struct {
    uint64_t steps;                /* that had any */
    uint64_t entries, with_drafts; /* not every entry has drafts */
    uint64_t drafted, accepted;    /* tokens */
    uint64_t accepted_at[MAX_DRAFTS];
    double seconds,
        plain_seconds; /* by the plan's estimate: for those entries, and for their tokens without drafts */
} DraftStats;

typedef enum { TIER_DEVICE, TIER_HOST, TIER_DISK, TIER_COUNT } Tier;

static inline const char *tier_name(Tier tier) {
    return tier == TIER_DEVICE ? "device" : tier == TIER_HOST ? "host" : "disk";
}

typedef struct {
    int pages, cached_pages; /* that it has room for, and that hold some prefix */
    uint64_t hit_tokens;     /* of prompts */
    uint64_t saved_pages, failed_saves;
    uint64_t loaded_pages, failed_loads;
} TierStats;

typedef struct {
    int running, waiting;
    double cache_use;                     /* the share of pages that running sequences hold, 0 to 1 */
    uint64_t prefix_queries, prefix_hits; /* in tokens; the hits of all tiers */
    uint64_t prompt_tokens, output_tokens;
    uint64_t preemptions, steps, step_rows;
    uint64_t steps_by_rows[STEP_BUCKETS]; /* a step is in the first bucket i with rows <= 2^i, or the last */
    DraftStats drafts;
    ExpertCounts experts; /* of those in host memory, on rank 0 */
    TierStats tiers[TIER_COUNT];
    size_t page_bytes;
    int pending_copies;  /* of pages between the tiers: under way, or waiting for the disk */
    const char *failure; /* NULL while alive; then why the device failed, for as long as the engine lives */
} EngineStats;

typedef struct {
    int64_t tokens; /* that the pages hold at once, among sequences of max_len */
    int longest;    /* the largest max_len that these pages would serve; INT_MAX if any would do */
} Capacity;

Capacity engine_capacity(const Plan *plan, const Program *program);

/* That a sequence of max_len needs. */
int engine_sequence_pages(const Plan *plan, const Program *program);

/* Whether a sequence of max_len fits the pages. If not, the message names the length that would. */
bool engine_fits(const Plan *plan, const Program *program, Error *error);

/* NULL unless engine_fits. */
Engine *engine_open(const EngineOptions *options, Error *error);

/* Drops whatever still runs, without events, and gives the disk a few seconds for the pages that it lacks. No
 * other call may be in progress. */
void engine_close(Engine *engine);

/* 0, with no event to follow, if the options are out of range: an empty prompt, one that leaves no room in
 * max_len, a token outside the vocabulary, too many biases, stop tokens or alternatives.
 * Events may be taken before this returns. After a device failure, sequences end with FINISH_ERROR. */
SequenceId engine_submit(Engine *engine, const SequenceOptions *options, Error *error);

/* The final event still comes, perhaps after more tokens. Harmless once the sequence has finished. */
void engine_cancel(Engine *engine, SequenceId id);

/* Empties every tier of the prefix cache, and blocks until that is done. False if sequences are running and
 * are not to be preempted, if another thread is resetting, or if the device or the disk fails. */
bool engine_reset_cache(Engine *engine, bool preempt);

/* Readable while events wait, and when the device fails; signalled at most once a step. Poll it, but leave
 * reading to the engine. */
int engine_event_fd(const Engine *engine);

/* Returns the count of all waiting events, perhaps 0, without blocking. They hold until the next call. */
size_t engine_take_events(Engine *engine, const Event **events);

EngineStats engine_stats(Engine *engine);
