#include "backend/cuda/nccl.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/device.h"
#include "backend/cuda/nccl_log.h"
#include "backend/cuda/nccl_settings.h"
#include "base/buffer.h"
#include "base/clock.h"
#include "base/half.h"
#include "base/machine.h"
#include "model/program.h"

/* What we use of NCCL's binary interface, so that building needs no header of it. */
enum { NCCL_UINT8 = 1, NCCL_UINT64 = 5, NCCL_FLOAT = 7, NCCL_BF16 = 9 };
enum { NCCL_SUM = 0, NCCL_MAX = 2 };
enum { NCCL_IN_PROGRESS = 7 };

enum { WATCH_MICROSECONDS = 100 * 1000 };

typedef struct {
    char bytes[128];
} ncclUniqueId;

struct Nccl {
    int (*ncclGetVersion)(int *version);
    int (*ncclGetUniqueId)(ncclUniqueId *id);
    int (*ncclCommInitRank)(void **comm, int ranks, ncclUniqueId id, int rank);
    int (*ncclCommAbort)(void *comm);
    int (*ncclCommGetAsyncError)(void *comm, int *status);
    int (*ncclAllReduce)(const void *from, void *to, size_t count, int type, int op, void *comm,
                         cudaStream_t stream);
    int (*ncclAllGather)(const void *from, void *to, size_t count, int type, void *comm, cudaStream_t stream);
    int (*ncclSend)(const void *from, size_t count, int type, int rank, void *comm, cudaStream_t stream);
    int (*ncclRecv)(void *to, size_t count, int type, int rank, void *comm, cudaStream_t stream);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);
    const char *(*ncclGetErrorString)(int status);
    const char *(*ncclGetLastError)(void *comm);

    void *comm;
    Peers *peers;
    cudaStream_t stream, background;
    cudaEvent_t terms_ready, sums_ready; /* around the latest all-reduce in the background */
    Bf16 *trial;                         /* on the device, for nccl_try_sums */
    int trial_count;
    pthread_t watchdog;
    atomic_bool closing;
};

/* `pip install nibble[nccl]` puts NCCL beside the record of our own wheel, where the loader does not look. */
static void *open_nccl_of_wheel(void) {
    char *program = machine_program_path();
    Buffer pattern = {0};
    for (const char *at = program; at < strrchr(program, '/'); at++)
        buffer_printf(&pattern, "%s%c", *at == '/' ? "" : "\\", *at);
    buffer_puts(&pattern, "/../lib/python3*/*-packages/nibble-*.dist-info/../nvidia/nccl/lib/libnccl.so.2");
    glob_t found;
    void *library = glob(pattern.data, 0, NULL, &found) == 0 ? dlopen(found.gl_pathv[0], RTLD_NOW) : NULL;
    globfree(&found);
    buffer_free(&pattern);
    free(program);
    return library;
}

/* As NCCL counts them. 2.25.1 is the first with kernels for Blackwell, but fails on the RTX cards. */
static int oldest_version(int compute_capability) {
    if (compute_capability >= 120) return 22602;
    return compute_capability >= 100 ? 22501 : 21800;
}

static bool open_library(Nccl *nccl, int oldest, int *version, Error *error) {
    char advice[160];
    snprintf(advice, sizeof advice,
             "install NCCL %d.%d.%d or newer (NVIDIA's package libnccl2, or the wheel's extra nccl), or name "
             "its folder in LD_LIBRARY_PATH",
             oldest / 10000, oldest / 100 % 100, oldest % 100);
    void *library = open_nccl_of_wheel();
    if (!library) library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library) return error_set(error, "several GPUs need NCCL, but %s; %s", dlerror(), advice);
    bool whole = (nccl->ncclGetVersion = dlsym(library, "ncclGetVersion")) &&
                 (nccl->ncclGetUniqueId = dlsym(library, "ncclGetUniqueId")) &&
                 (nccl->ncclCommInitRank = dlsym(library, "ncclCommInitRank")) &&
                 (nccl->ncclCommAbort = dlsym(library, "ncclCommAbort")) &&
                 (nccl->ncclCommGetAsyncError = dlsym(library, "ncclCommGetAsyncError")) &&
                 (nccl->ncclAllReduce = dlsym(library, "ncclAllReduce")) &&
                 (nccl->ncclAllGather = dlsym(library, "ncclAllGather")) &&
                 (nccl->ncclSend = dlsym(library, "ncclSend")) &&
                 (nccl->ncclRecv = dlsym(library, "ncclRecv")) &&
                 (nccl->ncclGroupStart = dlsym(library, "ncclGroupStart")) &&
                 (nccl->ncclGroupEnd = dlsym(library, "ncclGroupEnd")) &&
                 (nccl->ncclGetErrorString = dlsym(library, "ncclGetErrorString")) &&
                 (nccl->ncclGetLastError = dlsym(library, "ncclGetLastError"));
    if (whole && nccl->ncclGetVersion(version) == 0 && *version >= oldest) return true;
    return error_set(error, "the libnccl.so.2 that was found is too old for this GPU; %s", advice);
}

