#include "ranks/ranks.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "ranks/link_test.h"
#include "ranks/processes.h"
#include "ranks/rendezvous.h"

/* The limits of docs/parallel.md. A timeout replaces the first and STEP_SECONDS, and can only shorten the
 * next two. */
enum { START_SECONDS = 600, LINK_SECONDS = 60, SILENCE_SECONDS = 20, ALARM_SECONDS = 3 };

struct Ranks {
    Peers peers;
    Team *team;
    double timeout_seconds;
    Address address, interface;

    /* The team's thread reads these too. */
    _Atomic pid_t children[MAX_RANKS];
    const char *_Atomic safer_link;
    atomic_bool testing_link;
    atomic_int alarm_fd;
    Error verdict;
};

static double limit_or(const Ranks *ranks, double usual) {
    return ranks->timeout_seconds ? ranks->timeout_seconds : usual;
}

static double limit_up_to(const Ranks *ranks, double usual) { return MIN(limit_or(ranks, usual), usual); }

static void end_children(const Ranks *ranks, double seconds) {
    pid_t children[MAX_RANKS];
    for (int i = 0; i < MAX_RANKS; i++) children[i] = ranks->children[i];
    children_end(children, MAX_RANKS, seconds);
}

/* Other threads may be stuck in a collective for good, and only the end of the process frees their device. */
static void on_verdict(void *context, const char *verdict, bool retry) {
    Ranks *ranks = context;
    const char *safer_link = retry ? ranks->safer_link : NULL;
    if (safer_link && ranks->peers.place.local_rank > 0) _exit(EXIT_FAILURE);
    if (safer_link) {
        log_warning("%s. Starting again with %s=1; set that yourself to skip this wait", verdict, safer_link);
        end_children(ranks, 0);
        process_restart(safer_link, &ranks->verdict);
    } else {
        error_format(&ranks->verdict, "%s", verdict);
    }
    log_error("%s", ranks->verdict.message);
    if (ranks->alarm_fd >= 0 && eventfd_write(ranks->alarm_fd, 1) == 0)
        for (unsigned left = ALARM_SECONDS; left;) left = sleep(left);
    end_children(ranks, 0);
    _exit(EXIT_FAILURE);
}

__attribute__((noreturn)) static void fail_as_rank(Ranks *ranks, const char *message, bool retry) {
    Error verdict;
    error_format(&verdict, "rank %d: %s", ranks->peers.place.rank, message);
    team_fail(ranks->team, verdict.message, retry);
}

void ranks_abandon(Ranks *ranks, const Error *error) { fail_as_rank(ranks, error->message, false); }

static void exchange(Peers *peers, const void *own, size_t bytes, void *all) {
    team_exchange(((Ranks *)peers)->team, own, bytes, all);
}

static void advance(Peers *peers) { team_advance(((Ranks *)peers)->team); }

static void fail(Peers *peers, const char *message) {
    Ranks *ranks = (Ranks *)peers;
    fail_as_rank(ranks, message, ranks->testing_link && ranks->safer_link);
}

static void add_process(Ranks *ranks, int rank, int fd, pid_t process) {
    char where[32];
    snprintf(where, sizeof where, "process %d", process);
    team_add(ranks->team, rank, fd, where);
}

