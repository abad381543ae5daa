#include "ranks/rendezvous.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/program.h"

/* A new caller takes the place of the oldest, so idle ones cannot keep a rank out. */
enum { MOST_CALLERS = 2 * MAX_RANKS };
enum { REMINDER_SECONDS = 10, ATTEMPT_SECONDS = 5, RETRY_MICROSECONDS = 100 * 1000 };

typedef struct {
    Challenge challenge;
    Answer answer;
    size_t received;
} Caller;

typedef struct {
    const Rendezvous *rendezvous;
    Team *team;
    bool joined[MAX_RANKS];
    int missing;
    struct pollfd sockets[MOST_CALLERS + 1]; /* the callers', and the listener */
    Caller callers[MOST_CALLERS];
    int next;
} Lobby;

/* Accepted sockets inherit these. Without TCP_NODELAY, a step would wait for an acknowledgement. */
static int open_socket(const struct addrinfo *address, int flags) {
    const int on = 1;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (fd < 0) return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
}

static int listen_at(const Rendezvous *rendezvous, Error *error) {
    struct addrinfo *addresses = address_resolve(rendezvous->host, rendezvous->port, error);
    int listener = -1;
    for (const struct addrinfo *at = addresses; at && listener < 0; at = at->ai_next) {
        listener = open_socket(at, SOCK_NONBLOCK);
        if (listener >= 0 && bind(listener, at->ai_addr, at->ai_addrlen) == 0 &&
            listen(listener, SOMAXCONN) == 0)
            break;
        error_format(error, "%s", strerror(errno));
        if (listener >= 0) close(listener);
        listener = -1;
    }
    if (addresses) freeaddrinfo(addresses);
    if (listener < 0)
        error_prepend(
            error,
            "--master-addr must be an address of the machine with --node-rank 0, and --master-port a "
            "free port; cannot listen on %s port %d",
            rendezvous->host, rendezvous->port);
    return listener;
}

static void hang_up(struct pollfd *socket) {
    if (socket->fd >= 0) close(socket->fd);
    socket->fd = -1;
}

