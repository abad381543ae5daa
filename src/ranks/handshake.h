/* The three messages with which a rank joins rank 0. Each side proves that it knows the key by an HMAC-SHA256
 * over both sides' random numbers, so the key is never sent and a recorded proof is of no use again.
 * Without a key, the empty one stands in. */
#pragma once

#include <stdint.h>

#include "backend/peers.h"
#include "base/error.h"

enum { NONCE_BYTES = 32, PROOF_BYTES = 32 };

typedef struct {
    const char *const *all; /* a joining rank uses the first, and rank 0 accepts any */
    int count;
} Keys;

typedef struct {
    char protocol[16];
    uint8_t nonce[NONCE_BYTES];
} Challenge;

typedef struct {
    Challenge own;
    int32_t rank, ranks, local_ranks;
    uint8_t proof[PROOF_BYTES];
} Answer;

typedef struct {
    char refusal[224]; /* empty if the rank may join */
    uint8_t proof[PROOF_BYTES];
} Decision;

Challenge challenge_new(void);
bool challenge_is_ours(const Challenge *challenge);

Answer answer_new(const Challenge *challenge, Place place, Keys keys);

/* Rank 0's part. `joined` has an entry for each rank. */
Decision decide(const Challenge *challenge, const Answer *answer, Place place, const bool *joined, Keys keys);

/* False, with the reason, if the rank was refused or the other side does not know the key. */
bool decision_admits(const Decision *decision, const Challenge *challenge, const Answer *answer, Keys keys,
                     Error *error);
