/* Which GEMMs get 8-bit activations, and how those are rounded. The back ends agree on both, so that one can
 * be the other's reference.
 *
 * Each row of the input is divided by a scale of its own, its largest magnitude over 448, and rounded to the
 * nearest E4M3 value. INT4 and FP8 weights stay exact, and INT8 and FP4 ones are rounded to E4M3 too.
 * Routers, kv_b, the head and the MTP layer keep their inputs. */
#pragma once

#include "backend/step.h"
#include "checkpoint/matrix.h"

#define FP8_LARGEST 448.0F

/* The least magnitude that sets a scale, which keeps its reciprocal finite. */
#define FP8_INPUT_LEAST_PEAK 1e-20F

/* With fewer rows, a small matrix has too few tiles to fill a GPU, and an expert's time is that of reading
 * it. */
enum { FP8_INPUT_PROMPT_ROWS = 1024, FP8_INPUT_EXPERT_ROWS = 64 };

enum { FP8_INPUT_LEAST_GROUP = 32, FP8_INPUT_LONGEST_GROUP = 128, FP8_INPUT_MAX_COLS = 65536 };

enum { FP8_INPUT_CODES = 1 << CODE_INT4 | 1 << CODE_INT8 | 1 << CODE_FP8 | 1 << CODE_FP4 };

/* The matrices that get them. */
typedef struct {
    unsigned codes; /* a bit for each CodeType, out of FP8_INPUT_CODES; 0 turns FP8 inputs off */
    int group; /* the columns between changes of a scale that the GEMM allows; gpu_fp8_group() on a GPU */
} Fp8Scope;

/* The values that one row's codes stand for. out may be x. */
void round_to_fp8_input(const float *x, int count, float *out);

/* E4M3 holds the other codes exactly, less any zero point. */
static inline bool fp8_inputs_round_weights(CodeType code) { return code == CODE_INT8 || code == CODE_FP4; }

/* The WeightRule of those two. */
float round_weight_to_fp8(const Matrix *matrix, float code, float scale);

/* Rows that decode keep 16 bits, so the scheduler gives long prompts steps of their own. */
static inline bool step_suits_fp8_inputs(const Step *step) {
    if (step->verifying_count) return false;
    int rows = 0;
    for (int i = 0; i < step->entry_count; i++) {
        if (step->entries[i].rows == 1) return false;
        rows += step->entries[i].rows;
    }
    return rows >= FP8_INPUT_PROMPT_ROWS;
}

/* The longest Fp8Scope.group that the matrix suits, up to FP8_INPUT_LONGEST_GROUP; or 0. */
int matrix_fp8_group(const Matrix *matrix);

/* A layer's experts must all suit, in every matrix. */
static inline bool matrix_suits_fp8_inputs(const Matrix *matrix, Fp8Scope scope) {
    return (scope.codes & 1U << matrix->format.code) && matrix_fp8_group(matrix) >= scope.group;
}

/* For the (token, expert) pairs of a whole step. */
static inline bool routing_suits_fp8_inputs(int pairs, int experts) {
    return pairs >= FP8_INPUT_EXPERT_ROWS * experts;
}
