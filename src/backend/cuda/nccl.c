#include "backend/cuda/nccl.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/device.h"
#include "backend/cuda/nccl_log.h"
#include "base/buffer.h"
#include "base/half.h"
#include "base/machine.h"
#include "model/program.h"

/* What we use of NCCL's binary interface, so that building needs no header of it. */
enum { NCCL_UINT8 = 1, NCCL_UINT64 = 5, NCCL_FLOAT = 7, NCCL_BF16 = 9 };
enum { NCCL_SUM = 0, NCCL_MAX = 2 };
enum { OLDEST_VERSION = 21800 };

typedef struct {
    char bytes[128];
} ncclUniqueId;

struct Nccl {
    int (*ncclGetVersion)(int *version);
    int (*ncclGetUniqueId)(ncclUniqueId *id);
    int (*ncclCommInitRank)(void **comm, int ranks, ncclUniqueId id, int rank);
    int (*ncclCommAbort)(void *comm);
    int (*ncclAllReduce)(const void *from, void *to, size_t count, int type, int op, void *comm,
                         cudaStream_t stream);
    int (*ncclAllGather)(const void *from, void *to, size_t count, int type, void *comm, cudaStream_t stream);
    const char *(*ncclGetErrorString)(int status);
    const char *(*ncclGetLastError)(void *comm);

    void *comm;
    Peers *peers;
    cudaStream_t stream;
    Bf16 *trial; /* on the device, for nccl_try_sums */
    int trial_count;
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

static bool open_library(Nccl *nccl, int *version, Error *error) {
    static const char ADVICE[] = "install NCCL 2.18 or newer (NVIDIA's package libnccl2, or the wheel's "
                                 "extra nccl), or name its folder "
                                 "in LD_LIBRARY_PATH";
    void *library = open_nccl_of_wheel();
    if (!library) library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library) return error_set(error, "several GPUs need NCCL, but %s; %s", dlerror(), ADVICE);
    bool whole = (nccl->ncclGetVersion = dlsym(library, "ncclGetVersion")) &&
                 (nccl->ncclGetUniqueId = dlsym(library, "ncclGetUniqueId")) &&
                 (nccl->ncclCommInitRank = dlsym(library, "ncclCommInitRank")) &&
                 (nccl->ncclCommAbort = dlsym(library, "ncclCommAbort")) &&
                 (nccl->ncclAllReduce = dlsym(library, "ncclAllReduce")) &&
                 (nccl->ncclAllGather = dlsym(library, "ncclAllGather")) &&
                 (nccl->ncclGetErrorString = dlsym(library, "ncclGetErrorString")) &&
                 (nccl->ncclGetLastError = dlsym(library, "ncclGetLastError"));
    if (whole && nccl->ncclGetVersion(version) == 0 && *version >= OLDEST_VERSION) return true;
    return error_set(error, "the libnccl.so.2 that was found is too old; %s", ADVICE);
}

static bool succeeded(const Nccl *nccl, int status, Error *error) {
    return status == 0 || error_set(error, "NCCL failed with \"%s\": %s; NCCL_DEBUG=INFO makes it say more",
                                    nccl->ncclGetErrorString(status), nccl->ncclGetLastError(nccl->comm));
}

static void insist(const Nccl *nccl, int status) {
    Error error;
    if (!succeeded(nccl, status, &error)) nccl->peers->fail(nccl->peers, error.message);
}

/* NCCL connects the ranks only with the first collective. */
static bool init_communicator(Nccl *nccl, Error *error) {
    Place place = nccl->peers->place;
    ncclUniqueId own = {0}, all[MAX_RANKS];
    if (place.rank == 0 && !succeeded(nccl, nccl->ncclGetUniqueId(&own), error)) return false;
    nccl->peers->exchange(nccl->peers, &own, sizeof own, all);
    return succeeded(nccl, nccl->ncclCommInitRank(&nccl->comm, place.ranks, all[0], place.rank), error) &&
           nccl_try_sums(nccl, &(float){0}, 1, 1, error);
}

/* Only NCCL's log tells which transport it chose, so we take that, unless the user has asked for it. */
static int divert_log(char *path, size_t size) {
    int fd = getenv("NCCL_DEBUG") || getenv("NCCL_DEBUG_FILE") ? -1 : memfd_create("nccl-log", MFD_CLOEXEC);
    if (fd < 0) return -1;
    snprintf(path, size, "/proc/self/fd/%d", fd);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", path, 1);
    return fd;
}

Nccl *nccl_open(Peers *peers, cudaStream_t stream, Link *link, Error *error) {
    Nccl *nccl = xcalloc(1, sizeof *nccl);
    nccl->peers = peers;
    nccl->stream = stream;
    if (peers->interface) {
        char *exactly = xasprintf("=%s", peers->interface);
        setenv("NCCL_SOCKET_IFNAME", exactly, 0);
        free(exactly);
    }
    char path[64];
    int version = 0;
    int log_fd = divert_log(path, sizeof path);
    bool ok = open_library(nccl, &version, error) && init_communicator(nccl, error);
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
    nccl_close(nccl);
    return NULL;
}

/* Aborting does not wait for the others, who may be gone. */
void nccl_close(Nccl *nccl) {
    if (!nccl) return;
    if (nccl->comm) nccl->ncclCommAbort(nccl->comm);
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

void nccl_all_gather(const Nccl *nccl, void *parts, size_t bytes) {
    const char *own = (char *)parts + nccl->peers->place.rank * bytes;
    insist(nccl, nccl->ncclAllGather(own, parts, bytes, NCCL_UINT8, nccl->comm, nccl->stream));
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
