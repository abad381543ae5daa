/* The parts of a program that only the CPU implements. Lowering does not read their fields, so it must not
 * meet them. */
#pragma once

#include "base/error.h"
#include "model/program.h"

/* False if the program uses any of them. The message names all that it does. */
bool gpu_has_kernels(const Program *program, Error *error);
