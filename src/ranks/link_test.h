/* Links the ranks' back ends, and tries the link with real data before any weights load. A driver may promise
 * that GPUs reach each other's memory, and the first reduction then hangs or gives wrong sums. */
#pragma once

#include "backend/backend.h"
#include "ranks/team.h"

/* All ranks call it. The survey's report gets the transport and the times.
 * False if Backend.connect or survey_link returns so. Any other fault ends the ranks, or starts them again.
 */
bool link_test(Team *team, Peers *peers, Backend *backend, LinkSurvey *survey, double seconds, Error *error);
