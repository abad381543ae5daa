/* A GPU as the planner sees it. The description may come from the driver or from the list of known cards, so
 * the GPU need not exist. */
#pragma once

#include "backend/cuda/kernels/launch.h"

typedef struct {
    char name[256];
    int compute_capability; /* such as 90 for sm_90 */
    int sms;
    int shared_per_sm, shared_per_block; /* bytes */
    size_t l2_bytes;
    double bandwidth;               /* the memory's nominal bytes a second */
    size_t total_bytes, free_bytes; /* before nibble took any */
    bool fp8;                       /* it has FP8 tensor cores, and this build has kernels for them */
    bool unified_memory;            /* it shares the host's memory */

    /* Set by gpu_configure. */
    bool pdl;           /* programmatic dependent launch: a kernel may start before its predecessor ends */
    bool wgmma;         /* use Hopper's own kernels where they are faster */
    bool only_wgmma;    /* and where they are not */
    bool invariant;     /* a row's sums are added in the same order, whatever other rows there are */
    int imitated_ranks; /* few rows take the fused all-reduce through the GPU's own memory; or 0 */
    int halving_rows;   /* with several ranks, steps of so many rows may run in halves (halves.h); or 0 */
} Gpu;

enum { LEAST_HALVED_ROWS = 256 };

typedef struct {
    const char *kernel; /* "mma", "wgmma", or "auto" or NULL to choose by shape */
    bool invariant;
    int imitated_shared_bytes; /* act as a card without wgmma whose SMs have so much shared memory; or 0 */
    int imitated_ranks, halving_rows;
} GpuOptions;

/* An idle card, by a name such as "RTX PRO 6000". Case, spaces and "NVIDIA GeForce" do not matter. The
 * message lists the known ones. */
bool gpu_by_name(const char *name, Gpu *gpu, Error *error);

/* An idle card of which only the memory is known. Otherwise it is an RTX PRO 6000, or an H100 if `hopper`. */
Gpu gpu_of_size(size_t bytes, bool hopper);

/* Settles which kernels the GPU will use. False if it cannot follow the options. */
bool gpu_configure(Gpu *gpu, const GpuOptions *options, Error *error);

/* Whether an SM has room for only one block of the usual size, as on every card with 100 KB. */
static inline bool gpu_has_small_sms(const Gpu *gpu) { return gpu->shared_per_sm < 128 * 1024; }

static inline bool gpu_has_clusters(const Gpu *gpu) { return gpu->pdl; } /* both came with sm_90 */

/* As in Fp8Scope. Scaling a group's sums takes time from Hopper's tensor cores, so with shorter groups BF16
 * is faster there. */
static inline int gpu_fp8_group(const Gpu *gpu) { return gpu->wgmma ? 128 : 32; }

/* Hopper and the B200 run an FP8 mma.sync on their 16-bit tensor cores. */
static inline bool gpu_gains_from_fp8(const Gpu *gpu) {
    return gpu->fp8 && (gpu->wgmma || gpu->compute_capability == 89 || gpu->compute_capability >= 120);
}

/* Blocks with so much shared memory that fit an SM together, up to `most`, which their registers allow. 0 if
 * a block may not have so much. */
int gpu_resident_blocks(const Gpu *gpu, int shared_bytes, int most);

/* Shared memory with which no more than `blocks` blocks fit an SM, and which leaves the most for others. */
int gpu_shared_limiting_to(const Gpu *gpu, int blocks);

/* Blocks that start early go wherever there is room, so they pile up on the SMs that fall free first, and
 * those then finish long after the rest. Asking for more shared memory than they need prevents that. */
void gpu_limit_occupancy(const Gpu *gpu, Launch *launch, int blocks_per_sm);

/* Whether a kernel can hold many weights before its input exists. */
static inline bool gpu_loads_deeply(const Gpu *gpu) { return gpu->pdl && !gpu_has_small_sms(gpu); }
