/* One prompt and its output. Made on the submitting thread; from then on the engine's thread owns it. */
#pragma once

#include "engine/acceptance.h"
#include "engine/layout.h"
#include "engine/recency.h"

enum { NO_SLOT = -1 };

/* A sequence holds pages[first .. end); the back end has been told of those below `sent`. */
typedef struct {
    int *pages;
    int first, sent, end;
} PageTable;

/* The recurrent state after `at` whole pages of the history. With an `at` of 0 the sequence holds no pages
 * for it. */
typedef struct {
    int *pages; /* [snapshot_pages] */
    int at;
    bool published; /* in the prefix cache, or on its way from there */
} Snapshot;

/* Of the pages of a hit (loading.h). A place is index * groups + group, and any pages of a snapshot follow.
 * Zeroed, nothing is to be loaded. */
typedef struct {
    int arrived, asked, end; /* places */
    int unasked;             /* pages */
    int disk_pages;          /* that the lookup found only there */
    bool lost;               /* some page cannot be had after all */
} Loading;

typedef struct {
    /* As of the newest result. */
    Drafts drafts;              /* that follow the sequence's tokens */
    int count;                  /* of those, the ones that exist and that the next entry may verify */
    int from_mtp;               /* of those */
    int head_cut;               /* with which the MTP layer made them */
    Acceptance latest, earlier; /* the second is as of the result before */

    /* Of the newest entry that was submitted. */
    int depth, mtp_drafts;
    int entries_without_mtp; /* in a row, up to that one */

    int next_mtp_drafts; /* for the entry being built */
} SequenceDrafts;

typedef struct {
    SequenceId id;
    SequenceOptions options; /* its arrays are the sequence's own, and its limits are cut to max_len */
    Timings timings;
    int cached_tokens;
    bool finished;

    int32_t *tokens; /* the history, as far as the host has seen it */
    int token_count;
    PrefixHash salt_hash, *hashes; /* one for each whole page of `tokens`; none without a prefix cache */
    int hash_count;

    /* These count work from when it is submitted, and survive a preemption. */
    int entries_in_flight, samples_in_flight;
    int drafts_in_flight; /* the device's history may be longer by this much than the host counts on */
    int scored_rows;      /* prompt rows whose TokenLogprob was asked for */

    SequenceDrafts drafting;
    int masked_rows; /* of its entry in flight: those for which the constraint allows a token */
    bool discards;   /* that entry got no mask, so what it samples is dropped */

    int refused_spare; /* while waiting: a number of spare pages that proved too few, or -1 */
    bool skips_disk;   /* which has proved too slow for it */
    int loaded_pages[TIER_COUNT];

    /* While running. */
    int slot;
    bool announced; /* the back end has had the Admission */
    bool verifies;  /* its slot has drafts, once the steps in flight have run */
    int position;   /* of the next row, if they accept no draft */
    int rows;       /* its share of the step being built */
    int published;  /* pages below this index are in the prefix cache, or have left the window */
    PageTable tables[MAX_CACHE_GROUPS];
    Snapshot snapshot, next_snapshot; /* the latest that is complete, and one that is being taken */
    Loading loading;
    int hit_pages;
    int shared_pages; /* as in Hit */
    int stored_pages; /* of the longest hit that any tier offered */
    uint64_t attached_at;
    Probation in_memory, on_disk;
} Sequence;

/* NULL if the options are out of range. Takes the constraint either way. */
Sequence *sequence_new(const Layout *layout, const SequenceOptions *options, Error *error);
void sequence_free(Sequence *sequence);
void sequence_drop_constraint(Sequence *sequence);
void sequence_append(Sequence *sequence, const Layout *layout, int32_t token);
bool sequence_stops_at(const Sequence *sequence, int32_t token);

/* The rows of its whole life: no row runs the last token, since nothing follows it. */
static inline int sequence_row_limit(const Sequence *sequence) {
    return sequence->options.prompt_count + sequence->options.max_tokens - 1;
}

/* The length of the device's history once the steps in flight have run, if they accept no draft. */
static inline int sequence_device_length(const Sequence *sequence) {
    return sequence->token_count + sequence->samples_in_flight;
}

/* The end of the rows that could be submitted now. */
int sequence_row_end(const Sequence *sequence);

static inline PageKey sequence_key(const Sequence *sequence, int index, int group) {
    return page_key(sequence->hashes[index], group);
}

static inline bool sequence_is_loading(const Sequence *sequence) {
    return sequence->loading.arrived < sequence->loading.end;
}

static inline int sequence_rows_left(const Sequence *sequence) {
    return sequence_is_loading(sequence) ? 0 : sequence_row_end(sequence) - sequence->position;
}

static inline bool sequence_owes_prompt_scores(const Sequence *sequence) {
    return sequence->options.prompt_logprobs && sequence->scored_rows < sequence->options.prompt_count - 1;
}
