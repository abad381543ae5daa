/* What every kernel's launcher shares. Launchers only queue work; a failure surfaces at the next
 * synchronisation or cudaGetLastError. Pointers in their arguments are device pointers. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
#define C_BEGIN extern "C" {
#define C_END }
#else
#define C_BEGIN
#define C_END
#endif

C_BEGIN
#include "base/memory.h"
#include "base/mix.h"
C_END

typedef uint16_t Bf16;

enum { PORTABLE_SHARED_BYTES = 99 * 1024 }; /* the limit of sm_86, sm_89 and sm_120 */

typedef struct {
    int index; /* a thread must cudaSetDevice it first */
    cudaStream_t stream;
    int processors;
    int shared_bytes; /* the most that a block may have */
    int seat_bytes;   /* with so much, only two blocks share a processor; see launch_seated */
    bool overlap;     /* a kernel may start before its predecessor ends: programmatic dependent launch */
    bool wgmma;       /* use Hopper's own kernels where they are faster */
    bool only_wgmma;  /* and where they are not */
    bool invariant;   /* a row's sums meet in the same order, whatever other rows there are */
} Gpu;
