#include "checkpoint/tensor.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/minifloat.h"

void tensor_missing(const char *name, Error *error) {
    error_format(
        error,
        "the checkpoint has no tensor %s; check that config.json belongs to these weights, or download "
        "them again",
        name);
}

bool tensor_reject(const Tensor *tensor, Error *error, const char *format, ...) {
    char expected[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(expected, sizeof expected, format, arguments);
    va_end(arguments);
    Buffer shape = {0};
    for (int i = 0; i < MIN(tensor->rank, MAX_RANK); i++)
        buffer_printf(&shape, "%s%lld", i ? ", " : "", (long long)tensor->shape[i]);
    error_format(error,
                 "tensor %s in %s is %.20s [%s%s], expected %s; check that config.json belongs to these "
                 "weights, or use another quantization of the model",
                 tensor->name, tensor->file, tensor->dtype_name, buffer_text(&shape),
                 tensor->rank > MAX_RANK ? ", ..." : "", expected);
    buffer_free(&shape);
    return false;
}

bool tensor_expect(const Tensor *tensor, Dtype dtype, int rows, int cols, Error *error) {
    return tensor_is(tensor, dtype, rows, cols) ||
           tensor_reject(tensor, error, "%s [%d, %d]", dtype_name(dtype), rows, cols);
}

float load_float(const uint8_t *data, Dtype dtype, size_t index) {
    if (dtype == DTYPE_E4M3) return fp8_to_float(data[index]);
    if (dtype == DTYPE_U8) return ldexpf(1, data[index] - 127);
    if (dtype == DTYPE_F32) {
        float value;
        memcpy(&value, data + 4 * index, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, data + 2 * index, sizeof half);
    return dtype == DTYPE_BF16 ? bf16_to_float(half) : f16_to_float(half);
}
