/* What the server did lately, for the page: tokens in each of the last seconds, and the last requests. It
 * holds nothing that a client wrote. The event thread's. Times are on clock_seconds(). */
#pragma once

#include "server/summary.h"

typedef struct Activity Activity;

Activity *activity_new(void); /* release it with free() */

/* A token that a choice has just taken. */
void activity_add_token(Activity *activity, const Choice *choice, const Event *event, double now);

/* The first token of a request, which came so many seconds after the request. */
void activity_add_first_token(Activity *activity, double seconds, double now);

/* `route` is a constant. `status` is that of the reply or its error, and 0 if the client left. */
void activity_add_request(Activity *activity, const char *route, int status, const Summary *summary);

/* Writes the members `seconds` and `requests` of /stats. */
void activity_write(const Activity *activity, double now, JsonWriter *json);
