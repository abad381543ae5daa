/* Measures the host's memory: the ceiling of decoding on the CPU. The pool must be idle. */
#pragma once

#include "base/pool.h"

/* Bytes a second that the pool's threads read together from a buffer larger than the caches: the best of a
 * few rounds. 0 if there is no memory for the buffer. */
double measure_bandwidth(Pool *pool);
