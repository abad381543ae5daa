/* What the CUDA back end will take for a program, worked out without a GPU or CUDA. Any thread. */
#pragma once

#include "backend/backend.h"

/* All but page_count. The weights follow the packed layout; the scratch memory is a little over. */
Plan gpu_estimate(const Program *program, const Limits *limits);
