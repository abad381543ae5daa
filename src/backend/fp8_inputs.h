/* Which GEMMs get 8-bit activations under Limits.fp8_group, and how those are rounded. The back ends agree
 * on both, so that one can be the other's reference.
 *
 * Each row of the input is divided by a scale of its own, its largest magnitude over 448, and rounded to the
 * nearest E4M3 value. The weights stay exact. Routers, kv_b, the head and the MTP layer keep their inputs. */
#pragma once

#include "backend/step.h"
#include "checkpoint/matrix.h"

#define FP8_LARGEST 448.0F

/* The least magnitude that sets a scale, which keeps its reciprocal finite. */
#define FP8_INPUT_LEAST_PEAK 1e-20F

/* With fewer rows, a small matrix has too few tiles to fill a GPU, and an expert's time is that of reading
 * it. */
enum { FP8_INPUT_PROMPT_ROWS = 1024, FP8_INPUT_EXPERT_ROWS = 64 };

enum { FP8_INPUT_LEAST_GROUP = 32, FP8_INPUT_MAX_COLS = 65536 };

/* The values that one row's codes stand for. out may be x. */
void round_to_fp8_input(const float *x, int count, float *out);

/* Whether the step is long enough. Rows that decode do not count, but they share a long step's GEMMs. */
static inline bool step_suits_fp8_inputs(const Step *step) {
    int rows = 0;
    for (int i = step->verifying_count; i < step->entry_count; i++)
        if (step->entries[i].rows > 1) rows += step->entries[i].rows;
    return rows >= FP8_INPUT_PROMPT_ROWS;
}

/* E4M3 holds these codes exactly, less any zero point. Their scales may change only every `group` columns. A
 * layer's experts must all suit, in every matrix. */
static inline bool matrix_suits_fp8_inputs(const Matrix *matrix, int group) {
    MatrixFormat format = matrix->format;
    return group && (format.code == CODE_INT4 || format.code == CODE_FP8) &&
           (format.group >= matrix->cols || format.group % group == 0) && matrix->cols <= FP8_INPUT_MAX_COLS;
}

/* For the (token, expert) pairs of a whole step. */
static inline bool routing_suits_fp8_inputs(int pairs, int experts) {
    return pairs >= FP8_INPUT_EXPERT_ROWS * experts;
}
