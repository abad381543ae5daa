#include "backend/cuda/slot_memory.h"

#include <string.h>
#include <sys/mman.h>

static size_t inbox_bytes(const SlotMemory *memory) {
    return (size_t)memory->peers->place.ranks * RANK_SLOTS_BYTES;
}

static void barrier(Peers *peers) { peers_agree(peers, true, &(Error){0}); }

static bool open_peer_inboxes(SlotMemory *memory, Error *error) {
    Peers *peers = memory->peers;
    void **inboxes = (void **)memory->inboxes;
    cudaIpcMemHandle_t own = {0}, all[MAX_FUSED_RANKS];
    bool ok = cuda_check(cudaMalloc(&inboxes[peers->place.rank], inbox_bytes(memory)), error) &&
              cuda_check(cudaIpcGetMemHandle(&own, inboxes[peers->place.rank]), error);
    if (!peers_agree(peers, ok, error)) return false;
    peers->exchange(peers, &own, sizeof own, all);
    for (int rank = 0; ok && rank < peers->place.ranks; rank++)
        ok = rank == peers->place.rank ||
             cuda_check(cudaIpcOpenMemHandle(&inboxes[rank], all[rank], cudaIpcMemLazyEnablePeerAccess),
                        error);
    return ok;
}

static bool open_host_inbox(SlotMemory *memory, Error *error) {
    memory->host = peers_map_shared(memory->peers, inbox_bytes(memory), error);
    return memory->host &&
           cuda_check(cudaHostRegister(memory->host, inbox_bytes(memory), cudaHostRegisterMapped), error) &&
           cuda_check(cudaHostGetDevicePointer((void **)memory->inboxes, memory->host, 0), error);
}

bool slot_memory_open(SlotMemory *memory, SlotHome home, Peers *peers, Error *error) {
    CHECK(peers->place.ranks <= MAX_FUSED_RANKS);
    *memory = (SlotMemory){.home = home, .peers = peers};
    Error own;
    bool ok = (home == SLOTS_IN_PEERS ? open_peer_inboxes : open_host_inbox)(memory, &own) &&
              cuda_check(cudaMalloc((void **)&memory->counts, PACK_COUNTS_BYTES), &own);
    if (peers_agree(peers, ok, &own)) return true;
    *error = own;
    slot_memory_close(memory, true);
    return false;
}

static void empty_slots(const SlotMemory *memory, cudaStream_t stream) {
    int rank = memory->peers->place.rank;
    barrier(memory->peers);
    if (!memory->host)
        cudaMemsetAsync(memory->inboxes[rank], 0, inbox_bytes(memory), stream);
    else if (rank == 0)
        memset(memory->host, 0, inbox_bytes(memory));
    cudaMemsetAsync(memory->counts, 0, PACK_COUNTS_BYTES, stream);
    cudaStreamSynchronize(stream);
    barrier(memory->peers);
}

PeerSlots slot_memory_start(const SlotMemory *memory, const CudaDevice *device, unsigned members) {
    Place place = memory->peers->place;
    empty_slots(memory, device->streams[MAIN_STREAM]);
    if (!(members >> place.rank & 1)) return (PeerSlots){0};
    PeerSlots slots = {.rank = __builtin_popcount(members & ((1U << place.rank) - 1)),
                       .ranks = __builtin_popcount(members),
                       .inbox = memory->inboxes[memory->host ? 0 : place.rank],
                       .counts = memory->counts,
                       .share = 1};
    size_t own = (size_t)slots.rank * RANK_SLOTS_BYTES;
    if (memory->host) {
        slots.to[0] = memory->inboxes[0] + own;
        return slots;
    }
    /* Each rank starts with the next one, so that they do not all write to the same GPU at once. */
    for (int step = 1, count = 0; step < place.ranks; step++) {
        int other = (place.rank + step) % place.ranks;
        if (members >> other & 1) slots.to[count++] = memory->inboxes[other] + own;
    }
    return slots;
}

void slot_memory_close(SlotMemory *memory, bool together) {
    if (!memory->peers) return;
    Place place = memory->peers->place;
    for (int rank = 0; !memory->host && rank < place.ranks; rank++)
        if (rank != place.rank && memory->inboxes[rank]) cudaIpcCloseMemHandle(memory->inboxes[rank]);
    if (together) barrier(memory->peers);
    if (memory->host) {
        cudaHostUnregister(memory->host);
        munmap(memory->host, inbox_bytes(memory));
    } else if (together) { /* CUDA forbids freeing what another process still has open */
        cudaFree(memory->inboxes[place.rank]);
    }
    cudaFree(memory->counts);
    cudaGetLastError(); /* of whatever could not be opened */
    *memory = (SlotMemory){0};
}
