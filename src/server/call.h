/* The life of a request with a body. A worker reads it; the event thread hands its sequences to the engine
 * and collects or streams their tokens; a worker writes a reply that is not streamed.
 *
 * A call outlives its client: it is freed once it is answered or abandoned, and neither a worker nor the
 * engine refers to it. Only the event thread calls these functions. */
#pragma once

#include "server/format.h"
#include "server/http/http.h"
#include "server/metrics.h"
#include "server/page/activity.h"
#include "server/workers.h"

/* One of the two is set. */
typedef struct {
    const Format *format;
    bool (*answer)(const ServerOptions *server, const Fields *fields, Buffer *out); /* without the engine */
} Handler;

/* Set the pointers, and zero the rest. */
typedef struct {
    const ServerOptions *server;
    Workers *workers;
    Workers *compilers;        /* apart, so that slow grammars delay only requests that have one */
    GrammarCompiler *compiler; /* NULL without a tokenizer or an end token */
    TokenCache *token_cache;   /* NULL without a tokenizer or the prefix cache */
    Metrics *metrics;
    Activity *activity;
    LIST_HEAD(, Call) open;
    int count;
    size_t body_bytes;     /* of the open calls */
    int64_t sequences;     /* that the engine has */
    int64_t queued_tokens; /* the prompts of those that have no output yet */
    uint64_t seeds_given;
} Calls;

/* Takes the exchange, and answers it now or later. `route` is a constant. */
void calls_start(Calls *calls, Exchange *exchange, const char *route, const Handler *handler);

/* Passes the engine's waiting events to their calls. */
void calls_take_events(Calls *calls);

/* Ends every open call with this error. `count` falls to 0 as the workers and the engine let go. */
void calls_fail(Calls *calls, const Refusal *failure);
