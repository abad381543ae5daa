/* What clients see when the device fails, which no end-to-end test can bring about. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/listener.h"

typedef struct {
    Listener *listener;
    ServerOptions options;
} Running;

static void ignore_step(Backend *backend, const Step *step) { (void)backend, (void)step; }

static bool fail_step(Backend *backend, StepResult *result, Error *error) {
    (void)backend, (void)result;
    return error_set(error, "the card fell off the bus");
}

static void *run(void *argument) {
    Running *running = argument;
    Error error;
    CHECK(server_run(running->listener, &running->options, &error));
    return NULL;
}

static void expect_reply(const Listener *listener, const char *route, const char *body, const char *status,
                         const char *part) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(getsockname(listener->fd, (struct sockaddr *)&address, &size), 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, size), 0);
    dprintf(fd, "%s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n%s", route, strlen(body), body);
    char reply[4096] = {0};
    assert_true(recv(fd, reply, sizeof reply - 1, MSG_WAITALL) > 0);
    close(fd);
    assert_memory_equal(reply + strlen("HTTP/1.0 "), status, 3);
    assert_non_null(strstr(reply, part));
}

static void requests_and_health_report_the_failure(void **state) {
    (void)state;
    Error error;
    Backend backend = {.submit = ignore_step, .wait = fail_step};
    Plan plan = {
        .limits = {.max_len = 32, .max_slots = 2, .max_rows = 8}, .page_tokens = 4, .page_count = 32};
    Program program = {.vocab = 8, .cache_groups = 1};
    Engine *engine =
        engine_open(&(EngineOptions){.backend = &backend, .plan = &plan, .program = &program}, &error);
    const char *name = "model";
    Running running = {
        .listener = listener_open(&(ListenerOptions){.host = "127.0.0.1"}, &error),
        .options = {.engine = engine,
                    .vocab = 8,
                    .max_len = 32,
                    .model = name,
                    .names = &name,
                    .name_count = 1,
                    .sampling = {.top_p = 1, .repetition_penalty = 1}},
    };
    CHECK(engine && running.listener);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run, &running), 0);

    expect_reply(running.listener, "GET /health", "", "200", "\r\n\r\n");
    expect_reply(
        running.listener, "POST /v1/completions", "{\"prompt\": [1], \"n\": 3, \"stream\": true}", "200",
        "off the bus\",\"type\":\"InternalServerError\",\"param\":null,\"code\":500}}\n\ndata: [DONE]");
    expect_reply(running.listener, "POST /v1/completions", "{\"prompt\": [1]}", "500", "off the bus");
    expect_reply(running.listener, "GET /health", "", "503", "off the bus");

    assert_int_equal(raise(SIGTERM), 0);
    pthread_join(thread, NULL);
    listener_close(running.listener);
    engine_close(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(requests_and_health_report_the_failure)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
