/* The engine's thread, and the two queues through which everything reaches and leaves it. */
#include "engine/engine.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/memory.h"
#include "engine/pipeline.h"

enum { RESET_SECONDS = 60 }; /* after which the caller stops waiting for the disk */

/* One of the three is set. */
typedef struct {
    Sequence *sequence; /* to run */
    SequenceId cancelled;
    bool resets;
    bool preempts; /* for that reset */
} Message;

typedef enum { RESET_NONE, RESET_ASKED, RESET_STARTED, RESET_SUCCEEDED, RESET_FAILED } ResetState;

typedef struct {
    Message *items;
    size_t count, capacity;
} Inbox;

struct Engine {
    Layout layout;
    pthread_t thread;
    int event_fd;

    /* The engine thread's. */
    Pipeline *pipeline;
    Inbox received;
    EventList produced;
    ResetState own_reset; /* RESET_NONE, RESET_STARTED or, if it was refused, RESET_FAILED */

    /* The taker's. */
    EventList taken;

    /* Shared. The lock is held only to move things in and out. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    Inbox inbox;
    EventList outbox;
    EngineStats stats;
    SequenceId last_id, last_counted_id; /* those after the second are not in `stats` yet */
    bool closing;
    pthread_cond_t reset_ended;
    ResetState reset;
    bool reset_awaited;
};

/* Sleeps while there is nothing to do. False once the engine is closing. */
static bool receive(Engine *engine, SequenceId *last_id) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->inbox.count && !engine->closing && pipeline_is_idle(engine->pipeline))
        pthread_cond_wait(&engine->wake, &engine->lock);
    Inbox received = engine->inbox;
    engine->inbox = engine->received;
    engine->received = received;
    *last_id = engine->last_id;
    bool closing = engine->closing;
    pthread_mutex_unlock(&engine->lock);

    for (size_t i = 0; i < received.count; i++) {
        const Message *message = &received.items[i];
        if (message->sequence)
            pipeline_add(engine->pipeline, message->sequence);
        else if (message->resets)
            engine->own_reset =
                pipeline_reset_cache(engine->pipeline, message->preempts) ? RESET_STARTED : RESET_FAILED;
        else
            pipeline_cancel(engine->pipeline, message->cancelled);
    }
    engine->received.count = 0;
    return !closing;
}

/* With the lock held. */
static void report_reset(Engine *engine) {
    bool started = engine->own_reset == RESET_STARTED;
    if (engine->own_reset == RESET_NONE || (started && pipeline_is_resetting(engine->pipeline))) return;
    engine->reset = started && pipeline_reset_succeeded(engine->pipeline) ? RESET_SUCCEEDED : RESET_FAILED;
    engine->own_reset = RESET_NONE;
    pthread_cond_signal(&engine->reset_ended);
}

/* Events and stats change together: whoever has seen an event reads stats that include it. */
static void publish(Engine *engine, SequenceId last_id) {
    EngineStats stats = pipeline_stats(engine->pipeline);
    pthread_mutex_lock(&engine->lock);
    bool news = (engine->produced.count && !engine->outbox.count) || stats.failure != engine->stats.failure;
    events_move(&engine->outbox, &engine->produced);
    engine->stats = stats;
    engine->last_counted_id = last_id;
    report_reset(engine);
    pthread_mutex_unlock(&engine->lock);
    if (news) CHECK(eventfd_write(engine->event_fd, 1) == 0);
}

static void *run(void *argument) {
    Engine *engine = argument;
    SequenceId last_id = 0;
    while (receive(engine, &last_id)) {
        pipeline_turn(engine->pipeline);
        publish(engine, last_id);
    }
    return NULL;
}

bool engine_fits(const Plan *plan, const Program *program, Error *error) {
    int longest = engine_capacity(plan, program).longest;
    if (longest >= plan->limits.max_len) return true;
    double gib = (double)plan->page_bytes * plan->page_count / (1 << 30);
    if (!longest)
        return error_set(error,
                         "the cache (%.3g GiB) has no room for one sequence; give it more memory with "
                         "--gpu-memory-utilization or --kv-cache-memory-bytes",
                         gib);
    return error_set(
        error,
        "a sequence of %d tokens does not fit the cache (%.3g GiB); the longest that fits is %d. "
        "Pass --max-model-len %d, or give the cache more memory with --gpu-memory-utilization or "
        "--kv-cache-memory-bytes",
        plan->limits.max_len, gib, longest, longest);
}

