/* A Matrix that reads from mapped tensors, and what the readers of all formats share. A reader checks a
 * module's tensors and says where the codes, scales and zero points lie; the rest is common. */
#pragma once

#include <string.h>

#include "checkpoint/arena.h"
#include "checkpoint/recipe.h"
#include "checkpoint/safetensors.h"

/* One value for each row and group, at element (row / block_rows) * row_step + group * group_step. */
typedef struct {
    const uint8_t *data;
    Dtype dtype;
    int block_rows;
    size_t row_step, group_step;
} Grid;

typedef struct Stored Stored;
struct Stored {
    Matrix matrix;
    TensorSet *tensors;
    const char *layout; /* goes before the code type in the log */
    const uint8_t *codes;
    /* Writes a block to its place in whole rows as MatrixRows.codes has them, but in the file's column order.
     */
    void (*read_codes)(const Stored *stored, MatrixBlock block, uint8_t *out);
    Grid scales, zeros;
    void (*read_zeros)(const Stored *stored, int row, uint8_t *out);
    uint32_t zero_offset; /* added to each word of packed zero points */
};

/* A module being opened. */
typedef struct {
    TensorSet *tensors;
    const char *name;
    int rows, cols;
    Scheme scheme;
    bool gptq_v2;
    Arena *arena;
    Error *error;
} Module;

/* The readers. `stored` comes with its name and shape, and with row-major codes as the way to read them. */
bool plain_open(const Module *module, const Tensor *codes, Stored *stored);
bool gptq_open(const Module *module, const Tensor *codes, Stored *stored);
bool awq_open(const Module *module, const Tensor *codes, Stored *stored);
bool compressed_open(const Module *module, const Tensor *codes, Stored *stored);
bool fp8_open(const Module *module, const Tensor *codes, Stored *stored);
bool nvfp4_open(const Module *module, const Tensor *codes, Stored *stored);

Stored *stored_new(const Module *module);

/* The tensor "<module>.<suffix>", or NULL. module_need reports its absence. */
const Tensor *module_find(const Module *module, const char *suffix);
const Tensor *module_need(const Module *module, const char *suffix);

void tensor_missing(const char *name, Error *error);

/* Reports that a tensor is not what `format` describes, and returns false. */
bool tensor_reject(const Tensor *tensor, Error *error, const char *format, ...) PRINTF_LIKE(3);
bool tensor_expect(const Tensor *tensor, Dtype dtype, int rows, int cols, Error *error);

static inline bool tensor_is(const Tensor *tensor, Dtype dtype, int rows, int cols) {
    return tensor->dtype == dtype && tensor->rank == 2 && tensor->shape[0] == rows &&
           tensor->shape[1] == cols;
}

static inline bool tensor_is_float(const Tensor *tensor) { return tensor->dtype <= DTYPE_F32; }

/* Element `index` of BF16, F16, F32 or E4M3 data. */
float load_float(const uint8_t *data, Dtype dtype, size_t index);

static inline uint32_t load_word(const uint8_t *data, size_t index) {
    uint32_t word;
    memcpy(&word, data + 4 * index, sizeof word);
    return word;
}

/* Takes the scales, and from their shape the group size. By column they are [groups, rows]; by row they are
 * [rows, groups], one for each block, or one in all. */
bool stored_scales_by_column(const Module *module, const Tensor *scales, Stored *stored);
bool stored_scales_by_row(const Module *module, const Tensor *scales, Stored *stored);

/* Takes zero points that are packed into words along the rows: [groups, words], or else [words, groups]. */
bool stored_packed_zeros(const Module *module, const Tensor *zeros, bool by_column, Stored *stored);

/* Takes the tensor that gives each column's group, if there is one. Call it once the scales are known. */
bool stored_order(const Module *module, const char *suffix, Stored *stored);
