/* A program's matrices, sorted into kinds: those of one role, shape and format meet the same kernels.
 * Reads no weights. Any thread. */
#pragma once

#include "model/program.h"

typedef enum { USE_LOOKUP, USE_GEMM, USE_EXPERT, USE_HEAD } MatrixUse;

/* Matrices that read one input and agree in format count as one, as in "q+k+v", with their rows added. */
typedef struct {
    char role[32];
    MatrixUse use;
    const Matrix *first; /* gives the format, and whether there is a column order */
    int rows, cols;      /* for experts, an expert's width and the hidden size, whichever way a matrix lies */
    int experts, top_k;  /* of a layer on this rank, for USE_EXPERT */
    bool split;          /* it would be fused with a neighbour, but for their formats or orders */
    int first_layer;     /* as program_layer counts; -1 outside the layers */
    size_t count, bytes; /* in the checkpoint; 0 bytes for a head that shares its weights */
} MatrixKind;

/* Free `kinds` with free(). They point into the program. */
typedef struct {
    MatrixKind *kinds;
    size_t count, capacity;
} Inventory;

/* Whether two matrices with one input count as one. The rule is a back end's. */
typedef bool FuseRule(const Matrix *a, const Matrix *b);

Inventory inventory_take(const Program *program, FuseRule *can_fuse);
