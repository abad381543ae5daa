#include "grammar/matcher.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "grammar/compiled.h"
#include "grammar/cursor.h"
#include "grammar/timing.h"
#include "text/token_list.h"

/* Processor time counts, so that a busy machine does not make a grammar look slow. */
static const double SLOW_SECONDS = 0.003; /* about as long as a GPU's step can hide */
static const double LATE_SECONDS = 0.008;

/* While more matchers work than there are processors, they delay each other, and the wall clock counts. */
static const double CROWDED_SECONDS = 0.012;
static atomic_int busy_matchers;

/* Slow masks come in runs, one for each token of a field. A very slow one is remembered for longer, so that
 * masks that nobody expected hold up the batch by SLOW_SECONDS a token at most, on average. Being late costs
 * the sequence its slot, so that is remembered longest. */
enum { SLOW_MEMORY = 16, LATE_MEMORY = 128 };

/* Freed by its thread, once it is closed. */
struct Matcher {
    Grammar *grammar;
    size_t mask_words;
    atomic_bool closed, compiling;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool busy; /* the tokens and masks are then the thread's */
    bool at_start;
    int slow_for;
    clockid_t clock;              /* of the thread's processor time */
    double begun_at, used_before; /* by the wall clock, and by that one */

    TokenList accepted, drafts; /* `accepted` holds those since the masks were made */
    uint32_t *masks;            /* by depth; they end at the first draft that the grammar refuses */
    size_t mask_capacity;
    int mask_count;
};

/* Some kernels count processor time in ticks, so the wall clock bounds it. */
static double spent_seconds(const Matcher *matcher) {
    double passed = clock_seconds() - matcher->begun_at;
    return matcher->compiling ? passed : MIN(passed, seconds_on(matcher->clock) - matcher->used_before);
}

static void free_matcher(Matcher *matcher) {
    pthread_cond_destroy(&matcher->changed);
    pthread_mutex_destroy(&matcher->lock);
    free(matcher->accepted.ids);
    free(matcher->drafts.ids);
    free(matcher->masks);
    Grammar *grammar = matcher->grammar;
    free(matcher);
    grammar_free(grammar); /* last, since the process may end once all grammars are free */
}

static void make_masks(Matcher *matcher, Cursor *cursor) {
    RESERVE(matcher->masks, matcher->mask_capacity, (matcher->drafts.count + 1) * matcher->mask_words);
    Tokens accepted = {matcher->accepted.ids, (int)matcher->accepted.count};
    Tokens drafts = {matcher->drafts.ids, (int)matcher->drafts.count};
    Error error;
    busy_matchers++;
    matcher->mask_count = cursor_advance(cursor, accepted, drafts, matcher->masks, &error);
    busy_matchers--;
    matcher->accepted.count = 0;
    if (!matcher->mask_count && !matcher->closed)
        log_warning("A grammar is given up at one token: %s", error.message);
}

static void *follow(void *argument) {
    Matcher *matcher = argument;
    Cursor *cursor = cursor_open(matcher->grammar, &matcher->closed, &matcher->compiling);
    pthread_mutex_lock(&matcher->lock);
    while (!matcher->closed) {
        if (!matcher->busy) {
            pthread_cond_wait(&matcher->changed, &matcher->lock);
            continue;
        }
        pthread_mutex_unlock(&matcher->lock);
        make_masks(matcher, cursor);
        pthread_mutex_lock(&matcher->lock);
        int slowness = (int)(spent_seconds(matcher) / SLOW_SECONDS);
        matcher->slow_for = MAX(matcher->slow_for - 1, slowness ? MAX(slowness, SLOW_MEMORY) : 0);
        matcher->busy = matcher->at_start = false;
        pthread_cond_broadcast(&matcher->changed);
    }
    pthread_mutex_unlock(&matcher->lock);
    cursor_close(cursor);
    free_matcher(matcher);
    return NULL;
}

