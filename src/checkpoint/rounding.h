/* Load-time quantization: a view of a 16-bit matrix whose reads round each weight to the nearest code. */
#pragma once

#include "checkpoint/matrix.h"

/* 4 bits: groups of 32 with zero points. 8 bits: symmetric groups of 128. */
MatrixFormat rounded_format(int bits, int cols);

/* `source` must outlive the result. One allocation: release it with free(). */
Matrix *rounded_matrix(const Matrix *source, int bits);