static void insist(const Nccl *nccl, int status) {
    if (status == 0) return;
    Error error;
    error_format(&error, "NCCL failed with \"%s\": %s; NCCL_DEBUG=INFO makes it say more",
                 nccl->ncclGetErrorString(status), nccl->ncclGetLastError(nccl->comm));
    nccl->peers->fail(nccl->peers, error.message);
}

/* When the network fails under a collective, its kernel spins for good, and no call returns the error. */
static void *watch(void *argument) {
    const Nccl *nccl = argument;
    while (!nccl->closing) {
        int status = 0;
        insist(nccl, nccl->ncclCommGetAsyncError(nccl->comm, &status));
        if (status != NCCL_IN_PROGRESS) insist(nccl, status);
        usleep(WATCH_MICROSECONDS);
    }
    return NULL;
}

/* Its kernels should get their SMs before the GEMM that becomes ready with them. */
static void open_background(Nccl *nccl) {
    int highest = 0;
    cudaDeviceGetStreamPriorityRange(NULL, &highest);
    cudaStreamCreateWithPriority(&nccl->background, cudaStreamNonBlocking, highest);
    cudaEventCreateWithFlags(&nccl->terms_ready, cudaEventDisableTiming);
    cudaEventCreateWithFlags(&nccl->sums_ready, cudaEventDisableTiming);
}

static void init_communicator(Nccl *nccl) {
    open_background(nccl);
    Place place = nccl->peers->place;
    ncclUniqueId own = {0}, all[MAX_RANKS];
    if (place.rank == 0) insist(nccl, nccl->ncclGetUniqueId(&own));
    nccl->peers->exchange(nccl->peers, &own, sizeof own, all);
    insist(nccl, nccl->ncclCommInitRank(&nccl->comm, place.ranks, all[0], place.rank));
    CHECK(pthread_create(&nccl->watchdog, NULL, watch, nccl) == 0);
    /* NCCL connects the ranks only with the first collective. */
    Error error;
    if (!nccl_try_sums(nccl, &(float){0}, 1, 1, &error)) nccl->peers->fail(nccl->peers, error.message);
}

/* Only NCCL's log tells which transport it chose, so we take that, unless the user has asked for it. */
static int divert_log(char *path, size_t size) {
    if (nccl_variable_is_set("NCCL_DEBUG") || nccl_variable_is_set("NCCL_DEBUG_FILE")) return -1;
    int fd = memfd_create("nccl-log", MFD_CLOEXEC);
    if (fd < 0) return -1;
    snprintf(path, size, "/proc/self/fd/%d", fd);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", path, 1);
    return fd;
}

Nccl *nccl_open(Peers *peers, int compute_capability, cudaStream_t stream, Link *link, Error *error) {
    Nccl *nccl = xcalloc(1, sizeof *nccl);
    nccl->peers = peers;
    nccl->stream = stream;
    if (peers->interface && !nccl_variable_is_set("NCCL_SOCKET_IFNAME")) {
        char *exactly = xasprintf("=%s", peers->interface);
        setenv("NCCL_SOCKET_IFNAME", exactly, 1);
        free(exactly);
    }
    char path[64];
    int version = 0;
    int log_fd = divert_log(path, sizeof path);
    bool ok = open_library(nccl, oldest_version(compute_capability), &version, error);
    if (ok) init_communicator(nccl);
    Buffer log = {0};
    if (log_fd >= 0) {
        buffer_read_file(&log, path, &(Error){0});
        unsetenv("NCCL_DEBUG");
        unsetenv("NCCL_DEBUG_FILE");
        close(log_fd);
    }
    *link = nccl_link_of(version, buffer_text(&log));
    buffer_free(&log);
    if (ok) return nccl;
    free(nccl);
    return NULL;
}