/* Without a thread it has no masks, which ends the sequence. */
Matcher *matcher_open(const Grammar *grammar) {
    Matcher *matcher = xcalloc(1, sizeof *matcher);
    matcher->grammar = grammar_share(grammar);
    matcher->mask_words = grammar_compiled(grammar)->vocabulary->mask_words;
    matcher->begun_at = clock_seconds();
    pthread_mutex_init(&matcher->lock, NULL);
    pthread_cond_init(&matcher->changed, NULL);
    pthread_mutex_lock(&matcher->lock);
    int failure = pthread_create(&matcher->thread, NULL, follow, matcher);
    matcher->has_thread = matcher->busy = matcher->at_start = !failure;
    if (failure) {
        log_warning("Cannot start a thread for a grammar: %s", strerror(failure));
    } else {
        CHECK(pthread_getcpuclockid(matcher->thread, &matcher->clock) == 0);
        pthread_detach(matcher->thread);
    }
    pthread_mutex_unlock(&matcher->lock);
    return matcher;
}

void matcher_close(Matcher *matcher) {
    if (!matcher) return;
    if (!matcher->has_thread) {
        free_matcher(matcher);
        return;
    }
    pthread_mutex_lock(&matcher->lock);
    matcher->closed = true;
    pthread_cond_broadcast(&matcher->changed);
    pthread_mutex_unlock(&matcher->lock);
}

bool matcher_is_behind(Matcher *matcher, bool token_in_flight) {
    pthread_mutex_lock(&matcher->lock);
    bool behind = matcher->at_start || (matcher->slow_for > 0 && (token_in_flight || matcher->busy));
    pthread_mutex_unlock(&matcher->lock);
    return behind;
}

static bool is_overdue(const Matcher *matcher) {
    if (spent_seconds(matcher) >= LATE_SECONDS) return true;
    return clock_seconds() - matcher->begun_at >= CROWDED_SECONDS &&
           busy_matchers > grammar_compiled(matcher->grammar)->processors;
}

bool matcher_is_late(Matcher *matcher) {
    pthread_mutex_lock(&matcher->lock);
    while (matcher->busy && !is_overdue(matcher)) wait_a_little(&matcher->changed, &matcher->lock);
    bool late = matcher->busy;
    if (late) matcher->slow_for = LATE_MEMORY;
    pthread_mutex_unlock(&matcher->lock);
    return late;
}

void matcher_read_mask(Matcher *matcher, int depth, uint32_t *mask) {
    pthread_mutex_lock(&matcher->lock);
    while (matcher->busy) pthread_cond_wait(&matcher->changed, &matcher->lock);
    pthread_mutex_unlock(&matcher->lock);
    if (depth < matcher->mask_count)
        memcpy(mask, matcher->masks + depth * matcher->mask_words, matcher->mask_words * sizeof *mask);
    else
        memset(mask, 0, matcher->mask_words * sizeof *mask);
}

bool matcher_accept(Matcher *matcher, int32_t token) {
    size_t depth = matcher->accepted.count;
    if (depth >= (size_t)matcher->mask_count ||
        !has_token(matcher->masks + depth * matcher->mask_words, token))
        return false;
    CHECK(depth == 0 || matcher->accepted.ids[depth - 1] == matcher->drafts.ids[depth - 1]);
    token_list_push(&matcher->accepted, token);
    return true;
}

void matcher_expect(Matcher *matcher, const int32_t *drafts, int count) {
    pthread_mutex_lock(&matcher->lock);
    CHECK(!matcher->busy && matcher->accepted.count);
    matcher->drafts.count = 0;
    for (int i = 0; i < count; i++) token_list_push(&matcher->drafts, drafts[i]);
    matcher->busy = true;
    matcher->begun_at = clock_seconds();
    matcher->used_before = seconds_on(matcher->clock);
    pthread_cond_broadcast(&matcher->changed);
    pthread_mutex_unlock(&matcher->lock);
}
