/* All packed matrices of a model. They are listed first, so that their size is known before any is read. */
#pragma once

#include "backend/cpu/packed.h"
#include "base/pool.h"
#include "base/region.h"

/* Starts zeroed. */
typedef struct {
    Packed **all;
    size_t count, capacity;
    size_t bytes;
    int widest; /* the most columns */
    Region memory;
} Weights;

/* The result lives until weights_close and is usable after weights_pack. */
const Packed *weights_add_rows(Weights *weights, const Matrix *matrix, int first_row, int rows);

static inline const Packed *weights_add(Weights *weights, const Matrix *matrix) {
    return weights_add_rows(weights, matrix, 0, matrix->rows);
}

bool weights_pack(Weights *weights, Pool *pool, Error *error);
void weights_close(Weights *weights);
