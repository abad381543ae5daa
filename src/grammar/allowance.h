/* Bounds the memory and the time that xgrammar takes. It has no such limits itself and no way to be stopped,
 * and some short grammars need gigabytes or hours. But it survives exceptions, so `new` and its loops
 * throw, with a message for the client, on a thread whose allowance is spent. C++ only. */
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

/* Any number of threads may share one. */
struct Allowance {
    int seconds = 0; /* of processor time; 0 for any */
    std::atomic<bool> revoked{};
    std::atomic<int64_t> held_bytes{}, used_nanoseconds{};
};

/* While it lives, its thread draws on the allowance. A thread has one at a time. */
struct Spending {
    explicit Spending(Allowance &allowance);
    Spending(const Spending &) = delete;
    ~Spending();
};

void check_allowance(int64_t wanted_bytes = 0);

/* cmake/xgrammar.cmake puts this into xgrammar's loops. Most turns go unchecked, since reading the processor
 * time is a system call. */
inline void count_work(int turns) {
    static thread_local int unchecked;
    if ((unchecked += turns) < 1 << 16) return;
    unchecked = 0;
    check_allowance();
}

/* Takes the place of the ThreadPool in xgrammar's compiler, whose threads would have no
 * allowance. These draw on that of the caller of Join, which runs the tasks and rethrows a failure. */
struct SpendingPool {
    explicit SpendingPool(int count) : thread_count(count) {}
    void Execute(std::function<void()> task) { tasks.push_back(std::move(task)); }
    void Join();

  private:
    int thread_count;
    std::vector<std::function<void()>> tasks;
};
