/* Checking a tensor's type and shape, and reading its elements at any alignment. Any thread. */
#pragma once

#include <string.h>

#include "checkpoint/safetensors.h"

void tensor_missing(const char *name, Error *error);

/* Reports that a tensor is not what `format` describes, and returns false. */
bool tensor_reject(const Tensor *tensor, Error *error, const char *format, ...) PRINTF_LIKE(3);
bool tensor_expect(const Tensor *tensor, Dtype dtype, int rows, int cols, Error *error);

static inline bool tensor_is(const Tensor *tensor, Dtype dtype, int rows, int cols) {
    return tensor->dtype == dtype && tensor->rank == 2 && tensor->shape[0] == rows &&
           tensor->shape[1] == cols;
}

static inline bool tensor_is_float(const Tensor *tensor) { return tensor->dtype <= DTYPE_F32; }

/* Element `index` of BF16, F16, F32 or E4M3 data, or of U8 data that holds E8M0. */
float load_float(const uint8_t *data, Dtype dtype, size_t index);

static inline uint32_t load_word(const uint8_t *data, size_t index) {
    uint32_t word;
    memcpy(&word, data + 4 * index, sizeof word);
    return word;
}
