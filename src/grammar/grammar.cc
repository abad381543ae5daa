#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>

#include "grammar/allowance.h"
#include "grammar/compiled.h"

extern "C" {
#include "base/log.h"
#include "grammar/grammar.h"
}

/* xgrammar's hooks. Its own would stamp messages with a source line, and print users' text unescaped. */
namespace xgrammar {
[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message) {
    throw std::runtime_error(message);
}

void LogMessageImpl(const std::string &, int, int, const std::string &message) {
    log_warning("Grammar: %.300s", message.c_str());
}
} // namespace xgrammar

constexpr int MASK_THREADS = 4, NICENESS = 5;
constexpr int64_t CACHE_BYTES = 512 << 20;
constexpr size_t FAILURES_BYTES = 16 << 20;

/* xgrammar recurses once for each level of nesting and each link in a chain of rules. This is enough for the
 * longest text that rule_write gives, and only the pages that are touched cost memory. */
constexpr size_t STACK_BYTES = size_t{1} << 30;

struct GrammarCompiler {
    const Tokenizer *tokenizer;
    int vocab;
    std::vector<int32_t> end_tokens;
    std::once_flag indexed{};
    std::optional<xgrammar::GrammarCompiler> inner{};
    std::shared_ptr<const Utf8Filter> utf8{};
    std::atomic<size_t> failures_bytes{};
};

GrammarCompiler *grammar_compiler_open(const Tokenizer *tokenizer, int vocab, const int32_t *end_tokens,
                                       int end_count) {
    CHECK(end_count > 0);
    return new GrammarCompiler{tokenizer, vocab, {end_tokens, end_tokens + end_count}};
}

void grammar_compiler_close(GrammarCompiler *compiler) { delete compiler; }

/* An id without a token has no bytes, and xgrammar never allows such a token. */
static void index_vocabulary(GrammarCompiler *compiler) {
    std::vector<std::string> tokens(compiler->vocab);
    for (int32_t id = 0; id < compiler->vocab; id++) {
        size_t size;
        const char *bytes = tokenizer_token_bytes(compiler->tokenizer, id, &size);
        if (size) tokens[id].assign(bytes, size);
    }
    xgrammar::TokenizerInfo info(tokens, xgrammar::VocabType::RAW, compiler->vocab, compiler->end_tokens);
    compiler->utf8 = std::make_shared<Utf8Filter>(tokens);
    compiler->inner.emplace(info, MASK_THREADS, true, CACHE_BYTES);
}

/* xgrammar's cache keeps the text of a grammar that failed, but counts it as nothing, and so never drops it.
 */
static void count_failure(GrammarCompiler *compiler, const char *text) {
    if ((compiler->failures_bytes += strlen(text) + sizeof(Error)) < FAILURES_BYTES) return;
    compiler->failures_bytes = 0;
    if (compiler->inner) compiler->inner->ClearCache();
}

struct Compilation {
    GrammarCompiler *compiler;
    const char *text;
    int seconds;
    Error *error;
    Grammar *grammar;
};

static void *run_compilation(void *argument) {
    auto *job = static_cast<Compilation *>(argument);
    /* On Linux this holds for one thread and those that it starts. */
    [[maybe_unused]] int niceness = nice(NICENESS);
    try {
        std::call_once(job->compiler->indexed, index_vocabulary, job->compiler);
        Allowance allowance{job->seconds};
        Spending spending(allowance);
        job->grammar =
            new Grammar{job->compiler->inner->CompileStructuralTag(job->text), job->compiler->utf8};
    } catch (const std::exception &failure) {
        error_format(job->error, "%.600s", failure.what());
        count_failure(job->compiler, job->text);
    }
    return nullptr;
}

Grammar *grammar_compile(GrammarCompiler *compiler, const char *text, int seconds, Error *error) {
    Compilation job{compiler, text, seconds, error, nullptr};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    if (int failure = pthread_create(&thread, &attributes, run_compilation, &job))
        error_format(error, "cannot start a thread: %s", strerror(failure));
    else
        pthread_join(thread, nullptr);
    pthread_attr_destroy(&attributes);
    return job.grammar;
}

void grammar_free(Grammar *grammar) { delete grammar; }
