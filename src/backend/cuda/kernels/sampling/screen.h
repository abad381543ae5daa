/* Screening: sampling from a BF16 head while reading half of its bytes. An INT8 copy of the head gives each
 * logit to within a proven bound. Only the few tokens that the bounds leave a chance are computed again in
 * BF16, so the sampler picks the token that it would have picked from the whole head. */
#pragma once

#include "backend/cuda/kernels/sampling/sample.h"
#include "backend/cuda/kernels/weights/layout.h"

C_BEGIN

/* Whether a row's result depends only on its few best tokens; `top` is as in Entry. Logprobs depend on all,
 * and so does top-p, unless top-k comes before it. */
static inline bool can_screen(const Sampling *sampling, int top) {
    return !needs_whole_row(sampling, top) ||
           (top < 0 && sampling->top_k > 0 && sampling->top_k <= VOCAB_SLICES);
}

typedef struct {
    TiledMatrix exact;   /* BF16 */
    TiledMatrix rounded; /* symmetric INT8, with a scale for each row of a tile */
    int k;               /* a multiple of TILE_COLS */

    /* For each row: its two logits differ by at most this times the norm of the input. */
    float *errors;
} ScreenedHead;

/* Writes `rounded` and `errors`, at start-up. A block for each row block. */
enum { ROUND_HEAD_THREADS = (int)TILE_STRIPS * WARP_THREADS };
void launch_round_head(const Launch *launch, const ScreenedHead *head);

typedef struct {
    const SampleRow *sample_rows; /* each of which can_screen */
    const uint32_t *masks;
    GpuSlots slots;

    ScreenedHead head;
    float scale;             /* of the logits */
    int first_token, tokens; /* of the head's rows */
    const Bf16 *x;           /* [rows][k] */

    float *logits; /* [rows][stride], from first_token on. The rounded head's, until some are replaced */
    int stride;
    float *upper_bounds;    /* [rows][stride], from the first kernel to the second */
    uint32_t *lower_bounds; /* [rows][VOCAB_SLICES], likewise */
} Screen;

/* Both have a grid of (VOCAB_SLICES, rows) and SUMMARIZE_THREADS. */
void launch_bound_scores(const Launch *launch, const Screen *screen);
void launch_refine_logits(const Launch *launch, const Screen *screen);
C_END
