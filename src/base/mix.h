/* Random numbers without state: the same key gives the same bits on the host and on the GPU. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

/* The SplitMix64 output function: consecutive keys give independent words. */
PORTABLE uint64_t mix64(uint64_t key) {
    key = (key + 1) * 0x9E3779B97F4A7C15ULL;
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ULL;
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBULL;
    return key ^ (key >> 31);
}
