#include "server/cache_reset.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <strings.h>

#include "base/log.h"
#include "base/memory.h"

typedef struct {
    Job job;
    Calls *calls;
    Exchange *exchange; /* NULL once the client has left */
    bool preempt, succeeded;
} Reset;

/* In the spellings that vLLM takes. */
static bool read_switch(const struct evkeyvalq *query, const char *name, bool *on, Refusal *refusal) {
    static const char *const words[] = {"false", "true", "0", "1", "no", "yes",
                                        "off",   "on",   "f", "t", "n",  "y"};
    const char *value = evhttp_find_header(query, name);
    *on = false;
    for (size_t i = 0; value && i < COUNT_OF(words); i++) {
        *on = i % 2;
        if (strcasecmp(value, words[i]) == 0) return true;
    }
    return !value || refuse(refusal, 400, NULL, "%s must be true or false.", name);
}

/* Every tier is emptied, whatever reset_external says. */
static bool read_query(const Exchange *exchange, bool *preempt, Refusal *refusal) {
    struct evkeyvalq query;
    if (evhttp_parse_query_str(exchange_query(exchange), &query) != 0)
        return refuse(refusal, 400, NULL, "The query must be pairs such as reset_running_requests=true.");
    bool external;
    bool ok = read_switch(&query, "reset_running_requests", preempt, refusal) &&
              read_switch(&query, "reset_external", &external, refusal);
    evhttp_clear_headers(&query);
    return ok;
}

static void wait_for_engine(void *context) {
    Reset *reset = context;
    reset->succeeded = engine_reset_cache(reset->calls->server->engine, reset->preempt);
    if (reset->succeeded) log_info("The prefix cache was reset");
}

static void on_leave(void *context) { ((Reset *)context)->exchange = NULL; }

static void reply(void *context) {
    Reset *reset = context;
    if (reset->exchange) {
        Buffer out = {0};
        buffer_printf(&out, "{\"success\":%s}", reset->succeeded ? "true" : "false");
        exchange_reply(reset->exchange, 200, &out);
    }
    reset->calls->count--;
    free(reset);
}

void cache_reset_start(Calls *calls, Exchange *exchange) {
    Refusal refusal = {0};
    bool preempt;
    if (!read_query(exchange, &preempt, &refusal)) {
        exchange_refuse(exchange, &refusal);
        return;
    }
    Reset *reset = xmalloc(sizeof *reset);
    *reset = (Reset){.job = {.run = wait_for_engine, .done = reply, .context = reset},
                     .calls = calls,
                     .exchange = exchange,
                     .preempt = preempt};
    calls->count++;
    exchange_watch(exchange, on_leave, reset);
    workers_add(calls->workers, &reset->job);
}
