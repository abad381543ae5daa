/* Several ranks that run one model (docs/parallel.md): starting, joining, checking and ending them.
 *
 * From ranks_join on, a fault of any rank is logged by all and ends every process with status 1, whatever its
 * threads are doing. Main thread only. */
#pragma once

#include <jansson.h>

#include "ranks/handshake.h"
#include "ranks/mirror.h"

typedef struct {
    Place place;
    const char *master_address; /* with several machines */
    int master_port;
    Keys keys;
    double timeout_seconds; /* 0 for the usual limits */
} RanksOptions;

enum { STEP_SECONDS = 300 }; /* after which a step counts as hung, unless a timeout is given */

typedef struct Ranks Ranks;

/* A machine's first rank starts the others there. Rank 0 returns when all have joined it. */
Ranks *ranks_join(const RanksOptions *options);

/* Checks that all ranks have rank 0's `settings`, an object of strings, and links their back ends. */
void ranks_link(Ranks *ranks, Backend *backend, const json_t *settings, LinkSurvey *survey);

/* After that, and on all ranks: rank 0's value. */
bool ranks_decide(Ranks *ranks, bool value);

/* Then rank 0 uses the back end that this returns, in place of its own. The others follow, until it closes.
 */
Backend *ranks_lead(Ranks *ranks, Backend *backend);
void ranks_follow(Ranks *ranks, Backend *backend, Holding holding);

/* Instead of those two, on all ranks, if no model is to run. */
void ranks_disband(Ranks *ranks);

/* For a server. After a fault, `message` holds the verdict, the descriptor is readable, and the process lives
 * on for a few seconds, to tell its clients. */
int ranks_alarm(Ranks *ranks, const char **message);

/* Makes a fault of this rank that of all. */
__attribute__((noreturn)) void ranks_abandon(Ranks *ranks, const Error *error);

/* After the back end is closed. NULL is allowed. */
void ranks_close(Ranks *ranks);