static void engine_free(Engine *engine) {
    pipeline_close(engine->pipeline);
    events_free(&engine->produced);
    events_free(&engine->outbox);
    events_free(&engine->taken);
    free(engine->inbox.items);
    free(engine->received.items);
    pthread_cond_destroy(&engine->wake);
    pthread_cond_destroy(&engine->reset_ended);
    pthread_mutex_destroy(&engine->lock);
    close(engine->event_fd);
    free(engine);
}

Engine *engine_open(const EngineOptions *options, Error *error) {
    if (!engine_fits(options->plan, options->program, error)) return NULL;
    Layout layout = layout_of(options);
    layout.hash_seed = layout.plan.tiers.secret;
    if (!layout.plan.tiers.disk_pages && getrandom(&layout.hash_seed, sizeof layout.hash_seed, 0) < 0) {
        error_format(error, "cannot seed the prefix cache: %s", strerror(errno));
        return NULL;
    }
    int event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (event_fd < 0) {
        error_format(error, "cannot open the engine's event descriptor: %s", strerror(errno));
        return NULL;
    }
    Engine *engine = xcalloc(1, sizeof *engine);
    engine->layout = layout;
    engine->event_fd = event_fd;
    engine->pipeline = pipeline_open(&engine->layout, options->backend, &engine->produced);
    engine->stats = pipeline_stats(engine->pipeline);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->wake, NULL);
    pthread_cond_init(&engine->reset_ended, NULL);
    int failure = pthread_create(&engine->thread, NULL, run, engine);
    if (failure) {
        error_format(error, "cannot start the engine's thread: %s", strerror(failure));
        engine_free(engine);
        return NULL;
    }
    return engine;
}

void engine_close(Engine *engine) {
    if (!engine) return;
    pthread_mutex_lock(&engine->lock);
    engine->closing = true;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->wake);
    pthread_join(engine->thread, NULL);
    engine_free(engine);
}

/* Returns the id that the message's sequence got. */
static SequenceId post(Engine *engine, Message message) {
    SequenceId id = 0;
    pthread_mutex_lock(&engine->lock);
    if (message.sequence) id = message.sequence->id = ++engine->last_id;
    RESERVE(engine->inbox.items, engine->inbox.capacity, engine->inbox.count + 1);
    engine->inbox.items[engine->inbox.count++] = message;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->wake);
    return id;
}

SequenceId engine_submit(Engine *engine, const SequenceOptions *options, Error *error) {
    Sequence *sequence = sequence_new(&engine->layout, options, error);
    return sequence ? post(engine, (Message){.sequence = sequence}) : 0;
}

void engine_cancel(Engine *engine, SequenceId id) { post(engine, (Message){.cancelled = id}); }

bool engine_reset_cache(Engine *engine, bool preempt) {
    pthread_mutex_lock(&engine->lock);
    bool is_alone = !engine->reset_awaited && engine->reset != RESET_ASKED;
    if (is_alone) {
        engine->reset = RESET_ASKED;
        engine->reset_awaited = true;
    }
    pthread_mutex_unlock(&engine->lock);
    if (!is_alone) return false;
    post(engine, (Message){.resets = true, .preempts = preempt});

    struct timespec deadline = {.tv_sec = time(NULL) + RESET_SECONDS};
    pthread_mutex_lock(&engine->lock);
    for (int late = 0; engine->reset == RESET_ASKED && !late;)
        late = pthread_cond_timedwait(&engine->reset_ended, &engine->lock, &deadline);
    bool succeeded = engine->reset == RESET_SUCCEEDED;
    engine->reset_awaited = false;
    pthread_mutex_unlock(&engine->lock);
    return succeeded;
}

int engine_event_fd(const Engine *engine) { return engine->event_fd; }

size_t engine_take_events(Engine *engine, const Event **events) {
    /* Cleared before the swap: a signal may then be spare, but never lost. */
    eventfd_t signals;
    (void)eventfd_read(engine->event_fd, &signals);
    events_clear(&engine->taken);
    pthread_mutex_lock(&engine->lock);
    EventList taken = engine->outbox;
    engine->outbox = engine->taken;
    pthread_mutex_unlock(&engine->lock);
    engine->taken = taken;
    *events = events_view(&engine->taken);
    return taken.count;
}

EngineStats engine_stats(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    EngineStats stats = engine->stats;
    stats.waiting += (int)(engine->last_id - engine->last_counted_id);
    pthread_mutex_unlock(&engine->lock);
    return stats;
}
