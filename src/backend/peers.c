#include "backend/peers.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model/program.h"

bool peers_agree(Peers *peers, bool ok, Error *error) {
    typedef struct {
        bool ok;
        char message[160];
    } Outcome;
    Outcome own = {.ok = ok}, all[MAX_RANKS];
    if (!ok) snprintf(own.message, sizeof own.message, "%.159s", error->message);
    peers->exchange(peers, &own, sizeof own, all);
    for (int rank = 0; rank < peers->place.ranks; rank++)
        if (!all[rank].ok) return error_set(error, "rank %d: %.159s", rank, all[rank].message);
    return true;
}

bool peers_share_machine(Peers *peers) {
    Place place = peers->place;
    if (place.local_ranks == place.ranks) return true;
    char own[64] = "", all[MAX_RANKS][sizeof own];
    Buffer boot = {0};
    struct stat processes;
    if (buffer_read_file(&boot, "/proc/sys/kernel/random/boot_id", &(Error){0}) &&
        stat("/proc/self/ns/pid", &processes) == 0)
        snprintf(own, sizeof own, "%.36s %zu", buffer_text(&boot), (size_t)processes.st_ino);
    buffer_free(&boot);
    peers->exchange(peers, own, sizeof own, all);
    for (int rank = 0; rank < place.ranks; rank++)
        if (!all[rank][0] || memcmp(all[rank], own, sizeof own) != 0) return false;
    return true;
}

/* The memory has no name, which a crash would leave behind. The others open rank 0's descriptor. */
void *peers_map_shared(Peers *peers, size_t bytes, Error *error) {
    int own[2] = {getpid(), -1}, all[MAX_RANKS][2];
    bool first = peers->place.rank == 0;
    if (first) own[1] = memfd_create("nibble-ranks", MFD_CLOEXEC);
    int fd = own[1], cause = 0;
    if (first && (fd < 0 || ftruncate(fd, (off_t)bytes) != 0)) cause = errno;
    peers->exchange(peers, own, sizeof own, all);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", all[0][0], all[0][1]);
    if (!first) fd = open(path, O_RDWR | O_CLOEXEC);
    void *memory =
        fd < 0 || cause ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    bool mapped = memory != MAP_FAILED || error_set(error, "cannot map the ranks' shared memory, %s: %s",
                                                    path, strerror(cause ? cause : errno));
    bool all_mapped = peers_agree(peers, mapped, error);
    if (fd >= 0) close(fd);
    if (mapped && !all_mapped) munmap(memory, bytes);
    return all_mapped ? memory : NULL;
}
