#include "backend/cuda/plan/gpu.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"

/* From NVIDIA's data sheets and CUDA's table of compute capabilities. Memory is about what CUDA reports,
 * which is a little less than the card's name says. */
typedef struct {
    const char *name, *alias;
    int compute_capability, sms, shared_kb, l2_mb, gb_per_second;
    double gib;
    double host_gib; /* with unified memory: what an idle system uses */
} Card;

static const Card CARDS[] = {
    {"A100", .compute_capability = 80, .sms = 108, .shared_kb = 164, .l2_mb = 40, .gb_per_second = 2039,
     .gib = 79.2},
    {"RTX 3090", .compute_capability = 86, .sms = 82, .shared_kb = 100, .l2_mb = 6, .gb_per_second = 936,
     .gib = 23.5},
    {"RTX A6000", .compute_capability = 86, .sms = 84, .shared_kb = 100, .l2_mb = 6, .gb_per_second = 768,
     .gib = 47.4},
    {"RTX 4090", .compute_capability = 89, .sms = 128, .shared_kb = 100, .l2_mb = 72, .gb_per_second = 1008,
     .gib = 23.5},
    {"L40S", .compute_capability = 89, .sms = 142, .shared_kb = 100, .l2_mb = 96, .gb_per_second = 864,
     .gib = 44.4},
    {"H100", .compute_capability = 90, .sms = 132, .shared_kb = 228, .l2_mb = 50, .gb_per_second = 3352,
     .gib = 79.2},
    {"H200", .compute_capability = 90, .sms = 132, .shared_kb = 228, .l2_mb = 60, .gb_per_second = 4800,
     .gib = 139.8},
    {"B200", .compute_capability = 100, .sms = 148, .shared_kb = 228, .l2_mb = 126, .gb_per_second = 8000,
     .gib = 178.3},
    {"RTX 5090", .compute_capability = 120, .sms = 170, .shared_kb = 100, .l2_mb = 96, .gb_per_second = 1792,
     .gib = 31.3},
    {"RTX PRO 6000", "RTX PRO 6000 Blackwell", .compute_capability = 120, .sms = 188, .shared_kb = 100,
     .l2_mb = 128, .gb_per_second = 1792, .gib = 95.0},
    {"GB10", "DGX Spark", .compute_capability = 121, .sms = 48, .shared_kb = 100, .l2_mb = 24,
     .gb_per_second = 273, .gib = 121.7, .host_gib = 5.7},
};

typedef struct {
    char text[64];
} Key;

/* The letters and digits of a name in lower case, without the words that only name the maker or the series.
 */
static Key key_of(const char *name) {
    static const char *const PREFIXES[] = {"nvidia", "geforce", "rtx"};
    Key key = {0};
    for (size_t size = 0; *name && size + 1 < sizeof key.text; name++)
        if (isalnum((unsigned char)*name)) key.text[size++] = (char)tolower((unsigned char)*name);
    for (size_t i = 0; i < COUNT_OF(PREFIXES); i++) {
        size_t size = strlen(PREFIXES[i]);
        if (strncmp(key.text, PREFIXES[i], size) == 0)
            memmove(key.text, key.text + size, sizeof key.text - size);
    }
    return key;
}

static bool same_name(const char *given, const char *known) {
    return known && strcmp(key_of(given).text, key_of(known).text) == 0;
}

bool gpu_by_name(const char *name, Gpu *gpu, Error *error) {
    for (const Card *card = CARDS; card < CARDS + COUNT_OF(CARDS); card++) {
        if (!same_name(name, card->name) && !same_name(name, card->alias)) continue;
        *gpu = (Gpu){.compute_capability = card->compute_capability,
                     .fp8 = card->compute_capability >= 89,
                     .sms = card->sms,
                     .shared_per_sm = card->shared_kb * 1024,
                     .shared_per_block = card->shared_kb * 1024 - RESERVED_SHARED_BYTES,
                     .l2_bytes = (size_t)card->l2_mb << 20,
                     .bandwidth = 1e9 * card->gb_per_second,
                     .total_bytes = (size_t)(card->gib * 0x1p30),
                     .free_bytes = (size_t)((card->gib - card->host_gib) * 0x1p30),
                     .unified_memory = card->host_gib > 0};
        snprintf(gpu->name, sizeof gpu->name, "%s", card->name);
        return true;
    }
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(CARDS); i++) buffer_printf(&known, "%s%s", i ? ", " : "", CARDS[i].name);
    error_format(error,
                 "no card is known as \"%.80s\"; name one of %s, or give the size of its memory instead",
                 name, known.data);
    buffer_free(&known);
    return false;
}

Gpu gpu_of_size(size_t bytes, bool hopper) {
    Gpu gpu;
    CHECK(gpu_by_name(hopper ? "H100" : "RTX PRO 6000", &gpu, &(Error){0}));
    snprintf(gpu.name, sizeof gpu.name, "GPU");
    gpu.total_bytes = bytes;
    gpu.free_bytes = bytes;
    return gpu;
}

static bool asks_for(const GpuOptions *options, const char *kernel) {
    return options->kernel && strcmp(options->kernel, kernel) == 0;
}

bool gpu_configure(Gpu *gpu, const GpuOptions *options, Error *error) {
    int imitated = options->imitated_shared_bytes;
    bool hopper = gpu->compute_capability / 10 == 9;
    if (asks_for(options, "wgmma") && !hopper)
        return error_set(error, "--kernel wgmma needs a Hopper GPU, and this is the %s; pass --kernel auto",
                         gpu->name);
    if (asks_for(options, "wgmma") && imitated)
        return error_set(error, "--imitate-shared-memory imitates cards without wgmma; drop --kernel wgmma");
    if (imitated > gpu->shared_per_sm)
        return error_set(error,
                         "--imitate-shared-memory is %d, but an SM of the %s has only %d bytes; lower it",
                         imitated, gpu->name, gpu->shared_per_sm);
    if (imitated) {
        gpu->shared_per_sm = imitated;
        gpu->shared_per_block = imitated - RESERVED_SHARED_BYTES;
    }
    if (asks_for(options, "mma")) gpu->shared_per_block = MIN(gpu->shared_per_block, PORTABLE_SHARED_BYTES);
    gpu->pdl = gpu->compute_capability >= 90;
    gpu->wgmma = hopper && !imitated && !asks_for(options, "mma");
    gpu->only_wgmma = asks_for(options, "wgmma");
    gpu->invariant = options->invariant;
    gpu->imitated_ranks = options->imitated_ranks;
    gpu->halving_rows = gpu->invariant ? 0 : options->halving_rows;
    return true;
}

int gpu_resident_blocks(const Gpu *gpu, int shared_bytes, int most) {
    if (shared_bytes > gpu->shared_per_block) return 0;
    return MIN(most, gpu->shared_per_sm / (shared_bytes + RESERVED_SHARED_BYTES));
}

/* With the bytes that CUDA reserves, this is just over an equal share for one block more. */
int gpu_shared_limiting_to(const Gpu *gpu, int blocks) {
    return MIN(gpu->shared_per_sm / (blocks + 1), gpu->shared_per_block);
}

void gpu_limit_occupancy(const Gpu *gpu, Launch *launch, int blocks_per_sm) {
    if (gpu->pdl)
        launch->shared_bytes = MAX(launch->shared_bytes, gpu_shared_limiting_to(gpu, blocks_per_sm));
}
