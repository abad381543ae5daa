#include "server/call.h"

#include <inttypes.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/mix.h"
#include "server/constraints/restriction.h"
#include "server/constraints/structured.h"
#include "server/request_log.h"
#include "server/summary.h"

/* A call keeps parts of its body, such as the tools, to its end. */
enum { MAX_OPEN_BODY_BYTES = 1 << 30 };

/* Nearly all grammars compile within this, on the worker that read them, and never queue behind a slow one.
 */
static const double QUICK_COMPILE_SECONDS = 0.025;
enum { COMPILER_NICENESS = 10 };

typedef struct Call Call;

/* Ties a sequence's events to its choice. */
typedef struct {
    Call *call;
    Choice *choice;
    SequenceId id; /* 0 unless the engine has it */
    int queued_tokens;
    Meter meter;
} Ticket;

struct Call {
    /* The event thread's at all times. */
    Calls *calls;
    LIST_ENTRY(Call) link;
    Exchange *exchange; /* NULL once answered or abandoned */
    bool generating, streaming, with_worker;
    Ticket *tickets; /* one for each choice */
    int in_engine;   /* sequences whose last event has not come */
    int choices_ended;
    size_t body_bytes;
    const char *route;
    RequestTimes times;

    atomic_bool abandoned; /* a compiler reads it, and stops */

    /* A worker's while `with_worker`. */
    Job job;
    const Handler *handler;
    char *exchange_id;
    bool id_is_given; /* by a header, which wins over the body */
    Buffer body, out;
    Refusal refusal;
    double compile_by; /* when a compiler must have taken it */
    Request request;
    Reply reply;
};

/* The last thing that each entry from the event loop does with a call. */
static void free_if_over(Call *call) {
    if (call->exchange || call->with_worker || call->in_engine) return;
    LIST_REMOVE(call, link);
    call->calls->count--;
    call->calls->body_bytes -= call->body_bytes;
    for (int i = 0; i < call->reply.choice_count; i++) choice_free(&call->reply.choices[i]);
    free(call->reply.choices);
    free(call->reply.id);
    free(call->exchange_id);
    free(call->tickets);
    request_free(&call->request);
    buffer_free(&call->out);
    free(call);
}

/* Comes once, just before the exchange ends in any way. The status is 0 if the client left. */
static void account(Call *call, int status) {
    const Reply *reply = &call->reply;
    int count = call->generating ? reply->choice_count : 0;
    Summary summary = summary_make(reply->choices, count, &call->times, clock_seconds());
    if (call->handler->format) activity_add_request(call->calls->activity, call->route, status, &summary);
    if (!count) return;
    for (int i = 0; i < count; i++) request_log_output(&reply->choices[i], reply->id);
    Buffer *note = exchange_log_note(call->exchange);
    buffer_printf(note, "%s, ", request_log_id(reply->id).text);
    summary_describe(&summary, note);
}

static void abandon(Call *call) {
    call->abandoned = true;
    call->exchange = NULL;
    for (int i = 0; i < call->reply.choice_count; i++)
        if (call->tickets[i].id) engine_cancel(call->calls->server->engine, call->tickets[i].id);
}

static void on_leave(void *context) {
    account(context, 0);
    abandon(context);
    free_if_over(context);
}

static void send_events(Call *call) {
    exchange_send(call->exchange, buffer_text(&call->out), call->out.size);
    buffer_truncate(&call->out, 0);
}

static void on_silence(void *context) {
    Call *call = context;
    if (call->handler->format->write_ping)
        call->handler->format->write_ping(&call->reply, &call->out);
    else
        buffer_puts(&call->out, ": keep-alive\n\n");
    send_events(call);
}

static void end_stream(Call *call, const Refusal *failure) {
    call->handler->format->write_end(&call->reply, failure, &call->out);
    send_events(call);
    exchange_end_stream(call->exchange, failure);
    call->exchange = NULL;
}