/* These messages are far smaller than a new socket's buffer. */
static bool send_whole(int fd, const void *message, size_t bytes) {
    return send(fd, message, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static void greet(Lobby *lobby) {
    int fd = accept4(lobby->sockets[MOST_CALLERS].fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) return;
    int index = lobby->next;
    lobby->next = (index + 1) % MOST_CALLERS;
    hang_up(&lobby->sockets[index]);
    lobby->sockets[index] = (struct pollfd){.fd = fd, .events = POLLIN};
    lobby->callers[index] = (Caller){.challenge = challenge_new()};
    if (!send_whole(fd, &lobby->callers[index].challenge, sizeof(Challenge))) hang_up(&lobby->sockets[index]);
}

static void hear_caller(Lobby *lobby, struct pollfd *socket, Caller *caller) {
    Answer *answer = &caller->answer;
    ssize_t count = recv(socket->fd, (char *)answer + caller->received, sizeof *answer - caller->received, 0);
    if (count > 0 && (caller->received += (size_t)count) < sizeof *answer) return;
    if (count > 0 && challenge_is_ours(&answer->own)) {
        Address address = address_of_peer(socket->fd);
        Decision decision = decide(&caller->challenge, answer, lobby->rendezvous->place, lobby->joined,
                                   lobby->rendezvous->keys);
        if (decision.refusal[0]) log_warning("Refused a rank from %s: %s", address.text, decision.refusal);
        if (send_whole(socket->fd, &decision, sizeof decision) && !decision.refusal[0]) {
            log_info("Rank %d has joined from %s", answer->rank, address.text);
            team_add(lobby->team, answer->rank, socket->fd, address.text);
            lobby->joined[answer->rank] = true;
            lobby->missing--;
            socket->fd = -1;
        }
    }
    hang_up(socket);
}

static Error name_missing(const Lobby *lobby) {
    Place place = lobby->rendezvous->place;
    Buffer list = {0};
    for (int rank = 0; rank < place.ranks; rank++)
        if (!lobby->joined[rank])
            buffer_printf(&list, "%srank %d (--node-rank %d)", list.size ? ", " : "", rank,
                          rank / place.local_ranks);
    Error names;
    error_format(&names, "%s", buffer_text(&list));
    buffer_free(&list);
    return names;
}

static bool wait_for_ranks(Lobby *lobby, Address own, Error *error) {
    const Rendezvous *rendezvous = lobby->rendezvous;
    double deadline = clock_seconds() + rendezvous->seconds, remind_at = 0;
    while (lobby->missing) {
        double now = clock_seconds();
        if (now >= deadline)
            return error_set(
                error,
                "%s did not join at %s port %d within %g s; start it with that --master-addr and "
                "--master-port, or raise --distributed-timeout-seconds",
                name_missing(lobby).message, own.text, rendezvous->port, rendezvous->seconds);
        if (now >= remind_at) {
            log_info("Waiting at %s port %d for %s", own.text, rendezvous->port, name_missing(lobby).message);
            remind_at = now + REMINDER_SECONDS;
        }
        if (poll(lobby->sockets, MOST_CALLERS + 1, (int)(1000 * (MIN(deadline, remind_at) - now)) + 1) <= 0)
            continue;
        for (int i = 0; i < MOST_CALLERS; i++)
            if (lobby->sockets[i].revents) hear_caller(lobby, &lobby->sockets[i], &lobby->callers[i]);
        if (lobby->sockets[MOST_CALLERS].revents) greet(lobby);
    }
    return true;
}

bool rendezvous_accept(const Rendezvous *rendezvous, Team *team, Address *own, Error *error) {
    int listener = listen_at(rendezvous, error);
    if (listener < 0) return false;
    *own = address_of_socket(listener);
    Lobby lobby = {.rendezvous = rendezvous,
                   .team = team,
                   .missing = rendezvous->place.ranks - rendezvous->place.local_ranks};
    for (int rank = 0; rank < rendezvous->place.local_ranks; rank++) lobby.joined[rank] = true;
    for (int i = 0; i < MOST_CALLERS; i++) lobby.sockets[i].fd = -1;
    lobby.sockets[MOST_CALLERS] = (struct pollfd){.fd = listener, .events = POLLIN};
    bool ok = wait_for_ranks(&lobby, *own, error);
    for (int i = 0; i <= MOST_CALLERS; i++) hang_up(&lobby.sockets[i]);
    return ok;
}

typedef enum { ENTERED, UNANSWERED, REFUSED } Attempt;

static bool receive_whole(int fd, void *message, size_t bytes) {
    errno = ECONNRESET; /* stays if the other side just hangs up */
    return recv(fd, message, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static Attempt unanswered(Error *error) {
    error_format(error, "%s", errno == EAGAIN || errno == EINPROGRESS ? "no answer" : strerror(errno));
    return UNANSWERED;
}

static Attempt shake_hands(const Rendezvous *rendezvous, int fd, const struct addrinfo *address,
                           Error *error) {
    struct timeval limit = {.tv_sec = (time_t)MIN(ATTEMPT_SECONDS, rendezvous->seconds)};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit); /* also bounds connect */
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    Challenge challenge;
    if (connect(fd, address->ai_addr, address->ai_addrlen) != 0 ||
        !receive_whole(fd, &challenge, sizeof challenge))
        return unanswered(error);
    if (!challenge_is_ours(&challenge)) {
        error_format(error, "that is another program, or another version of nibble; check --master-port");
        return REFUSED;
    }
    Answer answer = answer_new(&challenge, rendezvous->place, rendezvous->keys);
    Decision decision;
    if (!send_whole(fd, &answer, sizeof answer) || !receive_whole(fd, &decision, sizeof decision))
        return unanswered(error);
    return decision_admits(&decision, &challenge, &answer, rendezvous->keys, error) ? ENTERED : REFUSED;
}

/* The name is resolved each time: in a cluster it may appear only with its machine. */
static Attempt attempt_entry(const Rendezvous *rendezvous, Team *team, Address *own, Error *error) {
    struct addrinfo *addresses = address_resolve(rendezvous->host, rendezvous->port, error);
    Attempt attempt = UNANSWERED;
    for (const struct addrinfo *at = addresses; at && attempt == UNANSWERED; at = at->ai_next) {
        int fd = open_socket(at, 0);
        attempt = fd < 0 ? unanswered(error) : shake_hands(rendezvous, fd, at, error);
        if (attempt == ENTERED) {
            *own = address_of_socket(fd);
            team_add(team, 0, fd, address_of_peer(fd).text);
        } else if (fd >= 0) {
            close(fd);
        }
    }
    if (addresses) freeaddrinfo(addresses);
    return attempt;
}

bool rendezvous_connect(const Rendezvous *rendezvous, Team *team, Address *own, Error *error) {
    double deadline = clock_seconds() + rendezvous->seconds, remind_at = 0;
    for (;; usleep(RETRY_MICROSECONDS)) {
        Error why;
        Attempt attempt = attempt_entry(rendezvous, team, own, &why);
        if (attempt == ENTERED) return true;
        if (attempt == REFUSED)
            return error_set(error, "cannot join rank 0 at %s port %d: %s", rendezvous->host,
                             rendezvous->port, why.message);
        double now = clock_seconds();
        if (now >= deadline)
            return error_set(
                error,
                "rank 0 was not at %s port %d within %g s (%s); start it with that --master-addr and "
                "--master-port, or raise --distributed-timeout-seconds",
                rendezvous->host, rendezvous->port, rendezvous->seconds, why.message);
        if (now < remind_at) continue;
        log_info("Waiting for rank 0 at %s port %d (%s)", rendezvous->host, rendezvous->port, why.message);
        remind_at = now + REMINDER_SECONDS;
    }
}
