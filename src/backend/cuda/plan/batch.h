/* A Step as the kernels read it: one run of bytes, written on the host and copied to the GPU in one piece. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/delta/delta_rule.h"
#include "backend/cuda/kernels/sampling/drafts.h"
#include "backend/cuda/plan/attention_tiles.h"
#include "backend/cuda/plan/kv_splits.h"

/* What ranks exchange of a row's logits, to sample from them. Each serves all rows that an earlier one does.
 */
typedef enum { SHARE_WINNERS, SHARE_SHORTLISTS, SHARE_WHOLE_ROWS, SHARINGS } LogitSharing;

/* One rank always has whole rows. */
static inline LogitSharing least_sharing(const Program *program) {
    return program->ranks == 1 ? SHARE_WHOLE_ROWS : SHARE_WINNERS;
}

/* All that a decoding step's tasks depend on, so that one CUDA graph can serve every step of a class. */
typedef struct {
    int entries;    /* those beyond the step's own are padding, and decode in the spare slot */
    int context;    /* no entry reaches past so many positions; 0 for any number */
    int depth;      /* of the deepest verifying entry; in a graph, of all, and of the padding */
    int mtp_drafts; /* the most that an entry asks for. All that sample make so many. No layer depends on it
                     */
    int head_cut;   /* as in Step. No layer depends on it */
    LogitSharing sharing; /* No layer depends on it */
    bool screened;        /* its logits come from the head's INT8 copy first. No layer depends on it */
    bool long_prompt;     /* step_suits_fp8_inputs; never in a graph */
} StepClass;

/* From kv_splits.h. For tiles that decode, both lists are padded to lengths that depend only on the class. */
typedef struct {
    const TileSplit *work, *merges; /* NULL if the planner splits all tiles alike */
    int work_count, merge_count;
    int usual_splits; /* of the merged tiles */
} SplitLists;

typedef struct {
    QueryTile *tiles;
    int count;
    bool overlap;                        /* some see the same records */
    SplitLists splits[MAX_CACHE_GROUPS]; /* windows make lengths differ by group */
} TileList;

/* Rows that go through the layers together. The GPU fills in the positions that only it knows. */
typedef struct {
    const Entry *entries; /* on the host; those of long chunks are read */
    int entry_count;
    BatchRow *rows;
    int row_count;
    int paged_rows;   /* no later row has a tile */
    QueryTile *tiles; /* in the order of the rows; each list is a run of them */
    int tile_count;
    TileList lists[TILE_KINDS];
} BatchRows;

/* Its pointers are into the GPU's copy. */
typedef struct {
    size_t bytes;
    StepClass class;
    BatchRows step;
    int verifying_rows,
        verifying_tiles; /* they come first, and their positions count from the slots' lengths */

    /* With recurrent state, a run for each entry. The first defer, and the last take the tensor cores. */
    const DeltaRun *runs;
    int deferring_runs, chunk_runs;
    const DeltaChunk *chunks; /* of those last runs, which they count from the first of */
    int chunk_count;

    SampleRow *sample_rows;
    const int32_t *sampled; /* sample_rows[i] is for the row sampled[i] */
    int sample_count;
    int score_count; /* of those, the ones that are not padding */
    bool wants_top;

    bool chunk_samples; /* some entry of several rows, that does not verify */

    BatchRows halves[2]; /* the step's rows again, if they run in halves (halves.h) */

    BatchRows further; /* for the drafts after the first: a row for each entry that samples */
    const Drafter *drafters;

    const Admission *admissions;
    const PageUpdate *page_updates;
    const int32_t *words;
    const StateCopy *restores;
    int admission_count, page_update_count, restore_count;
} GpuBatch;

typedef struct {
    const Gpu *gpu;
    const Program *program;
    const AttentionKind *attention;
    const Plan *plan;
    uint8_t *device;     /* where batches lie on the GPU */
    TileLength *lengths; /* on the host, to work in: room for batch_max_tiles */
    Entry *half_entries; /* on the host, for the latest batch: room for one more than the slots. NULL for no
                            halves */
} BatchLayout;

/* A whole number of the GEMMs' usual tiles. The second half is no larger. */
static inline int first_half_rows(int rows) { return ROUND_UP(CEIL_DIV(rows, 2), 64); }

size_t batch_max_tiles(const BatchLayout *layout);
size_t batch_max_bytes(const BatchLayout *layout);

/* The step's own class, without padding or a bound on the context. It leaves `sharing` at zero. */
StepClass step_class_of(const Step *step);

/* Only a step of entries that decode may have padding. The batch points to the step's entries. */
GpuBatch batch_write(const BatchLayout *layout, const Step *step, StepClass class, uint8_t *host);
