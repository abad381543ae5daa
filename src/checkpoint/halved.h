#pragma once

#include "checkpoint/matrix.h"

/* Half of each weight, in the source's kind of codes. That is exact but for the last bit of a subnormal. It
 * reads from the source, which must outlive it. Release it with free(). */
Matrix *halved_matrix(const Matrix *source);