static void stream_overflow(Call *call, const Refusal *failure) {
    exchange_start_stream(call->exchange, on_silence);
    call->handler->format->write_overflow(&call->request, failure, &call->out);
    send_events(call);
    exchange_end_stream(call->exchange, failure);
}

static void fail(Call *call, const Refusal *failure) {
    if (!call->exchange) return;
    account(call, failure->status);
    if (call->streaming)
        end_stream(call, failure);
    else if (failure->overflow.context && call->request.stream && call->handler->format->write_overflow)
        stream_overflow(call, failure);
    else
        exchange_refuse(call->exchange, failure);
    abandon(call);
}

static void hand_to_worker(Call *call, Workers *workers, void (*run)(void *), void (*done)(void *)) {
    call->with_worker = true;
    call->job = (Job){.run = run, .done = done, .context = call};
    workers_add(workers, &call->job);
}

static void send_reply(void *context) {
    Call *call = context;
    call->with_worker = false;
    if (call->exchange) {
        account(call, 200);
        exchange_reply(call->exchange, 200, &call->out);
    }
    call->exchange = NULL;
    free_if_over(call);
}

/* On a worker: the logprobs of a long prompt take long enough to stall every stream. */
static void write_reply(void *context) {
    Call *call = context;
    call->handler->format->write_reply(&call->reply, &call->out);
}

/* The first token goes out at once, whatever the interval. For a slow reader, tokens wait in the choice,
 * where they take far less room than as events. */
static bool is_due(const Call *call, const Choice *choice) {
    size_t unsent = choice->output.count - choice->sent.tokens;
    if (choice->ending) return true;
    if (exchange_is_backed_up(call->exchange)) return false;
    return unsent && (!choice->sent.anything || unsent >= (size_t)choice->request->server->stream_interval);
}

static void time_token(Call *call, const Choice *choice, const Event *event, double now) {
    RequestTimes *times = &call->times;
    activity_add_token(call->calls->activity, choice, event, now);
    times->last_token = now;
    if (times->first_token > 0) return;
    times->first_token = event->timings.first_token;
    activity_add_first_token(call->calls->activity, times->first_token - times->arrived, now);
}

static void advance(Call *call, const Ticket *ticket, const Event *event, double now) {
    Choice *choice = ticket->choice;
    if (event->kind == EVENT_FINISH && event->reason == FINISH_ERROR) {
        Refusal failure = {0};
        refusal_set(&failure, 500, NULL, "Generation failed: %s", event->message);
        fail(call, &failure);
        return;
    }
    choice_take(choice, event);
    if (event->kind == EVENT_TOKEN) time_token(call, choice, event, now);
    if (choice->ending == ENDING_STOP_STRING) engine_cancel(call->calls->server->engine, ticket->id);
    if (call->streaming && is_due(call, choice)) {
        call->handler->format->write_delta(&call->reply, choice, &call->out);
        request_log_delta(choice, call->reply.id);
        choice_mark_sent(choice);
        send_events(call);
    }
    if (!choice->ending || ++call->choices_ended < call->reply.choice_count) return;
    if (call->streaming) {
        account(call, 200);
        end_stream(call, NULL);
    } else {
        hand_to_worker(call, call->calls->workers, write_reply, send_reply);
    }
}

void calls_take_events(Calls *calls) {
    const Event *events;
    size_t count = engine_take_events(calls->server->engine, &events);
    double now = clock_seconds();
    for (const Event *event = events; count; event++, count--) {
        Ticket *ticket = event->owner;
        Call *call = ticket->call;
        if (call->exchange && !ticket->choice->ending) advance(call, ticket, event, now);
        metrics_observe(calls->metrics, &ticket->meter, ticket->choice, event, now);
        calls->queued_tokens -= ticket->queued_tokens;
        ticket->queued_tokens = 0;
        if (event->kind != EVENT_FINISH) continue;
        calls->sequences--;
        ticket->id = 0;
        call->in_engine--;
        free_if_over(call);
    }
}

