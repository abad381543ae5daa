/* What the kernels' headers share. Every .h file under kernels/ is plain C without CUDA's headers, so that a
 * step can be planned on any machine: it gives a kernel's arguments, and the arithmetic of its shared memory.
 *
 * A launcher queues one kernel as it is told, and decides nothing but which template instance that is. A
 * failure surfaces at the next synchronization or cudaGetLastError. Pointers in arguments are the device's.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* SHAPE_FUNCTION and SHAPE_TABLE serve the planner at run time, and templates at compile time. */
#ifdef __cplusplus
#define C_BEGIN extern "C" {
#define C_END }
#define SHAPE_FUNCTION static constexpr __host__ __device__
#define SHAPE_TABLE static constexpr
#else
#define C_BEGIN
#define C_END
#define SHAPE_FUNCTION static inline
#define SHAPE_TABLE static const
#endif

C_BEGIN
#include "base/memory.h"
#include "base/mix.h"
C_END

typedef uint16_t Bf16;

enum {
    WARP_THREADS = 32,
    RESERVED_SHARED_BYTES = 1024,      /* that CUDA adds to every block's shared memory */
    STATIC_SHARED_BYTES = 256,         /* at most, in the GEMV and direct expert kernels */
    PORTABLE_SHARED_BYTES = 99 * 1024, /* a block's limit on sm_86, sm_89 and sm_120 */
};

typedef struct {
    int x, y, z;
} Grid;

typedef struct {
    Grid grid;
    int threads;
    int shared_bytes; /* dynamic */
    int cluster;      /* blocks in a cluster; 0 for none. Clusters need sm_90 */
    bool pdl;         /* programmatic dependent launch: it may start once its predecessor has triggered */

    /* The executor sets these. */
    struct CUstream_st *stream;
    float
        shared_scale; /* above 1, each block takes so many times its shared memory, to imitate a smaller SM */
} Launch;

/* Every spin-wait is bounded. One that runs out writes a SpinFault to the host's memory, and traps. */
typedef enum { SPIN_FAULT_NONE, SPIN_FAULT_SPLIT_K, SPIN_FAULT_MBARRIER } SpinFault;

typedef struct {
    uint32_t *fault; /* in mapped host memory, which can still be read after the trap */
    uint32_t limit;  /* in periods of 2^32 ns, or 4.3 s; the first may be short */
} SpinGuard;
