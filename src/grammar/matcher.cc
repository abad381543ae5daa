#include <algorithm>
#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>

#include "grammar/allowance.h"
#include "grammar/compiled.h"

extern "C" {
#include "base/log.h"
#include "grammar/matcher.h"
}

using Clock = std::chrono::steady_clock;

/* About half of a GPU's step, behind which a mask has to hide. */
constexpr double SLOW_SECONDS = 0.002;
/* Slow masks come in runs, one for each token of a field. A very slow one is remembered for longer, so that
 * masks that nobody expected hold up the batch by SLOW_SECONDS a token at most, on average. */
constexpr int SLOW_MEMORY = 16;

using Mask = std::vector<uint32_t>;
using Tokens = std::vector<int32_t>;

/* Freed by whichever side lets go last. */
struct Mailbox {
    std::mutex lock;
    std::condition_variable changed;
    bool busy = true;    /* the tokens and masks are then the thread's */
    Allowance allowance; /* revoked when the matcher is closed */
    int slow_for = 0;
    Tokens accepted, drafts; /* `accepted` holds those since the masks were made */
    std::vector<Mask> masks; /* by depth; they end at the first draft that the grammar refuses */
};

struct Matcher {
    std::shared_ptr<Mailbox> mailbox;
    Clock::time_point deadline;
    size_t mask_words;
};

/* Processor time, so that a busy machine does not make a grammar look slow. */
static double thread_seconds() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

static size_t mask_words_of(const Grammar &grammar) {
    return xgrammar::GetBitmaskSize(grammar.inner.GetTokenizerInfo().GetVocabSize());
}

static bool allows(const Mask &mask, int32_t token) { return mask[token / 32] >> token % 32 & 1; }

/* xgrammar's matcher and the UTF-8 state, with a way back over the latest tokens. */
class Walker {
  public:
    explicit Walker(const Grammar &walked) : grammar(walked), inner(walked.inner) {}

    void push(int32_t token) {
        trail.push_back({utf8, !inner.IsTerminated()});
        if (trail.back().moved && !inner.AcceptToken(token))
            throw std::runtime_error("a token that the mask allowed was refused");
        utf8 = Utf8Filter::resume(utf8, grammar.inner.GetTokenizerInfo().GetDecodedVocab()[token]);
    }

    /* `accepted` ends with one token that was not pushed as a draft, or is empty. */
    void settle(const Tokens &accepted) {
        if (accepted.empty()) return;
        for (; trail.size() >= accepted.size(); trail.pop_back()) {
            if (trail.back().moved) inner.Rollback(1);
            utf8 = trail.back().utf8;
        }
        push(accepted.back());
        trail.clear();
    }

