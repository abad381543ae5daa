#include "ranks/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/memory.h"

/* Raise the number when any message between ranks changes, Limits and the records of step.h and copy.h
 * included. */
static const char PROTOCOL[sizeof((Challenge){0}.protocol)] = "nibble ranks 3";

typedef enum { SIDE_JOINING, SIDE_RANK_0 } Side;

static const char *key_at(Keys keys, int index) { return keys.count ? keys.all[index] : ""; }

static void prove(const char *key, Side side, const Challenge *challenge, const Answer *answer,
                  uint8_t *proof) {
    struct {
        int32_t side;
        Challenge challenge;
        Answer answer;
    } facts = {side, *challenge, *answer};
    memset(facts.answer.proof, 0, PROOF_BYTES);
    CHECK(HMAC(EVP_sha256(), key, (int)strlen(key), (const uint8_t *)&facts, sizeof facts, proof, NULL));
}

static bool is_proven(const char *key, Side side, const Challenge *challenge, const Answer *answer,
                      const uint8_t *proof) {
    uint8_t expected[PROOF_BYTES];
    prove(key, side, challenge, answer, expected);
    return CRYPTO_memcmp(expected, proof, PROOF_BYTES) == 0;
}

Challenge challenge_new(void) {
    Challenge challenge;
    memcpy(challenge.protocol, PROTOCOL, sizeof PROTOCOL);
    CHECK(getrandom(challenge.nonce, NONCE_BYTES, 0) == NONCE_BYTES);
    return challenge;
}

bool challenge_is_ours(const Challenge *challenge) {
    return memcmp(challenge->protocol, PROTOCOL, sizeof PROTOCOL) == 0;
}

Answer answer_new(const Challenge *challenge, Place place, Keys keys) {
    Answer answer = {challenge_new(), place.rank, place.ranks, place.local_ranks, {0}};
    prove(key_at(keys, 0), SIDE_JOINING, challenge, &answer, answer.proof);
    return answer;
}

Decision decide(const Challenge *challenge, const Answer *answer, Place place, const bool *joined,
                Keys keys) {
    const char *key = NULL;
    for (int i = 0; i < MAX(keys.count, 1); i++)
        if (is_proven(key_at(keys, i), SIDE_JOINING, challenge, answer, answer->proof)) key = key_at(keys, i);
    Decision decision = {0};
    char *refusal = decision.refusal;
    if (!key)
        snprintf(refusal, sizeof decision.refusal, "the keys differ; give every machine the same --api-key");
    else if (answer->ranks != place.ranks || answer->local_ranks != place.local_ranks)
        snprintf(refusal, sizeof decision.refusal,
                 "rank 0 has --tensor-parallel-size %d and --nnodes %d; give every machine the same",
                 place.ranks, place.ranks / place.local_ranks);
    else if (answer->rank < 0 || answer->rank >= place.ranks || joined[answer->rank])
        snprintf(refusal, sizeof decision.refusal, "rank %d is taken; give every machine its own --node-rank",
                 answer->rank);
    else
        prove(key, SIDE_RANK_0, challenge, answer, decision.proof);
    return decision;
}

bool decision_admits(const Decision *decision, const Challenge *challenge, const Answer *answer, Keys keys,
                     Error *error) {
    if (decision->refusal[0])
        return error_set(error, "%.*s", (int)sizeof decision->refusal, decision->refusal);
    return is_proven(key_at(keys, 0), SIDE_RANK_0, challenge, answer, decision->proof) ||
           error_set(error, "it does not know the key; give every machine the same --api-key");
}
