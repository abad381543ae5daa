/* The cache of grammars. One lock guards it, and is never held while a grammar compiles. */
#include <pthread.h>
#include <string.h>
#include <sys/queue.h>
#include <xxhash.h>

#include "base/machine.h"
#include "base/memory.h"
#include "grammar/compiled.h"
#include "grammar/cursor.h"
#include "grammar/masker.h"
#include "grammar/syntax/source.h"
#include "grammar/timing.h"

enum {
    BUCKETS = 1 << 12,
    DEFERRED_OVERHEAD = 512, /* bytes that jansson takes around a deferred rule's text */
};

static const char UNSATISFIABLE[] =
    "no output can satisfy it; look for keywords that contradict each other, such as a minimum above a "
    "maximum, "
    "for a circular rule or `$ref`, and for a `oneOf` whose schemas all fit the same values";

struct Grammar {
    Compiled compiled;
    char *text, *refusal;
    size_t bytes;

    /* The lock's. */
    int references; /* the cache's own does not count */
    bool ready, cached;
    LIST_ENTRY(Grammar) bucket;
    TAILQ_ENTRY(Grammar) recency; /* once it is ready */
};

typedef LIST_HEAD(Bucket, Grammar) Bucket;

struct GrammarCompiler {
    const Tokenizer *tokenizer;
    int vocab, end_count;
    int32_t *end_tokens;
    int processors;
    pthread_t opener; /* of the vocabulary */

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    Vocabulary *vocabulary; /* NULL until it is open */
    Bucket buckets[BUCKETS];
    TAILQ_HEAD(, Grammar) by_recency; /* the oldest first */
    size_t bytes, references;
};

/* Sorting a large vocabulary takes a tenth of a second, for which only grammars need wait. */
static void *open_vocabulary(void *context) {
    GrammarCompiler *compiler = context;
    Vocabulary *vocabulary =
        vocabulary_open(compiler->tokenizer, compiler->vocab, compiler->end_tokens, compiler->end_count);
    pthread_mutex_lock(&compiler->lock);
    compiler->vocabulary = vocabulary;
    pthread_cond_broadcast(&compiler->changed);
    pthread_mutex_unlock(&compiler->lock);
    return NULL;
}

GrammarCompiler *grammar_compiler_open(const Tokenizer *tokenizer, int vocab, const int32_t *end_tokens,
                                       int end_count) {
    CHECK(end_count > 0);
    GrammarCompiler *compiler = xcalloc(1, sizeof *compiler);
    compiler->tokenizer = tokenizer;
    compiler->vocab = vocab;
    compiler->end_count = end_count;
    compiler->end_tokens = xmemdup(end_tokens, end_count * sizeof *end_tokens);
    compiler->processors = machine_processors("");
    pthread_mutex_init(&compiler->lock, NULL);
    pthread_cond_init(&compiler->changed, NULL);
    TAILQ_INIT(&compiler->by_recency);
    CHECK(pthread_create(&compiler->opener, NULL, open_vocabulary, compiler) == 0);
    return compiler;
}

static void free_if_unused(Grammar *grammar) {
    if (grammar->cached || grammar->references) return;
    terms_close(grammar->compiled.terms);
    json_decref(grammar->compiled.deferred);
    free(grammar->text);
    free(grammar->refusal);
    free(grammar);
}

static void evict_down_to(GrammarCompiler *compiler, size_t bytes) {
    for (Grammar *oldest = TAILQ_FIRST(&compiler->by_recency), *next; oldest && compiler->bytes > bytes;
         oldest = next) {
        next = TAILQ_NEXT(oldest, recency);
        TAILQ_REMOVE(&compiler->by_recency, oldest, recency);
        LIST_REMOVE(oldest, bucket);
        compiler->bytes -= oldest->bytes;
        oldest->cached = false;
        free_if_unused(oldest);
    }
}

void grammar_compiler_close(GrammarCompiler *compiler) {
    if (!compiler) return;
    pthread_join(compiler->opener, NULL);
    pthread_mutex_lock(&compiler->lock);
    while (compiler->references) pthread_cond_wait(&compiler->changed, &compiler->lock);
    evict_down_to(compiler, 0);
    pthread_mutex_unlock(&compiler->lock);
    pthread_cond_destroy(&compiler->changed);
    pthread_mutex_destroy(&compiler->lock);
    vocabulary_close(compiler->vocabulary);
    free(compiler->end_tokens);
    free(compiler);
}

const Compiled *grammar_compiled(const Grammar *grammar) { return &grammar->compiled; }

static Grammar *hold(Grammar *grammar) {
    grammar->references++;
    grammar->compiled.compiler->references++;
    return grammar;
}

Grammar *grammar_share(const Grammar *grammar) {
    GrammarCompiler *compiler = grammar->compiled.compiler;
    pthread_mutex_lock(&compiler->lock);
    Grammar *shared = hold((Grammar *)grammar);
    pthread_mutex_unlock(&compiler->lock);
    return shared;
}

void grammar_free(Grammar *grammar) {
    if (!grammar) return;
    GrammarCompiler *compiler = grammar->compiled.compiler;
    pthread_mutex_lock(&compiler->lock);
    grammar->references--;
    free_if_unused(grammar);
    if (!--compiler->references) pthread_cond_broadcast(&compiler->changed);
    pthread_mutex_unlock(&compiler->lock);
}