    Mask mask() {
        Mask bits(mask_words_of(grammar));
        auto words = static_cast<int64_t>(bits.size());
        DLTensor tensor{bits.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
        if (inner.IsTerminated())
            for (int end : inner.GetStopTokenIds()) bits[end / 32] |= 1U << end % 32;
        else
            inner.FillNextTokenBitmask(&tensor);
        grammar.utf8->apply(utf8, bits);
        return bits;
    }

  private:
    struct Before {
        Utf8Filter::State utf8;
        bool moved; /* xgrammar takes no token after the end */
    };

    const Grammar &grammar;
    xgrammar::GrammarMatcher inner;
    Utf8Filter::State utf8 = 0;
    std::vector<Before> trail;
};

static void make_masks(Walker &walker, Mailbox &mailbox) {
    walker.settle(mailbox.accepted);
    mailbox.accepted.clear();
    mailbox.masks.clear();
    mailbox.masks.push_back(walker.mask());
    for (int32_t draft : mailbox.drafts) {
        if (!allows(mailbox.masks.back(), draft)) break;
        walker.push(draft);
        mailbox.masks.push_back(walker.mask());
    }
}

/* An empty mask ends the sequence. */
static void give_up(Mailbox &mailbox, const std::exception &failure) {
    if (!mailbox.allowance.revoked) log_warning("Grammar: %.300s", failure.what());
    std::lock_guard guard(mailbox.lock);
    mailbox.masks.clear();
    mailbox.busy = false;
    mailbox.changed.notify_all();
}

static void follow(const std::shared_ptr<Mailbox> &mailbox, const Grammar &grammar) try {
    Spending spending(mailbox->allowance);
    Walker walker(grammar);
    while (!mailbox->allowance.revoked) {
        double start = thread_seconds();
        make_masks(walker, *mailbox);
        auto slowness = static_cast<int>((thread_seconds() - start) / SLOW_SECONDS);

        std::unique_lock guard(mailbox->lock);
        mailbox->slow_for = std::max({mailbox->slow_for - 1, slowness, slowness ? SLOW_MEMORY : 0});
        mailbox->busy = false;
        mailbox->changed.notify_all();
        mailbox->changed.wait(guard, [&] { return mailbox->busy || mailbox->allowance.revoked; });
    }
} catch (const std::exception &failure) {
    give_up(*mailbox, failure);
}

static Clock::time_point new_deadline() { return Clock::now() + std::chrono::seconds(MASK_PATIENCE_SECONDS); }

Matcher *matcher_open(const Grammar *grammar, bool slow) {
    auto mailbox = std::make_shared<Mailbox>();
    mailbox->slow_for = slow;
    try {
        std::thread(follow, mailbox, *grammar).detach();
    } catch (const std::system_error &failure) {
        give_up(*mailbox, failure);
    }
    return new Matcher{mailbox, new_deadline(), mask_words_of(*grammar)};
}

void matcher_close(Matcher *matcher) {
    if (!matcher) return;
    {
        std::lock_guard guard(matcher->mailbox->lock);
        matcher->mailbox->allowance.revoked = true;
        matcher->mailbox->changed.notify_all();
    }
    delete matcher;
}

bool matcher_read_mask(Matcher *matcher, int depth, uint32_t *mask) {
    Mailbox &mailbox = *matcher->mailbox;
    std::unique_lock guard(mailbox.lock);
    if (!mailbox.changed.wait_until(guard, matcher->deadline, [&] { return !mailbox.busy; })) return false;
    if (static_cast<size_t>(depth) < mailbox.masks.size())
        std::copy_n(mailbox.masks[depth].begin(), matcher->mask_words, mask);
    else
        std::fill_n(mask, matcher->mask_words, 0);
    return true;
}

bool matcher_accept(Matcher *matcher, int32_t token) {
    Mailbox &mailbox = *matcher->mailbox;
    std::lock_guard guard(mailbox.lock);
    CHECK(!mailbox.busy);
    size_t depth = mailbox.accepted.size();
    if (depth >= mailbox.masks.size() || !allows(mailbox.masks[depth], token)) return false;
    CHECK(depth == 0 || mailbox.accepted.back() == mailbox.drafts[depth - 1]);
    mailbox.accepted.push_back(token);
    return true;
}

void matcher_expect(Matcher *matcher, const int32_t *drafts, int count) {
    Mailbox &mailbox = *matcher->mailbox;
    std::lock_guard guard(mailbox.lock);
    CHECK(!mailbox.busy && !mailbox.accepted.empty());
    mailbox.drafts.assign(drafts, drafts + count);
    mailbox.busy = true;
    mailbox.changed.notify_all();
    matcher->deadline = new_deadline();
}

bool matcher_is_slow(Matcher *matcher) {
    std::lock_guard guard(matcher->mailbox->lock);
    return matcher->mailbox->slow_for > 0;
}

bool matcher_would_wait(Matcher *matcher) {
    std::lock_guard guard(matcher->mailbox->lock);
    return matcher->mailbox->busy && Clock::now() < matcher->deadline;
}
