#include "server/page/activity.h"

#include <math.h>

#include "base/memory.h"

enum { KEPT_SECONDS = 300, KEPT_REQUESTS = 50 };

typedef enum { OUTPUT_TOKENS, PREFILL_TOKENS, FIRST_TOKENS, FIRST_TOKEN_MICROSECONDS, SERIES_COUNT } Series;

typedef struct {
    int64_t number; /* the clock's whole seconds */
    double sums[SERIES_COUNT];
} Second;

typedef struct {
    const char *route;
    int status;
    Summary summary;
} PastRequest;

/* Both are rings. No timer turns that of seconds: an entry with another number is stale, and counts as 0. */
struct Activity {
    Second seconds[KEPT_SECONDS + 1]; /* with the one that is under way */
    PastRequest requests[KEPT_REQUESTS];
    uint64_t request_count;
};

Activity *activity_new(void) { return xcalloc(1, sizeof(Activity)); }

static void add(Activity *activity, int64_t number, Series series, double amount) {
    Second *second = &activity->seconds[number % (KEPT_SECONDS + 1)];
    if (second->number < number) *second = (Second){.number = number};
    if (second->number == number) second->sums[series] += amount;
}

/* The engine reports a prompt only at its end, so its tokens are spread over the time that it took. */
static void add_prefill(Activity *activity, double tokens, double start, double end) {
    for (int64_t number = (int64_t)MAX(start, end - KEPT_SECONDS); number <= (int64_t)end; number++) {
        double overlap = MIN(end, (double)number + 1) - MAX(start, (double)number);
        add(activity, number, PREFILL_TOKENS, end > start ? tokens * overlap / (end - start) : tokens);
    }
}

void activity_add_token(Activity *activity, const Choice *choice, const Event *event, double now) {
    add(activity, (int64_t)now, OUTPUT_TOKENS, 1);
    if (choice->output.count == 1)
        add_prefill(activity, (double)choice->prompt->tokens.count - event->cached_tokens,
                    event->timings.scheduled, event->timings.first_token);
}

void activity_add_first_token(Activity *activity, double seconds, double now) {
    add(activity, (int64_t)now, FIRST_TOKENS, 1);
    add(activity, (int64_t)now, FIRST_TOKEN_MICROSECONDS, 1e6 * seconds);
}

void activity_add_request(Activity *activity, const char *route, int status, const Summary *summary) {
    activity->requests[activity->request_count++ % KEPT_REQUESTS] = (PastRequest){route, status, *summary};
}

static void write_seconds(const Activity *activity, int64_t now, JsonWriter *json) {
    static const char *const names[SERIES_COUNT] = {"output_tokens", "prefill_tokens", "first_tokens",
                                                    "first_token_microseconds"};
    json_begin_object(json, "seconds");
    for (Series series = 0; series < SERIES_COUNT; series++) {
        json_begin_array(json, names[series]);
        for (int64_t number = now - KEPT_SECONDS; number < now; number++) {
            const Second *second = &activity->seconds[MAX(number, 0) % (KEPT_SECONDS + 1)];
            json_write_int(json, NULL, second->number == number ? llround(second->sums[series]) : 0);
        }
        json_end_array(json);
    }
    json_end_object(json);
}

static void write_count(JsonWriter *json, const char *key, int64_t count) {
    if (count >= 0) json_write_int(json, key, count);
}

static void write_measure(JsonWriter *json, const char *key, double value) {
    if (value >= 0) json_write_float(json, key, (float)value);
}

static void write_request(const PastRequest *request, double now, JsonWriter *json) {
    const Summary *summary = &request->summary;
    json_begin_object(json, NULL);
    write_measure(json, "seconds_ago", now - summary->ended_at);
    json_write_string(json, "route", request->route);
    json_write_int(json, "status", request->status);
    json_write_string(json, "finish_reasons", summary->finish_reasons);
    write_count(json, "prompt_tokens", summary->prompt);
    write_count(json, "cached_tokens", summary->cached);
    write_count(json, "output_tokens", summary->output);
    write_measure(json, "first_token_seconds", summary->first_token_seconds);
    write_measure(json, "tokens_per_second", summary->tokens_per_second);
    json_end_object(json);
}

void activity_write(const Activity *activity, double now, JsonWriter *json) {
    write_seconds(activity, (int64_t)now, json);
    json_begin_array(json, "requests");
    uint64_t count = activity->request_count;
    for (uint64_t back = 1; back <= MIN(count, (uint64_t)KEPT_REQUESTS); back++)
        write_request(&activity->requests[(count - back) % KEPT_REQUESTS], now, json);
    json_end_array(json);
}
