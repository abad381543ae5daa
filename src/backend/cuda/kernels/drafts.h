/* Accepting drafts and making new ones, as backend/step.h defines them. */
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/sample.h"

C_BEGIN

/* The rows, tiles and draws of a step's verifying entries. Their positions count from their slots' lengths.
 */
typedef struct {
    Row *rows; /* NULL if there are none */
    QueryTile *tiles;
    Draw *draws;
    int row_count, tile_count; /* each row has a draw */
} Verifying;

/* Makes those positions absolute. */
void launch_add_lengths(const Gpu *gpu, const Slots *slots, const Verifying *verifying);

/* An entry that samples, with its last `draws` rows. */
typedef struct {
    int32_t slot, entry;
    int32_t row, draw, draws; /* `row` and `draw` are the step's numbers for the first */
    int32_t padding;          /* 1: it changes nothing that lasts */
} Drafter;

typedef struct {
    Slots slots;
    int drafts, ngram_min, ngram_max;
    int32_t *last_rows; /* from launch_accept: each drafter's last accepted row */
    int32_t *out;       /* [entry][drafts] */

    const Drafter *drafters;
    int count;
    Row *
        rows; /* one for each drafter, and `tiles_each` tiles: each pick moves them to the next draft's row */
    QueryTile *tiles;
    int tiles_each;
} Drafting;

/* Appends the accepted tokens, and marks the others' scores. */
void launch_accept(const Gpu *gpu, const Drafting *drafting, Score *scores);

void launch_look_up_drafts(const Gpu *gpu, const Drafting *drafting);

/* Draft number `index`, from 0, of `count` drafters from `first` on, whose logits are in `sample`. As in
 * sampling, the summaries pass from one half to the other. */
void launch_search_drafts(const Gpu *gpu, const Drafting *drafting, const Sample *sample, int first,
                          int count, int index);
void launch_write_drafts(const Gpu *gpu, const Drafting *drafting, const Sample *sample, int first, int count,
                         int index);

/* out = concat(embed_norm(embedded), state_norm(first_norm(states))), with RMS norms. */
typedef struct {
    const float *embedded, *states;
    int count, hidden;
    Norm embed_norm, first_norm, state_norm; /* the second may be NORM_NONE */
    Bf16 *out;
} EhProjRows;

void launch_eh_proj(const Gpu *gpu, const EhProjRows *eh_proj);
C_END