/* A seeded choice depends on its place among the prompt's samples, not on the other prompts. */
static uint64_t next_seed(Call *call, const Choice *choice) {
    const Request *request = &call->request;
    uint64_t key = request->seeded ? (uint64_t)(choice->index % request->samples)
                                   : MAX_SAMPLES + call->calls->seeds_given++;
    return mix64(mix64(request->sampling.seed) + key);
}

static bool submit(Call *call, Ticket *ticket) {
    const Request *request = &call->request;
    const Prompt *prompt = ticket->choice->prompt;
    int prompt_top = request_prompt_top(request);
    char *salt = request_cache_salt(request);
    SequenceOptions options = {
        .owner = ticket,
        .prompt = prompt->tokens.ids,
        .prompt_count = (int)prompt->tokens.count,
        .sampling = request->sampling,
        .biases = request->biases,
        .bias_count = request->bias_count,
        .stop_tokens = request->stop_tokens.ids,
        .stop_count = (int)request->stop_tokens.count,
        .min_tokens = request->min_tokens,
        .max_tokens = prompt->max_tokens,
        .logprobs = request->logprobs != NO_LOGPROBS,
        .top = MAX(request->logprobs, 0),
        .prompt_logprobs = prompt_top != NO_LOGPROBS,
        .prompt_top = MAX(prompt_top, 0),
        .priority = request->priority,
        .cache_salt = salt,
    };
    options.sampling.seed = next_seed(call, ticket->choice);
    structured_constrain(request, &options);
    restriction_apply(request, &options);
    Error error;
    ticket->id = engine_submit(request->server->engine, &options, &error);
    free(salt);
    if (!ticket->id) return refuse(&call->refusal, 400, NULL, "%s", error.message);
    call->in_engine++;
    call->calls->sequences++;
    call->calls->queued_tokens += ticket->queued_tokens = options.prompt_count;
    return true;
}

/* What a request adds does not count, so that none is too large for an idle server. */
static bool check_queue(const Calls *calls, Refusal *refusal) {
    const ServerOptions *server = calls->server;
    if (server->max_sequences && calls->sequences >= server->max_sequences)
        return refuse(refusal, 503, NULL,
                      "The server is busy with %" PRId64
                      " sequences (--max-num-queued-reqs); try again later.",
                      calls->sequences);
    if (server->max_queued_tokens && calls->queued_tokens >= server->max_queued_tokens)
        return refuse(refusal, 503, NULL,
                      "The server is busy with %" PRId64
                      " prompt tokens (--max-num-queued-tokens); try again later.",
                      calls->queued_tokens);
    return true;
}

static bool generate(Call *call) {
    if (!check_queue(call->calls, &call->refusal)) return false;
    const Request *request = &call->request;
    int count = (int)request->prompt_count * request->samples;
    call->reply.request = request;
    call->reply.created = time(NULL);
    call->reply.choices = xcalloc(count, sizeof(Choice));
    call->reply.choice_count = count;
    call->tickets = xcalloc(count, sizeof *call->tickets);
    for (int i = 0; i < count; i++) {
        Choice *choice = &call->reply.choices[i];
        *choice = (Choice){.request = request, .prompt = &request->prompts[i / request->samples], .index = i};
        call->tickets[i] = (Ticket){.call = call, .choice = choice};
        if (!submit(call, &call->tickets[i])) return false;
    }
    call->generating = true;
    call->streaming = request->stream;
    if (call->streaming) exchange_start_stream(call->exchange, on_silence);
    return true;
}

/* On a compiler, which runs at low priority. A queue of slow grammars would otherwise keep a request waiting
 * for any time. */
static void compile(void *context) {
    Call *call = context;
    (void)setpriority(PRIO_PROCESS, gettid(), COMPILER_NICENESS);
    Effort effort = {.seconds = call->request.server->compile_seconds, .abandoned = &call->abandoned};
    if (clock_seconds() > call->compile_by)
        refusal_set(&call->refusal, 503, NULL, "The server is busy compiling grammars; try again later.");
    else
        (void)structured_compile(&call->request, call->calls->compiler, effort, &call->refusal);
}

