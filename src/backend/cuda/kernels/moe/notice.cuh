/* A notice goes through L2 as one word, so it needs no fence. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/moe/notice.h"

DEVICE void store_notice(ExpertNotice *to, ExpertNotice notice) {
    uint64_t word;
    memcpy(&word, &notice, sizeof word);
    *(volatile uint64_t *)to = word;
}

DEVICE ExpertNotice load_notice(const ExpertNotice *from) {
    uint64_t word = *(const volatile uint64_t *)from;
    ExpertNotice notice;
    memcpy(&notice, &word, sizeof word);
    return notice;
}
