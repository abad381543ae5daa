/* What no real rank would try, so that the end-to-end tests cannot show it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <string.h>

#include "ranks/handshake.h"

static const Keys KEYS = {(const char *const[]){"sesame"}, 1};
static const Place FIRST = {.ranks = 4, .local_ranks = 1}, SECOND = {.rank = 1, .ranks = 4, .local_ranks = 1};
static const bool JOINED[4] = {true};

static void an_answer_is_good_for_one_challenge_and_one_rank(void **state) {
    (void)state;
    Challenge challenge = challenge_new(), later = challenge_new();
    Answer answer = answer_new(&challenge, SECOND, KEYS);
    assert_string_equal(decide(&challenge, &answer, FIRST, JOINED, KEYS).refusal, "");
    assert_non_null(strstr(decide(&later, &answer, FIRST, JOINED, KEYS).refusal, "keys differ"));
    answer.rank = 2;
    assert_non_null(strstr(decide(&challenge, &answer, FIRST, JOINED, KEYS).refusal, "keys differ"));
}

static void rank_0_cannot_be_played_without_the_key(void **state) {
    (void)state;
    Error error;
    Challenge challenge = challenge_new();
    Answer answer = answer_new(&challenge, SECOND, KEYS), later = answer_new(&challenge, SECOND, KEYS);
    Decision decision = decide(&challenge, &answer, FIRST, JOINED, KEYS);
    assert_true(decision_admits(&decision, &challenge, &answer, KEYS, &error));
    assert_false(decision_admits(&decision, &challenge, &later, KEYS, &error));
    memcpy(decision.proof, answer.proof, PROOF_BYTES);
    assert_false(decision_admits(&decision, &challenge, &answer, KEYS, &error));
    assert_non_null(strstr(error.message, "does not know the key"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_answer_is_good_for_one_challenge_and_one_rank),
                                       cmocka_unit_test(rank_0_cannot_be_played_without_the_key)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
