#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>

#include <cmocka.h>

#include "backend/tiers/host_memory.h"
#include "base/memory.h"

enum { PAGE_BYTES = 3 << 20, PAGES = 23, THREADS = 4 };

typedef struct {
    Backend backend;
    Gate gate;
    HostMemory *memory;
    atomic_size_t pinned_bytes;
    atomic_int pins, next_page;
    bool refuses;
    uint8_t *pages[PAGES];
} Device;

static bool pin(Backend *backend, void *host, size_t bytes, Error *error) {
    (void)host;
    Device *device = (Device *)backend;
    if (device->refuses) return error_set(error, "the driver says no");
    device->pinned_bytes += bytes;
    device->pins++;
    return true;
}

static void unpin(Backend *backend, void *host) {
    (void)host;
    ((Device *)backend)->pins--;
}

static void open_memory(Device *device, size_t spared_bytes) {
    device->backend = (Backend){.pin = pin, .unpin = unpin};
    gate_init(&device->gate);
    device->memory =
        host_memory_open(&device->backend, &device->gate, PAGES, PAGE_BYTES, spared_bytes, &(Error){0});
    assert_non_null(device->memory);
}

static void *use_pages(void *argument) {
    Device *device = argument;
    for (int page; (page = device->next_page++) < PAGES;)
        device->pages[page] = host_memory_page(device->memory, page);
    return NULL;
}

static void memory_is_pinned_once_and_only_when_it_is_used(void **state) {
    (void)state;
    Device device = {0};
    open_memory(&device, 0);
    assert_int_equal(device.pins, 0);
    assert_non_null(host_memory_page(device.memory, 0));
    assert_int_equal(device.pins, 1);
    size_t chunk_bytes = device.pinned_bytes;

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, use_pages, &device) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int page = 1; page < PAGES; page++)
        assert_true(device.pages[page] >= device.pages[page - 1] + PAGE_BYTES);
    assert_in_range(device.pinned_bytes, (size_t)PAGES * PAGE_BYTES,
                    (size_t)PAGES * PAGE_BYTES + chunk_bytes - 1);
    host_memory_close(device.memory);
    assert_int_equal(device.pins, 0);
}

static void a_page_that_cannot_be_had_now_may_be_later(void **state) {
    (void)state;
    Device device = {.refuses = true};
    open_memory(&device, 0);
    assert_null(host_memory_page(device.memory, PAGES - 1));
    device.refuses = false;
    assert_non_null(host_memory_page(device.memory, PAGES - 1));
    host_memory_close(device.memory);
    assert_int_equal(device.pins, 0);
}

static void it_does_not_grow_into_what_is_to_be_spared(void **state) {
    (void)state;
    Device device = {0};
    open_memory(&device, (size_t)1 << 60);
    assert_non_null(host_memory_page(device.memory, 0));
    assert_null(host_memory_page(device.memory, PAGES - 1));
    host_memory_close(device.memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_is_pinned_once_and_only_when_it_is_used),
        cmocka_unit_test(a_page_that_cannot_be_had_now_may_be_later),
        cmocka_unit_test(it_does_not_grow_into_what_is_to_be_spared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