static bool is_abandoned(Effort effort) { return effort.abandoned && *effort.abandoned; }

/* So that a grammar whose very first mask is past the limits is refused, and never fails a running reply. */
static void try_first_mask(Terms *scratch, const Compiled *compiled) {
    Masker *masker = masker_open(scratch, compiled->vocabulary);
    uint32_t *mask = xcalloc(compiled->vocabulary->mask_words, sizeof *mask);
    masker_fill(masker, term_copy(scratch, compiled->terms, compiled->root), mask);
    free(mask);
    masker_close(masker);
}

/* All the work is done in `draft`, which has any failure. */
static void translate(Compiled *compiled, const char *text, Terms *draft, Effort effort) {
    terms_limit(draft, effort.seconds, effort.abandoned);
    Source source = {draft, compiled->vocabulary->tokenizer, compiled->vocabulary->size, compiled->deferred};
    Error error;
    json_t *rule = json_read_text(text, strlen(text), &error);
    Term root = rule ? rule_term(&source, rule) : terms_fail(draft, "%s", error.message);
    json_decref(rule);
    terms_settle(draft, root);
    if (terms_failed(draft)) return;
    compiled->root = term_copy(compiled->terms, draft, root);
    if (compiled->root == NOTHING)
        terms_fail(draft, "%s",
                   terms_failed(compiled->terms) ? terms_failed(compiled->terms) : UNSATISFIABLE);
    terms_limit(draft, MIN(effort.seconds, MASK_PATIENCE_SECONDS), effort.abandoned);
    if (!json_array_size(compiled->deferred)) try_first_mask(draft, compiled);
}

/* Sets the terms or the refusal. False if the result would say nothing about the grammar. */
static bool build(Grammar *grammar, Effort effort) {
    Compiled *compiled = &grammar->compiled;
    compiled->terms = terms_open();
    compiled->deferred = json_array();
    Terms *draft = terms_open();
    translate(compiled, grammar->text, draft, effort);
    size_t size = strlen(grammar->text), deferred = json_array_size(compiled->deferred);
    grammar->bytes = sizeof *grammar + size + (deferred ? size + deferred * DEFERRED_OVERHEAD : 0);
    if (terms_failed(draft)) {
        grammar->refusal = xstrdup(terms_failed(draft));
        terms_close(compiled->terms);
        compiled->terms = NULL;
    }
    grammar->bytes += grammar->refusal ? strlen(grammar->refusal) : terms_bytes(compiled->terms);
    bool settled = !terms_ran_out_of_time(draft) || !(effort.is_trial || is_abandoned(effort));
    terms_close(draft);
    return settled;
}

static Grammar *find(Bucket *bucket, const char *text) {
    Grammar *grammar;
    LIST_FOREACH(grammar, bucket, bucket) {
        if (strcmp(grammar->text, text) == 0) break;
    }
    return grammar;
}

/* Called with the lock, which it lets go of meanwhile. */
static Grammar *compile_anew(GrammarCompiler *compiler, Bucket *bucket, const char *text, Effort effort) {
    Grammar *grammar = xmalloc(sizeof *grammar);
    *grammar = (Grammar){.compiled = {compiler, compiler->vocabulary, compiler->processors, .terms = NULL},
                         .text = xstrdup(text)};
    LIST_INSERT_HEAD(bucket, grammar, bucket);
    pthread_mutex_unlock(&compiler->lock);
    bool settled = build(grammar, effort);
    pthread_mutex_lock(&compiler->lock);
    pthread_cond_broadcast(&compiler->changed);
    if (!settled) {
        LIST_REMOVE(grammar, bucket);
        free_if_unused(grammar);
        return NULL;
    }
    grammar->ready = grammar->cached = true;
    compiler->bytes += grammar->bytes;
    TAILQ_INSERT_TAIL(&compiler->by_recency, grammar, recency);
    return grammar;
}

/* Nobody signals that work is abandoned, so waiting is done in slices. */
static Grammar *obtain(GrammarCompiler *compiler, Bucket *bucket, const char *text, Effort effort) {
    for (bool waited = false; !is_abandoned(effort); waited = true) {
        Grammar *grammar = find(bucket, text);
        if (!grammar && compiler->vocabulary) return compile_anew(compiler, bucket, text, effort);
        if (grammar && grammar->ready) return grammar;
        if (waited && effort.is_trial) break;
        wait_a_little(&compiler->changed, &compiler->lock);
    }
    return NULL;
}

bool grammar_compile(GrammarCompiler *compiler, const char *text, Effort effort, Grammar **grammar,
                     Error *error) {
    Bucket *bucket = &compiler->buckets[XXH3_64bits(text, strlen(text)) % BUCKETS];
    pthread_mutex_lock(&compiler->lock);
    Grammar *found = obtain(compiler, bucket, text, effort);
    bool ok = !found || !found->refusal || error_set(error, "%s", found->refusal);
    *grammar = found && ok ? hold(found) : NULL;
    if (found) {
        TAILQ_REMOVE(&compiler->by_recency, found, recency);
        TAILQ_INSERT_TAIL(&compiler->by_recency, found, recency);
        evict_down_to(compiler, GRAMMAR_CACHE_BYTES);
    }
    pthread_mutex_unlock(&compiler->lock);
    return ok;
}
