/* Parts of a matrix, as matrices. Their weights are exactly the source's, whatever its format.
 * A slice reads from its source, which must outlive it. Release one with free(). */
#pragma once

#include "checkpoint/matrix.h"

/* `count` indices: first, first + 1 and so on, or else list[first], list[first + 1] and so on. */
typedef struct {
    int first, count;
    const int32_t *list; /* NULL, or distinct indices that outlive the slice */
} Picks;

static inline int pick(Picks picks, int i) {
    return picks.list ? picks.list[picks.first + i] : picks.first + i;
}

Matrix *slice_rows(const Matrix *source, Picks rows);

/* The slice's input i is the source's input pick(picks, i). Their count is a multiple of 8.
 * A cut inside a group makes the groups smaller, and repeats their scales. Inputs that are scattered over
 * the groups, as under a column order, give a padded matrix. */
Matrix *slice_inputs(const Matrix *source, Picks picks);

/* A run of the stored columns that starts at a multiple of this needs no padding. */
int slice_unit(const Matrix *source);