/* Rank 0's children get a socket pair, so one machine needs no port. */
static bool start_children(Ranks *ranks, Error *error) {
    Place place = ranks->peers.place;
    for (int i = 1; i < place.local_ranks; i++) {
        int pair[2] = {-1, -1};
        if (place.rank == 0 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
            return error_set(error, "cannot make a socket for rank %d: %s", i, strerror(errno));
        pid_t child = child_start(i, pair[1], error);
        if (child < 0) return false;
        ranks->children[i] = child;
        log_info("Rank %d is process %d", place.rank + i, child);
        if (place.rank > 0) continue;
        close(pair[1]);
        add_process(ranks, i, pair[0], child);
    }
    return true;
}

static bool join(Ranks *ranks, const RanksOptions *options, Error *error) {
    Place place = options->place;
    Rendezvous rendezvous = {place, options->master_address, options->master_port, options->keys,
                             limit_or(ranks, START_SECONDS)};
    if (place.rank == 0)
        return start_children(ranks, error) &&
               (place.local_ranks == place.ranks ||
                rendezvous_accept(&rendezvous, ranks->team, &ranks->address, error));
    if (place.local_rank == 0)
        return rendezvous_connect(&rendezvous, ranks->team, &ranks->address, error) &&
               start_children(ranks, error);

    int link = child_begin();
    if (place.rank < place.local_ranks)
        add_process(ranks, 0, link, getppid());
    else if (!rendezvous_connect(&rendezvous, ranks->team, &ranks->address, error))
        return false;
    child_joined();
    return true;
}

Ranks *ranks_join(const RanksOptions *options) {
    Place place = options->place;
    signal(SIGPIPE, SIG_IGN); /* a library's write to a lost rank must not end this one before it is named */
    Ranks *ranks = xcalloc(1, sizeof *ranks);
    ranks->peers = (Peers){.place = place, .exchange = exchange, .advance = advance, .fail = fail};
    ranks->timeout_seconds = options->timeout_seconds;
    ranks->peers.step_seconds = limit_or(ranks, STEP_SECONDS);
    ranks->alarm_fd = -1;
    ranks->team = team_open(
        &(TeamOptions){place.rank, place.ranks, limit_up_to(ranks, SILENCE_SECONDS), on_verdict, ranks});
    Error error;
    if (!join(ranks, options, &error)) team_fail(ranks->team, error.message, false);
    return ranks;
}

static void compare_settings(Ranks *ranks, int rank, const json_t *own) {
    Buffer text = {0}, differences = {0};
    team_receive(ranks->team, rank, &text);
    json_t *other = json_loadb(buffer_text(&text), text.size, 0, NULL), *value;
    const char *name;
    json_object_foreach((json_t *)own, name, value) {
        const json_t *found = json_object_get(other, name);
        if (json_equal(found, value)) continue;
        buffer_printf(&differences, "%s%s %s, not %s", differences.size ? "; " : "", name,
                      json_is_string(found) ? json_string_value(found) : "unknown", json_string_value(value));
    }
    if (differences.size) {
        Error verdict;
        error_format(&verdict, "rank %d differs from rank 0: it has %s; make them the same on every machine",
                     rank, differences.data);
        team_fail(ranks->team, verdict.message, false);
    }
    json_decref(other);
    buffer_free(&text);
}

static void agree(Ranks *ranks, const json_t *settings) {
    Place place = ranks->peers.place;
    team_time(ranks->team, (Activity){limit_or(ranks, START_SECONDS), "opening its device and files",
                                      "if it is only slow, raise --distributed-timeout-seconds", false});
    team_advance(ranks->team);
    if (place.rank > 0) {
        char *text = json_dumps(settings, JSON_COMPACT);
        CHECK(text);
        team_send(ranks->team, text, strlen(text));
        free(text);
    }
    for (int rank = 1; place.rank == 0 && rank < place.ranks; rank++) compare_settings(ranks, rank, settings);

    /* This also holds the others back until rank 0 has compared. Its children learn their machine's address.
     */
    Address addresses[MAX_RANKS];
    team_exchange(ranks->team, &ranks->address, sizeof(Address), addresses);
    if (place.local_ranks == place.ranks) return;
    if (place.rank < place.local_ranks) ranks->address = addresses[0];
    ranks->interface = interface_of(ranks->address);
    ranks->peers.address = ranks->address.text;
    ranks->peers.interface = ranks->interface.text;
}

void ranks_link(Ranks *ranks, Backend *backend, const json_t *settings, LinkSurvey *survey) {
    ranks->safer_link = backend->safer_link;
    agree(ranks, settings);
    Error error;
    ranks->testing_link = true;
    if (!link_test(ranks->team, &ranks->peers, backend, survey, limit_up_to(ranks, LINK_SECONDS), &error))
        ranks_abandon(ranks, &error);
    ranks->testing_link = false;
}

bool ranks_decide(Ranks *ranks, bool value) {
    uint8_t own = value, all[MAX_RANKS];
    team_exchange(ranks->team, &own, sizeof own, all);
    return all[0];
}

Backend *ranks_lead(Ranks *ranks, Backend *backend) {
    Patience patience = {limit_or(ranks, START_SECONDS), ranks->peers.step_seconds};
    return mirror_lead(ranks->team, ranks->peers.place.ranks, backend, patience);
}

void ranks_follow(Ranks *ranks, Backend *backend, Holding holding) {
    Error error;
    if (!mirror_follow(ranks->team, backend, holding, &error)) ranks_abandon(ranks, &error);
}

void ranks_disband(Ranks *ranks) {
    Buffer none = {0};
    if (ranks->peers.place.rank == 0)
        team_end(ranks->team);
    else
        team_receive(ranks->team, 0, &none);
    buffer_free(&none);
}

int ranks_alarm(Ranks *ranks, const char **message) {
    *message = ranks->verdict.message;
    ranks->alarm_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    CHECK(ranks->alarm_fd >= 0);
    return ranks->alarm_fd;
}

void ranks_close(Ranks *ranks) {
    if (!ranks) return;
    team_close(ranks->team);
    end_children(ranks, limit_up_to(ranks, SILENCE_SECONDS));
    if (ranks->alarm_fd >= 0) close(ranks->alarm_fd);
    free(ranks);
}
