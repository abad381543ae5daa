/* Memory idles while a few tokens' experts are being chosen. So the first expert kernel asks L2 for some of
 * the KV cache that the next layer's attention will read. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.h"

C_BEGIN

/* A block asks for one KV head's records in one page. */
typedef struct {
    int blocks; /* of each row, that take part; 0 for no prefetch */
    int kv_heads;
    const BatchRow *rows;
    CacheView cache;
    GpuSlots slots;
} KvPrefetch;
C_END
