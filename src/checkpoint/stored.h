/* A Matrix that reads from mapped tensors, and what the readers of all formats share. A reader checks a
 * module's tensors and says where the codes, scales and zero points lie; the rest is common. */
#pragma once

#include "base/arena.h"
#include "checkpoint/recipe.h"
#include "checkpoint/tensor.h"

/* One value for each row and group, at element (row / block_rows) * row_step + group * group_step. */
typedef struct {
    const uint8_t *data;
    Dtype dtype;
    int block_rows;
    size_t row_step, group_step;
} Grid;

typedef struct StoredMatrix StoredMatrix;
struct StoredMatrix {
    Matrix matrix;
    TensorSet *tensors;
    const char *layout; /* goes before the code type in the log */
    const uint8_t *codes;
    /* Writes a block to its place in whole rows of MatrixRows.codes, but in the file's column order. */
    void (*read_codes)(const StoredMatrix *stored, MatrixBlock block, uint8_t *out);
    Grid scales, zeros;
    void (*read_zeros)(const StoredMatrix *stored, int row, uint8_t *out);
    uint32_t zero_offset; /* added to each word of packed zero points */
};

/* A module being opened. */
typedef struct {
    TensorSet *tensors;
    const char *name;
    int rows, cols;
    bool spare; /* its codes are spare tensors */
    Scheme scheme;
    const Recipe *recipe;
    Arena *arena;
    Error *error;
} Module;

StoredMatrix *stored_new(const Module *module);

/* The tensor "<module>.<suffix>", or NULL. module_need reports its absence. module_find sees spare tensors
 * only in a spare module, so that another quantization's leftovers add nothing to one that is complete. */
const Tensor *module_find(const Module *module, const char *suffix);
const Tensor *module_need(const Module *module, const char *suffix);

/* Takes the scales, and from their shape the group size. By column they are [groups, rows]; by row they are
 * [rows, groups], one for each block, or one in all. */
bool stored_scales_by_column(const Module *module, const Tensor *scales, StoredMatrix *stored);
bool stored_scales_by_row(const Module *module, const Tensor *scales, StoredMatrix *stored);

/* Takes zero points that are packed into words along the rows: [groups, words], or else [words, groups]. */
bool stored_packed_zeros(const Module *module, const Tensor *zeros, bool by_column, StoredMatrix *stored);

/* Takes the tensor that gives each column's group, if there is one. Call it once the scales are known. */
bool stored_order(const Module *module, const char *suffix, StoredMatrix *stored);
