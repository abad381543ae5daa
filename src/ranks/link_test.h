/* Links the ranks' back ends, and tries the link with real data before any weights load. A driver may promise
 * that GPUs reach each other's memory, and the first reduction then hangs or gives wrong sums. */
#pragma once

#include "backend/backend.h"
#include "ranks/team.h"

/* All ranks call it. `hidden` is the size of one token's reduction. Logs the transport and the times.
 * False if Backend.connect returns so. Any other fault ends the ranks, or starts them again. */
bool link_test(Team *team, Peers *peers, Backend *backend, int hidden, double seconds, Error *error);
