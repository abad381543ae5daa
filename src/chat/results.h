/* Ties tools' results to their calls, in a list of messages with Chat Completions' `tool_calls` and
 * `tool_call_id`. */
#pragma once

#include "base/json.h"

/* Most templates show no ids, so the model pairs results and calls by place. This puts the results that come
 * before the assistant's next message in the order of the calls of messages[caller], if their ids match those
 * one to one. Other messages keep their places. */
void results_order(json_t *messages, size_t caller);

/* Gives another id to each call and result whose own is missing or was used before, for templates that leave
 * out a result whose id they have seen. It replaces messages of the list, and changes none. */
void results_make_ids_unique(json_t *messages);
