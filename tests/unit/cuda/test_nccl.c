/* How NCCL is opened and watched, with a stand-in for the library and host memory for the GPU's. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/nccl.h"
#include "base/memory.h"

enum { REMOTE_ERROR = 6, IN_PROGRESS = 7, PATIENCE_MILLISECONDS = 30000 };

static int installed_version;
static atomic_int async_status, async_queries, failures;
static char interface_seen[32], failure[sizeof(Error)];

static int get_version(int *version) {
    *version = installed_version;
    return 0;
}

static int get_unique_id(void *id) {
    (void)id;
    const char *interface = getenv("NCCL_SOCKET_IFNAME");
    snprintf(interface_seen, sizeof interface_seen, "%s", interface ? interface : "");
    return 0;
}

static int get_async_error(void *comm, int *status) {
    (void)comm;
    *status = async_status;
    async_queries++;
    return 0;
}

static const char *get_error_string(int status) { return status == REMOTE_ERROR ? "remote error" : "other"; }

static const char *get_last_error(void *comm) {
    (void)comm;
    return "the queue pair broke";
}

static int succeed(void) { return 0; }

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void *__real_dlopen(const char *name, int flags);
void *__real_dlsym(void *library, const char *name);

void *__wrap_dlopen(const char *name, int flags) {
    return name && strstr(name, "libnccl") ? &installed_version : __real_dlopen(name, flags);
}

void *__wrap_dlsym(void *library, const char *name) {
    if (library != &installed_version) return __real_dlsym(library, name);
    if (strcmp(name, "ncclGetVersion") == 0) return get_version;
    if (strcmp(name, "ncclGetUniqueId") == 0) return get_unique_id;
    if (strcmp(name, "ncclCommGetAsyncError") == 0) return get_async_error;
    if (strcmp(name, "ncclGetErrorString") == 0) return get_error_string;
    if (strcmp(name, "ncclGetLastError") == 0) return get_last_error;
    return succeed;
}

cudaError_t __wrap_cudaMalloc(void **pointer, size_t bytes) {
    *pointer = xmalloc(bytes);
    return cudaSuccess;
}

cudaError_t __wrap_cudaFree(void *pointer) {
    free(pointer);
    return cudaSuccess;
}

cudaError_t __wrap_cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t __wrap_cudaStreamSynchronize(void) { return cudaSuccess; }
/* NOLINTEND(bugprone-reserved-identifier) */

static void exchange(Peers *peers, const void *own, size_t bytes, void *all) {
    (void)peers;
    memcpy(all, own, bytes);
}

static void end_thread(Peers *peers, const char *message) {
    (void)peers;
    snprintf(failure, sizeof failure, "%s", message);
    failures++;
    pthread_exit(NULL);
}

static Peers peers = {.place = {.ranks = 1}, .interface = "eth0", .exchange = exchange, .fail = end_thread};

static Nccl *open_version(int version, int compute_capability, Error *error) {
    installed_version = version;
    return nccl_open(&peers, compute_capability, NULL, &(Link){0}, error);
}

static void the_oldest_version_depends_on_the_gpu(void **state) {
    (void)state;
    static const struct {
        int compute_capability, too_old, oldest;
        const char *advice;
    } CASES[] = {{90, 21701, 21800, "NCCL 2.18.0 or newer"},
                 {100, 22403, 22501, "NCCL 2.25.1 or newer"},
                 {120, 22501, 22602, "NCCL 2.26.2 or newer"},
                 {121, 22501, 22602, "NCCL 2.26.2 or newer"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        Error error;
        assert_null(open_version(CASES[i].too_old, CASES[i].compute_capability, &error));
        assert_non_null(strstr(error.message, CASES[i].advice));
        Nccl *nccl = open_version(CASES[i].oldest, CASES[i].compute_capability, &error);
        assert_non_null(nccl);
        nccl_close(nccl);
    }
}

static const char *interface_under(const char *configuration) {
    int fd = memfd_create("nccl.conf", 0);
    dprintf(fd, "%s", configuration);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv("NCCL_CONF_FILE", path, 1);
    unsetenv("NCCL_SOCKET_IFNAME");
    nccl_close(open_version(22809, 90, &(Error){0}));
    close(fd);
    return interface_seen;
}

static void the_interface_of_a_configuration_file_stands(void **state) {
    (void)state;
    if (access("/etc/nccl.conf", F_OK) == 0) skip();
    assert_string_equal(interface_under("#NCCL_SOCKET_IFNAME=ib0\nNCCL_IB_HCA=mlx5\n"), "=eth0");
    assert_string_equal(interface_under("NCCL_SOCKET_IFNAME=ib0"), "");
    assert_string_equal(interface_under("NCCL_IB_HCA=mlx5\nNCCL_SOCKET_IFNAME==ib0\n"), "");
}

static void await_count(const atomic_int *counter, int count) {
    for (int waited = 0; *counter < count && waited < PATIENCE_MILLISECONDS; waited++) usleep(1000);
    assert_true(*counter >= count);
}

static void an_error_in_the_background_ends_the_ranks(void **state) {
    (void)state;
    async_queries = 0;
    async_status = IN_PROGRESS;
    Nccl *nccl = open_version(22809, 90, &(Error){0});
    await_count(&async_queries, 2);
    assert_int_equal(failures, 0);
    async_status = REMOTE_ERROR;
    await_count(&failures, 1);
    assert_non_null(strstr(failure, "\"remote error\": the queue pair broke"));
    nccl_close(nccl);
    async_status = 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_oldest_version_depends_on_the_gpu),
                                       cmocka_unit_test(the_interface_of_a_configuration_file_stands),
                                       cmocka_unit_test(an_error_in_the_background_ends_the_ranks)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
