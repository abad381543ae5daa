#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/delta/delta_rule.h"

/* Where a snapshot has byte `offset` of its slot. An aligned run of 16 bytes never crosses pages. */
DEVICE uint8_t *snapshot_address(const DeltaStates &states, const int32_t *pages, uint32_t offset) {
    return states.pages + (size_t)pages[offset / states.page_bytes] * states.page_bytes +
           offset % states.page_bytes;
}
