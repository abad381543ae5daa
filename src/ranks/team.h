/* The connections between rank 0 and each other rank, and the thread that watches them.
 *
 * The first fault that any rank meets becomes the verdict of all, and each then ends its process. So no
 * caller has a failure to handle: one that waits for a lost rank, here or in a collective, simply never
 * returns. Any thread may call these, but only one at a time may receive. */
#pragma once

#include "base/buffer.h"

typedef struct Team Team;

typedef struct {
    int rank, ranks;
    double silence_seconds; /* without a sign of life, after which a rank counts as lost */
    /* Called once, on the team's thread, after the others were told. It must end the process. */
    void (*on_verdict)(void *context, const char *verdict, bool retry);
    void *context;
} TeamOptions;

/* Something that all ranks must finish in time. */
typedef struct {
    double seconds;
    const char *name, *advice; /* for the verdict, such as "a step"; both must outlive the activity */
    bool retry;                /* goes to on_verdict if time runs out */
} Activity;

Team *team_open(const TeamOptions *options);

/* Takes over a connected socket. `where` helps a reader find the rank: an address, or a process. */
void team_add(Team *team, int rank, int fd, const char *where);

/* From rank 0 to all others, or from another to rank 0. It never blocks. */
void team_send(Team *team, const void *message, size_t bytes);

/* Replaces `message` with the next from a rank. False if rank 0 has called team_end instead. */
bool team_receive(Team *team, int rank, Buffer *message);

/* The same without waiting: false if none has come. */
bool team_poll(Team *team, int rank, Buffer *message);

/* As Peers.exchange and Peers.advance. */
void team_exchange(Team *team, const void *own, size_t bytes, void *all);
void team_advance(Team *team);

/* Starts an activity's clock, in place of any other. A zeroed Activity stops it. Only rank 0 keeps time. */
void team_time(Team *team, Activity activity);

__attribute__((noreturn)) void team_fail(Team *team, const char *verdict, bool retry);

/* Rank 0 tells the others to stop. All then have the silence limit to reach the end of team_close. */
void team_end(Team *team);
void team_close(Team *team);
