/* The reply of /stats, from which the page draws itself. The event thread's. */
#pragma once

#include "server/page/activity.h"

void stats_write(const ServerOptions *server, const Activity *activity, JsonWriter *json);