/* Aborting does not wait for the others, who may be gone. */
void nccl_close(Nccl *nccl) {
    if (!nccl) return;
    nccl->closing = true;
    pthread_join(nccl->watchdog, NULL);
    nccl->ncclCommAbort(nccl->comm);
    cudaStreamDestroy(nccl->background);
    cudaEventDestroy(nccl->terms_ready);
    cudaEventDestroy(nccl->sums_ready);
    cudaFree(nccl->trial);
    free(nccl);
}

static void all_reduce(const Nccl *nccl, void *values, size_t count, int type, int op) {
    insist(nccl, nccl->ncclAllReduce(values, values, count, type, op, nccl->comm, nccl->stream));
}

void nccl_all_reduce_f32(const Nccl *nccl, float *values, size_t count) {
    all_reduce(nccl, values, count, NCCL_FLOAT, NCCL_SUM);
}

void nccl_all_reduce_bf16(const Nccl *nccl, Bf16 *values, size_t count) {
    all_reduce(nccl, values, count, NCCL_BF16, NCCL_SUM);
}

void nccl_all_reduce_max(const Nccl *nccl, uint64_t *values, size_t count) {
    all_reduce(nccl, values, count, NCCL_UINT64, NCCL_MAX);
}

void nccl_all_reduce_in_background(const Nccl *nccl, Bf16 *values, size_t count) {
    cudaEventRecord(nccl->terms_ready, nccl->stream);
    nccl_await_background(nccl);
    cudaStreamWaitEvent(nccl->background, nccl->terms_ready, 0);
    insist(nccl,
           nccl->ncclAllReduce(values, values, count, NCCL_BF16, NCCL_SUM, nccl->comm, nccl->background));
    cudaEventRecord(nccl->sums_ready, nccl->background);
}

void nccl_await_background(const Nccl *nccl) { cudaStreamWaitEvent(nccl->stream, nccl->sums_ready, 0); }

void nccl_all_gather(const Nccl *nccl, void *parts, size_t bytes) {
    const char *own = (char *)parts + nccl->peers->place.rank * bytes;
    insist(nccl, nccl->ncclAllGather(own, parts, bytes, NCCL_UINT8, nccl->comm, nccl->stream));
}

void nccl_all_to_all(const Nccl *nccl, void *parts, size_t bytes) {
    int ranks = nccl->peers->place.ranks;
    insist(nccl, nccl->ncclGroupStart());
    for (int rank = 0; rank < ranks; rank++) {
        char *part = (char *)parts + rank * bytes;
        insist(nccl, nccl->ncclSend(part, bytes, NCCL_UINT8, rank, nccl->comm, nccl->stream));
        insist(nccl, nccl->ncclRecv(part + ranks * bytes, bytes, NCCL_UINT8, rank, nccl->comm, nccl->stream));
    }
    insist(nccl, nccl->ncclGroupEnd());
}

bool nccl_try_sums(Nccl *nccl, float *values, int count, int repeats, Error *error) {
    size_t bytes = count * sizeof(Bf16);
    if (count > nccl->trial_count) {
        cudaFree(nccl->trial);
        nccl->trial = NULL;
        nccl->trial_count = count;
        if (!cuda_check(cudaMalloc((void **)&nccl->trial, bytes), error)) return false;
    }
    Bf16 *narrow = xmalloc(bytes);
    for (int i = 0; i < count; i++) narrow[i] = bf16_from_float(values[i]);
    cudaMemcpyAsync(nccl->trial, narrow, bytes, cudaMemcpyHostToDevice, nccl->stream);
    for (int i = 0; i < repeats; i++) nccl_all_reduce_bf16(nccl, nccl->trial, count);
    cudaMemcpyAsync(narrow, nccl->trial, bytes, cudaMemcpyDeviceToHost, nccl->stream);
    bool ok = cuda_check(cudaStreamSynchronize(nccl->stream), error);
    for (int i = 0; i < count; i++) values[i] = bf16_to_float(narrow[i]);
    free(narrow);
    return ok;
}

/* The first of the two also sets up NCCL's buffers for this size. */
double nccl_time_sum(const Nccl *nccl, size_t count) {
    Error error;
    Bf16 *values = NULL;
    double start = 0;
    bool ok = cuda_check(cudaMalloc((void **)&values, count * sizeof *values), &error);
    for (int round = 0; ok && round < 2; round++) {
        start = clock_seconds();
        nccl_all_reduce_bf16(nccl, values, count);
        ok = cuda_check(cudaStreamSynchronize(nccl->stream), &error);
    }
    double seconds = clock_seconds() - start;
    if (!ok) nccl->peers->fail(nccl->peers, error.message);
    cudaFree(values);
    return seconds;
}
