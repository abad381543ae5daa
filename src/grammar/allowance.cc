#include "grammar/allowance.h"

#include <malloc.h>

#include <cstdio>
#include <ctime>
#include <future>
#include <new>
#include <utility>

constexpr int64_t ALLOWANCE_BYTES = 512 << 20, UNSETTLED_BYTES = 1 << 20, NANOSECONDS = 1000000000;

/* An allocation also stands for the work around it: recursion, and loops that do not count their turns. */
constexpr int ALLOCATION_TURNS = 64;

/* A thread's own, so that it seldom touches what is shared. */
struct Account {
    Allowance *allowance;
    int64_t bytes;       /* taken since it last settled */
    int64_t nanoseconds; /* its processor time as of then */
};

static thread_local Account account;

struct Exhausted : std::bad_alloc {
    char message[80];
    Exhausted(int64_t limit, const char *unit) {
        snprintf(message, sizeof message, "it needs more than %d %s; simplify it", static_cast<int>(limit),
                 unit);
    }
    const char *what() const noexcept override { return message; }
};

static int64_t thread_nanoseconds() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * NANOSECONDS + now.tv_nsec;
}

static void settle() {
    int64_t before = std::exchange(account.nanoseconds, thread_nanoseconds());
    account.allowance->used_nanoseconds += account.nanoseconds - before;
    account.allowance->held_bytes += std::exchange(account.bytes, 0);
}

void check_allowance(int64_t wanted_bytes) {
    if (!account.allowance) return;
    settle();
    if (std::uncaught_exceptions()) return; /* a second one would end the process */
    const Allowance &allowance = *account.allowance;
    if (allowance.revoked) throw std::bad_alloc();
    if (allowance.held_bytes + wanted_bytes > ALLOWANCE_BYTES)
        throw Exhausted(ALLOWANCE_BYTES >> 20, "MiB of memory");
    if (allowance.seconds && allowance.used_nanoseconds > allowance.seconds * NANOSECONDS)
        throw Exhausted(allowance.seconds, "s of processor time to compile");
}

Spending::Spending(Allowance &allowance) { account = {&allowance, 0, thread_nanoseconds()}; }

Spending::~Spending() {
    settle();
    account.allowance = nullptr;
}

void SpendingPool::Join() {
    std::atomic<size_t> next{};
    auto work = [&, allowance = account.allowance] {
        Spending spending(*allowance);
        try {
            for (size_t i; (i = next++) < tasks.size();) tasks[i]();
        } catch (...) {
            next = tasks.size();
            throw;
        }
    };
    /* Each waits for its thread when it is destroyed. */
    std::vector<std::future<void>> threads(thread_count);
    for (auto &thread : threads) thread = std::async(std::launch::async, work);
    for (auto &thread : threads) thread.get();
}

/* The linker sends the program's own calls of operator new and the two operators delete here, and leaves
 * those of shared libraries alone (cmake/xgrammar.cmake). */
extern "C" {
void *__real__Znwm(size_t bytes);
void __real__ZdlPv(void *block);

void *__wrap__Znwm(size_t bytes) {
    if (!account.allowance) return __real__Znwm(bytes);
    count_work(ALLOCATION_TURNS);
    auto wanted_bytes = static_cast<int64_t>(bytes);
    if (account.bytes + wanted_bytes > UNSETTLED_BYTES) check_allowance(wanted_bytes);
    void *block = __real__Znwm(bytes);
    account.bytes += static_cast<int64_t>(malloc_usable_size(block));
    return block;
}

void __wrap__ZdlPv(void *block) {
    if (account.allowance) account.bytes -= static_cast<int64_t>(malloc_usable_size(block));
    __real__ZdlPv(block);
}

void __wrap__ZdlPvm(void *block, size_t) { __wrap__ZdlPv(block); }
}
