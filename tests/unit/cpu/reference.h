/* program.h taken word for word on one whole sequence: dense weights, sums in doubles, no cache, and latent
 * attention with its keys and values expanded. */
#pragma once

#include "model/program.h"

/* Returns the operation's result for all rows: what it adds to x [rows][hidden], or the head's logits.
 * `normed` is [rows][hidden] and carries over between operations. Release the result with free(). */
float *reference_op(const Program *program, const Op *op, const float *x, float *normed, int rows);
