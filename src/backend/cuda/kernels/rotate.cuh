#pragma once

#include "backend/cuda/kernels/cache.h"
#include "backend/cuda/kernels/device.cuh"

/* Value i of a rotated head in the step's row `row`; value(j) gives those of the head before. */
template <typename Value> DEVICE float rotated(const Rotation &rotation, int row, int i, Value value) {
    if (i >= rotation.dims) return value(i);
    int half = rotation.dims / 2;
    bool second = rotation.interleaved ? i % 2 : i >= half;
    int distance = rotation.interleaved ? 1 : half;
    float2 turn = rotation.turns[row * half + (rotation.interleaved ? i / 2 : i - second * half)];
    return value(i) * turn.x + (second ? value(i - distance) : -value(i + distance)) * turn.y;
}
