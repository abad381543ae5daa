#include <algorithm>
#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>

#include "grammar/compiled.h"

extern "C" {
#include "base/log.h"
#include "grammar/matcher.h"
}

using Clock = std::chrono::steady_clock;

/* About half of a GPU's step, behind which a mask has to hide. */
constexpr double SLOW_SECONDS = 0.002;
/* Slow masks come in runs, one for each token of a field. */
constexpr int SLOW_MEMORY = 16;

/* Freed by whichever side lets go last. */
struct Mailbox {
    std::mutex lock;
    std::condition_variable changed;
    bool busy = true; /* `token` and `mask` are then the thread's */
    bool closed = false;
    int slow_for = 0;
    int32_t token = NO_TOKEN;
    std::vector<uint32_t> mask;
};

struct Matcher {
    std::shared_ptr<Mailbox> mailbox;
    Clock::time_point deadline;
};

/* Processor time, so that a busy machine does not make a grammar look slow. */
static double thread_seconds() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

static void advance(xgrammar::GrammarMatcher &inner, int32_t token, std::vector<uint32_t> &mask) {
    if (token != NO_TOKEN && !inner.IsTerminated() && !inner.AcceptToken(token))
        throw std::runtime_error("a token that the mask allowed was refused");
    if (inner.IsTerminated()) {
        std::fill(mask.begin(), mask.end(), 0);
        for (int end : inner.GetStopTokenIds()) mask[end / 32] |= 1U << end % 32;
        return;
    }
    auto words = static_cast<int64_t>(mask.size());
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    inner.FillNextTokenBitmask(&tensor);
}

/* An empty mask ends the sequence. */
static void give_up(Mailbox &mailbox, const std::exception &failure) {
    log_warning("Grammar: %.300s", failure.what());
    std::lock_guard guard(mailbox.lock);
    std::fill(mailbox.mask.begin(), mailbox.mask.end(), 0);
    mailbox.busy = false;
    mailbox.changed.notify_all();
}

static void follow(const std::shared_ptr<Mailbox> &mailbox, const Grammar &grammar) try {
    xgrammar::GrammarMatcher inner(grammar.inner);
    xgrammar::TokenizerInfo vocabulary = grammar.inner.GetTokenizerInfo();
    Utf8Filter::State utf8 = 0;
    for (bool closed = false; !closed;) {
        double start = thread_seconds();
        advance(inner, mailbox->token, mailbox->mask);
        if (mailbox->token != NO_TOKEN)
            utf8 = Utf8Filter::resume(utf8, vocabulary.GetDecodedVocab()[mailbox->token]);
        grammar.utf8->apply(utf8, mailbox->mask);
        bool slow = thread_seconds() - start > SLOW_SECONDS;

        std::unique_lock guard(mailbox->lock);
        mailbox->slow_for = slow ? SLOW_MEMORY : std::max(mailbox->slow_for - 1, 0);
        mailbox->busy = false;
        mailbox->changed.notify_all();
        mailbox->changed.wait(guard, [&] { return mailbox->busy || mailbox->closed; });
        closed = mailbox->closed;
    }
} catch (const std::exception &failure) {
    give_up(*mailbox, failure);
}

static Clock::time_point new_deadline() { return Clock::now() + std::chrono::seconds(MASK_PATIENCE_SECONDS); }

Matcher *matcher_open(const Grammar *grammar) {
    auto mailbox = std::make_shared<Mailbox>();
    mailbox->mask.resize(xgrammar::GetBitmaskSize(grammar->inner.GetTokenizerInfo().GetVocabSize()));
    try {
        std::thread(follow, mailbox, *grammar).detach();
    } catch (const std::system_error &failure) {
        give_up(*mailbox, failure);
    }
    return new Matcher{mailbox, new_deadline()};
}

void matcher_close(Matcher *matcher) {
    if (!matcher) return;
    {
        std::lock_guard guard(matcher->mailbox->lock);
        matcher->mailbox->closed = true;
        matcher->mailbox->changed.notify_all();
    }
    delete matcher;
}

bool matcher_read_mask(Matcher *matcher, uint32_t *mask) {
    Mailbox &mailbox = *matcher->mailbox;
    std::unique_lock guard(mailbox.lock);
    if (!mailbox.changed.wait_until(guard, matcher->deadline, [&] { return !mailbox.busy; })) return false;
    std::copy(mailbox.mask.begin(), mailbox.mask.end(), mask);
    return true;
}

bool matcher_accept(Matcher *matcher, int32_t token) {
    Mailbox &mailbox = *matcher->mailbox;
    std::lock_guard guard(mailbox.lock);
    CHECK(!mailbox.busy);
    if (!(mailbox.mask[token / 32] >> token % 32 & 1)) return false;
    mailbox.token = token;
    mailbox.busy = true;
    mailbox.changed.notify_all();
    matcher->deadline = new_deadline();
    return true;
}

bool matcher_is_slow(Matcher *matcher) {
    std::lock_guard guard(matcher->mailbox->lock);
    return matcher->mailbox->slow_for > 0;
}

bool matcher_would_wait(Matcher *matcher) {
    std::lock_guard guard(matcher->mailbox->lock);
    return matcher->mailbox->busy && Clock::now() < matcher->deadline;
}
