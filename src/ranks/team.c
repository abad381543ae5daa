#include "ranks/team.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "model/program.h"
#include "ranks/wire.h"

enum { KIND_DATA, KIND_BEAT, KIND_FAILED, KIND_RETRY, KIND_END };

/* When a rank dies, the others' collectives fail too. Such a fault waits, so that its cause is named instead.
 */
enum { FAULT_DELAY_MICROSECONDS = 500 * 1000 };

typedef struct {
    bool added, connected;
    Wire wire;
    Buffer inbox; /* its messages of KIND_DATA */
    char where[80];
    double heard_at;
    uint64_t progress; /* as of its last beat */
} Member;

struct Team {
    TeamOptions options;
    pthread_t thread;
    int wake_fd;
    _Atomic uint64_t progress;

    pthread_mutex_t lock; /* of all that follows */
    pthread_cond_t news;
    Member members[MAX_RANKS]; /* by rank */
    Buffer body;
    Activity activity;
    double deadline;
    bool ending, closing, failed, retry;
    Error verdict;
};

#define FOR_EACH_CONNECTED(team, member)                                                                     \
    for (Member *member = (team)->members; member < (team)->members + (team)->options.ranks; member++)       \
        if (member->connected)

static void wake(const Team *team) { CHECK(eventfd_write(team->wake_fd, 1) == 0); }

static void tell_all(Team *team, uint32_t kind, const void *body, size_t bytes) {
    FOR_EACH_CONNECTED(team, member) {
        message_put(&member->wire.out, kind, body, bytes);
        wire_write(&member->wire);
        if (member->wire.out.size) wake(team);
    }
}

static void reach_verdict(Team *team, const char *verdict, bool retry) {
    if (team->failed) return;
    team->failed = true;
    team->retry = retry;
    error_format(&team->verdict, "%s", verdict);
    tell_all(team, retry ? KIND_RETRY : KIND_FAILED, verdict, strlen(verdict));
    wake(team);
}

static void blame(Team *team, const Member *member, const char *fault) {
    Error verdict;
    error_format(&verdict, "rank %d (%s) %s", (int)(member - team->members), member->where, fault);
    reach_verdict(team, verdict.message, false);
}

static void start_activity(Team *team, Activity activity) {
    team->activity = activity;
    team->deadline = clock_seconds() + activity.seconds;
}

static void start_ending(Team *team) {
    team->ending = true;
    start_activity(team,
                   (Activity){team->options.silence_seconds, "stopping", "it is ended by force", false});
}

static void hear(Team *team, Member *member) {
    member->connected = wire_read(&member->wire);
    member->heard_at = clock_seconds();
    Buffer *body = &team->body;
    for (uint32_t kind; message_take(&member->wire.in, &kind, body);) {
        if (kind == KIND_DATA) message_put(&member->inbox, kind, body->data, body->size);
        if (kind == KIND_BEAT && body->size == sizeof member->progress)
            memcpy(&member->progress, body->data, body->size);
        if (kind == KIND_FAILED || kind == KIND_RETRY)
            reach_verdict(team, buffer_text(body), kind == KIND_RETRY);
        if (kind == KIND_END) start_ending(team);
    }
    if (!member->connected && !team->ending) blame(team, member, "has ended or lost its connection");
    pthread_cond_broadcast(&team->news);
}

/* The others are waiting for whoever has come least far. */
static void name_laggards(Team *team) {
    uint64_t own = team->progress, least = own;
    FOR_EACH_CONNECTED(team, member) least = MIN(least, member->progress);
    Buffer names = {0};
    int count = own == least;
    if (count) buffer_printf(&names, "rank %d", team->options.rank);
    FOR_EACH_CONNECTED(team, member) {
        if (member->progress > least) continue;
        buffer_printf(&names, "%srank %d (%s)", count++ ? ", " : "", (int)(member - team->members),
                      member->where);
    }
    Error verdict;
    error_format(&verdict, "%s did not finish %s within %g s; %s", buffer_text(&names), team->activity.name,
                 team->activity.seconds, team->activity.advice);
    reach_verdict(team, verdict.message, team->activity.retry);
    buffer_free(&names);
}

static void check_times(Team *team, double now) {
    FOR_EACH_CONNECTED(team, member) {
        if (now - member->heard_at <= team->options.silence_seconds) continue;
        char fault[80];
        snprintf(fault, sizeof fault, "has been silent for %g s: it is stopped, or the link is down",
                 team->options.silence_seconds);
        blame(team, member, fault);
    }
    if (team->activity.seconds > 0 && now > team->deadline) name_laggards(team);
}

/* Time in which this process was itself stopped, as by Ctrl-Z, counts against nobody. */
static void excuse(Team *team, double seconds) {
    team->deadline += seconds;
    FOR_EACH_CONNECTED(team, member) member->heard_at = MIN(member->heard_at + seconds, clock_seconds());
}

/* Releases the lock while it waits. */
static void serve_sockets(Team *team, double seconds) {
    struct pollfd sockets[MAX_RANKS + 1];
    int ranks = team->options.ranks;
    for (int rank = 0; rank < ranks; rank++) {
        const Member *member = &team->members[rank];
        sockets[rank] = (struct pollfd){member->connected ? member->wire.fd : -1,
                                        (short)(POLLIN | (member->wire.out.size ? POLLOUT : 0)), 0};
    }
    sockets[ranks] = (struct pollfd){team->wake_fd, POLLIN, 0};
    pthread_mutex_unlock(&team->lock);
    poll(sockets, ranks + 1, (int)(1000 * seconds) + 1);
    pthread_mutex_lock(&team->lock);
    eventfd_t wakes;
    if (sockets[ranks].revents) (void)eventfd_read(team->wake_fd, &wakes);
    for (int rank = 0; rank < ranks; rank++) {
        if (sockets[rank].revents & POLLOUT) wire_write(&team->members[rank].wire);
        if (sockets[rank].revents & ~POLLOUT) hear(team, &team->members[rank]);
    }
}

