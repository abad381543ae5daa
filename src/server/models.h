/* The replies of /v1/models. OpenAI and Anthropic share that path, so an entry has the fields of both. */
#pragma once

#include "server/refusal.h"
#include "server/server.h"

void models_write_list(const ServerOptions *server, JsonWriter *json);

/* A 404 unless `name` is one of the served names. */
bool models_write_one(const ServerOptions *server, const char *name, JsonWriter *json, Refusal *refusal);
