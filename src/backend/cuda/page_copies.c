#include "backend/cuda/page_copies.h"

bool page_copies_open(PageCopies *copies, Error *error) {
    return cuda_check(cudaStreamCreateWithFlags(&copies->to_host, cudaStreamNonBlocking), error) &&
           cuda_check(cudaStreamCreateWithFlags(&copies->to_device, cudaStreamNonBlocking), error);
}

void page_copies_close(PageCopies *copies) {
    if (copies->to_host) cudaStreamDestroy(copies->to_host);
    if (copies->to_device) cudaStreamDestroy(copies->to_device);
}

bool page_copies_pin(void *host, size_t bytes, Error *error) {
    return cuda_check(cudaHostRegister(host, bytes, cudaHostRegisterDefault), error);
}

void page_copies_unpin(void *host) { cudaHostUnregister(host); }

/* It waits for an event, and not for the stream, which other threads keep filling. */
static bool copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    cudaEvent_t done;
    if (cudaEventCreateWithFlags(&done, cudaEventDisableTiming) != cudaSuccess) return false;
    bool ok = cudaMemcpyAsync(to, from, bytes, kind, stream) == cudaSuccess &&
              cudaEventRecord(done, stream) == cudaSuccess && cudaEventSynchronize(done) == cudaSuccess;
    cudaEventDestroy(done);
    return ok;
}

bool page_copies_to_host(const PageCopies *copies, void *host, const void *page, size_t bytes) {
    return copy(host, page, bytes, cudaMemcpyDeviceToHost, copies->to_host);
}

bool page_copies_to_device(const PageCopies *copies, void *page, const void *host, size_t bytes) {
    return copy(page, host, bytes, cudaMemcpyHostToDevice, copies->to_device);
}
