#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

#include <cmocka.h>

#include "backend/tiers/tiered.h"
#include "base/clock.h"

enum { PAGE_BYTES = 1 << 20, PAGES = 8 };

/* A device whose submit lasts for `launch_microseconds`, and then until any `awaited` has risen. */
typedef struct {
    Backend backend;
    int launch_microseconds;
    atomic_int *awaited;
    atomic_int pins, saves;
    int calls_during_launch;
} Device;

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    (void)backend, (void)program, (void)limits, (void)error;
    *plan = (Plan){.page_count = PAGES, .page_bytes = PAGE_BYTES};
    return true;
}

static void submit(Backend *backend, const Step *step) {
    (void)step;
    Device *device = (Device *)backend;
    usleep(device->launch_microseconds);
    while (device->awaited && !*device->awaited) usleep(100);
    device->calls_during_launch = device->pins + device->saves;
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    (void)backend, (void)result, (void)error;
    return true;
}

static bool read_page(Backend *backend, int page, void *host, size_t bytes) {
    (void)page, (void)host, (void)bytes;
    ((Device *)backend)->saves++;
    return true;
}

static bool pin(Backend *backend, void *host, size_t bytes, Error *error) {
    (void)host, (void)bytes, (void)error;
    ((Device *)backend)->pins++;
    return true;
}

static void close_device(Backend *backend) { (void)backend; }

static Backend *open_tiered(Device *device) {
    static const Program program = {.cache_groups = 1, .cache_layers = 1, .group_layers = {1}};
    device->backend = (Backend){.load = load,
                                .submit = submit,
                                .wait = wait_for_step,
                                .read_page = read_page,
                                .pin = pin,
                                .close = close_device};
    Backend *tiered =
        tiered_backend_open(&device->backend, &(TierOptions){.host_bytes = (size_t)PAGES * PAGE_BYTES});
    assert_true(tiered->load(tiered, &program, &(Limits){0}, &(Plan){0}, &(Error){0}));
    return tiered;
}

/* Returns how long the submit took. */
static double save_beside_a_step(Backend *tiered) {
    Step step = {.entry_count = 1, .copies = &(Copy){.kind = COPY_SAVE}, .copy_count = 1};
    double start = clock_seconds();
    tiered->submit(tiered, &step);
    double seconds = clock_seconds() - start;
    StepResult result;
    assert_true(tiered->wait(tiered, &result, &(Error){0}));
    while (!result.copy_count) {
        usleep(100);
        tiered->submit(tiered, &(Step){0});
        assert_true(tiered->wait(tiered, &result, &(Error){0}));
    }
    assert_true(result.copies[0].succeeded);
    return seconds;
}

/* The first save needs new memory, and the second does not. A busy machine may make a launch a long one. */
static void saves_wait_for_a_short_launch(void **state) {
    (void)state;
    Device device = {.launch_microseconds = 10000};
    Backend *tiered = open_tiered(&device);
    for (int round = 0; round < 2; round++) {
        int before = device.pins + device.saves;
        if (save_beside_a_step(tiered) < LAUNCH_SECONDS) assert_int_equal(device.calls_during_launch, before);
    }
    assert_int_equal(device.pins, 1);
    assert_int_equal(device.saves, 2);
    tiered->close(tiered);
}

static void saves_do_not_wait_for_a_launch_that_blocks(void **state) {
    (void)state;
    Device device = {.awaited = &device.saves};
    Backend *tiered = open_tiered(&device);
    assert_true(save_beside_a_step(tiered) >= LAUNCH_SECONDS);
    tiered->close(tiered);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(saves_wait_for_a_short_launch),
        cmocka_unit_test(saves_do_not_wait_for_a_launch_that_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
