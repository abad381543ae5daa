/* Each rank copies its values to shared memory, waits for the others, and adds up all copies in the ranks'
 * order. Two sets of copies take turns, so that no second wait is needed before the next sum. */
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/cpu/reducer.h"
#include "base/memory.h"
#include "model/program.h"

enum { PIECE_FLOATS = 1 << 16 };

typedef struct {
    pthread_barrier_t barrier;
    _Alignas(64) float copies[]; /* [2][ranks][PIECE_FLOATS] */
} Board;

typedef struct {
    Reducer reducer;
    Board *board;
    size_t bytes;
    int turn;
} Shared;

static void add(float *restrict sums, const float *restrict terms, size_t count) {
    for (size_t i = 0; i < count; i++) sums[i] += terms[i];
}

static void sum(Reducer *reducer, float *values, size_t count) {
    Shared *shared = (Shared *)reducer;
    Place place = reducer->peers->place;
    for (size_t done = 0; done < count; done += PIECE_FLOATS, shared->turn ^= 1) {
        size_t floats = MIN(PIECE_FLOATS, count - done);
        float *copies = shared->board->copies + shared->turn * place.ranks * PIECE_FLOATS;
        memcpy(copies + place.rank * PIECE_FLOATS, values + done, floats * sizeof *values);
        pthread_barrier_wait(&shared->board->barrier);
        memcpy(values + done, copies, floats * sizeof *values);
        for (int rank = 1; rank < place.ranks; rank++)
            add(values + done, copies + rank * PIECE_FLOATS, floats);
    }
}

static void close_shared(Reducer *reducer) {
    Shared *shared = (Shared *)reducer;
    munmap(shared->board, shared->bytes);
    free(shared);
}

static void start_barrier(pthread_barrier_t *barrier, int ranks) {
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    CHECK(pthread_barrier_init(barrier, &between_processes, ranks) == 0);
    pthread_barrierattr_destroy(&between_processes);
}

Reducer *shared_reducer_open(Peers *peers, Link *link, Error *error) {
    size_t bytes = sizeof(Board) + sizeof(float) * 2 * peers->place.ranks * PIECE_FLOATS;
    Board *board = peers_map_shared(peers, bytes, error);
    if (!board) return NULL;
    if (peers->place.rank == 0) start_barrier(&board->barrier, peers->place.ranks);
    peers_agree(peers, true, error); /* nobody uses the barrier before it is started */
    *link = (Link){.transport = "shared memory"};
    Shared *shared = xmalloc(sizeof *shared);
    *shared = (Shared){{peers, sum, close_shared}, board, bytes, 0};
    return &shared->reducer;
}
