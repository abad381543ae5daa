/* A thread's side of the protocol in slots.h. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/ranks/slots.h"

/* A term travels as BF16 times 2^-64. That changes no digit of a value from 2^-62 to 2^65, and leaves the
 * exponent's highest bit free for the tag. A pack with a larger value, or NaN, is sent as all ones. */
constexpr float SCALE_DOWN = 0x1p-64F, SCALE_UP = 0x1p64F;
constexpr uint32_t TAG_BITS = 0x40004000, NOT_FINITE_WORD = ~TAG_BITS;

/* So many polls take about half a millisecond. */
constexpr uint32_t MANY_POLLS = 1024;

struct Pack {
    float values[PACK_VALUES];
};

DEVICE void add_bf16(Pack &pack, float factor, uint4 pairs) {
    uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < PACK_VALUES; i++)
        pack.values[i] += factor * (i % 2 ? high_half(words[i / 2]) : low_half(words[i / 2]));
}

DEVICE uint4 encode(const Pack &sums, float scale, uint32_t tag) {
    uint32_t words[PACK_VALUES / 2];
#pragma unroll
    for (int i = 0; i < PACK_VALUES / 2; i++)
        words[i] = to_bf16x2(sums.values[2 * i] * scale, sums.values[2 * i + 1] * scale);
    bool fits = !((words[0] | words[1] | words[2] | words[3]) & TAG_BITS);
#pragma unroll
    for (uint32_t &word : words) word = (fits ? word : NOT_FINITE_WORD) | tag;
    return {words[0], words[1], words[2], words[3]};
}

DEVICE void add_term(Pack &residual, uint4 term) {
    term = {term.x & ~TAG_BITS, term.y & ~TAG_BITS, term.z & ~TAG_BITS, term.w & ~TAG_BITS};
    add_bf16(residual, term.x == NOT_FINITE_WORD ? NAN : SCALE_UP, term);
}

DEVICE bool is_fresh(uint4 term, uint32_t tag) {
    return !(((term.x ^ tag) | (term.y ^ tag) | (term.z ^ tag) | (term.w ^ tag)) & TAG_BITS);
}

/* Once one wait has run out, the later ones end early. */
DEVICE bool gives_up(const PeerSlots &slots, const SpinGuard &guard, uint32_t missing, uint64_t &since) {
    volatile uint32_t *fault = guard.fault;
    if (!since) since = nanoseconds();
    if (slots.survives && *fault) return true;
    if (nanoseconds() - since < slots.patience_ms * 1000000ULL) return false;
    *fault = SPIN_FAULT_OF_RANK + __ffs(missing) - 1;
    __threadfence_system();
    if (!slots.survives) __trap();
    return true;
}

/* Polls the ranks in `missing` until their terms are there. A round's loads all start before any is used. */
template <int RANKS>
DEVICE bool receive(const PeerSlots &slots, const SpinGuard &guard, int at, uint32_t tag, uint32_t missing,
                    uint4 (&terms)[RANKS]) {
    const uint4 *from = (const uint4 *)slots.inbox + at;
    uint64_t since = 0;
#pragma unroll 1
    for (uint32_t polls = 1;; polls++) {
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (missing >> rank & 1)
                asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(terms[rank].x), "=r"(terms[rank].y), "=r"(terms[rank].z),
                               "=r"(terms[rank].w)
                             : "l"(from + rank * 2 * SLOT_PACKS)
                             : "memory");
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (is_fresh(terms[rank], tag)) missing &= ~(1U << rank);
        if (!missing) return true;
        if (polls % MANY_POLLS == 0 && gives_up(slots, guard, missing, since)) return false;
    }
}

/* Sends `share` of the values to all ranks, and gives every rank's term. `count` is the pack's, which the
 * caller must then raise by one. If a rank stays silent and the slots survive that, the first term is not
 * finite. */
template <int RANKS>
DEVICE void exchange_pack(const PeerSlots &slots, const SpinGuard &guard, int pack, uint32_t count,
                          const Pack &values, float share, uint4 (&terms)[RANKS]) {
    /* The slots' zeros stand for the exchanges numbered 0 and 1. */
    uint32_t number = count + 2;
    uint32_t tag = (number & 2) << 13 | (number & 4) << 28;
    int at = number % 2 * SLOT_PACKS + pack;

    /* Send. */
    uint4 own = encode(values, share * SCALE_DOWN, tag);
#pragma unroll
    for (int i = 0; i < RANKS - 1; i++)
        if (slots.to[i])
            asm volatile(
                "st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"((uint4 *)slots.to[i] + at),
                "r"(own.x), "r"(own.y), "r"(own.z), "r"(own.w)
                : "memory");

            /* Receive. */
#pragma unroll
    for (uint4 &term : terms) term = own;
    uint32_t others = ((1U << slots.ranks) - 1) & ~(1U << slots.rank);
    if (!receive(slots, guard, at, tag, others, terms)) terms[0].x = NOT_FINITE_WORD;
}
