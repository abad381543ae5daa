/* The public interface, with the engine on its own thread. */
#include <poll.h>
#include <pthread.h>
#include <string.h>

#include "base/memory.h"
#include "engine/client.h"

enum { MAX_LEN = 128, THREADS = 3, CLIENTS_EACH = 100 };

static Fake *open_fake(int pages) {
    Plan plan = {.limits = {.max_len = MAX_LEN, .max_slots = 8, .max_rows = 32},
                 .page_tokens = 8,
                 .page_count = pages};
    return fake_open(&plan, (int[]){0}, 1);
}

static Engine *open_engine(Fake *fake, Error *error) {
    EngineOptions options = {.backend = &fake->backend, .plan = &fake->plan, .program = &fake->program};
    return engine_open(&options, error);
}

typedef struct {
    Engine *engine;
    Client *clients[CLIENTS_EACH];
    pthread_t thread;
} Submitter;

static void *submit_all(void *argument) {
    Submitter *submitter = argument;
    for (int i = 0; i < CLIENTS_EACH; i++) {
        Error error;
        SequenceId id = engine_submit(submitter->engine, &submitter->clients[i]->options, &error);
        CHECK(id);
        if (i % 5 == 0) engine_cancel(submitter->engine, id);
    }
    return NULL;
}

static void threads_submit_and_cancel_while_events_are_taken(void **state) {
    (void)state;
    Error error;
    Fake *fake = open_fake(40);
    Engine *engine = open_engine(fake, &error);
    Submitter submitters[THREADS];
    for (Submitter *submitter = submitters; submitter < submitters + THREADS; submitter++) {
        submitter->engine = engine;
        for (int i = 0; i < CLIENTS_EACH; i++) {
            Client *client = submitter->clients[i] = client_new(MAX_LEN, i % 4, 1 + i, 50);
            client->may_cancel = i % 5 == 0;
            client->options.logprobs = true;
            client->options.top = i % FAKE_MAX_TOP;
        }
        assert_int_equal(pthread_create(&submitter->thread, NULL, submit_all, submitter), 0);
    }
    uint64_t tokens = 0;
    for (int finished = 0; finished < THREADS * CLIENTS_EACH;) {
        assert_int_equal(poll(&(struct pollfd){.fd = engine_event_fd(engine), .events = POLLIN}, 1, -1), 1);
        const Event *events;
        size_t count = engine_take_events(engine, &events);
        for (size_t i = 0; i < count; i++) {
            client_see(&events[i]);
            finished += events[i].kind == EVENT_FINISH;
            tokens += events[i].kind == EVENT_TOKEN;
        }
    }
    EngineStats stats = engine_stats(engine);
    assert_int_equal(stats.output_tokens, tokens);
    assert_int_equal(stats.running + stats.waiting, 0);
    for (int i = 0; i < THREADS; i++) pthread_join(submitters[i].thread, NULL);
    engine_close(engine);
    for (int i = 0; i < THREADS * CLIENTS_EACH; i++)
        client_free(submitters[i % THREADS].clients[i / THREADS]);
    fake->backend.close(&fake->backend);
}

static void options_out_of_range_are_refused(void **state) {
    (void)state;
    const int32_t zeros[MAX_LEN + 1] = {0}, outside[] = {FAKE_VOCAB, -1};
    const struct {
        SequenceOptions options;
        const char *message;
    } cases[] = {
        {{.prompt = zeros}, "empty"},
        {{.prompt = zeros, .prompt_count = MAX_LEN, .max_tokens = 1}, "allows 127"},
        {{.prompt = zeros, .prompt_count = MAX_LEN + 1}, "allows 128"},
        {{.prompt = zeros, .prompt_count = 1, .max_tokens = -1}, "negative"},
        {{.prompt = outside, .prompt_count = 1}, "prompt token id 37"},
        {{.prompt = zeros, .prompt_count = 1, .stop_tokens = outside + 1, .stop_count = 1},
         "stop token id -1"},
        {{.prompt = zeros, .prompt_count = 1, .biases = &(TokenBias){99, 1}, .bias_count = 1}, "logit_bias"},
        {{.prompt = zeros, .prompt_count = 1, .bias_count = MAX_BIASES + 1}, "logit biases"},
        {{.prompt = zeros, .prompt_count = 1, .logprobs = true, .top = FAKE_MAX_TOP + 1}, "4 logprobs"},
    };
    Error error;
    Fake *fake = open_fake(16);
    Engine *engine = open_engine(fake, &error);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Client *client = client_new(MAX_LEN, 0, 1, 1);
        client->options = cases[i].options;
        client_constrain(client);
        assert_int_equal(engine_submit(engine, &client->options, &error), 0);
        assert_non_null(strstr(error.message, cases[i].message));
        client_free(client);
    }
    engine_close(engine);
    fake->backend.close(&fake->backend);
}

static void a_small_cache_names_the_length_that_fits(void **state) {
    (void)state;
    Error error;
    Fake *fake = open_fake(15);
    assert_null(open_engine(fake, &error));
    assert_non_null(strstr(error.message, "--max-model-len 120"));
    fake->backend.close(&fake->backend);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_submit_and_cancel_while_events_are_taken),
        cmocka_unit_test(options_out_of_range_are_refused),
        cmocka_unit_test(a_small_cache_names_the_length_that_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