static void on_read(void *context) {
    Call *call = context;
    if (call->handler->answer && !call->refusal.status) {
        send_reply(call);
        return;
    }
    const Structure *structure = &call->request.structure;
    if (call->exchange && !call->refusal.status && structure->text && !structure->grammar) {
        call->compile_by = clock_seconds() + call->request.server->compile_seconds;
        hand_to_worker(call, call->calls->compilers, compile, on_read);
        return;
    }
    call->with_worker = false;
    if (call->exchange && (call->refusal.status || !generate(call))) fail(call, &call->refusal);
    free_if_over(call);
}

static void name_reply(Call *call) {
    const char *id = call->request.id && !call->id_is_given ? call->request.id : call->exchange_id;
    const Format *format = call->handler->format;
    call->reply.id = xasprintf("%s%s", format ? format->id_prefix : "", id);
}

/* On a worker. */
static void read_body(void *context) {
    Call *call = context;
    const ServerOptions *server = call->request.server;
    const Format *format = call->handler->format;
    IdArrays ids = {.vocab = server->vocab};
    Fields fields = {.refusal = &call->refusal, .prompt_ids = format && format->takes_ids ? &ids : NULL};
    fields.object = fields_parse(&call->body, fields.prompt_ids, &call->refusal);
    if (!request_log_shows_prompts(server)) buffer_free(&call->body);
    bool ok =
        fields.object && request_check_model(server, &fields) &&
        (format ? format->read(&call->request, &fields) : call->handler->answer(server, &fields, &call->out));
    CHECK(ok == !call->refusal.status);
    json_decref(fields.object);
    id_arrays_clear(&ids);
    name_reply(call);
    request_log_body(server, call->reply.id, &call->body);
    buffer_free(&call->body);
    if (ok && format) request_log_input(&call->request, call->reply.id);
    Effort trial = {.seconds = QUICK_COMPILE_SECONDS, .is_trial = true};
    if (ok && call->request.structure.text)
        (void)structured_compile(&call->request, call->calls->compiler, trial, &call->refusal);
}

static bool admit(const Calls *calls, Exchange *exchange, const Handler *handler, Buffer *body,
                  Refusal *refusal) {
    if (handler->format && !check_queue(calls, refusal)) return false;
    if (calls->body_bytes >= MAX_OPEN_BODY_BYTES)
        return refuse(refusal, 503, NULL, "The server is busy with %d MiB of requests; try again later.",
                      MAX_OPEN_BODY_BYTES >> 20);
    if (exchange_take_body(exchange, body)) return true;
    *refusal = large_body_refusal();
    return false;
}

void calls_start(Calls *calls, Exchange *exchange, const char *route, const Handler *handler) {
    RequestTimes times = {.arrived = clock_seconds()};
    Buffer body;
    Refusal refusal = {0};
    if (!admit(calls, exchange, handler, &body, &refusal)) {
        Summary summary = summary_make(NULL, 0, &times, times.arrived);
        if (handler->format) activity_add_request(calls->activity, route, refusal.status, &summary);
        exchange_refuse(exchange, &refusal);
        return;
    }
    Call *call = xmalloc(sizeof *call);
    *call = (Call){.calls = calls,
                   .exchange = exchange,
                   .body_bytes = body.size,
                   .route = route,
                   .times = times,
                   .handler = handler,
                   .exchange_id = xstrdup(exchange_id(exchange)),
                   .id_is_given = exchange_id_is_given(exchange),
                   .body = body};
    calls->body_bytes += body.size;
    request_init(&call->request, calls->server);
    call->request.token_cache = calls->token_cache;
    call->request.api_key = exchange_key(exchange);
    LIST_INSERT_HEAD(&calls->open, call, link);
    calls->count++;
    exchange_watch(exchange, on_leave, call);
    hand_to_worker(call, calls->workers, read_body, on_read);
}

void calls_fail(Calls *calls, const Refusal *failure) {
    for (Call *call = LIST_FIRST(&calls->open), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        fail(call, failure);
        free_if_over(call);
    }
}