static void *watch(void *argument) {
    Team *team = argument;
    double interval = MIN(1, team->options.silence_seconds / 8), beat_at = clock_seconds();
    pthread_mutex_lock(&team->lock);
    while (!team->failed && !team->closing) {
        double now = clock_seconds();
        if (now >= beat_at) {
            if (now - beat_at > interval) excuse(team, now - beat_at);
            uint64_t progress = team->progress;
            tell_all(team, KIND_BEAT, &progress, sizeof progress);
            check_times(team, now);
            beat_at = now + interval;
        }
        serve_sockets(team, beat_at - now);
    }
    bool failed = team->failed;
    pthread_mutex_unlock(&team->lock);
    if (failed) team->options.on_verdict(team->options.context, team->verdict.message, team->retry);
    return NULL;
}

Team *team_open(const TeamOptions *options) {
    CHECK(options->ranks <= MAX_RANKS);
    Team *team = xcalloc(1, sizeof *team);
    team->options = *options;
    team->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->news, NULL);
    CHECK(team->wake_fd >= 0 && pthread_create(&team->thread, NULL, watch, team) == 0);
    return team;
}

void team_add(Team *team, int rank, int fd, const char *where) {
    pthread_mutex_lock(&team->lock);
    Member *member = &team->members[rank];
    CHECK(!member->added);
    *member = (Member){.added = true, .connected = true, .wire.fd = fd, .heard_at = clock_seconds()};
    snprintf(member->where, sizeof member->where, "%s", where);
    wake(team);
    pthread_mutex_unlock(&team->lock);
}

void team_send(Team *team, const void *message, size_t bytes) {
    pthread_mutex_lock(&team->lock);
    if (!team->failed) tell_all(team, KIND_DATA, message, bytes);
    pthread_mutex_unlock(&team->lock);
}

bool team_receive(Team *team, int rank, Buffer *message) {
    uint32_t kind;
    bool taken;
    pthread_mutex_lock(&team->lock);
    while (!(taken = message_take(&team->members[rank].inbox, &kind, message)) && !team->ending)
        pthread_cond_wait(&team->news, &team->lock);
    pthread_mutex_unlock(&team->lock);
    return taken;
}

bool team_poll(Team *team, int rank, Buffer *message) {
    uint32_t kind;
    pthread_mutex_lock(&team->lock);
    bool taken = message_take(&team->members[rank].inbox, &kind, message);
    pthread_mutex_unlock(&team->lock);
    return taken;
}

static void receive_exactly(Team *team, int rank, void *out, size_t bytes) {
    Buffer message = {0};
    if (!team_receive(team, rank, &message) || message.size != bytes) {
        Error verdict;
        error_format(&verdict, "rank %d is out of step with rank %d; run the same build of nibble everywhere",
                     rank, team->options.rank);
        team_fail(team, verdict.message, false);
    }
    memcpy(out, buffer_text(&message), bytes);
    buffer_free(&message);
}

void team_exchange(Team *team, const void *own, size_t bytes, void *all) {
    size_t all_bytes = bytes * team->options.ranks;
    team_advance(team);
    if (team->options.rank > 0) {
        team_send(team, own, bytes);
        receive_exactly(team, 0, all, all_bytes);
        return;
    }
    memcpy(all, own, bytes);
    for (int rank = 1; rank < team->options.ranks; rank++)
        receive_exactly(team, rank, (char *)all + rank * bytes, bytes);
    team_send(team, all, all_bytes);
}

void team_advance(Team *team) { team->progress++; }

void team_time(Team *team, Activity activity) {
    pthread_mutex_lock(&team->lock);
    if (team->options.rank == 0) start_activity(team, activity);
    pthread_mutex_unlock(&team->lock);
}

void team_fail(Team *team, const char *verdict, bool retry) {
    team_time(team, (Activity){0});
    usleep(FAULT_DELAY_MICROSECONDS);
    pthread_mutex_lock(&team->lock);
    reach_verdict(team, verdict, retry);
    pthread_mutex_unlock(&team->lock);
    for (;;) pause();
}

void team_end(Team *team) {
    pthread_mutex_lock(&team->lock);
    if (!team->failed) tell_all(team, KIND_END, NULL, 0);
    start_ending(team);
    pthread_mutex_unlock(&team->lock);
}

void team_close(Team *team) {
    pthread_mutex_lock(&team->lock);
    team_advance(team); /* so that only those who keep rank 0 waiting are named */
    for (int rank = 1; rank < team->options.ranks; rank++)
        while (team->members[rank].connected) pthread_cond_wait(&team->news, &team->lock);
    team->closing = true;
    wake(team);
    pthread_mutex_unlock(&team->lock);
    pthread_join(team->thread, NULL);
    for (Member *member = team->members; member < team->members + team->options.ranks; member++) {
        if (member->added) wire_close(&member->wire);
        buffer_free(&member->inbox);
    }
    buffer_free(&team->body);
    close(team->wake_fd);
    pthread_cond_destroy(&team->news);
    pthread_mutex_destroy(&team->lock);
    free(team);
}
